"""Converts the metrics file of a C++ training run for TensorBoard.

```sh
python -m fp8opt.tensorboard run/metrics.jsonl
tensorboard --logdir run
```

The argument is the JSON Lines file that a `ThroughputMeter` wrote, or a folder with a `metrics.jsonl`. The
events go into the file's folder, and hold the loss, the learning rate, the loss scale, the gradient norms,
the clip factor, the skipped steps, the tokens per second and the MFU. It needs the package `tensorboard`. The
exit status is 1 if no line of the file is valid, and 2 if the command could not run.

A PyTorch run does not need this: give `fp8opt.torch.from_config` a `"tensorboard"` section.
"""

import argparse
import json
import math
import sys
import tempfile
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


def _points_in(path: Path) -> tuple[list[tuple[str, float, int]], list[int]]:
    """The points of the last branch, and the numbers of the damaged lines.

    Throughput stands at the optimizer's step before it, since the meter counts anew after a resume.
    """
    points: list[tuple[str, float, int]] = []
    damaged = []
    step = 0
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            try:
                record: dict[str, Any] = json.loads(line) if line.strip() else {"kind": None}
                if record["kind"] == "step":
                    step = int(record["step"])
                    while points and points[-1][2] >= step:  # the run has gone back to a checkpoint
                        points.pop()
                points += [(tag, value, step or int(record["step"])) for tag, value in _scalars_of(record)]
            except (ValueError, KeyError, TypeError, AttributeError):
                if line.endswith(b"\n"):  # or else it is still being written
                    damaged.append(number)
    return points, damaged


def _write_events(points: list[tuple[str, float, int]], path: Path) -> None:
    """The file always has the same name, so a second conversion replaces the first."""
    from tensorboard.summary import Writer

    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        writer = Writer(folder)
        for point in points:
            writer.add_scalar(*point)
        writer.close()
        next(Path(folder).iterdir()).replace(path.with_name(f"events.out.tfevents.{path.stem}"))


def _main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m fp8opt.tensorboard",
        description="Converts a ThroughputMeter's JSON Lines file to TensorBoard events, in the same folder.",
    )
    parser.add_argument("path", type=Path, help="the file, or a folder that has a metrics.jsonl")
    path = parser.parse_args().path
    path = path / "metrics.jsonl" if path.is_dir() else path
    try:
        points, damaged = _points_in(path)
        if damaged and not points:
            print(f"{parser.prog}: {path} is not a metrics file", file=sys.stderr)
            return 1
        _write_events(points, path)
    except (ImportError, OSError) as error:
        print(f"{parser.prog}: {error}", file=sys.stderr)
        return 2
    if damaged:
        print(f"Left out {len(damaged)} damaged lines, first line {damaged[0]}.", file=sys.stderr)
    print(f"Wrote {len(points)} values. To see them, run: tensorboard --logdir {path.parent}")
    return 0


if __name__ == "__main__":
    sys.exit(_main())
