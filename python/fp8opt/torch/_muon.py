"""Muon, and the division of its groups between itself and AdamW."""

from collections.abc import Collection, Mapping, Sequence
from fnmatch import fnmatchcase
from itertools import compress
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from .. import _native
from ._optimizer import Optimizer, Params
from ._optimizers import Rate
from ._roster import Group, listed, part_of
from ._rules import KEYS, SIMPLE_COEFFICIENTS
from ._settings import Options

if TYPE_CHECKING:
    from typing_extensions import Unpack


def outer_weights(model: nn.Module) -> set[int]:
    """The ids of its embeddings and of its output layer's weight, whatever they are called."""
    layers = [layer for layer in model.modules() if isinstance(layer, nn.Embedding | nn.EmbeddingBag)]
    find_output: Any = getattr(model, "get_output_embeddings", lambda: None)  # Hugging Face's models have it
    return {id(getattr(layer, "weight", None)) for layer in (*layers, find_output())}


def divided(group: Group, defaults: Group, outer: Collection[int] = ()) -> list[Group]:
    """The group itself, or its matrices for Muon and then the rest. Each says whether it uses Muon."""
    if not isinstance(group, dict) or "optimizer" in group or (members := listed(group)) is None:
        return [group]
    wish = group.get("use_muon")

    def is_for_muon(name: str, parameter: Tensor) -> bool:
        is_outer = id(parameter) in outer or any(fnmatchcase(name, each) for each in _native.adamw_patterns)
        is_wanted = not is_outer if wish is None else bool(wish)
        return is_wanted and _native.matrices_in(parameter.shape) is not None

    chosen = [is_for_muon(*member) for member in members]
    if all(chosen) and (chosen or wish is None or wish):
        group["use_muon"] = True
        return [group]
    if not any(chosen):
        return [for_adamw(group, defaults)]
    places = range(len(chosen))
    rest = part_of(group, [place for place in places if not chosen[place]])
    has_own_rate = group.get("adamw_lr", defaults["adamw_lr"]) is not None
    for key in "eps", "split", *["lr"] * has_own_rate:  # those were meant for the matrices
        rest.pop(key, None)
    return [{**part_of(group, list(compress(places, chosen))), "use_muon": True}, for_adamw(rest, defaults)]


def for_adamw(group: Group, defaults: Group) -> Group:
    given = {**defaults, **group}
    group["use_muon"] = False
    if given["adamw_lr"] is not None:
        group.setdefault("lr", given["adamw_lr"])
    group.setdefault("betas", given["adamw_betas"])
    group.setdefault("eps", KEYS["adamw"]["eps"])
    return group


class Muon(Optimizer):
    """As `torch.optim.Muon`, with AdamW for vectors, embeddings, the output layer and any group that has
    `use_muon=False`. What a group leaves to AdamW becomes a further group, after those that were given.
    """

    def __init__(
        self,
        params: Params | nn.Module,
        lr: Rate = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: str | Sequence[float] | Sequence[Sequence[float]] = SIMPLE_COEFFICIENTS,
        eps: float = 1e-7,
        ns_steps: int | None = None,
        adjust_lr_fn: str | None = None,
        *,
        adamw_lr: Rate | None = None,
        adamw_betas: tuple[float, float] = (0.9, 0.95),
        extra_scale: float = 1.0,
        fp32_products: bool = False,
        fused: bool | None = None,
        **options: "Unpack[Options]",
    ) -> None:
        defaults = {
            "lr": lr,
            "weight_decay": weight_decay,
            "momentum": momentum,
            "nesterov": nesterov,
            "ns_coefficients": ns_coefficients,
            "eps": eps,
            "ns_steps": ns_steps,
            "adjust_lr_fn": adjust_lr_fn,
            "adamw_lr": adamw_lr,
            "adamw_betas": adamw_betas,
            "extra_scale": extra_scale,
            "fp32_products": fp32_products,
            "fused": fused,
        }
        outer: set[int] = set()
        if isinstance(params, nn.Module) and not isinstance(params, nn.ParameterList):
            params, outer = params.named_parameters(), outer_weights(params)
        groups: Any = params if isinstance(params, Tensor) else list(params)  # PyTorch refuses a tensor
        if isinstance(groups, list) and groups:
            given = groups if isinstance(groups[0], dict) else [{"params": groups}]
            parts = [divided(group, defaults, outer) for group in given]
            groups = [first for first, *_ in parts] + [part for _, *rest in parts for part in rest]
        super().__init__(groups, defaults, options)

    def add_param_group(self, param_group: Group) -> None:
        parts = divided(param_group, self.defaults)
        count = len(self.param_groups)
        try:
            for part in parts:
                super().add_param_group(part)
        except Exception:
            del self.param_groups[count:]
            raise

    def _usual_kind(self, group: Mapping[str, Any]) -> str:
        return "muon" if group.get("use_muon", True) else "adamw"
