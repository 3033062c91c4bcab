"""The `fp8opt` command."""

import os
import signal
import sys

from . import _native


def main() -> int:
    # Python's own handling would hold an interrupt back until the command ends, and hide a closed pipe.
    for number in signal.SIGINT, signal.SIGPIPE:
        signal.signal(number, signal.SIG_DFL)
    return _native.run_command([os.fsencode(argument) for argument in sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(main())
