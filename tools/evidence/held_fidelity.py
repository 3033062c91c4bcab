#!/usr/bin/env python3
"""Prints what holding gradients adds to the compact state's error: on each stream, and with micro-batches.

The error is that of fidelity.py. Needs PyTorch.
"""

import argparse
import ctypes
from collections.abc import Iterable
from functools import partial
from pathlib import Path

import torch
from fp8opt_ctypes import FP8Optimizer, call, library
from stream_errors import Method, print_table
from streams import Stream, all_streams, dense
from torch import Tensor

FORMATS = {"E4M3": "e4m3", "FP16": "f16", "bf16": "bf16"}


def micro_batches_of(gradient: Tensor, count: int) -> Iterable[Tensor]:
    """They add up to the gradient, and each is mostly noise, as the gradient itself is."""
    if count == 1:
        return [gradient]
    noise = torch.randn(count, *gradient.shape) * (gradient.std() / count**0.5)
    return (gradient / count + noise - noise.mean(0)).unbind()


def with_gradients(held: str | None, count: int, start: Tensor, gradients: Tensor, stream: Stream) -> Tensor:
    """Unless they are held, the loop adds the micro-batches into a bf16 gradient, as PyTorch does."""
    weight = start.bfloat16().requires_grad_()
    weight.grad_dtype = torch.float32
    own = {"state": "compact", **({"gradients": "held", "held_dtype": held} if held else {})}
    section = {"type": "AdamW", "params": {"lr": stream.lr, "weight_decay": 0, **vars(stream.settings)}}
    optimizer = FP8Optimizer([("w", weight)], {"optimizer": section, "gradient_clipping": 0, "fp8opt": own})
    for gradient, lr in stream.with_rates(gradients):
        call("set_lr", optimizer.handle, None, ctypes.c_double(lr))
        total = torch.zeros_like(weight)
        for part in micro_batches_of(gradient, count):
            if held:
                optimizer.take_grad("w", part)
            else:
                total += part.bfloat16()
        weight.grad = total.float()
        optimizer.step()
    return optimizer.master("w")


def methods(count: int) -> dict[str, Method]:
    held = {f"held in {name}": partial(with_gradients, dtype, count) for name, dtype in FORMATS.items()}
    return {"borrowed bf16": partial(with_gradients, None, count), **held}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, required=True, help="for the recorded gradients")
    args = parser.parse_args()
    torch.set_num_threads(1)
    library.fp8opt_log_to(None, None)

    print_table(all_streams(args.text), methods(1))
    for count in 2, 4, 8, 16, 64, 256:
        print_table([Stream(f"dense, in {count} micro-batches", dense)], methods(count))


if __name__ == "__main__":
    main()
