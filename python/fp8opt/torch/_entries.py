"""One parameter's state as a dictionary of tensors: an *entry* of `optimizer.state` or of a state dict.

A moment in floating point has PyTorch's key, such as `exp_avg`. A compressed array has the key
`ROLE:STORAGE`, and is bytes with the parameter's shape and one more dimension. `ROLE:STORAGE:scales` has a
byte for each block of the whole tensor, or else one for each element, which can be cut with the parameter.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _native
from .._native import ArgumentError
from ._layout import Layout, local_of

Entry = dict[str, Any]

MASTER = "master"
AVERAGE = "weight_average"
SCALES = ":scales"
NUMBERS = {
    "step": torch.int64,
    "root_offset": torch.float32,
    "feedback_lr": torch.float32,
    "mean_grad_norm": torch.float32,
}
DIRECTIONS, ROOTS = "direction_5", "root_11"

# By storage: the bytes for each element, and the type of weight that a master's remainders extend.
CODES = _native.moment_bytes
REMAINDERS = {storage: count for storage, (count, _) in _native.remainders.items()}
EXTENDED = {storage: weight_type for storage, (_, weight_type) in _native.remainders.items()}


def key_of(role: str, storage: str) -> str:
    return f"{role}:{storage}" if storage else role


def storages_in(entry: Mapping[str, Any]) -> dict[str, str]:
    """By role. That of floats is empty."""
    parts = (key.split(":") for key in entry if key not in NUMBERS)
    return {role: rest[0] if rest else "" for role, *rest in parts}


def expected_shapes(storages: Mapping[str, str], shape: tuple[int, ...]) -> dict[str, list[tuple[int, ...]]]:
    shapes: dict[str, list[tuple[int, ...]]] = {}
    for role, storage in storages.items():
        key = key_of(role, storage)
        width = (REMAINDERS if role == MASTER else CODES).get(storage)
        if not storage and role != MASTER:
            shapes[key] = [shape]
        elif width:
            shapes[key] = [(*shape, width)]
        if role != MASTER and width is not None:
            shapes[key + SCALES] = [(-(-math.prod(shape) // _native.block),), (*shape, 1)]
    return shapes


def check(entry: object, roles: Sequence[str], shape: tuple[int, ...], name: str) -> None:
    """Raises ArgumentError unless it is the state of a parameter with this whole shape."""
    what = f"the state of {name}"
    if not isinstance(entry, dict) or not all(isinstance(key, str) for key in entry):
        raise ArgumentError(f"{what} is not a dictionary with strings for keys")
    storages = storages_in(entry)
    known = {role: storage for role, storage in storages.items() if role in (MASTER, *roles)}
    shapes = expected_shapes({**known, AVERAGE: ""} if AVERAGE in entry else known, shape)
    if unknown := sorted(entry.keys() - shapes.keys() - NUMBERS.keys()):
        role = unknown[0].split(":")[0]
        is_double = role in roles and storages[role] in ("", *CODES)
        why = "beside another form of the same moment" if is_double else "which this optimizer does not have"
        raise ArgumentError(f"{what} holds {', '.join(unknown)}, {why}")
    slots = [storages.get(role) for role in roles]
    is_packed = DIRECTIONS in slots or ROOTS in slots
    wanted = [
        *shapes,
        *["root_offset"] * is_packed,
        *(role for role in roles if role not in storages and any(s is not None for s in slots)),
    ]
    if missing := [key for key in wanted if key not in entry]:
        raise ArgumentError(f"{what} lacks {', '.join(missing)}")
    if is_packed and slots != [DIRECTIONS, ROOTS]:
        raise ArgumentError(
            f"{what} has only half of a pair of packed moments; the compact state needs both "
            f"{DIRECTIONS} and {ROOTS}"
        )
    for key, value in entry.items():
        if key in NUMBERS:
            is_number = isinstance(value, int | float) or (isinstance(value, Tensor) and value.numel() == 1)
            if not is_number or not 0 <= float(value) < 2**52:
                raise ArgumentError(
                    f"in {what}, {key} is {value!r}, but must be a number that is not negative"
                )
        elif not isinstance(value, Tensor) or tuple(value.shape) not in shapes[key]:
            found = tuple(value.shape) if isinstance(value, Tensor) else type(value).__name__
            raise ArgumentError(f"in {what}, {key} is {found}, but the parameter calls for {shapes[key][0]}")
        elif not (value.dtype is torch.uint8 if ":" in key else value.is_floating_point()):
            raise ArgumentError(
                f"in {what}, {key} is {value.dtype}; something has converted it since it was saved"
            )


def for_each_element(scales: Tensor, count: int) -> Tensor:
    return scales.repeat_interleave(_native.block)[:count, None]


def portable(entry: Mapping[str, Any], layout: Layout) -> Entry:
    """A live entry has a scale for each block of its own run, which only a plain layout can save as it is."""
    if layout.is_plain:
        return dict(entry)
    return {
        key: layout.shaped(for_each_element(value, layout.size))
        if key.endswith(SCALES) and value.dim() == 1
        else value
        for key, value in entry.items()
    }


class Saved:
    """Reads a range of a parameter's run from an entry that has passed `check`."""

    def __init__(self, entry: Mapping[str, Any], layout: Layout, owned: slice, name: str) -> None:
        self.entry = entry
        self.storages = storages_in(entry)
        self._layout = layout
        self._owned = owned
        if not all(layout.takes(value) for value in entry.values()):
            raise ArgumentError(f"the state of {name} is sharded in another way than the parameter")

    def run(self, key: str) -> Tensor:
        return self._layout.flat(self.entry[key])[self._owned]

    def element_scales(self, key: str) -> Tensor:
        scales, whole_shape = self.entry[key], self._layout.whole_shape
        if scales.dim() == 1:
            scales = for_each_element(scales, math.prod(whole_shape)).view(*whole_shape, 1)
        return self._layout.flat(scales)[self._owned]

    def block_scales(self, key: str) -> Tensor | None:
        """None if the blocks were cut at other places."""
        scales = self.entry[key]
        if scales.dim() == 1 and self._layout.is_plain:
            return scales[self._owned.start // _native.block : -(-self._owned.stop // _native.block)]
        each = self.element_scales(key)
        firsts = each[:: _native.block, 0]
        return firsts if torch.equal(for_each_element(firsts, len(each)), each) else None

    def slot(self, role: str) -> Tensor:
        """As floats on the CPU, like `master`."""
        storage = self.storages[role]
        if not storage:
            return self.run(role).to("cpu", torch.float32).contiguous()
        if storage not in (DIRECTIONS, ROOTS):
            key = key_of(role, storage)
            return decode(storage, self.run(key), scales=self.element_scales(key + SCALES))
        keys = {kept: key_of(of, kept) for of, kept in self.storages.items()}
        return decode(
            storage,
            self.run(keys[DIRECTIONS]),
            scales=self.element_scales(keys[DIRECTIONS] + SCALES),
            root_scales=self.element_scales(keys[ROOTS] + SCALES),
            root_offset=float(self.entry["root_offset"]),
        )

    def master(self, parameter: Tensor) -> Tensor:
        storage = self.storages[MASTER]
        weights = self._layout.in_memory_order(local_of(parameter).detach()).reshape(-1, 1)[self._owned]
        return decode(storage, weights.view(torch.uint8), remainders=self.run(key_of(MASTER, storage)))


def decode(storage: str, codes: Tensor, root_offset: float = 0, **parts: Tensor) -> Tensor:
    nothing = torch.empty(0, dtype=torch.uint8)
    others = (parts.get(part, nothing) for part in ("remainders", "scales", "root_scales"))
    codes_, remainders, scales, root_scales = (part.cpu().reshape(-1) for part in (codes, *others))
    values = torch.empty(len(codes), dtype=torch.float32, device="cpu")
    _native.decode(storage, codes_, remainders, scales, root_scales, root_offset, values)
    return values
