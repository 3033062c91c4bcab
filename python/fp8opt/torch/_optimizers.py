"""The optimizers, with PyTorch's arguments and defaults."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeAlias

from torch import Tensor

from .._native import ArgumentError
from ._driver import Params
from ._optimizer import Optimizer
from ._settings import Options

if TYPE_CHECKING:
    from typing_extensions import Unpack

Rate: TypeAlias = float | Tensor


class Adam(Optimizer):
    """Adam, with the arguments and defaults of `torch.optim.Adam`.

    `weight_decay` is added to the gradient, unless `decoupled_weight_decay` is true, which makes it AdamW.
    `amsgrad`, `maximize` and `differentiable` have to stay false.

    `Optimizer` describes the further keywords, such as `state` and `max_grad_norm`, and the methods.
    """

    _LACKING = {**Optimizer._LACKING, "amsgrad": False}

    def __init__(
        self,
        params: Params,
        lr: Rate = 1e-3,
        betas: tuple[Rate, Rate] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        **options: "Unpack[Options]",
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
            "foreach": foreach,
            "maximize": maximize,
            "capturable": capturable,
            "differentiable": differentiable,
            "fused": fused,
            "decoupled_weight_decay": decoupled_weight_decay,
        }
        super().__init__(params, defaults, options)

    def _usual_kind(self, group: Mapping[str, Any]) -> str:
        return "adamw" if group["decoupled_weight_decay"] else "adam"


class AdamW(Adam):
    """AdamW, with the arguments and defaults of `torch.optim.AdamW`.

    `amsgrad`, `maximize` and `differentiable` have to stay false.

    `Optimizer` describes the further keywords, such as `state` and `max_grad_norm`, and the methods.
    """

    def __init__(
        self,
        params: Params,
        lr: Rate = 1e-3,
        betas: tuple[Rate, Rate] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        **options: "Unpack[Options]",
    ) -> None:
        super().__init__(
            params,
            lr,
            betas,
            eps,
            weight_decay,
            amsgrad,
            foreach=foreach,
            maximize=maximize,
            capturable=capturable,
            differentiable=differentiable,
            fused=fused,
            decoupled_weight_decay=True,
            **options,
        )

    def _usual_kind(self, group: Mapping[str, Any]) -> str:
        return "adamw"


class SGD(Optimizer):
    """Stochastic gradient descent, with the arguments and defaults of `torch.optim.SGD`.

    `dampening` has to stay 0, and `maximize` and `differentiable` false. A step with a momentum of 0 forgets
    the momentum buffer.

    `Optimizer` describes the further keywords, such as `state` and `max_grad_norm`, and the methods.
    """

    _LACKING = {**Optimizer._LACKING, "dampening": 0}

    def __init__(
        self,
        params: Params,
        lr: Rate = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: Rate = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
        **options: "Unpack[Options]",
    ) -> None:
        if nesterov and not momentum > 0:
            raise ArgumentError(f"nesterov needs a momentum above 0, but momentum is {momentum}")
        defaults = {
            "lr": lr,
            "momentum": momentum,
            "dampening": dampening,
            "weight_decay": weight_decay,
            "nesterov": nesterov,
            "maximize": maximize,
            "foreach": foreach,
            "differentiable": differentiable,
            "fused": fused,
        }
        super().__init__(params, defaults, options)

    def _usual_kind(self, group: Mapping[str, Any]) -> str:
        return "sgd"


class Adagrad(Optimizer):
    """Adagrad, with the arguments and defaults of `torch.optim.Adagrad`.

    `lr_decay` and `initial_accumulator_value` have to stay 0, and `maximize` and `differentiable` false.

    `Optimizer` describes the further keywords, such as `state` and `max_grad_norm`, and the methods.
    """

    _LACKING = {**Optimizer._LACKING, "lr_decay": 0, "initial_accumulator_value": 0}

    def __init__(
        self,
        params: Params,
        lr: Rate = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        **options: "Unpack[Options]",
    ) -> None:
        defaults = {
            "lr": lr,
            "lr_decay": lr_decay,
            "weight_decay": weight_decay,
            "initial_accumulator_value": initial_accumulator_value,
            "eps": eps,
            "foreach": foreach,
            "maximize": maximize,
            "differentiable": differentiable,
            "fused": fused,
        }
        super().__init__(params, defaults, options)

    def _usual_kind(self, group: Mapping[str, Any]) -> str:
        return "adagrad"


class Lion(Optimizer):
    """Lion (arXiv 2302.06675), which moves each weight by `lr` in the direction of a sign.

    The first of `betas` mixes the momentum with the gradient for that sign, and the second is the decay of
    the momentum. `weight_decay` is decoupled, as in AdamW.

    `Optimizer` describes the further keywords, such as `state` and `max_grad_norm`, and the methods.
    """

    def __init__(
        self,
        params: Params,
        lr: Rate = 1e-4,
        betas: tuple[Rate, Rate] = (0.9, 0.99),
        weight_decay: float = 0,
        *,
        fused: bool | None = None,
        **options: "Unpack[Options]",
    ) -> None:
        super().__init__(
            params, {"lr": lr, "betas": betas, "weight_decay": weight_decay, "fused": fused}, options
        )

    def _usual_kind(self, group: Mapping[str, Any]) -> str:
        return "lion"
