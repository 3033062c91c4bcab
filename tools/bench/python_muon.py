#!/usr/bin/env python3
"""Times fp8opt.torch.Muon on the CPU beside torch.optim.Muon with fused AdamW for the rest, on the shapes of
GPT-2 124M with bf16 weights. The two take turns. It also gives the share of each outside the products.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

from python_step import (
    WARM_UP,
    in_turns,
    median_ratio,
    shapes_of,
    timer,
)  # first, as it sets OpenMP's waiting

# isort: split
import fp8opt.torch
import torch
from torch import Tensor

EMBEDDINGS = 2  # the first of the shapes
OUTSIDE_LAYERS = 4
IN_A_LAYER = 12


class ProductClock:
    """Wraps every call with which either side multiplies, and adds up their milliseconds."""

    def __init__(self) -> None:
        self._milliseconds = 0.0
        for owner, name in (torch, "addmm"), (torch, "baddbmm"), (Tensor, "__matmul__"):
            setattr(owner, name, self._timed(getattr(owner, name)))

    def take(self) -> float:
        total, self._milliseconds = self._milliseconds, 0.0
        return total

    def _timed(self, multiply: Callable[..., Tensor]) -> Callable[..., Tensor]:
        def timed(*operands: Any, **options: Any) -> Tensor:
            start = time.perf_counter()
            result = multiply(*operands, **options)
            self._milliseconds += 1e3 * (time.perf_counter() - start)
            return result

        return timed


def model_of(layers: int) -> tuple[list[Tensor], list[Tensor]]:
    """The matrices for Muon and the rest, with their gradients."""
    torch.manual_seed(0)
    matrices: list[Tensor] = []
    rest: list[Tensor] = []
    for index, shape in enumerate(shapes_of("gpt2")[: OUTSIDE_LAYERS + IN_A_LAYER * layers]):
        weight = (0.02 * torch.randn(shape)).bfloat16().requires_grad_()
        weight.grad = 0.02 * torch.randn_like(weight)
        (matrices if len(shape) == 2 and index >= EMBEDDINGS else rest).append(weight)
    return matrices, rest


def ours(layers: int) -> list[torch.optim.Optimizer]:
    matrices, rest = model_of(layers)
    return [fp8opt.torch.Muon([{"params": matrices}, {"params": rest, "use_muon": False}])]


def pytorchs(layers: int) -> list[torch.optim.Optimizer]:
    matrices, rest = model_of(layers)
    return [
        torch.optim.Muon(matrices),
        torch.optim.AdamW(rest, betas=(0.9, 0.95), weight_decay=0.1, fused=True),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--layers", type=int, default=12, choices=range(1, 13), metavar="1..12")
    args = parser.parse_args()
    clock = ProductClock()
    sides = {"fp8opt": ours(args.layers), "torch.optim.Muon and fused AdamW": pytorchs(args.layers)}
    in_products: dict[str, list[float]] = {label: [] for label in sides}

    def stepping(label: str) -> Callable[[], None]:
        def step() -> None:
            for optimizer in sides[label]:
                optimizer.step()
            in_products[label].append(clock.take())

        return step

    times = in_turns([timer(stepping(label)) for label in sides], args.rounds)
    print(f"| A step on {torch.get_num_threads()} threads | ms | Over ours | Outside the products |")
    print("|---|--:|--:|--:|")
    for label, own in zip(sides, times, strict=True):
        outside = 1 - median_ratio(in_products[label][WARM_UP:], own)
        print(
            f"| {label} | {statistics.median(own):.0f} | {median_ratio(own, times[0]):.2f} | {outside:.1%} |"
        )


if __name__ == "__main__":
    main()
