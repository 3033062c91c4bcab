"""The library's own state, seen and filled through tensors."""

import operator
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from .. import _native
from ._entries import (
    AVERAGE,
    CODES,
    DIRECTIONS,
    EXTENDED,
    MASTER,
    NUMBERS,
    REMAINDERS,
    SCALES,
    Entry,
    Saved,
    key_of,
)
from ._layout import WEIGHT_TYPES
from ._roster import Member


def view_of(memory: tuple[int, int], device: torch.device, owner: object) -> Tensor:
    """Bytes that the library holds, as a tensor that keeps `owner` alive.

    Offloaded state is mapped for the GPU, so it is seen as the GPU's too, and stays ordered with its streams.
    """
    address, count = memory
    if count == 0:
        return torch.empty(0, dtype=torch.uint8, device=device)
    return _native.view_bytes(address, count, -1 if device.type == "cpu" else device.index, owner)


class LiveState:
    """That of one member."""

    def __init__(
        self, core: _native.Core, index: int, member: Member, roles: Sequence[str], shards: bool
    ) -> None:
        self.member = member
        self.owned = slice(*core.owned(index))
        self._core = core
        self._index = index
        self._shards = shards
        self._arrays = dict(zip((MASTER, *roles), core.arrays(index), strict=False))  # SGD may have no slot
        self._storages = {role: storage for role, (storage, _, _) in self._arrays.items()}
        self._average = core.average(index)
        self._numbers = ["step", *["root_offset"] * (DIRECTIONS in self._storages.values())]
        if core.feeds_back(index):
            self._numbers.append("feedback_lr")
        if core.releases():
            self._numbers.append("mean_grad_norm")

    def entry(self) -> Entry:
        """With sharded state, its arrays are flat runs of the elements that this rank owns."""
        return self._views() if self._shards else self.shaped(self._views())

    def is_form_of(self, entry: Any) -> bool:
        """Whether it has the keys and shapes of `entry()`."""
        own = self.entry()
        if not isinstance(entry, dict) or entry.keys() != own.keys():
            return False
        return all(getattr(entry[key], "shape", ()) == view.shape for key, view in own.items())

    def shaped(self, runs: Mapping[str, Tensor]) -> Entry:
        return {
            key: run if key in NUMBERS or key.endswith(SCALES) else self.member.layout.shaped(run)
            for key, run in runs.items()
        }

    def take(self, entry: Mapping[str, Any]) -> None:
        """Copies what is stored alike, and has the library convert the rest."""
        saved = Saved(entry, self.member.layout, self.owned, self.member.name)
        if "feedback_lr" in entry and "feedback_lr" not in self._numbers:
            self._numbers.append("feedback_lr")  # a momentum pays those errors back in any state
        views = self._views()
        for key in self._numbers:
            views[key].copy_(torch.as_tensor(entry.get(key, 0)).reshape(()))
        if self.owned.start < self.owned.stop:
            self._take_master(saved, views)
            self._take_slots(saved, views)
            self._take_average(saved, views)

    def _take_master(self, saved: Saved, views: Entry) -> None:
        ours, theirs = self._storages[MASTER], saved.storages.get(MASTER, "")
        if not ours or EXTENDED.get(theirs) != WEIGHT_TYPES[self.member.layout.dtype]:
            return  # the weight is all that there is of it
        if ours == theirs:
            views[key_of(MASTER, ours)].copy_(saved.run(key_of(MASTER, ours)))
        else:
            self._core.write_master(self._index, saved.master(self.member.parameter))

    def _take_slots(self, saved: Saved, views: Entry) -> None:
        slots = {role: storage for role, storage in self._storages.items() if role != MASTER}
        if not slots or not slots.keys() <= saved.storages.keys():
            return
        if all(saved.storages[role] == storage for role, storage in slots.items()):
            keys = [key for key in views if key.split(":")[0] in slots]
            parts = [saved.block_scales(key) if key.endswith(SCALES) else saved.run(key) for key in keys]
            if all(part is not None for part in parts):
                for key, part in zip(keys, parts, strict=True):
                    views[key].copy_(part)
                return
        self._core.write_slots(self._index, [saved.slot(role) for role in slots])

    def _take_average(self, saved: Saved, views: Entry) -> None:
        if AVERAGE in views and AVERAGE in saved.entry:
            views[AVERAGE].copy_(saved.run(AVERAGE))
        elif AVERAGE in views:
            self._core.restart_average(self._index)

    def _views(self) -> Entry:
        def view(memory: tuple[int, int]) -> Tensor:
            return view_of(memory, self.member.layout.device, self._core)

        views = {
            key: view(self._core.number(self._index, key)).view(NUMBERS[key])[0] for key in self._numbers
        }
        for role, (storage, codes, scales) in self._arrays.items():
            key = key_of(role, storage)
            if width := REMAINDERS.get(storage) or CODES.get(storage):
                views[key] = view(codes).view(-1, width)
            elif not storage and role != MASTER:
                views[key] = view(codes).view(torch.float32)
            if storage in CODES:
                views[key + SCALES] = view(scales)
        if self._average is not None:
            views[AVERAGE] = view(self._average).view(torch.float32)
        return views


class Published:
    """The entries that were put into `optimizer.state`, where anybody may replace them or their tensors."""

    def __init__(self, entries: dict[Tensor, Entry]) -> None:
        # Fresh tensors lie close together in memory, which halves the time of looking at them all.
        self.entries = {
            parameter: {key: view.detach() for key, view in entry.items()}
            for parameter, entry in entries.items()
        }
        self._views = [view for entry in self.entries.values() for view in entry.values()]
        self._plain_views = [view for view in self._views if type(view) is Tensor]
        self._addresses = list(map(Tensor.data_ptr, self._plain_views))
        self._ids_in_state: list[int] | None = None

    def are_untouched(self, state: Mapping[Tensor, Any]) -> bool:
        """Every step asks, so the usual case has no loop in Python."""
        ids_in_state = list(map(id, state.values()))
        if ids_in_state != self._ids_in_state:
            if any(state.get(parameter) is not entry for parameter, entry in self.entries.items()):
                return False
            self._ids_in_state = ids_in_state
        views = list(chain.from_iterable(map(dict.values, self.entries.values())))
        return (
            len(views) == len(self._views)
            and all(map(operator.is_, views, self._views))
            and list(map(Tensor.data_ptr, self._plain_views)) == self._addresses  # `.data` may be assigned
        )
