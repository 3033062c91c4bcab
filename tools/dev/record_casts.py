#!/usr/bin/env python3
"""Records digests of casts by other implementations, for tests/tensor/.

Elements are rounded by ml_dtypes and en_dtypes, and scales follow Transformer Engine's rules in NumPy.
Every MXFP8 and NVFP4 case that torchao can express is also compared with torchao, and a difference stops
the script.

Usage: pip install ml_dtypes en_dtypes torchao; record_casts.py > tests/data/casts.txt
"""

import sys
import zlib
from dataclasses import dataclass
from typing import Any

import en_dtypes
import ml_dtypes
import numpy as np
import torch
from numpy.typing import NDArray
from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.prototype.mx_formats.mx_tensor import to_mx
from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize, per_tensor_amax_to_scale

Array = NDArray[Any]
F32 = np.float32
FLOAT_MAX = np.finfo(F32).max

# The type, and its largest finite value.
TYPES: dict[str, tuple[Any, float]] = {
    "f16": (np.float16, 65504),
    "bf16": (ml_dtypes.bfloat16, float(ml_dtypes.finfo(ml_dtypes.bfloat16).max)),
    "e4m3": (ml_dtypes.float8_e4m3fn, 448),
    "e5m2": (ml_dtypes.float8_e5m2, 57344),
    "e2m1": (ml_dtypes.float4_e2m1fn, 6),
    "hif8": (en_dtypes.hifloat8, 32768),
}
BLOCKS = {
    "block_1x128": (1, 128),
    "block_128x128": (128, 128),
    "mxfp8": (1, 32),
    "nvfp4_1x16": (1, 16),
    "nvfp4_16x16": (16, 16),
}
RECIPES = [
    *((dtype, scaling) for dtype in ("f16", "e4m3", "e5m2", "hif8") for scaling in ("tensor", "tensor_pow2")),
    *(
        (dtype, scaling)
        for dtype in ("e4m3", "e5m2")
        for scaling in ("block_1x128", "block_128x128", "mxfp8")
    ),
    ("e2m1", "nvfp4_1x16"),
    ("e2m1", "nvfp4_16x16"),
]
# The source's values, rows and columns, and what the cast does to them first.
INPUTS = [
    ("full", 64, 640, "plain"),
    ("short", 130, 290, "plain"),
    ("extreme", 258, 64, "plain"),
    ("tiny", 3, 34, "plain"),
    ("zero", 1, 2, "plain"),
    ("short", 290, 131, "transpose"),
    ("full", 150, 37, "both"),
    ("full", 37, 150, "hadamard"),
]
HADAMARD_SIGNS = np.array([1 if sign == "+" else -1 for sign in "+++-+------+-+--"], F32)


@dataclass
class Quantized:
    elements: Array
    scales: Array  # as stored
    factors: Array  # the block scale of each element
    scale_inv: np.float32


def digest(array: Array) -> int:
    return zlib.crc32(np.ascontiguousarray(array).tobytes())


def mix64(x: Array) -> Array:
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    return x ^ (x >> 31)


def sample(kind: str, rows: int, cols: int) -> Array:
    """The same as sample() in tests/tensor/recorded_test.cpp."""
    index = np.arange(rows * cols, dtype=np.uint64)
    random = mix64(index + 1)
    sign, mantissa, dip = random >> 63, random & 0x7FFFFF, random >> 32 & 7
    exponent = 120 + mix64(index // 32 + 1) % 6 - dip
    if kind == "short":  # many ties
        mantissa &= 0x7C0000
    elif kind == "extreme":  # from subnormal to the largest binade, beside rows of zeros
        row = index // cols
        exponent = np.maximum(np.minimum(row, 254), dip) - dip
        mantissa = np.where(row % 8 == 0, 0x600000, mantissa)
        exponent, mantissa = (np.where(row % 16 == 5, 0, part) for part in (exponent, mantissa))
    elif kind in ("tiny", "zero"):
        exponent *= 0
        mantissa *= kind == "tiny"
    return (sign << 31 | exponent << 23 | mantissa).astype(np.uint32).view(F32).reshape(rows, cols)


def hadamard(values: Array) -> Array:
    """Butterflies in float32, checked against the matrix product."""
    whole = values.shape[1] // 16 * 16
    runs = values[:, :whole].reshape(-1, 16)
    mixed = runs * HADAMARD_SIGNS / 4
    for stride in (1, 2, 4, 8):
        low, high = np.moveaxis(mixed.reshape(-1, 2, stride), 1, 0)
        mixed = np.stack([low + high, low - high], axis=1).reshape(-1, 16)
    matrix = np.array([[(-1) ** (i & j).bit_count() for j in range(16)] for i in range(16)])
    np.testing.assert_allclose(mixed, runs * HADAMARD_SIGNS @ matrix / 4, atol=1e-6)
    return np.hstack([mixed.reshape(-1, whole), values[:, whole:]])


def rounded(values: Array, dtype: str) -> Array:
    kind, largest = TYPES[dtype]
    return np.clip(values, -largest, largest).astype(F32).astype(kind)


def fitted(amax: Array, target: float, power_of_two: bool) -> Array:
    scale = np.where(amax == 0, F32(1), np.minimum(F32(target) / amax, FLOAT_MAX))
    return np.ldexp(F32(0.5), np.frexp(scale)[1]) if power_of_two else scale


def quantize_blocks(values: Array, dtype: str, scaling: str) -> Quantized:
    height, width = BLOCKS[scaling]
    rows, cols = values.shape
    padded = np.pad(np.abs(values), ((0, -rows % height), (0, -cols % width)))
    amax = padded.reshape(-1, height, padded.shape[1] // width, width).max(axis=(1, 3))
    scale_inv = F32(1)
    if scaling == "mxfp8":
        ratio = amax * (1 / F32(TYPES[dtype][1]))
        exponent = np.maximum(np.ceil(np.log2(ratio.astype(np.float64))), -127)
        scales, multipliers = (
            np.exp2(exponent).astype(ml_dtypes.float8_e8m0fnu),
            np.exp2(-exponent).astype(F32),
        )
    elif dtype == "e2m1":
        tensor_scale = F32(fitted(amax.max(), 2688, False))
        scale_inv = 1 / tensor_scale
        scales = rounded(amax * (tensor_scale * (1 / F32(6))), "e4m3")
        multipliers = np.minimum(1 / (scales.astype(F32) * scale_inv), FLOAT_MAX)
    else:
        multipliers = fitted(amax, TYPES[dtype][1], True)
        scales = 1 / multipliers

    def spread(per_block: Array) -> Array:
        return per_block.astype(F32).repeat(height, 0).repeat(width, 1)[:rows, :cols]

    return Quantized(rounded(values * spread(multipliers), dtype), scales, spread(scales), scale_inv)


def quantize(values: Array, dtype: str, scaling: str) -> Quantized:
    if scaling in BLOCKS:
        return quantize_blocks(values, dtype, scaling)
    target = 15 if dtype == "hif8" else TYPES[dtype][1]
    scale = F32(fitted(np.abs(values).max(), target, scaling == "tensor_pow2"))
    return Quantized(rounded(values * scale, dtype), np.zeros(0), np.ones(1, F32), 1 / scale)


def packed(elements: Array, dtype: str) -> Array:
    codes = np.ascontiguousarray(elements).view(np.uint8).ravel()
    return codes[0::2] | codes[1::2] << 4 if dtype == "e2m1" else codes


def compare_with_torchao(values: Array, dtype: str, scaling: str, ours: Quantized) -> None:
    source = torch.from_numpy(values)
    if scaling == "mxfp8":
        kind = torch.float8_e4m3fn if dtype == "e4m3" else torch.float8_e5m2
        scales, codes = to_mx(source, kind, 32, ScaleCalculationMode.RCEIL)
    else:
        scales, codes = nvfp4_quantize(source, 16, per_tensor_amax_to_scale(source.abs().max()))
    np.testing.assert_array_equal(scales.view(torch.uint8).ravel(), ours.scales.view(np.uint8).ravel())
    np.testing.assert_array_equal(codes.view(torch.uint8).ravel(), packed(ours.elements, dtype))
    print(f"torchao agrees on {values.size} elements of {dtype} {scaling}", file=sys.stderr)


def record_recipe(dtype: str, scaling: str) -> None:
    for kind, rows, cols, arrangement in INPUTS:
        values = sample(kind, rows, cols)
        if arrangement in ("transpose", "both"):
            values = np.ascontiguousarray(values.T)
        if arrangement in ("hadamard", "both"):
            values = hadamard(values)
        result = quantize(values, dtype, scaling)
        # torchao takes no ragged rows, and leaves tiny blocks unscaled.
        if scaling in ("mxfp8", "nvfp4_1x16") and kind == "full" and values.shape[1] % 32 == 0:
            compare_with_torchao(values, dtype, scaling, result)
        decoded = result.elements.astype(F32) * result.factors * result.scale_inv
        parts = (packed(result.elements, dtype), result.scales, np.array(result.scale_inv), decoded)
        print("recipe", dtype, scaling, kind, rows, cols, arrangement, *map(digest, parts))


def record_format(dtype: str) -> None:
    """The finite values in order, and the codes of each one, each midpoint, and the floats around it."""
    kind = np.dtype(TYPES[dtype][0])
    codes = np.arange(16 if dtype == "e2m1" else 256**kind.itemsize, dtype=f"u{kind.itemsize}")
    values = codes.view(kind).astype(F32)
    finite = values[np.isfinite(values)]
    grid = np.unique(np.abs(finite))
    middle = ((grid[:-1].astype(np.float64) + grid[1:]) / 2).astype(F32)
    probes = np.stack([grid[:-1], np.nextafter(middle, F32(0)), middle, np.nextafter(middle, FLOAT_MAX)], 1)
    print("format", dtype, digest(finite), digest(np.concatenate([probes, -probes]).astype(kind)))


def main() -> None:
    np.seterr(all="ignore")
    print("# Made by tools/dev/record_casts.py. The last fields are CRC-32 digests.")
    for dtype in TYPES:
        record_format(dtype)
    for dtype, scaling in RECIPES:
        record_recipe(dtype, scaling)


if __name__ == "__main__":
    main()
