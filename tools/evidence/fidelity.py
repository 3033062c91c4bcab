#!/usr/bin/env python3
"""Feeds hard streams of gradients to compressed optimizers, and prints their errors against fp32 AdamW.

The error is that of the total displacement, relative to it, in the L2 norm. The first table has the rivals,
and the second unusual settings. Exits with 1 if a state is outside its bound in the first. Needs PyTorch,
torchao and bitsandbytes.
"""

import argparse
import ctypes
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
from bitsandbytes.optim import AdamW8bit as BitsAndBytesAdamW
from fp8opt_ctypes import FP8Optimizer, call, library
from storages import adamw_through, flash_optim, ms_amp
from stream_errors import Method, Table, print_table, with_torch
from streams import STEPS, Settings, Stream, all_streams, unusual_settings
from torch import Tensor
from torchao.optim import AdamW4bit, AdamW8bit

KEEP_SETTINGS = (ctypes.c_int32 * 12)(0, 1)  # a fp8opt_load_options


def with_fp8opt(state: str, fp8_weight: bool, start: Tensor, gradients: Tensor, stream: Stream) -> Tensor:
    weight = start.bfloat16().requires_grad_()
    weight.grad_dtype = torch.float32

    def optimizer_for(settings: Settings) -> FP8Optimizer:
        section = {"type": "AdamW", "params": {"lr": stream.lr, "weight_decay": 0, **vars(settings)}}
        config = {"optimizer": section, "gradient_clipping": 0, "fp8opt": {"state": state}}
        return FP8Optimizer([("w", weight)], config, in_fp8=["w"] if fp8_weight else [])

    optimizer = optimizer_for(stream.settings)
    for step, (gradient, lr) in enumerate(stream.with_rates(gradients)):
        if stream.later and step == STEPS // 2:
            with tempfile.TemporaryDirectory() as directory:
                optimizer.save(Path(directory, "half"))
                optimizer = optimizer_for(stream.later)
                call("load", optimizer.handle, bytes(Path(directory, "half")), KEEP_SETTINGS, None)
        call("set_lr", optimizer.handle, None, ctypes.c_double(lr))
        weight.grad = gradient
        optimizer.step()
    return optimizer.master("w")


def states(names: tuple[str, ...], weights: str) -> dict[str, Method]:
    return {f"`{name}`, {weights}": partial(with_fp8opt, name, weights == "E4M3") for name in names}


BESIDE_RIVALS: dict[str, Method] = {
    **states(("fp32", "compact", "fp8", "lean", "minimal"), "bf16"),
    **states(("compact", "fp8", "lean", "minimal"), "E4M3"),
    "FlashOptim's storage": partial(adamw_through, flash_optim),
    "torchao, 8 bits": partial(with_torch, AdamW8bit),
    "torchao, 4 bits": partial(with_torch, AdamW4bit),
    "bitsandbytes": partial(with_torch, BitsAndBytesAdamW),
    "MS-AMP's storage": partial(adamw_through, ms_amp),
}


def is_within_bounds(table: Table) -> bool:
    """The masters lack the resolution for the streams that are left out."""
    usual, but_gains = {"dense", "dense, lr 1e-5", "wide", "sparse"}, set(table) - {"gains"}
    bounds = [
        ("`fp8`, E4M3", 0.10, usual),
        ("`lean`, E4M3", 0.12, usual),
        ("`compact`, bf16", 0.05, but_gains),
        ("`compact`, E4M3", 0.05, but_gains - {"dense, lr 1e-6"}),
    ]
    return all(table[stream][method] <= bound for method, bound, streams in bounds for stream in streams)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, required=True, help="for the recorded gradients")
    args = parser.parse_args()
    torch.set_num_threads(1)
    library.fp8opt_log_to(None, None)
    torch.compiler.set_stance("force_eager")  # torchao would compile its step for each stream

    table = print_table(all_streams(args.text), BESIDE_RIVALS)
    print_table(unusual_settings(), states(("fp32", "compact", "fp8", "lean", "minimal"), "bf16"))
    return 0 if is_within_bounds(table) else 1


if __name__ == "__main__":
    sys.exit(main())
