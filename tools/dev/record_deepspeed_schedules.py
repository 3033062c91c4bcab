#!/usr/bin/env python3
"""Records the rates and betas that DeepSpeed's schedulers give, for the tests.

Usage: tools/dev/record_deepspeed_schedules.py tests/data/config/deepspeed_schedules.json
Needs the torch and deepspeed packages.
"""

import json
import sys
from pathlib import Path
from typing import Any

import deepspeed
import torch
from deepspeed.runtime import lr_schedules

LR = 3e-4
SHORT = list(range(24))
LONG = [0, 1, 2, 3, 10, 100, 500, 999, 1000, 1001, 1002, 1999, 2000, 2001, 3000, 3999, 4000, 4001, 4002, 5000]
CYCLE = {"cycle_min_lr": 1e-4, "cycle_max_lr": 1e-3}
UNEVEN_CYCLE = {**CYCLE, "cycle_first_step_size": 7, "cycle_second_step_size": 10}

# The type, its parameters, and the numbers of applied updates after which to look.
CASES: list[tuple[str, dict[str, Any], list[int]]] = [
    ("WarmupLR", {}, LONG),
    ("WarmupLR", {"warmup_min_lr": 1e-5, "warmup_max_lr": 2e-3, "warmup_num_steps": 10}, SHORT),
    ("WarmupLR", {"warmup_num_steps": 7, "warmup_type": "linear"}, SHORT),
    ("WarmupLR", {"warmup_num_steps": 1}, SHORT[:5]),
    ("WarmupLR", {"warmup_num_steps": 10, "last_batch_iteration": 3}, SHORT[1:]),
    ("WarmupDecayLR", {"total_num_steps": 4000}, LONG),
    ("WarmupDecayLR", {"total_num_steps": 18, "warmup_num_steps": 5, "warmup_min_lr": 1e-5}, SHORT),
    ("WarmupDecayLR", {"total_num_steps": 4, "warmup_num_steps": 8, "warmup_type": "linear"}, SHORT),
    ("WarmupCosineLR", {"total_num_steps": 4000}, LONG),
    (
        "WarmupCosineLR",
        {"total_num_steps": 20, "warmup_num_steps": 4, "warmup_min_ratio": 0.2, "cos_min_ratio": 0.1},
        SHORT,
    ),
    ("WarmupCosineLR", {"total_num_steps": 6, "warmup_num_steps": 6, "warmup_type": "linear"}, SHORT),
    ("OneCycle", CYCLE, LONG),
    ("OneCycle", {**UNEVEN_CYCLE, "decay_step_size": 2, "decay_lr_rate": 0.5, "decay_mom_rate": 0.01}, SHORT),
    ("OneCycle", {**UNEVEN_CYCLE, "cycle_first_stair_count": 3, "cycle_second_stair_count": 4}, SHORT),
    ("OneCycle", {**UNEVEN_CYCLE, "cycle_first_stair_count": 2, "cycle_momentum": False}, SHORT),
    ("OneCycle", {**CYCLE, "cycle_first_step_size": 5, "cycle_second_step_size": 0}, SHORT[:9]),
    ("LRRangeTest", {}, LONG),
    ("LRRangeTest", {"lr_range_test_step_size": 5, "lr_range_test_step_rate": 2.5}, SHORT),
    ("LRRangeTest", {"lr_range_test_step_size": 5, "lr_range_test_staircase": True}, SHORT),
]


def record(kind: str, params: dict[str, Any], wanted: list[int]) -> dict[str, Any]:
    optimizer = torch.optim.Adam([torch.zeros(1)], lr=LR)
    scheduler = getattr(lr_schedules, kind)(optimizer, **params)
    group = optimizer.param_groups[0]
    rows = []
    for applied in range(max(wanted) + 1):
        if applied in wanted:
            rows.append([applied, group["lr"], *group["betas"]])
        scheduler.step()
    config = {
        "optimizer": {"type": "Adam", "params": {"lr": LR}},
        "scheduler": {"type": kind, "params": params},
    }
    return {"config": config, "applied_lr_beta1_beta2": rows}


def main() -> None:
    cases = ",\n".join(json.dumps(record(*case)) for case in CASES)
    Path(sys.argv[1]).write_text(f'{{"deepspeed": "{deepspeed.__version__}", "cases": [\n{cases}\n]}}\n')


if __name__ == "__main__":
    main()
