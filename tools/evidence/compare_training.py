#!/usr/bin/env python3
"""Trains train_gpt under several settings, and prints the tables of docs/accuracy.md.

Runs with one seed share their initial weights and their data, so each row is compared with the table's first
seed by seed. Arguments after `--` go to every run. Exits with 1 if a row is outside its table's limit.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
CURRENT_SCALING = "bf16_with_fp8_current_scaling_mixed"


@dataclass(frozen=True)
class Row:
    label: str
    arguments: tuple[str, ...]
    limit: float | None = None  # on the relative difference from the first row
    ranks: int = 1


def state_rows() -> list[Row]:
    limits = {"fp32": None, "compact": 0.003, "fp8": 0.005, "lean": 0.005, "minimal": None}
    return [Row(f"`{state}`", ("--state", state), limit) for state, limit in limits.items()]


def recipe_rows() -> list[Row]:
    names = ["bf16_mixed", "fp16_mixed"]
    for scaling in ("fp8_delayed_scaling", "fp8_current_scaling", "fp8_subchannel_scaling", "mxfp8"):
        names += [f"{wide}_with_{scaling}_mixed" for wide in ("bf16", "fp16")]
    names += [f"nemotron_h_{CURRENT_SCALING}", f"nanov2_{CURRENT_SCALING}", "bf16_with_nvfp4_mixed"]
    rows = [Row(f"`{name}`", ("--recipe", name), 0.015 if "fp8" in name else None) for name in names]
    hif8 = ("--recipe", CURRENT_SCALING, "--set", "fp8opt.recipe.fp8=hif8")
    return [*rows, Row(f"`{CURRENT_SCALING}` in HiFloat8", hif8)]


def rank_rows() -> list[Row]:
    experts = ("--experts", "4")
    return [Row("1 rank", experts), Row("4 ranks, sharded state", (*experts, "--zero", "2"), 0.01, ranks=4)]


def optimizer_rows() -> list[Row]:
    return [
        Row(f"{name}, `{state}`", ("--optimizer", name.lower(), "--state", state), limit)
        for name, state, limit in [
            ("Muon", "fp32", None),
            ("Muon", "compact", 0.003),
            ("AdamW", "compact", None),
        ]
    ]


def rate_rows() -> list[Row]:
    rates = {"Muon": (0.005, 0.01, 0.02, 0.04), "AdamW": (0.0025, 0.005, 0.01)}
    return [
        Row(f"{name} at {rate}", ("--optimizer", name.lower(), "--state", "fp32", "--lr", str(rate)))
        for name in rates
        for rate in rates[name]
    ]


TABLES = {
    "states": state_rows,
    "recipes": recipe_rows,
    "ranks": rank_rows,
    "optimizers": optimizer_rows,
    "rates": rate_rows,
}


def train(program: Path, row: Row, arguments: list[str]) -> dict[str, float]:
    launcher = [str(ROOT / "tests/comm/mpirun.sh"), str(row.ranks)] if row.ranks > 1 else []
    command = [*launcher, str(program), "--threads", "1", "--sample", "0", *row.arguments, *arguments]
    run = subprocess.run(command, capture_output=True, text=True, check=False)
    if run.returncode != 0:
        sys.exit(f"{' '.join(command)} failed:\n{run.stderr}")
    result: dict[str, float] = json.loads(run.stdout.splitlines()[-1])
    if result["validation_loss"] is None:
        sys.exit(f"{' '.join(command)} ended with a loss that is not finite")
    print(f"{row.label} {' '.join(arguments)}: {result['validation_loss']:.4f}", file=sys.stderr, flush=True)
    return result


def print_table(name: str, rows: list[Row], results: list[list[dict[str, float]]]) -> bool:
    """Returns whether every row is within its limit. A row has a result for each seed."""
    print(
        f"\n| {name.capitalize()} | Validation loss | Difference | Standard error | Skipped | State bytes |"
    )
    print("|---|---|---|---|---|---|")
    within_limits = True
    for row, runs in zip(rows, results, strict=True):
        losses = [run["validation_loss"] for run in runs]
        changes = [
            loss / first["validation_loss"] - 1 for loss, first in zip(losses, results[0], strict=True)
        ]
        change = statistics.mean(changes)
        too_far = row.limit is not None and abs(change) > row.limit
        within_limits &= not too_far
        cells = [
            row.label,
            f"{statistics.mean(losses):.4f}",
            f"{change:+.2%}" + (f" (over {row.limit:.1%})" if too_far else ""),
            f"{statistics.stdev(changes) / len(changes) ** 0.5:.2%}" if len(changes) > 1 else "",
            f"{statistics.mean(run['skipped'] for run in runs):.0f}",
            f"{runs[0]['state_bytes']:,}",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)
    return within_limits


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", required=True, help="the text to learn")
    parser.add_argument("--table", choices=TABLES, action="append", help="by default all; may be repeated")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)), help="runs at a time")
    parser.add_argument("--program", type=Path, default=ROOT / "build/bin/train_gpt")
    parser.add_argument("arguments", nargs="*", help="for train_gpt")
    args = parser.parse_args()
    if not args.program.is_file():
        parser.error(f"{args.program} does not exist; run make first")

    within_limits = True
    for name in args.table or TABLES:
        rows = TABLES[name]()
        pool = ThreadPoolExecutor(args.jobs)
        try:
            shared = [["--text", args.text, "--seed", str(seed), *args.arguments] for seed in args.seeds]
            runs = [[pool.submit(train, args.program, row, seeded) for seeded in shared] for row in rows]
            results = [[run.result() for run in row_runs] for row_runs in runs]
        finally:
            pool.shutdown(cancel_futures=True)
        within_limits &= print_table(name, rows, results)
    return 0 if within_limits else 1


if __name__ == "__main__":
    sys.exit(main())
