#!/usr/bin/env python3
"""Records where PyTorch's optimizers end up, for tests/optimizer/built_in_test.cpp.

Usage: record_pytorch_optimizers.py > tests/data/pytorch_optimizers.txt
"""

from collections.abc import Callable

import torch

SIZE = 48
STEPS = 200
LR = 1e-3
CLIP = 1.0
MASK = 2**64 - 1

Factory = Callable[[list[torch.Tensor]], torch.optim.Optimizer]

OPTIMIZERS: dict[str, Factory] = {
    "adamw": lambda p: torch.optim.AdamW(p, LR, betas=(0.9, 0.999), weight_decay=0.1),
    "adam": lambda p: torch.optim.Adam(p, LR, betas=(0.8, 0.95), weight_decay=0.1),
    "sgd": lambda p: torch.optim.SGD(p, LR, weight_decay=0.1),
    "momentum": lambda p: torch.optim.SGD(p, LR, momentum=0.9, weight_decay=0.1),
    "nesterov": lambda p: torch.optim.SGD(p, LR, momentum=0.9, nesterov=True, weight_decay=0.1),
    "adagrad": lambda p: torch.optim.Adagrad(p, LR, eps=1e-10, weight_decay=0.1),
}


def mix64(x: int) -> int:
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9 & MASK
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB & MASK
    return x ^ (x >> 31)


def centred(seed: int) -> torch.Tensor:
    """The tests' `uniform(SIZE, seed)`, less one half."""
    counter = mix64(seed + 1)
    return torch.tensor([(mix64((counter + i + 1) & MASK) >> 40) / 2**24 - 0.5 for i in range(SIZE)])


def train(factory: Factory) -> tuple[int, list[float]]:
    weight = (centred(0) / 8).requires_grad_()
    optimizer = factory([weight])
    clipped = 0
    for step in range(1, STEPS + 1):
        weight.grad = (centred(step + 1) + centred(1) / 2) * (1 if step % 3 == 0 else 0.25)
        clipped += int(torch.nn.utils.clip_grad_norm_([weight], CLIP) > CLIP)
        optimizer.step()
    return clipped, weight.tolist()


def main() -> None:
    print(f"# PyTorch {torch.__version__}: optimizer, clipped steps, final weights")
    for name, factory in OPTIMIZERS.items():
        clipped, weights = train(factory)
        print(name, clipped, *(f"{value:.9g}" for value in weights))


if __name__ == "__main__":
    main()
