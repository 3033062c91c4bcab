"""FP8Optimizer over PyTorch's CPU tensors, through ctypes and fp8opt/c.h, for figures that need FP8 weights.

FP8OPT_LIBRARY names libfp8opt.so; the default is the one in this checkout's build folder.
"""

import ctypes as c
import json
import os
import weakref
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

DTYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2, torch.float8_e4m3fn: 3}
RESERVED = ("reserved", c.c_int64 * 4)


class View(c.Structure):
    _fields_ = [
        ("data", c.c_void_p),
        ("dtype", c.c_int32),
        ("scaling", c.c_int32),
        ("scale_inv", c.c_void_p),
        ("block_scales", c.c_void_p),
        ("reserved", c.c_int64 * 2),
    ]


class Parameter(c.Structure):
    _fields_ = [
        ("name", c.c_char_p),
        ("shape", c.POINTER(c.c_int64)),
        ("dimensions", c.c_size_t),
        ("weight", View),
        ("grad", View),
        ("initial", View),
        ("transposed", View),
        ("group", c.c_char_p),
        ("frozen", c.c_int32),
        ("unsaved", c.c_int32),
        ("reserved", c.c_int64 * 8),
    ]


class Options(c.Structure):
    _fields_ = [
        ("config_json", c.c_char_p),
        ("config_path", c.c_char_p),
        ("settings", c.POINTER(c.c_char_p)),
        ("threads", c.c_int32),
        ("use_cuda", c.c_int32),
        ("device", c.c_int32),
        ("stream", c.c_void_p),
        RESERVED,
    ]


library = c.CDLL(os.environ.get("FP8OPT_LIBRARY", str(Path(__file__).parents[2] / "build/lib/libfp8opt.so")))
library.fp8opt_last_error.restype = c.c_char_p


def call(function: str, *arguments: Any) -> None:
    if getattr(library, f"fp8opt_{function}")(*arguments) != 0:
        raise RuntimeError(library.fp8opt_last_error().decode(errors="replace"))


def view_of(name: str, tensor: torch.Tensor | None, scale_inv: torch.Tensor | None = None) -> View:
    if tensor is None:
        return View()
    if tensor.is_sparse or not tensor.is_contiguous() or not tensor.is_cpu or tensor.dtype not in DTYPES:
        raise ValueError(f"{name} must be a contiguous CPU tensor in fp32, fp16, bf16 or E4M3")
    return View(
        tensor.data_ptr(), DTYPES[tensor.dtype], 0, None if scale_inv is None else scale_inv.data_ptr()
    )


class FP8Optimizer:
    """`config` is a DeepSpeed configuration.

    The library keeps the tensors that `in_fp8` names as E4M3, and the model gets their decoded values.
    """

    def __init__(
        self,
        named_parameters: Iterable[tuple[str, torch.Tensor]],
        config: Mapping[str, Any],
        in_fp8: Iterable[str] = (),
    ) -> None:
        self.weights = dict(named_parameters)
        self.borrowed = {name: weight.detach() for name, weight in self.weights.items()}  # keeps their memory
        self.borrows = config.get("fp8opt", {}).get("gradients", "borrowed") == "borrowed"
        self.fp8 = {
            name: (torch.empty(self.weights[name].shape, dtype=torch.float8_e4m3fn), torch.ones(()))
            for name in in_fp8
        }
        described = (Parameter * len(self.weights))(*map(self._describe, self.weights))
        options = Options(config_json=json.dumps(config).encode(), threads=torch.get_num_threads())
        self.handle = c.c_void_p()
        call("create", described, c.c_size_t(len(described)), c.byref(options), c.byref(self.handle))
        weakref.finalize(self, library.fp8opt_destroy, self.handle)
        self._decode_fp8()

    def take_grad(self, name: str, gradient: torch.Tensor) -> None:
        call("take_grad", self.handle, name.encode(), c.byref(view_of(name, gradient)))

    def step(self) -> None:
        for name, weight in self.weights.items():  # autograd may have moved the gradients
            if weight.data_ptr() != self.borrowed[name].data_ptr():
                raise RuntimeError(f"{name} has moved; call to() before making the optimizer")
            if self.borrows:
                call("set_grad", self.handle, name.encode(), c.byref(view_of(name, weight.grad)))
        call("step", self.handle)
        self._decode_fp8()

    def master(self, name: str) -> torch.Tensor:
        values = torch.empty(self.weights[name].shape, dtype=torch.float32)
        call(
            "read",
            self.handle,
            name.encode(),
            None,
            c.c_void_p(values.data_ptr()),
            c.c_size_t(values.numel()),
        )
        return values

    def save(self, path: Path) -> None:
        call("save", self.handle, os.fsencode(path), None)

    def _describe(self, name: str) -> Parameter:
        weight = self.weights[name]
        shape = (c.c_int64 * weight.dim())(*weight.shape)
        described = Parameter(name.encode(), shape, weight.dim(), view_of(name, weight))
        described.frozen = not weight.requires_grad
        if name in self.fp8:
            described.initial = described.weight
            described.weight = view_of(name, *self.fp8[name])
        return described

    def _decode_fp8(self) -> None:
        for name, (codes, scale_inv) in self.fp8.items():
            self.weights[name].detach().copy_(codes).mul_(scale_inv)
