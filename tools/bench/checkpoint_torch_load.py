"""Time torch.load of the AdamW state of the model that checkpoint_bench saved."""

import argparse
import json
import os
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import torch


def drop_from_cache(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def time_load(path: Path) -> float:
    start = time.perf_counter()
    state = torch.load(path)
    seconds = time.perf_counter() - start
    del state
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="the directory given to checkpoint_bench")
    parser.add_argument("--command", default="build/bin/fp8opt")
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()

    command = [arguments.command, "inspect", arguments.directory / "checkpoint", "--json"]
    report = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
    weights = {tensor["name"]: torch.randn(tensor["shape"]) for tensor in report["tensors"]}
    for weight in weights.values():
        weight.grad = torch.randn_like(weight)
    optimizer = torch.optim.AdamW(weights.values())
    optimizer.step()

    with tempfile.TemporaryDirectory(dir=arguments.directory) as folder:
        path = Path(folder) / "adamw.pt"
        torch.save({"model": weights, "optimizer": optimizer.state_dict()}, path)
        print(f"PyTorch {torch.__version__}: fp32 weights and moments in {path.stat().st_size} bytes")
        seconds: dict[str, list[float]] = {"disk": [], "cache": []}
        for _ in range(arguments.rounds):
            drop_from_cache(path)
            for times in seconds.values():
                times.append(time_load(path))
    for source, times in seconds.items():
        spread = f"{min(times):.3f} to {max(times):.3f}"
        print(f"torch.load from {source:<8} {statistics.median(times):7.3f} s ({spread})")


if __name__ == "__main__":
    main()
