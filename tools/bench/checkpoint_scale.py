#!/usr/bin/env python3
"""Time construction, save, load and `fp8opt inspect` on many tensors, beside the same bytes in 100."""

import argparse
import json
import os
import subprocess
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]
FEW = 100


class Model(NamedTuple):
    tensors: int
    ranks: int
    rows: int  # of 128 elements, on each rank


MODELS = [Model(7_000, 1, 32), Model(70_000, 1, 32), Model(100_000, 10, 8)]


def inspect(programs: Path, checkpoint: Path) -> tuple[float, float]:
    start = time.perf_counter()
    child = subprocess.Popen([programs / "fp8opt", "inspect", checkpoint], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    child.returncode = os.waitstatus_to_exitcode(status)
    if child.returncode != 0:
        raise subprocess.CalledProcessError(child.returncode, child.args)
    return time.perf_counter() - start, 1024.0 * usage.ru_maxrss


def print_row(programs: Path, directory: Path, model: Model) -> None:
    with tempfile.TemporaryDirectory(dir=directory) as folder:
        checkpoint = Path(folder) / "checkpoint"
        launch = [ROOT / "tests/comm/mpirun.sh", model.ranks, programs / "many_tensors"]
        command = [str(word) for word in [*launch, checkpoint, model.tensors, model.rows]]
        output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
        result = json.loads(output.splitlines()[-1])
        records = sum(file.stat().st_size for file in checkpoint.iterdir() if "rank" not in file.name)
        costs = [result["construction"], result["save"], result["load"], inspect(programs, checkpoint)]
    cells = [f"{model.tensors:,}", f"{model.tensors * model.ranks:,}"]
    cells += [f"{result['state'] / 1e6:,.0f} MB", f"{records / 1e6:.2f} MB"]
    cells += [f"{seconds:.2f} s, {size / 1e6:.0f} MB" for seconds, size in costs]
    print("|", " | ".join(cells), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="on the disk to measure; needs room for 6 GB")
    parser.add_argument("--programs", type=Path, default=ROOT / "build/bin")
    parser.add_argument("--most-pieces", type=int, default=1_000_000, help="a million need 14 GB of memory")
    arguments = parser.parse_args()
    print("| Tensors | Pieces | State | Manifest and index | Construction | Save | Load | `inspect` |")
    print("|--:|--:|--:|--:|--:|--:|--:|--:|")
    for model in MODELS:
        if model.tensors * model.ranks <= arguments.most_pieces:
            for each in (model, Model(FEW, model.ranks, model.rows * model.tensors // FEW)):
                print_row(arguments.programs, arguments.directory, each)


if __name__ == "__main__":
    main()
