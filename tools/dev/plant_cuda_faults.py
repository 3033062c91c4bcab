#!/usr/bin/env python3
"""Shows that the emulation catches real faults: plants each in a copy of the sources and runs the tests.

Exits with 1 if the tests fail without a fault, or pass with one. Arguments go to CMake.
"""

import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
COPY = ROOT / "build-faults"


@dataclass(frozen=True)
class Fault:
    name: str
    file: str
    right: str
    wrong: str


FAULTS = [
    Fault(
        "a missing barrier in the update",
        "include/fp8opt/detail/optimizer/cuda/update.h",
        "__syncthreads();  // the task is",
        "//",
    ),
    Fault(
        "a missing barrier before the scales are stored",
        "include/fp8opt/detail/optimizer/cuda/update.h",
        "__syncthreads();  // every scale is",
        "//",
    ),
    Fault(
        "a missing barrier in the norm", "optimizer/cuda/squares.h", "__syncthreads();  // every team", "//"
    ),
    Fault(
        "a tail that writes one too many",
        "include/fp8opt/detail/tensor/cuda/words.h",
        "if (run.has(i))",
        "if (run.has(i - 1))",
    ),
    Fault(
        "a tail that reads one too many",
        "include/fp8opt/detail/tensor/cuda/words.h",
        "run.has(i) ? __ldca(codes",
        "run.has(i - 1) ? __ldca(codes",
    ),
    Fault(
        "a host read of device memory", "optimizer/cuda/cuda_engine.cpp", "clock_.read(0)", "clock_.data()[0]"
    ),
]


def copy_sources() -> None:
    listing = subprocess.run(["git", "ls-files", "-z"], cwd=ROOT, check=True, capture_output=True, text=True)
    for name in filter(None, listing.stdout.split("\0")):
        copy = COPY / name
        if not copy.exists() or copy.read_bytes() != (ROOT / name).read_bytes():
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy)


def first_failure() -> str | None:
    subprocess.run(
        ["cmake", "--build", "build", "--target", "emulated_tests", "--", "--quiet"], cwd=COPY, check=True
    )
    command = [str(COPY / "build/bin/emulated_tests"), "--gtest_fail_fast"]
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False)
    if result.returncode == 0:
        return None
    before, _, _ = result.stdout.partition("[  FAILED  ]")
    test = re.findall(r"\[ RUN +\] (\S+)", before)[-1]
    fault = re.search(r"CUDA emulation: (.*)", before)
    otherwise = "a crash" if result.returncode < 0 else "a wrong result"
    return f"{test} ({fault[1] if fault else otherwise})"


def is_caught(fault: Fault) -> bool:
    path = COPY / fault.file
    original = path.read_text()
    if original.count(fault.right) != 1:
        sys.exit(f"{fault.file} no longer has exactly one '{fault.right}'")
    path.write_text(original.replace(fault.right, fault.wrong))
    try:
        failure = first_failure()
    finally:
        path.write_text(original)
    print(f"{fault.name}: {f'caught by {failure}' if failure else 'NOT CAUGHT'}", flush=True)
    return failure is not None


def main() -> int:
    copy_sources()
    configure = ["cmake", "--preset", "release", "-DFP8OPT_CUDA=OFF", *sys.argv[1:]]
    subprocess.run(configure, cwd=COPY, check=True, stdout=subprocess.DEVNULL)
    if failure := first_failure():
        print(f"The tests fail without a fault: {failure}")
        return 1
    caught = [is_caught(fault) for fault in FAULTS]
    return 0 if all(caught) else 1


if __name__ == "__main__":
    sys.exit(main())
