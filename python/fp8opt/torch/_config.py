"""An optimizer from a DeepSpeed configuration."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch.distributed as dist

from .. import _native
from ._optimizer import Optimizer, Params
from ._optimizers import SGD, Adagrad, Adam, AdamW, Lion
from ._reports import logger


def as_text(values: Mapping[str, Any] | None) -> dict[str, str]:
    return {
        key: value if isinstance(value, str) else json.dumps(value) for key, value in (values or {}).items()
    }


def from_config(
    params: Params,
    config: str | os.PathLike[str] | Mapping[str, Any],
    *,
    auto: Mapping[str, Any] | None = None,
    overrides: Mapping[str, Any] | None = None,
    process_group: dist.ProcessGroup | None = None,
) -> Optimizer:
    """`config` is a path or a dictionary. The keys of `auto` and `overrides` are paths in it, such as
    "optimizer.params.lr"; the first fills in "auto", and the second wins over whatever it says.
    """
    source = json.dumps(dict(config)) if isinstance(config, Mapping) else Path(config)
    resolved = _native.resolve_config(source, as_text(auto), as_text(overrides))
    for notice in resolved["notices"]:
        logger.warning("%s", notice)
    needs_ranks = resolved["shards"] or resolved["gradients"] == "held"  # which nothing else would average
    if process_group is None and needs_ranks and dist.is_initialized():
        process_group = dist.group.WORLD

    listed: list[Any] = list(params)
    groups = {group.get("name"): group for group in listed if isinstance(group, dict)}
    for name, group_lr, group_decay in resolved["groups"]:
        if name not in groups:
            raise _native.ConfigError(
                f'the configuration has a group {name!r}, but no parameter group has that "name"'
            )
        for key, value in ("lr", group_lr), ("weight_decay", group_decay):
            if value is not None:
                groups[name].setdefault(key, value)

    lr, decay, beta1, beta2, eps = resolved["values"]
    optimizer: Optimizer
    match resolved["optimizer"]:
        case "sgd":
            optimizer = SGD(listed, lr, beta1, 0, decay, resolved["nesterov"], process_group=process_group)
        case "lion":
            optimizer = Lion(listed, lr, (beta1, beta2), decay, process_group=process_group)
        case "adagrad":
            optimizer = Adagrad(listed, lr, 0, decay, 0, eps, process_group=process_group)
        case name:
            kind = AdamW if name == "adamw" else Adam
            optimizer = kind(listed, lr, (beta1, beta2), eps, decay, process_group=process_group)
    optimizer._configure(resolved["settings"])
    return optimizer
