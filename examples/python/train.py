#!/usr/bin/env python3
"""Trains a bf16 PyTorch model whose hidden matrix is kept in FP8, and resumes if it has a checkpoint."""

import argparse
from pathlib import Path

import torch
from fp8opt_ctypes import FP8Optimizer, has_checkpoint

CONFIG = {
    "optimizer": {"type": "AdamW", "params": {"lr": 3e-3}},
    "gradient_clipping": 1,
    "bf16": {"enabled": True},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("steps", type=int)
    args = parser.parse_args()

    torch.manual_seed(0)
    nn = torch.nn
    model = nn.Sequential(
        nn.Linear(2, 64), nn.GELU(), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 1)
    ).bfloat16()
    optimizer = FP8Optimizer(model.named_parameters(), CONFIG, in_fp8=["2.weight"])
    first = optimizer.load(args.checkpoint) if has_checkpoint(args.checkpoint) else 0

    for step in range(first + 1, args.steps + 1):
        x = 2 * torch.rand(64, 2, generator=torch.Generator().manual_seed(step)) - 1
        loss = (model(x.bfloat16()).float()[:, 0] - torch.sin(2 * x[:, 0] + x[:, 1])).square().mean()
        (loss * optimizer.loss_scale()).backward()
        report = optimizer.step()
        optimizer.zero_grad()
        if step % 20 == 0:
            print(f"step {step}  loss {loss.item():.8f}  norm {report.grad_norm:.4f}")
    optimizer.save(args.checkpoint)


if __name__ == "__main__":
    main()
