#!/usr/bin/env python3
"""`make demo`: trains on this project's own text with FP8 weights, resumes, and compares with plain AdamW."""

import json
import subprocess
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
FOLDER = Path("build/demo")
TRAIN = "build/bin/train_gpt --steps 200 --report-every 50 --sample 0"
OURS = f"{TRAIN} --recipe fp16_with_fp8_delayed_scaling_mixed --state compact"
WEIGHT_BYTES = {"e4m3": 1, "f16": 2, "f32": 4}

Report = dict[str, Any]


def train(purpose: str, command: str) -> Report:
    """Shows the progress, and returns the last line, which is JSON."""
    print(f"\n{purpose}\n$ {command}", flush=True)
    report: Report = {}
    with subprocess.Popen(command.split(), cwd=ROOT, stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout or ():
            if line.startswith("{"):
                report = json.loads(line)
            else:
                print(line, end="", flush=True)
    if process.returncode != 0:
        raise SystemExit(process.returncode)
    return report


def ask(arguments: str) -> Report:
    command = ["build/bin/fp8opt", *arguments.split(), "--json"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        raise SystemExit(f"fp8opt {arguments} failed: {done.stdout}{done.stderr}")
    return json.loads(done.stdout)


def bytes_per_weight(run: Report, checkpoint: Path) -> float:
    saved = ask(f"inspect {checkpoint}")
    weights = sum(WEIGHT_BYTES[row["weight"]] * row["parameters"] for row in saved["formats"])
    return (weights + run["gradient_bytes"] + run["state_bytes"]) / saved["parameters"]


def main() -> None:
    ours, plain = FOLDER / "fp8", FOLDER / "plain"
    (ROOT / FOLDER).mkdir(parents=True, exist_ok=True)
    train("Training with FP8 weights, and stopping halfway.", f"{OURS} --stop-after 100 --save {ours}")
    resumed = train("Resuming from the checkpoint.", f"{OURS} --resume {ours} --save {ours}")
    unbroken = train("The same without a stop.", OURS)
    adamw = train("Mixed-precision AdamW.", f"{TRAIN} --recipe fp16_mixed --state fp32 --save {plain}")
    print("\nTiming the optimizer's step on the tensors of GPT-2 124M.", flush=True)
    cases = "--state compact", "--state fp32 --weights bf16"
    turns = [[ask(f"bench {case} --steps 5")["step_ms"] for case in cases] for _ in range(3)]
    times = [min(each) for each in zip(*turns, strict=True)]

    rows = [
        ("validation loss", resumed["validation_loss"], adamw["validation_loss"]),
        ("bytes for each weight", bytes_per_weight(resumed, ours), bytes_per_weight(adamw, plain)),
        ("ms for an optimizer step", times[0], times[1]),
    ]
    print(f"\n{'':26}{'FP8, compact state':>22}{'16 bits, fp32 state':>22}")
    for label, first, second in rows:
        print(f"{label:26}{first:22.2f}{second:22.2f}")
    if resumed["validation_loss"] != unbroken["validation_loss"]:
        raise SystemExit("The resumed run ended on another loss than the unbroken one.")
    print("\nBoth columns are fp8opt's. docs/performance.md compares its step with PyTorch's and others.")
    print("The resumed run ended on exactly the loss of the unbroken one.")
    print(f"To look inside its checkpoint: build/bin/fp8opt inspect {ours}")


if __name__ == "__main__":
    main()
