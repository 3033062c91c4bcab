"""Between PyTorch's arguments and groups, and the library's settings."""

import json
import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypedDict

import torch
import torch.distributed as dist
from torch import Tensor

from .. import _native
from .._native import ArgumentError
from ._roster import GRAD_TYPES, Group


class Options(TypedDict, total=False):
    """The arguments that every optimizer takes besides PyTorch's. docs/pytorch.md describes them."""

    state: Literal["compact", "fp32", "fp8", "lean", "minimal"]
    max_grad_norm: float | None
    loss_scale: Literal["dynamic"] | float | None
    seed: int
    process_group: dist.ProcessGroup | None
    gradients: Literal["borrowed", "held", "released"]
    held_dtype: torch.dtype | Literal["f32", "f16", "bf16", "e4m3"] | None
    tensor_clipping: float | None
    offload: float


def settings_from(options: Options) -> str:
    if unknown := sorted(options.keys() - Options.__annotations__.keys()):
        raise TypeError(f"fp8opt's optimizers have no argument {', '.join(unknown)}")
    limit = float(options.get("max_grad_norm") or 0)
    if not limit >= 0:
        raise ArgumentError(f"max_grad_norm is {limit}, but must not be negative")
    scale = options.get("loss_scale")
    scaler: dict[str, Any] = {"initial": 1 if scale is None else scale}
    if scale == "dynamic":
        scaler = {"dynamic": True, "initial": 2**16}
    seed = operator.index(options.get("seed", 0))
    section: dict[str, Any] = {"state": options.get("state", "compact"), "seed": seed, "loss_scale": scaler}
    limit = 0 if math.isinf(limit) else limit
    section.update(gradient_settings(options, limit), offload=float(options.get("offload") or 0))
    document = {"gradient_clipping": limit, "fp8opt": section}
    return _native.resolve_config(json.dumps(document, default=float), {}, {})["settings"]


def gradient_settings(options: Options, max_grad_norm: float) -> dict[str, Any]:
    mode, dtype = options.get("gradients", "borrowed"), options.get("held_dtype")
    if max_grad_norm and mode == "released":
        raise ArgumentError(
            "max_grad_norm cannot work when gradients are released, since updates begin before the global "
            'norm is known; set tensor_clipping, or gradients="held"'
        )
    settings = {"gradients": mode, "tensor_clipping": float(options.get("tensor_clipping") or 0)}
    if dtype is None:
        return settings
    if mode != "held":
        raise ArgumentError(f'held_dtype is {dtype}, but needs gradients="held"')
    return {**settings, "held_dtype": GRAD_TYPES.get(dtype, str(dtype))}


def gradient_mode(settings: str) -> str:
    return _native.resolve_config(settings, {}, {})["gradients"]


def on_gpu(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_cuda


class Rule(NamedTuple):
    name: str
    values: Sequence[float | Tensor]  # the rate, the decay, both betas and eps

    def on_host(self) -> list[float]:
        """Reading a tensor on a GPU would wait, so a valid number holds its place until it is copied."""
        lr, *others = (0.5 if on_gpu(value) else float(value) for value in self.values)
        return [max(lr, 0.0), *others]  # PyTorch's linear schedules end a little below zero


def values_of(group: Mapping[str, Any], defaults: Group) -> list[float | Tensor]:
    """Those that an optimizer does not use get any valid number."""
    beta1 = group["momentum"] if "momentum" in defaults else 0.9
    betas = group["betas"] if "betas" in defaults else (beta1, 0.999)
    if len(betas) != 2:
        raise ArgumentError(f"betas is {betas}, but must be two numbers")
    return [group["lr"], group["weight_decay"], *betas, group["eps"] if "eps" in defaults else 1e-8]


def set_values(group: Group, defaults: Group, values: Sequence[float]) -> None:
    lr, weight_decay, beta1, beta2, eps = values
    named = {"weight_decay": weight_decay, "betas": (beta1, beta2), "momentum": beta1, "eps": eps}
    group.update({key: value for key, value in named.items() if key in defaults})
    group["lr"] = group["lr"].fill_(lr) if isinstance(group["lr"], Tensor) else lr
