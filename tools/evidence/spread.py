#!/usr/bin/env python3
"""Prints how far small elements move beside a large one in their block, over what `fp32` state moves them.

The first table is of the moments' rounding, and the second of the masters'. Exits with 1 if, in the first,
the elements of one spread together move more than 1.25 times as far. `compact` is allowed the jitter of its
payback besides, which is under one step of Adam. Needs PyTorch.
"""

import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from fp8opt_ctypes import FP8Optimizer, library
from torch import Tensor

STEPS, WINDOW, BOUND, LR = 4000, 500, 1.25, 1e-3
SPREADS = torch.logspace(0, -8, 25)
SHAPE = (len(SPREADS), 4, 128)  # the first element of each block is the large one
STATES = ("compact", "fp8", "lean")  # `minimal` has the moments of `lean`

Stream = Callable[[Tensor, int], Tensor]  # from noise and the step

ADAMW = "AdamW, beta2 0.999"
OPTIMIZERS: dict[str, tuple[str, dict[str, Any]]] = {
    "AdamW, beta2 0.95": ("AdamW", {"betas": [0.9, 0.95]}),
    ADAMW: ("AdamW", {"betas": [0.9, 0.999]}),
    "AdamW, beta2 0.9999": ("AdamW", {"betas": [0.9, 0.9999]}),
    "AdamW, beta1 0.99": ("AdamW", {"betas": [0.99, 0.999]}),
    "SGD, momentum 0.9": ("SGD", {"momentum": 0.9}),
    "SGD, Nesterov 0.99": ("SGD", {"momentum": 0.99, "nesterov": True}),
    "Lion": ("Lion", {"betas": [0.9, 0.99]}),
    "Adagrad": ("Adagrad", {}),
}


def sized(values: Tensor, large: float = 1) -> Tensor:
    gradient = values * SPREADS[:, None, None]
    gradient[..., 0] = values[..., 0] * large
    return gradient


STREAMS: dict[str, Stream] = {
    "constant": lambda noise, step: sized(torch.ones(SHAPE)),
    "noisy": lambda noise, step: sized(noise),
    "sparse": lambda noise, step: sized(noise * (noise.abs() > 2.3)),
    "decaying": lambda noise, step: sized(0.2 + noise) * 1e-4 ** (step / STEPS),
    "swinging": lambda noise, step: sized(0.2 + noise, large=1e-4 if step // 700 % 2 else 1),
}


def optimizer_for(name: str, state: str, weight: Tensor, in_fp8: bool = False) -> FP8Optimizer:
    kind, settings = OPTIMIZERS[name]
    config = {
        "optimizer": {"type": kind, "params": {"lr": LR, "weight_decay": 0, **settings}},
        "gradient_clipping": 0,
        "fp8opt": {"state": state},
    }
    return FP8Optimizer([("w", weight)], config, in_fp8=["w"] if in_fp8 else [])


def distance(moved: Tensor) -> Tensor:
    """The root mean square of the small elements of each spread."""
    return moved[..., 1:].double().square().mean((1, 2)).sqrt()


class Steps:
    """Adds up the steps of an fp32 weight that is put back to zero, so that only the moments are rounded."""

    def __init__(self, name: str, state: str) -> None:
        self.weight = torch.zeros(SHAPE, requires_grad=True)
        self.optimizer = optimizer_for(name, state, self.weight)
        self.moved = torch.zeros(SHAPE, dtype=torch.float64)
        self.path = torch.zeros(SHAPE, dtype=torch.float64)

    def take(self, gradient: Tensor) -> None:
        self.weight.grad = gradient
        self.optimizer.step()
        self.moved += self.weight.data
        self.path += self.weight.data.abs()
        self.weight.data.zero_()


def windows(name: str, stream: Stream, steps: int = STEPS) -> Iterator[Tensor]:
    """For each state the worst spread's ratio, the share of elements whose own path is too long, and by how
    many times the rate the worst spread passes the bound.
    """
    torch.manual_seed(0)
    exact, *runs = every = [Steps(name, state) for state in ("fp32", *STATES)]
    for step in range(steps):
        gradient = stream(torch.randn(SHAPE), step)
        for run in every:
            run.take(gradient)
        if (step + 1) % WINDOW == 0:
            ratios = [(distance(run.moved) / distance(exact.moved)).max() for run in runs]
            shares = [(run.path > BOUND * exact.path).double().mean() for run in runs]
            excesses = [(distance(run.moved) - BOUND * distance(exact.moved)).max() / LR for run in runs]
            yield torch.stack(ratios + shares + excesses)
            for run in every:
                run.moved.zero_()
                run.path.zero_()


def print_row(label: str, figures: Iterable[Tensor]) -> bool:
    """Returns whether all states are within the bound."""
    ratios, shares, (jitter, *excesses) = torch.stack(list(figures)).amax(0).view(3, -1).tolist()
    cells = [f"{ratio:.2f}" for ratio in ratios] + [f"{share:.1%}" for share in shares]
    print(f"| {label} |", " | ".join(cells), "|", f"{jitter:.1g}" if jitter > 0 else "none", "|", flush=True)
    return bool(jitter < 1 and max(excesses) <= 0)


def print_moments() -> bool:
    columns = [f"`{state}`{measure}" for measure in ("", ", elements over 1.25") for state in STATES]
    columns.append("`compact`, steps past 1.25")
    print("| Optimizer |", " | ".join(columns), "|\n|---|" + "--:|" * len(columns))
    are_within = [
        print_row(name, (window for stream in STREAMS.values() for window in windows(name, stream)))
        for name in OPTIMIZERS
    ]
    after_a_fall = windows(
        ADAMW, lambda noise, step: sized(noise) * (1 if step < WINDOW else 0.01), 3 * STEPS
    )
    print_row(f"{ADAMW}, after a fall", after_a_fall)
    return all(are_within)


def master_distance(name: str, state: str, dtype: torch.dtype) -> Tensor:
    torch.manual_seed(0)
    in_fp8 = dtype == torch.float8_e4m3fn
    weight = (0.02 * torch.randn(SHAPE)).to(torch.bfloat16 if in_fp8 else dtype).requires_grad_()
    weight.grad_dtype = torch.float32
    optimizer = optimizer_for(name, state, weight, in_fp8)
    start = optimizer.master("w")
    for _ in range(1000):
        weight.grad = sized(0.2 + torch.randn(SHAPE))
        optimizer.step()
    return distance(optimizer.master("w") - start)


def print_masters() -> None:
    """The longest distance in fp32 that a state makes more than 1.25 times as long."""
    names = (ADAMW, "SGD, momentum 0.9")
    print("\n| State and weights |", " | ".join(names), "|\n|---|" + "--:|" * len(names))
    for label, dtype in (("bf16", torch.bfloat16), ("FP16", torch.float16), ("E4M3", torch.float8_e4m3fn)):
        exact = {name: master_distance(name, "fp32", dtype) for name in names}
        for state in ("compact", "fp8", "lean", "minimal"):
            too_far = [
                exact[name][master_distance(name, state, dtype) > BOUND * exact[name]] for name in names
            ]
            cells = [f"{float(each.max()):.0e}" if len(each) else "none" for each in too_far]
            print(f"| `{state}`, {label} |", " | ".join(cells), "|", flush=True)


def main() -> int:
    torch.set_num_threads(1)
    library.fp8opt_log_to(None, None)
    within_bound = print_moments()
    print_masters()
    return 0 if within_bound else 1


if __name__ == "__main__":
    sys.exit(main())
