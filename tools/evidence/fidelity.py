#!/usr/bin/env python3
"""Feeds hard streams of gradients to compressed optimizers, and prints their errors against fp32 AdamW.

The error is that of the total displacement, relative to it, in the L2 norm. Exits with 1 if `fp8` or `lean`
is outside its bound on one of the first four streams. Needs PyTorch, torchao, bitsandbytes and matplotlib.
"""

import argparse
import ctypes
import math
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from bitsandbytes.optim import AdamW8bit as BitsAndBytesAdamW
from charts import figure
from streams import COLUMNS, ROWS, Stream, all_streams
from torch import Tensor
from torchao.optim import AdamW8bit as TorchaoAdamW

sys.path.append(str(Path(__file__).resolve().parents[2] / "examples/python"))
from fp8opt_ctypes import FP8Optimizer, call, library  # noqa: E402

BETA1, EPS = 0.9, 1e-8
BOUNDS = {"`fp8`": 0.10, "`lean`": 0.12}

Method = Callable[[Tensor, Tensor, Stream], Tensor]


def with_torch(kind: type[torch.optim.Optimizer], start: Tensor, gradients: Tensor, stream: Stream) -> Tensor:
    weight = start.clone().requires_grad_()
    settings = {"lr": stream.lr, "betas": (BETA1, stream.beta2), "eps": EPS, "weight_decay": 0}
    optimizer = kind([weight], **settings)  # type: ignore[arg-type]
    for gradient, lr in stream.with_rates(gradients):
        group = optimizer.param_groups[0]
        group["lr"] = torch.tensor(lr) if isinstance(group["lr"], Tensor) else lr  # torchao keeps a tensor
        weight.grad = gradient.clone()
        optimizer.step()
    return weight.detach()


def with_fp8opt(state: str, fp8_weight: bool, start: Tensor, gradients: Tensor, stream: Stream) -> Tensor:
    weight = start.bfloat16().requires_grad_()
    weight.grad_dtype = torch.float32
    settings = {"lr": stream.lr, "betas": [BETA1, stream.beta2], "eps": EPS, "weight_decay": 0}
    config = {
        "optimizer": {"type": "AdamW", "params": settings},
        "gradient_clipping": 0,
        "fp8opt": {"state": state},
    }
    optimizer = FP8Optimizer([("w", weight)], config, in_fp8=["w"] if fp8_weight else [])
    for gradient, lr in stream.with_rates(gradients):
        call("set_lr", optimizer.handle, None, ctypes.c_double(lr))
        weight.grad = gradient
        optimizer.step()
    return optimizer.master("w")


def nearest(values: Tensor, dtype: torch.dtype, headroom: float = 1) -> Tensor:
    """With one power-of-two scale for the tensor."""
    amax = float(values.abs().max()) * headroom
    scale = 2.0 ** math.floor(math.log2(torch.finfo(dtype).max / amax)) if amax > 0 else 1
    return (values * scale).to(dtype).float() / scale


def ms_amp_storage(start: Tensor, gradients: Tensor, stream: Stream) -> Tensor:
    weight, m, v = start, torch.zeros_like(start), torch.zeros_like(start)
    for t, (gradient, lr) in enumerate(stream.with_rates(gradients), 1):
        m = BETA1 * m + (1 - BETA1) * gradient
        v = stream.beta2 * v + (1 - stream.beta2) * gradient.square()
        weight = weight - lr * m / (1 - BETA1**t) / ((v / (1 - stream.beta2**t)).sqrt() + EPS)
        weight, m, v = (
            nearest(weight, torch.float16),
            nearest(m, torch.float8_e4m3fn),
            nearest(v, torch.float16),
        )
    return weight


METHODS: dict[str, Method] = {
    **{f"`{state}`": partial(with_fp8opt, state, True) for state in ("fp32", "fp8", "lean", "minimal")},
    "`minimal`, bf16": partial(with_fp8opt, "minimal", False),
    "torchao": partial(with_torch, TorchaoAdamW),
    "bitsandbytes": partial(with_torch, BitsAndBytesAdamW),
    "MS-AMP's storage": ms_amp_storage,
}


def errors_on(stream: Stream) -> dict[str, float]:
    torch.manual_seed(0)
    gradients = stream.gradients()
    start = nearest(
        0.02 * torch.randn(ROWS, COLUMNS), torch.float8_e4m3fn, headroom=2
    )  # exact in every format
    if stream.gains:
        start, gradients = torch.ones(ROWS * COLUMNS), gradients.flatten(1)
    expected = with_torch(torch.optim.AdamW, start, gradients, stream)
    return {
        name: float((method(start, gradients, stream) - expected).norm() / (expected - start).norm())
        for name, method in METHODS.items()
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, required=True, help="for the recorded gradients")
    parser.add_argument("--plot", type=Path, help="an SVG file to write")
    args = parser.parse_args()
    torch.set_num_threads(1)
    library.fp8opt_log_to(None, None)
    torch.compiler.set_stance("force_eager")  # torchao would compile its step for each stream

    table = {stream.name: errors_on(stream) for stream in all_streams(args.text)}
    print("| Stream |", " | ".join(METHODS), "|\n|---|" + "--:|" * len(METHODS))
    for name, errors in table.items():
        print(f"| {name} |", " | ".join(f"{error:.3g}" for error in errors.values()), "|")
    if args.plot:
        with figure(args.plot, "Error against fp32 AdamW", "relative error", 3.5) as axes:
            for method in list(METHODS)[1:]:
                style = "o-" if method.startswith("`") else "x:"
                axes.semilogy(
                    list(table), [row[method] for row in table.values()], style, label=method.replace("`", "")
                )
            axes.tick_params("x", rotation=45)
    first_four = list(table.values())[:4]
    return 0 if all(row[method] <= bound for row in first_four for method, bound in BOUNDS.items()) else 1


if __name__ == "__main__":
    sys.exit(main())
