"""How far an optimizer strays from fp32 AdamW on a stream of gradients."""

from collections.abc import Callable

import torch
from storages import nearest
from streams import COLUMNS, ROWS, STEPS, Start, Stream
from torch import Tensor

Method = Callable[[Tensor, Tensor, Stream], Tensor]
Table = dict[str, dict[str, float]]  # by stream, then by method


def with_torch(kind: type[torch.optim.Optimizer], start: Tensor, gradients: Tensor, stream: Stream) -> Tensor:
    weight = start.clone().requires_grad_()
    optimizer = kind([weight], lr=stream.lr, weight_decay=0, **vars(stream.settings))  # type: ignore[call-arg]
    group = optimizer.param_groups[0]
    for step, (gradient, lr) in enumerate(stream.with_rates(gradients)):
        if stream.later and step == STEPS // 2:
            group.update(vars(stream.later))
        group["lr"] = torch.tensor(lr) if isinstance(group["lr"], Tensor) else lr  # torchao keeps a tensor
        weight.grad = gradient.clone()
        optimizer.step()
    return weight.detach()


def errors_on(stream: Stream, methods: dict[str, Method]) -> dict[str, float]:
    torch.manual_seed(0)
    gradients = stream.gradients()
    # Exact in every format.
    start = nearest(0.02 * torch.randn(ROWS, COLUMNS), torch.float8_e4m3fn, headroom=2)
    if stream.start is not Start.GAUSSIAN:
        start = torch.ones(ROWS, COLUMNS)
    if stream.start is Start.VECTOR_OF_ONES:
        start, gradients = start.flatten(), gradients.flatten(1)
    expected = with_torch(torch.optim.AdamW, start, gradients, stream)
    return {
        name: float((method(start, gradients, stream) - expected).norm() / (expected - start).norm())
        for name, method in methods.items()
    }


def print_table(streams: list[Stream], methods: dict[str, Method]) -> Table:
    print("\n| Stream |", " | ".join(methods), "|\n|---|" + "--:|" * len(methods))
    table = {}
    for stream in streams:
        table[stream.name] = errors = errors_on(stream, methods)
        print(f"| {stream.name} |", " | ".join(f"{error:.2g}" for error in errors.values()), "|", flush=True)
    return table
