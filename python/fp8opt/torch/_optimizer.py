"""The public calls that all the optimizers share. Their docstrings are the reference for callers."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .. import _native
from .._native import ArgumentError
from ._driver import Driver, is_number
from ._reports import LoadReport, StepReport
from ._roster import Group
from ._rules import KEYS, on_gpu, rules_of, set_values
from ._settings import Options
from ._state_dict import (
    PROGRESS,
    StateDict,
    checked_progress,
    keyed,
    merged_group,
    sealed_entries,
    widened,
)


class Optimizer(Driver):
    """The base class of fp8opt's optimizers, and a `torch.optim.Optimizer`.

    Weights may be float32, float16 or bfloat16. For a 16-bit weight the optimizer keeps further bits, which
    together with the weight make its *master*. Unlike PyTorch's optimizers, it skips a step in which a
    gradient is not finite.

    ## Arguments of every optimizer

    Besides PyTorch's arguments, each optimizer takes these keywords, which hold for all its groups.

    - `state="compact"` chooses how masters and moments are stored: `"compact"`, `"fp32"`, `"fp8"`, `"lean"`
      or `"minimal"`. For Adam these take about 3, 10, 5, 4 and 2 bytes beside each 16-bit weight. `"minimal"`
      keeps no master, which costs accuracy.
    - `max_grad_norm=None` clips the global gradient norm to this value inside the step. It does not change
      `.grad`.
    - `loss_scale=None` turns on the optimizer's own loss scale for float16. Give `"dynamic"`, which starts at
      65536, or a fixed number. See `scale`.
    - `seed=0` seeds the stochastic rounding, together with each parameter's name.
    - `process_group=None` shards the state over the ranks of this group.
    - `gradients="borrowed"` reads `.grad` in the step, as PyTorch does. `"held"` adds each gradient to a sum
      of the optimizer's own during the backward pass, and `"released"` applies it at once.
    - `held_dtype=None` is the format of held gradients: `torch.float16`, which is the default,
      `torch.bfloat16`, `torch.float32` or `"e4m3"`.
    - `tensor_clipping=None` clips each released gradient at this multiple of the running mean of its own
      norms, such as 2. Released gradients cannot use `max_grad_norm`.
    - `offload=0` is the share of the state, from 0 to 1, that a GPU keeps in pinned host memory. It does
      nothing on the CPU.
    - `weight_average=None` keeps a running average of the weights with this decay, such as 0.999, in 4 more
      bytes for each weight. The method `weight_average` reads it.
    - `spike_threshold=None` skips a step whose gradient norm is above this multiple of the recent ones. It
      first watches 10 steps, skips at most 4 in a row, and does not work with released gradients.
    - `tensor_norms=False`, if true, puts each gradient's norm into `last_step` and into the history that
      `fp8opt doctor` reads.

    Of PyTorch's arguments, `amsgrad`, `maximize`, `differentiable`, `dampening`, `lr_decay` and
    `initial_accumulator_value` have to keep their defaults, and `eps` must not be 0. `foreach` and
    `capturable` make no difference, and `fused` matters only to a `GradScaler`.

    ## Groups

    Each step reads every group's learning rate, betas, eps, weight decay and momentum, so all of PyTorch's
    schedulers work. A rate that a scheduler takes below zero counts as zero.

    A group may have its own `"state"`. It may also have its own `"optimizer"`, which is `"adamw"`, `"adam"`,
    `"sgd"`, `"lion"`, `"adagrad"` or `"muon"`. Such a group takes this optimizer's rate and weight decay, and
    otherwise the defaults of its own class.

    ## Parameters

    Pass `model.named_parameters()` if you can, since errors, reports and checkpoints use the names.

    The state is made by the first call that needs it, so a framework may move, convert or shard the model
    after it has made the optimizer. If that happens later, or you add a group or unfreeze a parameter, the
    state is made again from the old one. For that moment it takes twice its memory, and the history of steps
    starts afresh.

    - You may write to a weight, also through `.data`. The next step starts from the new value, to within half
      of its last place.
    - A parameter that is frozen or has no gradient is left alone. One that has always been frozen has no
      state, and may have any type.
    - Two parameters that share their memory are updated once, with the sum of their gradients.
    - `channels_last` and other orders of dimensions work in place. A gradient in another order than its
      weight is copied for the step.
    - A weight from a mapped file that is not aligned to its element size is moved to aligned memory, once.
    - You may edit, replace or remove a part of `optimizer.state`, and the next step takes that up. Its
      entries have the keys that `state_dict` lists, and no others. Once you have read `optimizer.state`, each
      step takes about a microsecond more for each tensor to check it.
    - These are refused: float64, complex and sparse tensors, tensors with gaps between their elements, two
      devices in one optimizer, and FSDP2's `CPUOffloadPolicy`.

    ## On a GPU

    A step is ordered with the current stream and does not wait for the GPU, but the calls that return numbers
    do. After a first step, you can capture steps in a CUDA graph. Give `lr` as a tensor on the GPU if replays
    are to follow it. The state does not come from PyTorch's allocator, so `torch.cuda.memory_allocated`
    leaves it out.

    ## Held and released gradients

    With `gradients="held"` or `"released"`, a hook takes each gradient during the backward pass and frees it,
    so `.grad` stays `None`. The training loop stays as it is. In one process, holding saves memory only in a
    format that is narrower than the weights. Autograd still needs room for its largest gradient, and three
    times that for a tied embedding.

    - **`clip_grad_norm_` and a framework's clipping see no gradients, and clip nothing.** Use `max_grad_norm`
      or `tensor_clipping`, and give Hugging Face's Trainer `max_grad_norm=0`.
    - A `GradScaler`'s `step` is refused, though released gradients have been applied by then. Use
      `loss_scale`.
    - If you set `.grad` yourself, the next backward pass or `step` takes it.
    - Between `backward()` and `step`, you cannot save, load or copy the optimizer, add a group, or convert
      the model. Each is refused, and the step stays open.
    - Released gradients allow one backward pass in a step, and no parameter may be in two checkpointed
      regions with `use_reentrant=True`. If a rate or another setting changes after `backward()`, `step`
      finishes the step with the earlier value, and then raises an error.
    - A second fp8opt optimizer for the same parameters is refused. One of PyTorch's finds no gradients until
      this one has been deleted.
    - A CUDA graph has to capture the backward pass and `step` together.

    ## float16

    `torch.amp.GradScaler` works as usual. With `fused=True`, or with float16 gradients, the step unscales and
    skips by itself, so the scaler does not wait for the GPU. As with PyTorch's fused optimizers, Lightning
    then refuses its `gradient_clip_val`, and Accelerate advances a schedule on a skipped step. A scaler
    refuses `unscale_` for float16 gradients, so clip those with `max_grad_norm`. Instead of a scaler, you can
    use `loss_scale` and `scale`.

    ## Several processes

    **Under DDP** nothing changes, and the replicas keep the same bits. With a `process_group`, each rank
    keeps and updates only its share of the state, and the step gathers the weights. Call
    `consolidate_state_dict` before `state_dict` then. Such an optimizer cannot be pickled or copied.

    **With held gradients** and a `process_group`, the optimizer averages the gradients itself during every
    backward pass, and each rank keeps only its share of them, as in ZeRO stage 2. Do not wrap the model in
    DDP. That is refused for held and released gradients, and so is the Trainer on several processes, which
    uses DDP. Start all ranks from the same weights, and make the same number of backward passes on each; they
    may use different parameters. Released gradients need a single rank.

    **Under FSDP2** the state is sharded with the parameters, and the norm and a skip are global. Gradients
    can be held, and FSDP2 averages them. The ranks are those of the parameters' mesh, unless `process_group`
    names more, as a pipeline needs. Its stages then have to give their parameters different names.

    The same gradients give the bits of one process wherever a shard starts on a multiple of 128 elements, and
    otherwise agree within rounding.

    With sharded state or DTensors, **all ranks have to make these calls together**: the first call that needs
    the state, whichever it is, and every `step`, `master`, `weight_average`, `consolidate_state_dict`,
    `save`, `wait_for_save` and `load`. With held gradients, that also goes for `zero_grad` in the middle of a
    step.
    """

    def add_param_group(self, param_group: Group) -> None:
        """Adds a group of parameters, as in PyTorch, and keeps the state of the others.

        Besides PyTorch's keys, the group may have `"state"` and `"optimizer"`. The other arguments that
        `Optimizer` lists belong to the whole optimizer, and are refused here.
        """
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
        """Updates the weights, or skips the step if a gradient is not finite. `last_step` tells which.

        If there is a `closure`, it is called first, with gradients enabled, and `step` returns its result.
        That also counts as the step's loss, unless you have called `report_loss`.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._update(loss)
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clears the gradients as in PyTorch: it sets them to `None`, or to zero if `set_to_none` is false.

        Between `backward()` and `step`, it discards held gradients, and all ranks have to call it together.
        It is refused there for released gradients, which have been applied already. The model's own
        `zero_grad` does nothing to either kind.
        """
        if self._own.intake is not None:
            self._own.intake.discard()
        super().zero_grad(set_to_none)

    @torch.compiler.disable
    def scale(self, loss: Tensor) -> Tensor:
        """Returns `loss` in float32, multiplied by the optimizer's own loss scale.

        ```python
        optimizer = fp8opt.torch.AdamW(model.parameters(), loss_scale="dynamic")
        optimizer.scale(loss).backward()
        optimizer.step()
        ```

        The step unscales the gradients, without the extra pass that a `GradScaler` makes. A dynamic scale
        follows DeepSpeed's rules, and is part of the state dict. An optimizer with a `loss_scale` refuses to
        step if you have never called this, or if you use a `GradScaler` too.
        """
        binding = self._bound()
        self._own.has_scaled = True
        return loss.float() * binding.view(binding.core.loss_scale_memory()).view(torch.float32)[0].clone()

    def report_loss(self, loss: Tensor | float) -> None:
        """Records `loss`, one number without the loss scale, for the next step.

        It appears in `last_step`, and in the history that `fp8opt doctor` and `fp8opt history` read. The last
        call before a step counts. It does not wait for the GPU.
        """
        if not is_number(loss):
            raise ArgumentError(f"the loss is {loss!r}, but must be one number")
        self._own.loss = loss.detach().clone() if isinstance(loss, Tensor) else loss

    def last_step(self) -> StepReport:
        """Returns the report of the latest step. On a GPU, it waits for that step to finish."""
        return (self._own.binding or self._bound()).last_step()

    def master(self, parameter: Tensor) -> Tensor:
        """Returns a float32 copy of `parameter`, with all the precision that the optimizer keeps of it.

        With sharded state, all ranks have to call it together.
        """
        return self._read(parameter, average=False)

    def weight_average(self, parameter: Tensor) -> Tensor:
        """Returns a float32 copy of the running average of `parameter`.

        The optimizer needs the argument `weight_average`. The average is that of PyTorch's `AveragedModel`
        with `get_ema_multi_avg_fn`, taken of the masters in each update. If a load brings no average, it
        starts from the loaded weights. With sharded state, all ranks have to call this together.
        """
        if not self._bound().core.has_average():
            raise ArgumentError("this optimizer keeps no average; give it one such as weight_average=0.999")
        return self._read(parameter, average=True)

    def state_bytes(self) -> int:
        """Returns the bytes that the masters and moments take on this rank, besides the weights."""
        return self._bound().core.state_bytes()

    def gradient_bytes(self) -> int:
        """Returns the bytes that held gradients take on this rank.

        That includes the buffers that have been allocated so far to send them to other ranks.
        """
        return self._bound().core.gradient_bytes()

    def state_dict(self) -> StateDict:
        """Returns the state, still compressed. It loads under `weights_only=True`, and resumes bit for bit.

        Save the model too, since the weights are part of the masters. With sharded state, call
        `consolidate_state_dict` first. Offloaded state appears as CUDA tensors, so read such a file with
        `map_location="cpu"`, or the load needs room for it on the GPU.

        A parameter's entry may have these keys. Under `state="fp32"`, its moments have PyTorch's.

        - `step` is its number of updates.
        - `exp_avg`, or another of PyTorch's names, is a moment in float32.
        - `weight_average` is the running average in float32.
        - `ROLE:STORAGE`, such as `exp_avg:direction_5`, is a compressed array as bytes, with the parameter's
          shape and one more dimension. The role `master` has only the bits that the weight lacks.
        - `ROLE:STORAGE:scales` has a byte for each 128 elements. For a DTensor or a parameter in another
          memory format it has a byte for each element, so that it can be cut and rearranged with the
          parameter. `"compact"` state then takes 5 bytes in the file for each 16-bit weight.
        - `root_offset`, `feedback_lr` and `mean_grad_norm` are single numbers, which the compact state, the
          minimal state and released gradients need.

        In the first group, `fp8opt_progress` holds the counts of steps, the loss scale, and the recent norms
        for `spike_threshold`.

        `torch.distributed.checkpoint` can save the state under FSDP2, and load it on another number of ranks.
        Follow its `load` with `set_state_dict`, since not all of the state is filled in place. It asks for
        the keys and shapes of the optimizer that it fills, so it cannot change `state`, load the state of
        PyTorch's optimizer, or go between plain tensors and DTensors; `allow_partial_load` would only hide
        that. For those, load into an optimizer like the one that saved and pass its `state_dict()` to the new
        one, or use `save` and `load`.
        """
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
        """Loads a state dict of this class with any `state`, or of PyTorch's optimizer of the same name.

        It checks everything first, so a load that is refused changes nothing. You may load the model before
        or after it.

        With `grow_rows=True`, a parameter may have more rows than were saved, as an embedding has when the
        vocabulary has grown. The saved rows keep their state, and the new ones start without moments. Put the
        trained rows into the model first.
        """
        self._require_between_steps("load_state_dict")
        with self.register_load_state_dict_pre_hook(lambda _, given: self._check_and_seal(given, grow_rows)):
            super().load_state_dict(state_dict)

    def consolidate_state_dict(self, to: int | None = 0) -> None:
        """Gathers sharded state on rank `to` of the process group, or on every rank if `to` is `None`.

        That rank can then call `state_dict` until the next step. All ranks have to call this together.
        Without sharded state it does nothing.

        Lightning calls it by itself. Accelerate's `save_state` reads the state dict on every rank, so it
        needs `to=None`. Hugging Face's Trainer needs a callback that calls this before each save.
        """
        self._require_between_steps("consolidate_state_dict")
        if self._own.binding is not None and self._own.binding.shards:
            self._own.consolidated = self._own.binding.portable_entries(self._own.state, to) or None

    @torch.no_grad()
    def torch_state_dict(self) -> StateDict:
        """Returns a state dict with float32 moments, which PyTorch's optimizer of the same name can load.

        For `Muon`, that works only if none of its parameters is left to AdamW.
        """
        return widened(self.state_dict(), self.param_groups, self._kinds(self.param_groups))

    def save(
        self,
        path: str | os.PathLike[str],
        *,
        user_data: bytes = b"",
        keep_last: int = 0,
        background: bool = False,
    ) -> None:
        """Writes one of fp8opt's own checkpoints to the directory `path`. All ranks call it together.

        Such a checkpoint is atomic and checksummed, loads on any number of ranks, and can be read by the
        `fp8opt` command. It holds the trained weights, the state and the groups' settings, but no frozen
        weights, buffers or scheduler.

        - `user_data` is your own bytes, such as the position in the data. `load` returns those of rank 0.
        - `keep_last`, if it is above 0, makes `path` a run directory. The checkpoint goes to `step-N` inside
          it, and this many are kept.
        - `background=True` returns once the state has been copied to host memory. See `wait_for_save`.
        """
        self._require_between_steps("save")
        self._bound().save(self._rules(), Path(path), user_data, keep_last, background)

    def wait_for_save(self) -> None:
        """Waits for a background save, and raises its error if it failed. All ranks call it together.

        Python also waits for the save before it exits. With several ranks, call this before you destroy the
        process group.
        """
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
        """Loads a checkpoint that `save` wrote, into the weights too. All ranks call it together.

        `path` is a checkpoint, or a run directory, whose newest good checkpoint is then loaded. Parameters
        are matched by name, so give the optimizer `named_parameters()`. A parameter in another memory format
        has the order of its dimensions added to its name, as in `conv.weight.permute(0,2,3,1)`.

        - `optimizer_state=False` loads only the weights, and leaves the moments, the counts of steps and the
          loss scale as they are.
        - `keep_settings=True` keeps this optimizer's rates, schedule, loss-scale settings, clipping and seed.
          Otherwise the saved ones replace them.
        - `partial=True` loads the parameters that fit, and lists the others in the report. You need it if
          other parameters are frozen now than at the save.
        - `grow_rows=True` loads a parameter that has more rows than were saved. The new rows keep their
          values, and start without moments.
        """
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
