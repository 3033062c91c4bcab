"""An optimizer from a DeepSpeed configuration."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch.distributed as dist

from .. import _native
from ._driver import Params
from ._monitor import require_tensorboard
from ._muon import Muon
from ._optimizer import Optimizer
from ._optimizers import SGD, Adagrad, Adam, AdamW, Lion
from ._reports import logger
from ._roster import Group, firsts_then_rest, listed, part_of
from ._rules import KEYS, SCALINGS, named_values

if TYPE_CHECKING:
    from .._native import _ConfiguredGroup as Configured

CLASSES: dict[str, Any] = {
    "adamw": AdamW,
    "adam": Adam,
    "sgd": SGD,
    "lion": Lion,
    "adagrad": Adagrad,
    "muon": Muon,
}


def as_text(values: Mapping[str, Any] | None) -> dict[str, str]:
    return {
        key: value if isinstance(value, str) else json.dumps(value) for key, value in (values or {}).items()
    }


def keys_of(group: "Configured") -> Group:
    """Those that are arguments of its optimizer's class too."""
    kind, muon = group["optimizer"], group["muon"]
    keys = named_values(group["values"], kind)
    if "nesterov" in KEYS[kind]:
        keys["nesterov"] = group["nesterov"]
    if kind == "muon":
        keys.update(
            ns_coefficients=tuple(map(tuple, muon["own_coefficients"])) or muon["coefficients"],
            eps=muon["eps"],
            ns_steps=muon["steps"] or None,
            adjust_lr_fn=next(ours for ours, theirs in SCALINGS.items() if theirs == muon["scaling"]),
            extra_scale=muon["extra_scale"],
            fp32_products=muon["fp32_products"],
        )
    return keys


def all_keys_of(group: "Configured", main: "Configured") -> Group:
    kind, keys = group["optimizer"], keys_of(group)
    if main["optimizer"] == "muon" and kind in ("muon", "adamw"):
        keys["use_muon"] = kind == "muon"
    elif kind != main["optimizer"]:
        keys["optimizer"] = kind
    if group["bias_correction"] != main["bias_correction"]:
        keys["bias_correction"] = group["bias_correction"]
    if group["state"]:
        keys["state"] = group["state"]
    if group["split"]:
        keys["split"] = tuple(group["split"])
    return keys


def divided_as_configured(group: Group, settings: str, configured: Sequence["Configured"]) -> list[Group]:
    """A part for each of the file's groups that takes some of its parameters. The group's own keys win."""
    members = listed(group)
    if members is None:
        return [group]
    named = next((number for number, each in enumerate(configured) if each["name"] == group.get("name")), 0)
    chosen = _native.choose_groups(settings, [(named, name, tuple(weight.shape)) for name, weight in members])
    leaders = {each["leaves_to"]: number for number, each in enumerate(configured)}
    places: dict[int, list[int]] = {} if members else {named: []}
    for place, (number, (_, weight)) in enumerate(zip(chosen, members, strict=True)):
        if group.get("use_muon") and _native.matrices_in(weight.shape):
            number = leaders.get(number, number)
        elif not group.get("use_muon", True) and configured[number]["leaves_to"] >= 0:
            number = configured[number]["leaves_to"]
        places.setdefault(number, []).append(place)
    parts = []
    for number in sorted(places):
        part = group if len(places) == 1 else part_of(group, places[number])
        part.pop("use_muon", None)
        if len(places) > 1 and number in leaders:
            part.pop("split", None)
        part.update({**all_keys_of(configured[number], configured[0]), **part})
        parts.append(part)
    return parts


def sorted_into_groups(params: Params, settings: str, configured: Sequence["Configured"]) -> list[Any]:
    given: list[Any] = list(params)
    if not given:
        return given  # which PyTorch refuses
    groups = given if isinstance(given[0], dict) else [{"params": given}]
    optional = {each["leaves_to"] for each in configured}
    for number, each in enumerate(configured):
        is_named = any(group.get("name") == each["name"] for group in groups)
        if each["needs_naming"] and not is_named and number not in optional:
            raise _native.ConfigError(
                f'the configuration has a group {each["name"]!r}, but no parameter group has that "name"'
            )
    parts = [divided_as_configured(group, settings, configured) for group in groups]
    return firsts_then_rest(parts)


def from_config(
    params: Params,
    config: str | os.PathLike[str] | Mapping[str, Any],
    *,
    auto: Mapping[str, Any] | None = None,
    overrides: Mapping[str, Any] | None = None,
    process_group: dist.ProcessGroup | None = None,
) -> Optimizer:
    """Returns the optimizer that a DeepSpeed configuration names, with its clipping, loss scale and schedule.

    - `params` are parameters or groups, as for any optimizer. Pass `named_parameters()` for Muon, or if the
      configuration chooses groups by patterns.
    - `config` is the path of a JSON file, or a dictionary.
    - `auto` gives the values of keys that say `"auto"`, as in `{"optimizer.params.lr": 3e-4}`.
    - `overrides` has the same form, and wins over whatever the configuration says.
    - `process_group` is the ranks to shard the state over. By default that is all ranks if the configuration
      has a ZeRO stage or holds gradients, and otherwise the state is not sharded.

    The schedule scales the groups' rates inside the step, so `last_step().lr` shows it and `param_groups`
    does not. The state is `"compact"` unless the configuration chooses another. The batch sizes are left to
    your loop. With held gradients, `gradient_accumulation_steps` is the most backward passes that a step
    takes, and at ZeRO stage 1 the ranks exchange gradients only in the last of them. A `"tensorboard"`
    section sends each step's report to TensorBoard.

    A group in the configuration applies to the parameter group with the same `"name"`. One that has patterns
    or numbers of dimensions takes its parameters out of your groups, into further groups after them. The keys
    of your own groups win.
    """
    source = json.dumps(dict(config)) if isinstance(config, Mapping) else Path(config)
    resolved = _native.resolve_config(source, as_text(auto), as_text(overrides))
    for notice in resolved["notices"]:
        logger.warning("%s", notice)
    if resolved["metrics_folder"]:
        require_tensorboard()
    needs_ranks = resolved["shards"] or resolved["gradients"] == "held"  # which nothing else would average
    if process_group is None and needs_ranks and dist.is_initialized():
        process_group = dist.group.WORLD

    configured = resolved["groups"]
    main = configured[0]
    groups = sorted_into_groups(params, resolved["settings"], configured)
    arguments = keys_of(main)
    if main["optimizer"] == "muon":  # for groups that are added later
        lr, _, beta1, beta2, _ = configured[main["leaves_to"]]["values"]
        arguments.update(adamw_lr=lr, adamw_betas=(beta1, beta2))
    optimizer: Optimizer = CLASSES[main["optimizer"]](groups, **arguments, process_group=process_group)
    optimizer._configure(resolved["settings"])
    return optimizer
