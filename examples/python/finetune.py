#!/usr/bin/env python3
"""Fine-tunes a language model on a text under Hugging Face's Trainer. Started again, it resumes."""

import argparse
from pathlib import Path

import fp8opt.torch
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text", type=Path)
parser.add_argument("output", type=Path)
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--pytorch", action="store_true", help="to compare: PyTorch's AdamW, with fp32 weights")
args = parser.parse_args()

model = AutoModelForCausalLM.from_pretrained(
    args.model, dtype=torch.float32 if args.pytorch else torch.bfloat16
)
tokens = AutoTokenizer.from_pretrained(args.model)(
    args.text.read_text(encoding="utf-8"), verbose=False
).input_ids
if len(tokens) < 64 * 128:
    parser.error(f"{args.text} has {len(tokens)} tokens, and at least {64 * 128} are needed")
rows = [{"input_ids": row, "labels": row} for row in torch.tensor(tokens).unfold(0, 128, 128)]

kind = torch.optim.AdamW if args.pytorch else fp8opt.torch.AdamW  # the one line that differs
optimizer = kind(model.named_parameters(), lr=5e-5, weight_decay=0.01)

settings = TrainingArguments(
    args.output,
    max_steps=args.steps,
    save_steps=max(args.steps // 4, 1),
    save_total_limit=2,
    per_device_train_batch_size=1,
    report_to=[],
)
trainer = Trainer(
    model, settings, train_dataset=rows[:-32], eval_dataset=rows[-32:], optimizers=(optimizer, None)
)

# The Trainer writes this file last, so a checkpoint without it was cut short.
whole = [file.parent for file in args.output.glob("checkpoint-*/trainer_state.json") if file.stat().st_size]
newest = max(whole, key=lambda folder: int(folder.name.removeprefix("checkpoint-")), default=None)
if args.steps <= 0 or newest == args.output / f"checkpoint-{args.steps}":
    parser.exit(message="There are no steps left to make.\n")
if newest is None:
    print(f"validation loss before: {trainer.evaluate()['eval_loss']:.4f}")
trainer.train(resume_from_checkpoint=newest and str(newest))
print(f"validation loss after: {trainer.evaluate()['eval_loss']:.4f}")
