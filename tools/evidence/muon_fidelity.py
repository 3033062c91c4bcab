#!/usr/bin/env python3
"""Prints how closely Muon follows float64 on the gradients of a small GPT-2, which torch.optim.Muon trains.

Every method gets the same gradients, rounded to bf16. The error is the distance from the reference's weights
over the distance that those have moved, for all matrices and for the worst. Needs transformers.
"""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import fp8opt.torch
import torch
from torch import Tensor
from transformers import GPT2Config, GPT2LMHeadModel

CONTEXT, BATCH = 64, 8
MOMENTUM, DECAY, (A, B, C) = 0.95, 0.1, (3.4445, -4.7750, 2.0315)


class Float64Muon(torch.optim.Optimizer):
    def __init__(self, weights: list[Tensor], lr: float) -> None:
        super().__init__(weights, {"lr": lr})

    @torch.no_grad()
    def step(self) -> None:
        lr = self.defaults["lr"]
        for weight in self.param_groups[0]["params"]:
            mean = self.state[weight].setdefault("mean", torch.zeros_like(weight))
            ahead = weight.grad.lerp(mean.lerp_(weight.grad, 1 - MOMENTUM), MOMENTUM)
            rows, columns = weight.shape
            x = (ahead.T if rows > columns else ahead) / ahead.norm().clamp(min=1e-7)
            for _ in range(5):
                gram = x @ x.T
                x = A * x + (B * gram + C * gram @ gram) @ x
            weight.mul_(1 - lr * DECAY).sub_(
                x.T if rows > columns else x, alpha=lr * max(1, rows / columns) ** 0.5
            )


REFERENCE, FP32_STATE = "float64", "`fp32`, fp32 products"
METHODS: dict[str, tuple[torch.dtype, Callable[[list[Tensor], float], Any]]] = {
    REFERENCE: (torch.float64, Float64Muon),
    FP32_STATE: (torch.bfloat16, partial(fp8opt.torch.Muon, state="fp32", fp32_products=True)),
    "`fp32`, bf16 products": (torch.bfloat16, partial(fp8opt.torch.Muon, state="fp32")),
    "`compact`, fp32 products": (torch.bfloat16, partial(fp8opt.torch.Muon, fp32_products=True)),
    "`compact`, bf16 products": (torch.bfloat16, fp8opt.torch.Muon),
    "torch.optim.Muon, fp32 weights": (torch.float32, torch.optim.Muon),
    "torch.optim.Muon, bf16 weights": (torch.bfloat16, torch.optim.Muon),
}


def recorded(model: Any, matrices: list[Tensor], text: Path, steps: int, lr: float) -> Iterator[list[Tensor]]:
    windows = torch.tensor(list(text.read_bytes())).unfold(0, CONTEXT, 1)
    rest = [weight for weight in model.parameters() if not any(weight is matrix for matrix in matrices)]
    optimizers = torch.optim.Muon(matrices, lr), torch.optim.AdamW(rest, 1e-3, fused=True)
    for step in range(steps):
        sample = windows[torch.randint(len(windows), (BATCH,))]
        model.zero_grad()
        loss = model(sample, labels=sample).loss
        loss.backward()
        if step in (0, steps - 1):
            print(f"The loss of step {step + 1} is {loss.item():.2f}.")
        yield [matrix.grad.bfloat16() for matrix in matrices]
        for optimizer in optimizers:
            optimizer.step()


def ends_of(optimizer: Any) -> list[Tensor]:
    read = getattr(optimizer, "master", Tensor.detach)
    return [read(weight).double() for weight in optimizer.param_groups[0]["params"]]


def errors(starts: list[Tensor], ends: list[Tensor], expected: list[Tensor]) -> tuple[float, float]:
    off, moved = (
        torch.stack([torch.dist(own, other) for own, other in zip(side, expected, strict=True)])
        for side in (ends, starts)
    )
    return float(off.norm() / moved.norm()), float((off / moved).max())


def bytes_of(optimizer: Any) -> int:
    if hasattr(optimizer, "state_bytes"):
        return optimizer.state_bytes()
    return sum(entry["momentum_buffer"].nbytes for entry in optimizer.state.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, required=True, help="to train on, byte by byte")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--width", type=int, default=128)
    parser.add_argument("--lr", type=float, default=0.005)
    args = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    no_dropout = {f"{place}_pdrop": 0 for place in ("resid", "embd", "attn")}
    sizes = {"vocab_size": 256, "n_positions": CONTEXT, "n_embd": args.width, "n_layer": 2, "n_head": 4}
    model = GPT2LMHeadModel(GPT2Config(**sizes, **no_dropout, bos_token_id=0, eos_token_id=0))
    matrices = [weight for weight in model.transformer.h.parameters() if weight.dim() == 2]
    starts = [matrix.detach().bfloat16().double() for matrix in matrices]
    optimizers = {
        label: make([start.to(dtype, copy=True).requires_grad_() for start in starts], args.lr)
        for label, (dtype, make) in METHODS.items()
    }
    for gradients in recorded(model, matrices, args.text, args.steps, args.lr):
        for optimizer in optimizers.values():
            for weight, gradient in zip(optimizer.param_groups[0]["params"], gradients, strict=True):
                weight.grad = gradient.to(weight.dtype)
            optimizer.step()

    reference, with_fp32_state = ends_of(optimizers.pop(REFERENCE)), ends_of(optimizers[FP32_STATE])
    print("\n| State | Bytes | Error against float64 | Of the worst matrix | Against the first row |")
    print("|---|--:|--:|--:|--:|")
    for label, optimizer in optimizers.items():
        ends = ends_of(optimizer)
        figures = (*errors(starts, ends, reference), errors(starts, ends, with_fp32_state)[0])
        size = bytes_of(optimizer) / sum(map(Tensor.numel, starts))
        print(f"| {label} | {size:.2f} | {' | '.join(f'{figure:.2g}' for figure in figures)} |")


if __name__ == "__main__":
    main()
