#!/usr/bin/env python3
"""Prints the speed of each cast beside that of PyTorch's cast to E4M3, measured in alternation.

Usage: casts_beside_pytorch.py build/bin/cast_bench [--side N] [--rounds N]
"""

import argparse
import statistics
import subprocess
import time
from collections import defaultdict
from collections.abc import Callable

import torch

BASELINE = "pytorch_unscaled"


def speed(job: Callable[[], object], source: torch.Tensor) -> float:
    """In GB of the source a second."""
    seconds = []
    for _ in range(9):
        start = time.perf_counter()
        job()
        seconds.append(time.perf_counter() - start)
    return source.nbytes / statistics.median(seconds) / 1e9


def pytorch_speeds(source: torch.Tensor) -> dict[str, float]:
    """Into memory that is already there, as ours are."""
    codes = torch.empty_like(source, dtype=torch.float8_e4m3fn)
    scaled = torch.empty_like(source)

    def tensorwise() -> None:
        low, high = torch.aminmax(source)
        codes.copy_(torch.mul(source, 448 / max(-low.item(), high.item()), out=scaled))

    return {
        BASELINE: speed(lambda: codes.copy_(source), source),
        "pytorch_tensorwise": speed(tensorwise, source),
    }


def our_speeds(program: str, side: int) -> dict[str, float]:
    output = subprocess.run([program, str(side)], check=True, capture_output=True, text=True).stdout
    return {line.split()[0]: float(line.split()[-1]) for line in output.splitlines()[1:]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", help="the built cast_bench")
    parser.add_argument("--side", type=int, default=8192, help="of the square bf16 matrix")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()

    source = torch.randn(arguments.side, arguments.side, dtype=torch.bfloat16)
    samples = defaultdict(list)
    for _ in range(arguments.rounds):
        for name, value in (pytorch_speeds(source) | our_speeds(arguments.program, arguments.side)).items():
            samples[name].append(value)
    medians = {name: statistics.median(values) for name, values in samples.items()}
    print(f"PyTorch {torch.__version__}, {torch.get_num_threads()} threads")
    print(f"{'cast':18} {'GB/s of bf16':>13} {'ratio':>7}")
    for name, value in medians.items():
        print(f"{name:18} {value:13.2f} {value / medians[BASELINE]:7.2f}")


if __name__ == "__main__":
    main()
