#!/usr/bin/env python3
"""Records the rates of get_wsd_schedule in transformers, which warmup_stable_decay has to follow.

Usage: record_wsd_schedules.py tests/data/config/wsd_schedules.json
"""

import json
import sys
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.optimization import get_wsd_schedule

LR = 3e-3
SHAPES = {"linear": "linear", "cosine": "cosine", "root": "1-sqrt"}
# Steps of warmup, of decay and in all, and the lowest rate as a share of the highest.
PLANS = [(4, 7, 15, 0.0), (3, 9, 12, 0.1), (0, 5, 8, 0.25)]


def record(shape: str, warmup: int, decay: int, total: int, floor: float) -> dict[str, Any]:
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=LR)
    scheduler = get_wsd_schedule(
        optimizer, warmup, decay, num_training_steps=total, decay_type=SHAPES[shape], min_lr_ratio=floor
    )
    rates = []
    for _ in range(total + 3):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    schedule = {
        "type": "warmup_stable_decay",
        "warmup_steps": warmup,
        "decay_steps": decay,
        "total_steps": total,
        "decay_shape": shape,
        "min_lr": LR * floor,
    }
    return {"config": {"fp8opt": {"optimizer": {"lr": LR}, "schedule": schedule}}, "rates": rates}


def main() -> None:
    cases = ",\n".join(json.dumps(record(shape, *plan)) for shape in SHAPES for plan in PLANS)
    Path(sys.argv[1]).write_text(
        f'{{"transformers": "{transformers.__version__}", "cases": [\n{cases}\n]}}\n'
    )


if __name__ == "__main__":
    main()
