"""Whole state dicts: checking one that is to be loaded, and widening one for PyTorch's optimizers."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .. import _native
from .._native import ArgumentError
from ._entries import Entry, Saved, check
from ._layout import Layout
from ._roster import Group, named_parameters

StateDict = dict[str, Any]

# A state dict may hold only parameters' entries and groups, so the counts and the scaler go in a group.
PROGRESS = "fp8opt_progress"


@dataclass
class Sealed:
    """PyTorch casts every tensor that it loads to its parameter's type, unless it cannot see it."""

    entry: Entry


def keyed(state_dict: StateDict, groups: list[Group]) -> Iterator[tuple[Any, str, Tensor]]:
    """Each parameter's key in the state dict, its name and itself."""
    keys = (key for group in state_dict["param_groups"] for key in group["params"])
    for key, (name, parameter, _) in zip(keys, named_parameters(groups), strict=True):
        yield key, name, parameter


def sealed_entries(state_dict: StateDict, groups: list[Group], roles: Sequence[str]) -> dict[Any, Sealed]:
    """Checked copies, which later steps of whoever made the state dict cannot change."""
    entries = dict(state_dict["state"])
    sealed = {}
    for key, name, parameter in keyed(state_dict, groups):
        if (entry := entries.pop(key, None)) is None:
            continue
        if isinstance(entry, dict):
            entry = {part: value for part, value in entry.items() if value is not None}
        check(entry, roles, tuple(parameter.shape), name)
        sealed[key] = Sealed(
            {part: value.clone() if isinstance(value, Tensor) else value for part, value in entry.items()}
        )
    if entries:
        raise ArgumentError(f"the state dict has state for {next(iter(entries))!r}, which no group lists")
    return sealed


def checked_progress(progress: Any, entries: dict[Any, Sealed]) -> str:
    """PyTorch's optimizers keep none, so theirs is the most steps that any parameter has had."""
    if progress == "":
        applied = max((int(sealed.entry.get("step", 0)) for sealed in entries.values()), default=0)
        return json.dumps([applied, 0, None])
    try:
        _native.check_progress(json.loads(progress))
    except (TypeError, ValueError) as error:
        raise ArgumentError(f"{PROGRESS} is {progress!r}, which no optimizer has written") from error
    return progress


def widened(state_dict: StateDict, groups: list[Group], roles: Sequence[str]) -> StateDict:
    entries = {}
    for key, name, parameter in keyed(state_dict, groups):
        if entry := state_dict["state"].get(key):
            layout = Layout.of(parameter, name)
            saved = Saved(entry, layout, slice(0, layout.size), name)
            entries[key] = {
                "step": torch.tensor(float(entry.get("step", 0)), dtype=torch.float32, device="cpu")
            }
            for role in filter(saved.storages.__contains__, roles):
                entries[key][role] = layout.shaped(saved.slot(role).to(layout.device, copy=True))
    packed = [
        {key: value for key, value in group.items() if key != PROGRESS}
        for group in state_dict["param_groups"]
    ]
    return {"state": entries, "param_groups": packed}
