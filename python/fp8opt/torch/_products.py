"""Lends PyTorch's matrix products to the library, as the C++ `MatrixProducts`."""

import functools
import platform
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from ._live_state import view_of

Operand = tuple[int, tuple[int, ...], tuple[int, ...]]  # an address, a shape and strides


def has_bf16_products(device: torch.device) -> bool:
    """PyTorch also emulates them, which is slower than fp32."""
    if device.type == "cuda":
        return torch.version.hip is None and torch.cuda.get_device_capability(device)[0] >= 8
    mkldnn: Any = torch.backends.mkldnn
    if not (mkldnn.is_available() and mkldnn.enabled and torch.ops.mkldnn._is_mkldnn_bf16_supported()):
        return False
    return platform.machine() != "x86_64" or torch.cpu._is_avx512_bf16_supported()


def require_fp32(matmul: Any, restore: ExitStack) -> None:
    """`matmul` holds a backend's settings, which may let fp32 products round their operands."""
    if not hasattr(matmul, "fp32_precision"):  # before PyTorch 2.9
        restore.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision("highest")
    elif (before := matmul.fp32_precision) not in ("none", "ieee"):
        matmul.fp32_precision = "none"
        is_inherited = matmul.fp32_precision == before
        restore.callback(setattr, matmul, "fp32_precision", "none" if is_inherited else before)
        matmul.fp32_precision = "ieee"


class Products:
    """The library keeps it and the calls that it prepares, so neither may refer to the library."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.prefers_bf16 = has_bf16_products(device)

    def prepare(
        self,
        in_bf16: bool,
        alpha: float,
        left: Operand,
        right: Operand,
        beta: float,
        addend: Operand,
        result: Operand,
    ) -> Callable[[], object]:
        """Autocast leaves a call with `out` alone, and one with a beta of 0 does not read its addend."""
        dtype = torch.bfloat16 if in_bf16 else torch.float32
        with torch.inference_mode(False):
            *operands, out = (self._view(operand, dtype) for operand in (addend, left, right, result))
        if beta == 0:
            operands[0] = out
        multiply = torch.addmm if out.dim() == 2 else torch.baddbmm
        return functools.partial(multiply, *operands, beta=beta, alpha=alpha, out=out)

    @contextmanager
    def in_full_precision(self) -> Iterator[None]:
        """Whatever the program has chosen for its own products, such as TF32."""
        with ExitStack() as restore:
            if self._device.type == "cpu":
                require_fp32(getattr(torch.backends.mkldnn, "matmul", None), restore)
            else:
                matmul = torch.backends.cuda.matmul
                require_fp32(matmul, restore)
                if matmul.allow_bf16_reduced_precision_reduction:
                    restore.callback(setattr, matmul, "allow_bf16_reduced_precision_reduction", True)
                    matmul.allow_bf16_reduced_precision_reduction = False
            yield

    def _view(self, operand: Operand, dtype: torch.dtype) -> Tensor:
        address, shape, strides = operand
        if shape[0] == 1:
            shape, strides = shape[1:], strides[1:]
        span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        memory = view_of((address, span * dtype.itemsize), self._device, self)
        return memory.view(dtype).as_strided(shape, strides)
