"""Muon, and the division of its groups between itself and AdamW."""

from collections.abc import Collection, Mapping, Sequence
from fnmatch import fnmatchcase
from itertools import compress
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from .. import _native
from ._driver import Params
from ._optimizer import Optimizer
from ._optimizers import Rate
from ._roster import Group, firsts_then_rest, listed, part_of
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
    """Muon for a model's matrices, and AdamW for the rest, with the arguments of `torch.optim.Muon`.

    `params` may be the model itself, its parameters, or groups. Vectors always go to AdamW, and so does a
    group with `use_muon=False`. Embeddings and the output layer go there too, unless their group has
    `use_muon=True`. They are recognized by their names, and in a model also by their class and by
    `get_output_embeddings()`. Without names, as from `model.parameters()`, every matrix goes to Muon. The log
    says which went where, at the level `INFO`.

    What a group leaves to AdamW becomes a further entry of `param_groups`, after those that you gave, so
    schedulers see it like any other. It keeps the group's weight decay. A group for AdamW may have its own
    `lr`, `betas` and `eps`, which is 1e-8 by default.

    These arguments may also be keys of a group.

    - `lr=1e-3`, `weight_decay=0.1`, `momentum=0.95`, `nesterov=True` and `eps=1e-7` are as in PyTorch.
    - `ns_coefficients` are those of the Newton-Schulz iteration, and PyTorch's by default. Give three
      numbers; a list of three for each step, whose last entry repeats; or `"simple"`, `"quintic"`,
      `"polar_express"` or `"deepseek_v4"`.
    - `ns_steps=None` is the number of steps of that iteration. The default is 5, or 10 for `"deepseek_v4"`.
    - `adjust_lr_fn=None` chooses how a matrix's shape scales its update: PyTorch's `"original"`, which is the
      default, or `"match_rms_adamw"`; or Megatron's `"spectral"`, `"shape_scaling"` or `"unit_rms_norm"`.
    - `extra_scale=1.0` multiplies that scaling.
    - `adamw_lr=None` and `adamw_betas=(0.9, 0.95)` are what the groups for AdamW start with. The default rate
      is the group's own, which suits both optimizers under `"match_rms_adamw"`.
    - `fp32_products=False`, if true, computes the iteration's matrix products in float32. Otherwise they are
      in bfloat16 wherever the CPU or the GPU has instructions for that. Neither autocast nor TF32 affects
      them.
    - `split`, which only a group can have, gives the sizes of the matrices that are fused in each of its
      tensors, such as `(768, 768, 768)` for Q, K and V.

    A stack of experts is a batch of matrices, and a convolution's filter is one matrix, in any memory format.
    A transposed matrix is refused. A `KeyboardInterrupt` during the matrix products is raised once the update
    is complete. If a product fails, as for lack of memory, the optimizer refuses to step until you have
    loaded its state again.

    Sharded state is cut between whole matrices, unless gradients are held. A matrix that FSDP2 or tensor
    parallelism has cut is put together on one rank for its iteration. Ranks that keep copies of a weight need
    the same kind of processor and the same number of threads for their bits to stay equal.

    `Optimizer` describes the further keywords, such as `state` and `max_grad_norm`, and the methods.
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
            groups = firsts_then_rest(parts)
        super().__init__(groups, defaults, options)

    def add_param_group(self, param_group: Group) -> None:
        """Adds a group. If some of its parameters are for AdamW, they become a second group after it."""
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
