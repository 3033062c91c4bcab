"""Between a parameter group and the library's rule for it. A group's *kind* is the name of its optimizer."""

import json
import operator
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from .. import _native
from .._native import ArgumentError, ConfigError
from ._roster import Group

# PyTorch's names of the slots.
ROLES = {
    "adamw": ("exp_avg", "exp_avg_sq"),
    "adam": ("exp_avg", "exp_avg_sq"),
    "sgd": ("momentum_buffer",),
    "lion": ("exp_avg",),
    "adagrad": ("sum",),
    "muon": ("momentum_buffer",),
}

SIMPLE_COEFFICIENTS = (3.4445, -4.7750, 2.0315)

# What each kind reads besides the rate and the decay, with the defaults of its class.
KEYS: dict[str, Group] = {
    "adamw": {"betas": (0.9, 0.999), "eps": 1e-8},
    "adam": {"betas": (0.9, 0.999), "eps": 1e-8},
    "sgd": {"momentum": 0, "nesterov": False},
    "lion": {"betas": (0.9, 0.99)},
    "adagrad": {"eps": 1e-10},
    "muon": {
        "momentum": 0.95,
        "nesterov": True,
        "ns_coefficients": SIMPLE_COEFFICIENTS,
        "eps": 1e-7,
        "ns_steps": None,
        "adjust_lr_fn": None,
        "extra_scale": 1.0,
        "fp32_products": False,
    },
}

# From PyTorch's and Megatron's names to the library's.
SCALINGS = {
    "original": "shape",
    "match_rms_adamw": "match_adamw",
    "spectral": "spectral",
    "unit_rms_norm": "unit_rms",
    "shape_scaling": "shape",
}
COEFFICIENT_SETS = ("simple", "quintic", "polar_express", "deepseek_v4")
MOST_NS_STEPS = 99


def on_gpu(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_cuda


class Rule(NamedTuple):
    kind: str
    values: Sequence[float | Tensor]  # the rate, the decay, both betas and eps
    form: tuple[str, bool | None, str]  # the rest of a `Group` in python/native/groups.h, fixed for a Binding

    def on_host(self) -> list[float]:
        """Reading a tensor on a GPU would wait, so a valid number holds its place until it is copied."""
        lr, *others = (0.5 if on_gpu(value) else float(value) for value in self.values)
        return [max(lr, 0.0), *others]  # PyTorch's linear schedules end a little below zero

    def native(self) -> tuple[str, list[float], bool | None, str]:
        name, bias_correction, settings = self.form
        return name, self.on_host(), bias_correction, settings

    def check(self, number: int) -> None:
        try:
            _native.check_group(number, self.native())
        except ConfigError as error:  # it points into a document that the user has never seen
            text = re.sub(r" \([^()]*line 1\)", "", str(error))
            raise ConfigError(
                re.sub(r"^fp8opt\.groups\[0\]\.(\S+)", rf"\1 of group {number}", text)
            ) from None


def rules_of(groups: Sequence[Group], kinds: Sequence[str]) -> list[Rule]:
    pairs = list(zip(groups, kinds, strict=True))
    sgd_has_slot = any(kind == "sgd" and group["momentum"] for group, kind in pairs)
    rules = []
    for group, kind in pairs:
        name = ("nesterov" if group["nesterov"] else "momentum") if kind == "sgd" and sgd_has_slot else kind
        form = name, group.get("bias_correction"), own_settings(group, kind)
        rules.append(Rule(kind, values_of(group, kind), form))
    return rules


def values_of(group: Mapping[str, Any], kind: str) -> list[float | Tensor]:
    """Those that an optimizer does not use get any valid number. Muon's eps is among its other settings."""
    keys = KEYS[kind]
    beta1 = group["momentum"] if "momentum" in keys else 0.9
    betas = group["betas"] if "betas" in keys else (beta1, 0.999)
    if len(betas) != 2:
        raise ArgumentError(f"betas is {betas}, but must be two numbers")
    eps = group["eps"] if "eps" in keys and kind != "muon" else 1e-8
    return [group["lr"], group["weight_decay"], *betas, eps]


def named_values(values: Sequence[float], kind: str) -> Group:
    """The inverse of `values_of`."""
    lr, weight_decay, beta1, beta2, eps = values
    named = {"betas": (beta1, beta2), "momentum": beta1, **({} if kind == "muon" else {"eps": eps})}
    return {"lr": lr, "weight_decay": weight_decay, **{key: named[key] for key in KEYS[kind] if key in named}}


def set_values(group: Group, kind: str, values: Sequence[float]) -> None:
    named = named_values(values, kind)
    if isinstance(group["lr"], Tensor):
        named["lr"] = group["lr"].fill_(named["lr"])
    group.update(named)


def own_settings(group: Mapping[str, Any], kind: str) -> str:
    settings = {} if group.get("state") is None else {"state": group["state"]}
    if kind == "muon":
        settings.update(muon=muon_settings(group), split=list(map(operator.index, group.get("split") or ())))
    elif group.get("split"):
        raise ArgumentError(f"split is {group['split']}, but only Muon splits matrices")
    return json.dumps(settings, default=float) if settings else ""


def muon_settings(group: Mapping[str, Any]) -> dict[str, Any]:
    scaling, steps = group["adjust_lr_fn"] or "original", group["ns_steps"]
    if scaling not in SCALINGS:
        raise ArgumentError(f"adjust_lr_fn is {scaling!r}, but must be one of {', '.join(SCALINGS)}")
    if steps is not None and not 1 <= steps <= MOST_NS_STEPS:
        raise ArgumentError(f"ns_steps is {steps}, but must be from 1 to {MOST_NS_STEPS}")
    return {
        **coefficient_settings(group["ns_coefficients"]),
        "nesterov": bool(group["nesterov"]),
        "scaling": SCALINGS[scaling],
        "extra_scale": group["extra_scale"],
        "steps": operator.index(steps or 0),
        "eps": group["eps"],
        "fp32_products": bool(group["fp32_products"]),
        "adamw_patterns": [],  # the groups have been divided already
    }


def coefficient_settings(given: Any) -> dict[str, Any]:
    if isinstance(given, str):
        if given in COEFFICIENT_SETS:
            return {"coefficients": given}
    elif isinstance(given, Sequence) and given:
        steps = given if isinstance(given[0], Sequence) else [given]
        if all(isinstance(step, Sequence) and len(step) == 3 for step in steps):
            is_simple = all(tuple(step) == SIMPLE_COEFFICIENTS for step in steps)
            return {} if is_simple else {"own_coefficients": steps}
    raise ArgumentError(
        f"ns_coefficients is {given!r}, but must be three numbers, a list of such, "
        f"or one of {', '.join(COEFFICIENT_SETS)}"
    )
