"""The library's optimizer over the parameters as they are now. When they change, another takes its place."""

import atexit
import ctypes
import functools
import json
import weakref
from collections.abc import Iterator, MutableMapping, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .. import _native
from .._native import ArgumentError
from ._entries import Entry, check, portable
from ._layout import WEIGHT_TYPES, local_of
from ._live_state import LiveState, Published, view_of
from ._monitor import monitor_for
from ._products import Products
from ._ranks import Transport, group_of_meshes
from ._reports import StepReport, pass_on_log, report_of
from ._roster import Group, Member, Roster
from ._rules import ROLES, Rule, on_gpu
from ._state_dict import read_progress

State = MutableMapping[Tensor, Any]

UNSEEN = object()  # holds the place of an entry that is not published


@functools.cache
def pytorchs_threads() -> int:
    """The entry point of the OpenMP runtime that PyTorch has loaded, or 0 if it is built without one."""
    entry_point = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    return 0 if entry_point is None else ctypes.cast(entry_point, ctypes.c_void_p).value or 0


def shape_for_muon(member: Member) -> Sequence[int]:
    """Muon does not mind the order of a matrix's columns, so a filter may be in any memory format."""
    layout = member.layout
    matrix = _native.matrices_in(layout.whole_shape)
    if matrix is None:
        raise ArgumentError(f"{member.name} is {layout.whole_shape}, but Muon takes only matrices")
    if not layout.is_permuted:
        return layout.shape
    if layout.order[0] != 0 or matrix != (layout.shape[0], layout.size // layout.shape[0]):
        strides = member.parameter.stride()
        raise ArgumentError(f"{member.name} has the strides {strides}; make it contiguous for Muon")
    return matrix


def weight_of(
    member: Member, address: int, kind: str
) -> tuple[str, str, Sequence[int], Sequence[int], Sequence[int], int, int]:
    layout = member.layout
    whole_shape, offsets = (
        (layout.whole_shape, layout.offsets) if layout.shape != layout.whole_shape else ((), ())
    )
    return (
        member.name_in_memory,
        WEIGHT_TYPES[layout.dtype],
        shape_for_muon(member) if kind == "muon" else layout.shape_in_memory,
        whole_shape,
        offsets,
        address,
        member.group,
    )


saving: "weakref.WeakSet[Binding]" = weakref.WeakSet()  # in the background


@atexit.register
def finish_saves() -> None:
    """Python does not destroy all that is left when it ends."""
    for binding in list(saving):
        binding.wait_for_save()


class Binding:
    """With other ranks, all of them make it together. If that fails, `state` is as it was."""

    def __init__(
        self,
        groups: list[Group],
        rules: list[Rule],
        state: State,
        progress: str,
        settings: str,
        process_group: dist.ProcessGroup | None,
    ) -> None:
        self.roster = Roster(groups, state)
        members = self.roster.members
        kinds = [rules[member.group].kind for member in members]
        for member, kind in zip(members, kinds, strict=True):
            check(state.get(member.parameter, {}), ROLES[kind], member.layout.whole_shape, member.name)
        self.device = members[0].layout.device if members else torch.device("cpu")
        is_replicated = all(member.layout.mesh is None for member in members)
        ranks = process_group or group_of_meshes(members)
        self._transport = Transport(ranks, self.device) if ranks and dist.get_world_size(ranks) > 1 else None
        self.shards = is_replicated and self._transport is not None
        is_cuda = self.device.type == "cuda"
        self._stream = torch.cuda.Stream(self.device) if is_cuda else None  # type: ignore[no-untyped-call]
        self._was_captured = False
        self._products = Products(self.device) if any(rule.kind == "muon" for rule in rules) else None
        self._forms = [rule.form for rule in rules]
        self._sent_values: list[list[float] | None] = [None] * len(rules)

        if self._stream is not None:
            torch.cuda.empty_cache()  # the state does not come from PyTorch's pool
        with self.ordered():
            self.core = _native.Core(
                list(map(weight_of, members, self.roster.addresses(), kinds)),
                [rule.native() for rule in rules],
                settings,
                -1 if self._stream is None else self.device.index,
                0 if self._stream is None else self._stream.cuda_stream,
                self._transport,
                self.shards,
                self._products,
                pytorchs_threads(),
            )
            self.send(rules)
            if progress:
                self.core.restore(read_progress(progress))
            self._live = [
                LiveState(self.core, index, member, ROLES[kinds[index]], self.shards)
                for index, member in enumerate(members)
            ]
            for live in self._live:
                if entry := state.get(live.member.parameter):
                    live.take(entry)
        self.index = {weight: index for index, member in enumerate(members) for weight in member.weights}
        self._published: Published | None = None
        for member in members:
            state[member.parameter] = UNSEEN
        self._names = {member.name_in_memory: member.name for member in members}
        self.monitor = monitor_for(self.core, settings, self._names)
        if self.monitor is not None:
            weakref.finalize(self, self.monitor.close)

    def publish(self, state: State) -> None:
        """Entries that anybody may hold are checked on every step, so they wait until they are asked for."""
        if self._published is None:
            with torch.no_grad(), torch.inference_mode(False):
                self._published = Published({live.member.parameter: live.entry() for live in self._live})
            state.update(self._published.entries)

    def withdraw(self, state: State) -> None:
        if self._is_untouched(state):
            self._published = None
            state.update((live.member.parameter, UNSEEN) for live in self._live)

    def _is_untouched(self, state: State) -> bool:
        return self._published is None or self._published.are_untouched(state)

    @contextmanager
    def ordered(self) -> Iterator[None]:
        """The library has a stream of its own. Within this, its work is as if on the current one."""
        try:
            if self._stream is None:
                yield
                return
            current = torch.cuda.current_stream(self.device)
            self._stream.wait_stream(current)
            try:
                with torch.cuda.device(self.device), torch.cuda.stream(self._stream):
                    yield
            finally:
                current.wait_stream(self._stream)
        finally:
            pass_on_log()

    @contextmanager
    def updating(self) -> Iterator[None]:
        """As `ordered`, for a call in which Muon may multiply."""
        with self.ordered(), self._products.in_full_precision() if self._products else nullcontext():
            yield

    def follow(self, groups: list[Group], rules: list[Rule], state: State) -> bool:
        """Returns whether it still fits. It does not once somebody has replaced a part of `state`."""
        if [rule.form for rule in rules] != self._forms or not self._is_untouched(state):
            return False
        with self.ordered():
            self.core.set_threads(torch.get_num_threads())
            return self.roster.follow(groups, state, self.core)

    def send(self, rules: list[Rule]) -> None:
        # A replay puts its own addresses and values back, so from then on none can be taken as known.
        self._was_captured |= self._stream is not None and torch.cuda.is_current_stream_capturing()
        for group, rule in enumerate(rules):
            values = rule.on_host()
            if values != self._sent_values[group] or self._was_captured:
                self.core.set_group(group, values)
                self._sent_values[group] = values
            for place, value in enumerate(rule.values):
                if on_gpu(value):
                    self._sent_values[group] = None
                    for memory in self.core.group_memory(group):
                        self.view(memory).view(torch.float64)[place] = value

    def forget_sent_values(self) -> None:
        self._sent_values = [None] * len(self._sent_values)

    def report_loss(self, loss: Tensor | float | None) -> None:
        """Within `ordered`, just before a step."""
        if isinstance(loss, Tensor) and loss.is_cuda and self._stream is not None:
            on_device = local_of(loss).to(self.device, torch.float32)
            self.core.report_loss_at(on_device.data_ptr())
        elif loss is not None:
            self.core.report_loss(float(local_of(loss) if isinstance(loss, Tensor) else loss))

    def last_step(self) -> StepReport:
        with self.ordered():
            return report_of(self.core.last_step(), self._names)

    def after_step(self) -> None:
        if self.monitor is not None and not (self._stream and torch.cuda.is_current_stream_capturing()):
            self.monitor.after_step()

    def step(
        self, rules: list[Rule], loss: Tensor | float | None, scale: Tensor | None, overflow: Tensor | None
    ) -> None:
        """The last two are a GradScaler's."""
        addresses, stepped, _copies = self.roster.gradients(self.core)
        of_scaler = [
            None if value is None else torch.as_tensor(value).to(self.device, torch.float32)
            for value in (scale, overflow)
        ]
        with self.updating():
            self.send(rules)
            self.report_loss(loss)
            if overflow is not None:
                self.core.follow_scaler(*(0 if value is None else value.data_ptr() for value in of_scaler))
            self.core.step(addresses, self._was_captured)
        torch.autograd.graph.increment_version(stepped)

    def save(self, rules: list[Rule], path: Path, user_data: bytes, keep_last: int, background: bool) -> None:
        with self.ordered():
            self.send(rules)
            self.core.save(path, user_data, keep_last, background)
        if background:
            saving.add(self)
        if self.monitor is not None:
            self.monitor.flush()

    def wait_for_save(self) -> None:
        saving.discard(self)
        with self.ordered():
            self.core.wait_for_save()

    def view(self, memory: tuple[int, int]) -> Tensor:
        return view_of(memory, self.device, self.core)

    def progress(self) -> str:
        with self.ordered():
            return json.dumps(self.core.progress())

    def portable_entries(self, state: State, to: int | None = None) -> dict[Tensor, Entry]:
        """Those that are in its own form. All ranks together gather sharded ones, on rank `to` or on all."""
        self.publish(state)
        entries = {}
        for live in self._live:
            entry: Any = state.get(live.member.parameter)
            if not live.is_form_of(entry):
                continue
            if self._transport is not None and self.shards:
                runs = self._transport.gather(entry, live.owned.start, to)
                entry = None if runs is None else live.shaped(runs)
            if entry is not None:
                entries[live.member.parameter] = portable(entry, live.member.layout)
        return entries
