"""A second reader of the format that docs/checkpoint-format.md describes.

`read` gives the master or a slot of a trained tensor, sharded or not, that the loop has not split.
`fp8opt export` does so for any tensor.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

Record = dict[str, Any]
Array = tuple[str, Tensor, Tensor, Tensor]  # the storage, and each element's code, remainder and scale byte

TYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
TYPES |= {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2, "ue5m3": torch.uint8, "i16": torch.int16}
REMAINDER_BYTES = {"split_bf16": 2, "split_f16": 2, "split_bf16_8": 1, "split_f16_8": 1}


def read_index(directory: Path) -> tuple[list[Record], list[Record], list[Record]]:
    name = json.loads(Path(directory, "manifest.json").read_text())["index"]["name"]
    with safe_open(Path(directory, name), "np") as file:
        columns = {path: iter(file.get_tensor(path).tolist()) for path in file.keys()}  # noqa: SIM118

    def value(path: str) -> Any:
        parts = {each[len(path) + 1 :].split("[")[0] for each in columns if each.startswith(path + ".")}
        if parts:
            return {part: value(f"{path}.{part}") for part in parts}
        if any(each.startswith(path + "[]") for each in columns):
            return [value(path + "[]") for _ in range(next(columns[path]))]
        return next(columns[path])

    return value("tensors"), value("cuts"), value("files")


def read_arrays(file: Any, piece: Record, cut: Record) -> Iterator[Array]:
    count, at = cut["end"] - cut["begin"], piece["offset"]

    def take(size: int) -> Tensor:
        nonlocal at
        at += size
        return file.get_slice("data")[at - size : at].clone() if size else torch.empty(0, dtype=torch.uint8)

    for array in cut["arrays"]:
        storage, dtype = bytes(array.get("storage", b"none")).decode(), TYPES[bytes(array["dtype"]).decode()]
        codes = take(0) if storage == "root_11" else take(count * dtype.itemsize).view(dtype)
        remainders = take(count * REMAINDER_BYTES.get(storage, 0))
        scales = take(-(-count // 128) if bytes(array["scaling"]) == b"flat_128" else 0)
        yield storage, codes, remainders, scales.double().repeat_interleave(128)[:count]


def join(storage: str, weights: Tensor, remainders: Tensor) -> Tensor:
    mantissa, bias = (7, 127) if weights.dtype == torch.bfloat16 else (10, 15)
    k, code = 8 * REMAINDER_BYTES[storage], weights.view(torch.int16).long()
    r = (remainders.view(torch.uint16) if k == 16 else remainders).long() - 2 ** (k - 1)
    if weights.dtype == torch.bfloat16:
        r = torch.where(weights == 0, r.clamp(min=0), r)

    def step(code: Tensor) -> Tensor:
        return 2 ** (((code & 0x7FFF) >> mantissa).clamp(min=1).double() - bias - mantissa)

    if storage == "split_f16":
        return weights.double() + r * step(code) / 2**15
    return weights.double() + torch.where(code < 0, -r, r) * step(code - (r < 0).long()) / 2**k


def decode(arrays: list[Array], role: int, root_offset: float) -> Tensor:
    def power(scales: Tensor) -> Tensor:
        return torch.where(scales == 255, torch.nan, 2 ** (scales - 127))

    storage, codes, remainders, scales = arrays[role]
    if storage in REMAINDER_BYTES:
        return join(storage, codes, remainders)
    if storage in ("direction_5", "root_11"):
        words, s = arrays[1][1].long() & 0xFFFF, arrays[2][3]
        root = (1 + (words >> 5 & 63) / 64) * 2 ** (words >> 11).double() * power(s) * (s != 0)
        count = (words & 31 ^ 16) - 16
        return root**2 if storage == "root_11" else count * power(scales) * (root + root_offset).float()
    values = (
        (codes.to(torch.int16) << 7).view(torch.float16) if codes.dtype == torch.uint8 else codes
    ).double()
    return values * power(scales) if len(scales) else values


def read(directory: Path, name: str, role: int) -> Tensor:
    """Role 0 is the master, and the slots follow."""
    tensors, cuts, files = read_index(directory)
    tensor = next(each for each in tensors if bytes(each["name"]).decode() == name)
    values = torch.empty(tensor["shape"])
    for piece in tensor["pieces"]:
        cut = cuts[piece["cut"]]
        with safe_open(Path(directory, bytes(files[piece["file"]]["name"]).decode()), "pt") as file:
            part = decode(list(read_arrays(file, piece, cut)), role, piece.get("root_offset", 0))
        scale_inv = piece.get("scale_inv", 1) if cut["arrays"][role]["has_scale_inv"] else 1
        values.view(-1)[cut["begin"] : cut["end"]] = part * scale_inv
    return values
