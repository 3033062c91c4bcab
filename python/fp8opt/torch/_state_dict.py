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
from ._growth import fewer_rows, grown
from ._layout import Layout
from ._roster import Group, named_parameters
from ._rules import ROLES

StateDict = dict[str, Any]

# A state dict may hold only parameters' entries and groups, so the counts and the scaler go in a group.
PROGRESS = "fp8opt_progress"


@dataclass
class Sealed:
    """PyTorch casts every tensor that it loads to its parameter's type, unless it cannot see it."""

    entry: Entry


def keyed(state_dict: StateDict, groups: list[Group]) -> Iterator[tuple[Any, str, Tensor, int]]:
    """Each parameter's key in the state dict, its name, itself and the number of its group."""
    keys = (key for group in state_dict["param_groups"] for key in group["params"])
    for key, (name, parameter, number) in zip(keys, named_parameters(groups), strict=True):
        yield key, name, parameter, number


def merged_group(saved: Group, own: Group, defaults: Group, number: int) -> Group:
    """What PyTorch's optimizers lack stays as it is, and so do the precisions, which a load may change."""
    for key in "use_muon", "optimizer":
        if saved.get(key, own.get(key)) != own.get(key):
            raise ArgumentError(
                f"{key} of group {number} is {own.get(key)!r}, but {saved[key]!r} in the state dict"
            )
    precisions = "state", "fp32_products"
    kept = (*precisions, "use_muon", "optimizer", "betas", "split", "extra_scale", "bias_correction")
    return {
        **defaults,
        **{key: own[key] for key in kept if key in own},
        **{key: value for key, value in saved.items() if key not in precisions},
    }


def sealed_entries(
    state_dict: StateDict, groups: list[Group], kinds: Sequence[str], grow_rows: bool
) -> dict[Any, Sealed]:
    """Checked copies, which later steps of whoever made the state dict cannot change."""
    entries = dict(state_dict["state"])
    sealed = {}
    for key, name, parameter, number in keyed(state_dict, groups):
        if (entry := entries.pop(key, None)) is None:
            continue
        if isinstance(entry, dict):
            entry = {part: value for part, value in entry.items() if value is not None}
        shorter = fewer_rows(entry, tuple(parameter.shape))
        check(entry, ROLES[kinds[number]], shorter or tuple(parameter.shape), name)
        if shorter and not grow_rows:
            raise ArgumentError(
                f"the state of {name} is {shorter}, but the parameter calls for {tuple(parameter.shape)}; "
                "grow_rows=True would keep the state of those rows"
            )
        if shorter:
            entry = grown(entry, parameter)
        sealed[key] = Sealed(
            {part: value.clone() if isinstance(value, Tensor) else value for part, value in entry.items()}
        )
    if entries:
        raise ArgumentError(f"the state dict has state for {next(iter(entries))!r}, which no group lists")
    return sealed


def read_progress(progress: str) -> Any:
    """One that was written before there was a spike guard lacks the last part."""
    parts = json.loads(progress)
    return [*parts, None] if len(parts) == 3 else parts


def checked_progress(progress: Any, entries: dict[Any, Sealed]) -> str:
    """PyTorch's optimizers keep none, so theirs is the most steps that any parameter has had."""
    if progress == "":
        applied = max((int(sealed.entry.get("step", 0)) for sealed in entries.values()), default=0)
        return json.dumps([applied, 0, None])
    try:
        _native.check_progress(read_progress(progress))
    except (TypeError, ValueError) as error:
        raise ArgumentError(f"{PROGRESS} is {progress!r}, which no optimizer has written") from error
    return progress


def widened(state_dict: StateDict, groups: list[Group], kinds: Sequence[str]) -> StateDict:
    entries = {}
    for key, name, parameter, number in keyed(state_dict, groups):
        if entry := state_dict["state"].get(key):
            layout = Layout.of(parameter, name)
            saved = Saved(entry, layout, slice(0, layout.size), name)
            entries[key] = {
                "step": torch.tensor(float(entry.get("step", 0)), dtype=torch.float32, device="cpu")
            }
            for role in filter(saved.storages.__contains__, ROLES[kinds[number]]):
                entries[key][role] = layout.shaped(saved.slot(role).to(layout.device, copy=True))
    packed = [
        {key: value for key, value in group.items() if key != PROGRESS}
        for group in state_dict["param_groups"]
    ]
    return {"state": entries, "param_groups": packed}
