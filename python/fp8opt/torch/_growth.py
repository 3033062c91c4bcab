"""Extends the saved state of a parameter that has gained rows, as an embedding does with its vocabulary."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from .. import _native
from ._entries import AVERAGE, MASTER, NUMBERS, SCALES, Entry

NO_REMAINDER = 0x80  # the upper byte of one, as docs/checkpoint-format.md has them


def fewer_rows(entry: object, shape: tuple[int, ...]) -> tuple[int, ...] | None:
    """The shape for which it was saved, if that is this one with fewer rows."""
    if not isinstance(entry, dict) or not shape:
        return None
    for key, value in entry.items():
        if isinstance(value, Tensor) and key not in NUMBERS and not str(key).endswith(SCALES):
            saved = tuple(value.shape[:-1] if ":" in str(key) else value.shape)
            is_shorter = len(saved) == len(shape) and saved[0] < shape[0] and saved[1:] == shape[1:]
            return saved if is_shorter else None
    return None


def whole(tensor: Tensor) -> Tensor:
    """The rows of each rank move when there are more, so all ranks gather them together."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def grown(entry: Mapping[str, Any], parameter: Tensor) -> Entry:
    """For an entry that has passed `check`. A code of zero stands for the least that its block can hold."""
    blocks = -(-math.prod(parameter.shape) // _native.block)
    result = dict(entry)
    for key, value in entry.items():
        if key in NUMBERS:
            continue
        old = whole(value)
        if key == AVERAGE:
            new = whole(parameter.detach())[len(old) :].to(old)
        else:
            length = blocks if key.endswith(SCALES) and old.dim() == 1 else len(parameter)
            new = old.new_zeros(length - len(old), *old.shape[1:])
            if key.startswith(MASTER):
                new[..., -1] = NO_REMAINDER
        result[key] = torch.cat([old, new])
    return result
