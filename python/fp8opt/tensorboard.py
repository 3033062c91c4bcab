"""Converts the metrics file of a C++ training run for TensorBoard.

```sh
python -m fp8opt.tensorboard run/metrics.jsonl
tensorboard --logdir run
```

The argument is the JSON Lines file that a `ThroughputMeter` wrote, or a folder with a `metrics.jsonl`. The
events go into the file's folder, and hold the loss, the learning rate, the loss scale, the gradient norms,
the clip factor, the skipped steps, the tokens per second and the MFU. It needs the package `tensorboard`. The
exit status is 1 if a line of the file is not valid, and 2 if the command could not run.

A PyTorch run does not need this: give `fp8opt.torch.from_config` a `"tensorboard"` section.
"""

import argparse
import json
import math
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

_TAGS = {
    "loss": "Train/loss",
    "lr": "Train/lr",
    "loss_scale": "Train/loss_scale",
    "grad_norm": "Train/grad_norm",
    "clip_factor": "Train/clip_factor",
    "skipped": "Train/skipped",
    "tokens_per_second": "Throughput/tokens_per_second",
    "mfu": "Throughput/mfu",
}


def _scalars_of(record: Mapping[str, Any]) -> Iterator[tuple[str, float]]:
    """The record has the keys of a line of the file. An overflow shows as a skip, and not as a norm."""
    values = {tag: record.get(key) for key, tag in _TAGS.items()}
    values.update((f"Gradient norms/{name}", norm) for name, norm in record.get("tensor_norms", {}).items())
    return (
        (tag, float(value)) for tag, value in values.items() if value is not None and math.isfinite(value)
    )


def _points_in(path: Path) -> Iterator[tuple[str, float, int]]:
    """Throughput stands at the optimizer's step before it, since the meter counts anew after a resume."""
    step = None
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            try:
                record: dict[str, Any] = json.loads(line) if line.strip() else {"kind": None}
                step = int(record["step"]) if record["kind"] == "step" else step
                yield from ((tag, value, step or int(record["step"])) for tag, value in _scalars_of(record))
            except (ValueError, KeyError, TypeError, AttributeError) as error:
                if line.endswith(b"\n"):  # or else it is still being written
                    raise ValueError(f"line {number} of {path} is not one of a metrics file") from error


def _main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m fp8opt.tensorboard",
        description="Converts a ThroughputMeter's JSON Lines file to TensorBoard events, in the same folder.",
    )
    parser.add_argument("path", type=Path, help="the file, or a folder that has a metrics.jsonl")
    path = parser.parse_args().path
    path = path / "metrics.jsonl" if path.is_dir() else path
    try:
        from tensorboard.summary import Writer

        points = list(_points_in(path))
        writer = Writer(str(path.parent))
    except (ImportError, OSError, ValueError) as error:
        print(f"{parser.prog}: {error}", file=sys.stderr)
        return 1 if isinstance(error, ValueError) else 2
    for point in points:
        writer.add_scalar(*point)
    writer.close()
    print(f"Wrote {len(points)} values. To see them, run: tensorboard --logdir {path.parent}")
    return 0


if __name__ == "__main__":
    sys.exit(_main())
