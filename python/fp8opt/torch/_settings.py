"""Between PyTorch's arguments and the library's settings."""

import json
import math
import operator
from typing import Any, Literal, TypedDict

import torch
import torch.distributed as dist

from .. import _native
from .._native import ArgumentError
from ._roster import GRAD_TYPES

HISTORY_LENGTH = 1024  # the library's default


class Options(TypedDict, total=False):
    """The arguments that every optimizer takes besides PyTorch's. `Optimizer` describes them."""

    state: Literal["compact", "fp32", "fp8", "lean", "minimal"]
    max_grad_norm: float | None
    loss_scale: Literal["dynamic"] | float | None
    seed: int
    process_group: dist.ProcessGroup | None
    gradients: Literal["borrowed", "held", "released"]
    held_dtype: torch.dtype | Literal["f32", "f16", "bf16", "e4m3"] | None
    tensor_clipping: float | None
    offload: float
    weight_average: float | None
    spike_threshold: float | None
    tensor_norms: bool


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
    section.update(
        weight_average=float(options.get("weight_average") or 0),
        spike_threshold=float(options.get("spike_threshold") or 0),
        tensor_norm_history=HISTORY_LENGTH if options.get("tensor_norms") else 0,
    )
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
