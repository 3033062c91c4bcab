"""The machinery under `Optimizer`'s public calls: it keeps a Binding that fits, and drives its steps.

Frameworks move, shard and replace parameters after the optimizer is made, so binding waits. Until then, and
whenever a binding no longer fits, `state` holds plain entries, and the next binding starts from those.
That is the only way for state to enter the library: a load, a copy, a new group and a converted model all
leave plain entries there, and drop the old binding. Since masters are kept in their weights, nothing has to
notice a write to a weight, and a load need not know whether the model has been loaded yet.
"""

import dataclasses
import numbers
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor

from .._native import ArgumentError
from ._binding import Binding, State
from ._entries import Entry
from ._hooks import Hooks, refuse_hooked
from ._intake import Intake
from ._roster import Group
from ._rules import Rule, rules_of
from ._settings import Options, gradient_mode, settings_from
from ._state_dict import (
    PROGRESS,
    Sealed,
)

Params = Iterable[Tensor] | Iterable[Group] | Iterable[tuple[str, Tensor]]


def is_number(value: object) -> bool:
    return value.numel() == 1 if isinstance(value, Tensor) else isinstance(value, numbers.Real)


@dataclasses.dataclass
class Own:
    """All that changes, in one object. Lightning's wrappers subclass an optimizer and forward only reads, so
    an attribute that was assigned would land on the wrapper.
    """

    settings: str
    process_group: dist.ProcessGroup | None
    state: State = dataclasses.field(default_factory=dict)
    was_read: bool = False  # then somebody may hold `state`, and it has to stay whole
    has_scaled: bool = False
    loss: Tensor | float | None = None  # for the next step
    binding: Binding | None = None
    consolidated: dict[Tensor, Entry] | None = None
    gradients: str = "borrowed"  # as `settings` says
    hooks: Hooks | None = None  # these two are for held and released gradients
    intake: Intake | None = None  # it comes and goes with `binding`

    def unbind(self) -> None:
        self.binding = self.intake = self.consolidated = None


class Driver(torch.optim.Optimizer):
    # Arguments of PyTorch's that have to keep these values.
    _LACKING: ClassVar[dict[str, Any]] = {"maximize": False, "differentiable": False}

    def __init__(self, params: Params, defaults: Group, options: Options) -> None:
        self._own = Own(settings_from(options), options.get("process_group"))
        super().__init__(params, {**defaults, PROGRESS: ""})
        self._configure(self._own.settings)

    @property  # type: ignore[override]
    def state(self) -> Any:
        """It gets its views only when somebody first reads it, since each step then has to check them."""
        self._own.was_read = True
        if self._own.binding is not None:
            self._own.binding.publish(self._own.state)
        return self._own.state

    @state.setter
    def state(self, state: Any) -> None:
        if self._own.binding is not None:
            self._own.binding.publish(self._own.state)  # so that it misses its entries in the new one
        self._own.state = state

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """Whether a GradScaler leaves the unscaling to the step. That costs Lightning its clipping, so as
        in PyTorch it takes `fused=True`, unless there are float16 gradients, which a scaler cannot unscale.
        """
        if self._own.hooks is not None:
            return True  # so that the step gets to refuse it
        grads = (parameter.grad for parameter in self._parameters())
        return bool(self.defaults.get("fused")) or any(
            grad is not None and grad.dtype is torch.float16 for grad in grads
        )

    def __getstate__(self) -> dict[str, Any]:
        if self._own.process_group is not None:
            raise TypeError(
                "an optimizer with a process_group cannot be pickled or copied; save its state_dict()"
            )
        self._require_between_steps("pickle.dump() or deepcopy")
        state = defaultdict(dict, self._own.state)
        groups = [dict(group) for group in self.param_groups]
        if self._own.binding is not None:
            state.update(self._own.binding.portable_entries(self._own.state))
            groups[0][PROGRESS] = self._own.binding.progress()
        own = dataclasses.replace(self._own, state={}, hooks=None)
        own.unbind()
        return {"defaults": self.defaults, "state": state, "param_groups": groups, "_own": own}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._own.unbind()
        self.state = self.__dict__.pop("state")
        for parameter, entry in self._own.state.items():
            if isinstance(entry, Sealed):
                self._own.state[parameter] = entry.entry
        self._attach_hooks()

    def _configure(self, settings: str) -> None:
        self._own.settings = settings
        self._own.gradients = gradient_mode(settings)
        ranks = self._own.process_group
        if self._own.gradients == "released" and ranks and dist.get_world_size(ranks) > 1:
            raise ArgumentError(
                "gradients cannot be released with a process_group, since they have to be stored to be "
                'averaged; use gradients="held"'
            )
        self._attach_hooks()

    def _attach_hooks(self) -> None:
        if self._own.gradients != "borrowed":
            self._own.hooks = self._own.hooks or Hooks(self)
            self._own.hooks.attach(self._parameters())

    def _parameters(self) -> list[Tensor]:
        return [parameter for group in self.param_groups for parameter in group["params"]]

    def _require_between_steps(self, call: str) -> None:
        if self._own.binding is not None:
            self._own.binding.core.require_nothing_taken(call)

    def _usual_kind(self, group: Mapping[str, Any]) -> str:
        """That of a group which names no optimizer of its own."""
        raise NotImplementedError

    def _kinds(self, groups: list[Group]) -> list[str]:
        return [group.get("optimizer") or self._usual_kind(group) for group in groups]

    def _refuse_lacking(self, group: Mapping[str, Any]) -> None:
        for key, only in self._LACKING.items():
            if group.get(key, only) != only:
                raise ArgumentError(
                    f"fp8opt's {type(self).__name__} does not have {key}={group[key]!r}; leave it at {only!r}"
                )

    def _rules(self) -> list[Rule]:
        for group in self.param_groups:
            self._refuse_lacking(group)
        return rules_of(self.param_groups, self._kinds(self.param_groups))

    @torch.compiler.disable
    def _update(self, of_closure: Any) -> None:
        loss, self._own.loss = self._own.loss, None
        if loss is None and is_number(of_closure):
            loss = of_closure.detach() if isinstance(of_closure, Tensor) else of_closure
        # Under a default device, each look at a tensor would otherwise go through Python.
        with torch.no_grad(), torch._C.DisableTorchFunction():
            if self._own.hooks is None:
                self._step_now(loss)
            else:
                self._step_with_taken(loss)
        assert self._own.binding is not None
        self._own.binding.after_step()

    def _step_now(self, loss: Tensor | float | None) -> None:
        rules = self._rules()
        self._own.consolidated = None
        binding = self._bound(rules)
        overflow = getattr(self, "found_inf", None)
        self._check_scaling(binding, rules, overflow is not None)
        refuse_hooked(self)
        binding.step(rules, loss, getattr(self, "grad_scale", None), overflow)

    def _step_with_taken(self, loss: Tensor | float | None) -> None:
        if self.__dict__.pop("found_inf", None) is not None:
            self.__dict__.pop("grad_scale", None)  # a scaler takes both back only from a step that returns
            harm = ", which have been applied with its scale on" if self._own.gradients == "released" else ""
            raise ArgumentError(
                f"a GradScaler cannot see {self._own.gradients} gradients{harm}; "
                'give the optimizer loss_scale="dynamic", and call optimizer.scale(loss).backward()'
            )
        if self._own.intake is not None:
            self._own.intake.refuse_ddp()
        self._take_leftovers()
        rules = self._rules()
        intake = self._open_step()
        if not intake.releases:
            self._check_scaling(self._bound(rules), rules, False)
        intake.step(rules, loss)

    def _take(self, parameter: Tensor) -> None:
        self._open_step().take(parameter)

    def _end_pass(self) -> None:
        self._take_leftovers()
        if self._own.intake is not None:
            self._own.intake.end_pass()

    def _open_step(self) -> Intake:
        """Before a step's first gradient, it takes up what has changed since the last step."""
        if self._own.intake is not None and self._own.intake.is_mid_step:
            return self._own.intake
        rules = self._rules()
        binding = self._bound(rules)
        assert self._own.intake is not None
        if self._own.intake.releases:
            self._check_scaling(binding, rules, False)
        self._own.consolidated = None
        self._own.intake.begin(rules)
        return self._own.intake

    def _take_leftovers(self) -> None:
        """Those that were set by hand, wait for a tied parameter's, or came while there was no hook."""
        left = [parameter for parameter in self._parameters() if parameter.grad is not None]
        if left and self._own.hooks is not None:
            self._bound()
            self._open_step().take_all(left[::-1])  # as a backward pass would, since ranks learn the order
            self._own.hooks.attach(left)
            self._own.hooks.revive(left)

    def _check_scaling(self, binding: Binding, rules: list[Rule], has_scaler: bool) -> None:
        # Distributed checkpoints make a step at a rate of zero to create the state.
        lacks_scale = not self._own.has_scaled and any(rule.on_host()[0] for rule in rules)
        if (lacks_scale or has_scaler) and binding.core.scales_loss():
            raise ArgumentError(
                "this optimizer has a loss scale of its own; "
                "call optimizer.scale(loss).backward(), and use no GradScaler"
            )

    @torch.no_grad()
    def _bound(self, rules: list[Rule] | None = None) -> Binding:
        rules = rules or self._rules()
        if self._own.binding is not None:
            if self._own.binding.follow(self.param_groups, rules, self._own.state):
                return self._own.binding
            if self._own.intake is not None:
                self._own.intake.refuse_change()
            self._own.binding.wait_for_save()
            self.param_groups[0][PROGRESS] = self._own.binding.progress()
            self._own.state.update(self._own.binding.portable_entries(self._own.state))
            self._own.unbind()
        progress = self.param_groups[0].get(PROGRESS, "")
        with torch.inference_mode(False):
            self._own.binding = Binding(
                self.param_groups,
                rules,
                self._own.state,
                progress,
                self._own.settings,
                self._own.process_group,
            )
        if self._own.hooks is not None:
            self._own.intake = Intake(self._own.binding)
            self._attach_hooks()
        if self._own.was_read:
            self._own.binding.publish(self._own.state)
        return self._own.binding
