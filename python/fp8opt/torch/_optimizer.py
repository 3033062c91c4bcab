"""What all the optimizers share: torch.optim.Optimizer's contract, over a Binding that is made when needed.

Frameworks move, shard and replace parameters after the optimizer is made, so binding waits. Until then, and
whenever a binding no longer fits, `state` holds plain entries, and the next binding starts from those.
"""

import dataclasses
import numbers
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor

from .. import _native
from .._native import ArgumentError
from ._binding import Binding, State
from ._entries import Entry
from ._hooks import Hooks, refuse_hooked
from ._intake import Intake
from ._reports import LoadReport, StepReport
from ._roster import Group
from ._rules import KEYS, Rule, on_gpu, rules_of, set_values
from ._settings import Options, gradient_mode, settings_from
from ._state_dict import (
    PROGRESS,
    Sealed,
    StateDict,
    checked_progress,
    keyed,
    merged_group,
    sealed_entries,
    widened,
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


class Optimizer(torch.optim.Optimizer):
    """The base of fp8opt's optimizers."""

    # Arguments of PyTorch's that have to keep these values.
    _LACKING: ClassVar[dict[str, Any]] = {"maximize": False, "differentiable": False}

    def __init__(self, params: Params, defaults: Group, options: Options) -> None:
        self._own = Own(settings_from(options), options.get("process_group"))
        super().__init__(params, {**defaults, PROGRESS: ""})
        self._configure(self._own.settings)

    @property  # type: ignore[override]
    def state(self) -> Any:
        self._own.was_read = True
        if self._own.binding is not None:
            self._own.binding.publish(self._own.state)
        return self._own.state

    @state.setter
    def state(self, state: Any) -> None:
        if self._own.binding is not None:
            self._own.binding.publish(self._own.state)  # so that it misses its entries in the new one
        self._own.state = state

    def add_param_group(self, param_group: Group) -> None:
        self._require_between_steps("add_param_group")
        if isinstance(param_group, dict):
            if misplaced := sorted(param_group.keys() & Options.__annotations__.keys() - {"state"}):
                raise ArgumentError(
                    f"{misplaced[0]} is an argument of the whole optimizer, and not of a group"
                )
            param_group.update({**self._own_defaults(param_group), **param_group})
            group = {**self.defaults, **param_group}
            self._check_group(group, len(self.param_groups))
            if not on_gpu(group["lr"]) and group["lr"] < 0:
                raise ArgumentError(f"lr is {group['lr']}, but must not be negative")
        super().add_param_group(param_group)
        self._attach_hooks()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._update(loss)
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        """In the middle of a step, it discards held gradients, and all ranks call it together."""
        if self._own.intake is not None:
            self._own.intake.discard()
        super().zero_grad(set_to_none)

    @torch.compiler.disable
    def scale(self, loss: Tensor) -> Tensor:
        """The loss in fp32, times this optimizer's own loss scale. Call `backward` on that."""
        binding = self._bound()
        self._own.has_scaled = True
        return loss.float() * binding.view(binding.core.loss_scale_memory()).view(torch.float32)[0].clone()

    def report_loss(self, loss: Tensor | float) -> None:
        """Puts the loss into the next step's report, without a wait for the GPU."""
        if not is_number(loss):
            raise ArgumentError(f"the loss is {loss!r}, but must be one number")
        self._own.loss = loss.detach().clone() if isinstance(loss, Tensor) else loss

    def last_step(self) -> StepReport:
        """On a GPU this waits for the step, as do the other calls that return numbers."""
        return (self._own.binding or self._bound()).last_step()

    def master(self, parameter: Tensor) -> Tensor:
        """An fp32 copy of the parameter, with the precision that the optimizer keeps of it."""
        return self._read(parameter, average=False)

    def weight_average(self, parameter: Tensor) -> Tensor:
        """An fp32 copy of the running average of the parameter's master."""
        if not self._bound().core.has_average():
            raise ArgumentError("this optimizer keeps no average; give it one such as weight_average=0.999")
        return self._read(parameter, average=True)

    def state_bytes(self) -> int:
        """What the masters and moments take on this rank, besides the weights."""
        return self._bound().core.state_bytes()

    def gradient_bytes(self) -> int:
        """What held gradients take on this rank, with the buckets that they have travelled in so far."""
        return self._bound().core.gradient_bytes()

    def state_dict(self) -> StateDict:
        self._require_between_steps("state_dict")
        hook = self.register_state_dict_post_hook(lambda _, packed: self._make_portable(packed), prepend=True)
        was_read = self._own.was_read
        with hook:
            state_dict = super().state_dict()
        self._own.was_read = was_read
        if self._own.binding is not None and not was_read:
            self._own.binding.withdraw(self._own.state)
        return state_dict

    def load_state_dict(self, state_dict: StateDict, *, grow_rows: bool = False) -> None:
        """Takes this optimizer's in any state, or that of PyTorch's optimizer of the same name.

        With `grow_rows`, a parameter may have more rows than were saved. They start with no moments.
        """
        self._require_between_steps("load_state_dict")
        with self.register_load_state_dict_pre_hook(lambda _, given: self._check_and_seal(given, grow_rows)):
            super().load_state_dict(state_dict)

    def consolidate_state_dict(self, to: int | None = 0) -> None:
        """Lets rank `to` of the process group, or every rank, call `state_dict` until the next step.

        All ranks call it together. Without sharded state it does nothing.
        """
        self._require_between_steps("consolidate_state_dict")
        if self._own.binding is not None and self._own.binding.shards:
            self._own.consolidated = self._own.binding.portable_entries(self._own.state, to) or None

    @torch.no_grad()
    def torch_state_dict(self) -> StateDict:
        """A state dict with fp32 moments, for PyTorch's optimizer of the same name."""
        return widened(self.state_dict(), self.param_groups, self._kinds(self.param_groups))

    def save(
        self,
        path: str | os.PathLike[str],
        *,
        user_data: bytes = b"",
        keep_last: int = 0,
        background: bool = False,
    ) -> None:
        """Writes one of fp8opt's own checkpoints, with the trained weights. All ranks call it together."""
        self._require_between_steps("save")
        self._bound().save(self._rules(), Path(path), user_data, keep_last, background)

    def wait_for_save(self) -> None:
        """Waits for a background save, and raises its error. All ranks call it together."""
        if self._own.binding is not None:
            self._own.binding.wait_for_save()

    def load(
        self,
        path: str | os.PathLike[str],
        *,
        optimizer_state: bool = True,
        keep_settings: bool = False,
        partial: bool = False,
        grow_rows: bool = False,
    ) -> LoadReport:
        """Reads one of fp8opt's own checkpoints, into the weights too. All ranks call it together."""
        self._require_between_steps("load")
        binding = self._bound()
        if binding.monitor is not None:
            binding.monitor.close()
        with binding.ordered():
            binding.send(self._rules())
            before = binding.core.groups()
            report = LoadReport(
                *binding.core.load(Path(path), optimizer_state, keep_settings, partial, grow_rows)
            )
            kinds, after = self._kinds(self.param_groups), binding.core.groups()
            for group, kind, old, new in zip(self.param_groups, kinds, before, after, strict=True):
                if new != old:
                    set_values(group, kind, new)
        self._own.settings = binding.core.settings()
        self._own.consolidated = None
        binding.forget_sent_values()
        torch.autograd.graph.increment_version(list(binding.index))
        return report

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

    def _read(self, parameter: Tensor, average: bool) -> Tensor:
        binding = self._bound()
        if parameter not in binding.index:
            if not any(parameter is other for other in self._parameters()):
                raise ArgumentError("that tensor is not one of this optimizer's parameters")
            return parameter.detach().to(torch.float32, copy=True)
        layout = binding.roster.members[binding.index[parameter]].layout
        values = torch.empty(layout.size, dtype=torch.float32, device="cpu")
        with binding.ordered():
            binding.core.read_whole(binding.index[parameter], average, values)
        return layout.shaped(values.to(layout.device))

    def _usual_kind(self, group: Mapping[str, Any]) -> str:
        """That of a group which names no optimizer of its own."""
        raise NotImplementedError

    def _kinds(self, groups: list[Group]) -> list[str]:
        return [group.get("optimizer") or self._usual_kind(group) for group in groups]

    def _refuse_lacking(self, group: Mapping[str, Any]) -> None:
        for key, only in self._LACKING.items():
            if group.get(key, only) != only:
                raise ArgumentError(f"fp8opt's {type(self).__name__} does not have {key}={group[key]!r}")

    def _own_defaults(self, group: Group) -> Group:
        """A group with another optimizer takes only the rate and the decay from this one."""
        kind = group.get("optimizer")
        if kind is None:
            return {}
        if kind not in KEYS:
            raise ArgumentError(f"optimizer is {kind!r}, but must be one of {', '.join(KEYS)}")
        return {} if kind == self._usual_kind({**self.defaults, **group}) else KEYS[kind]

    def _check_group(self, group: Group, number: int) -> None:
        self._refuse_lacking(group)
        (rule,) = rules_of([group], self._kinds([group]))
        rule.check(number)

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
            self.wait_for_save()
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

    @torch.no_grad()
    def _make_portable(self, state_dict: StateDict) -> None:
        if self._own.binding is None:
            return
        entries = (
            self._own.consolidated
            if self._own.binding.shards
            else self._own.binding.portable_entries(self._own.state)
        )
        if entries is None:
            raise _native.Error(
                "the state is sharded, and has not been gathered on this rank since the last step; "
                "first call consolidate_state_dict() on all ranks, with to=None if more than rank 0 need it"
            )
        for key, _, parameter, _ in keyed(state_dict, self.param_groups):
            if parameter in entries:
                state_dict["state"][key] = dict(entries[parameter])
        state_dict["param_groups"][0][PROGRESS] = self._own.binding.progress()

    @torch.no_grad()
    def _check_and_seal(self, state_dict: StateDict, grow_rows: bool) -> StateDict:
        saved = state_dict["param_groups"]
        sizes = [[len(group["params"]) for group in each] for each in (saved, self.param_groups)]
        if sizes[0] != sizes[1]:
            return state_dict  # which PyTorch refuses
        groups = [
            merged_group(saved[number], own, self.defaults, number)
            for number, own in enumerate(self.param_groups)
        ]
        for number, group in enumerate(groups):
            self._check_group(group, number)
        entries = sealed_entries(state_dict, self.param_groups, self._kinds(groups), grow_rows)
        groups[0][PROGRESS] = checked_progress(groups[0][PROGRESS], entries)
        self.wait_for_save()
        return {**state_dict, "state": entries, "param_groups": groups}
