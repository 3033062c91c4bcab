"""The parameters that an optimizer trains, and what has become of them since the last step."""

import functools
import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, compress, repeat
from typing import Any

import torch
from torch import Tensor

from .._native import ArgumentError, Core
from ._layout import WEIGHT_TYPES, Layout, local_of

Group = dict[str, Any]

# Their addresses, the parameters that have one, and copies that have to outlive the step.
Gradients = tuple[list[int], list[Tensor], list[Tensor]]

GRAD_TYPES: dict[Any, str] = {**WEIGHT_TYPES, torch.float8_e4m3fn: "e4m3", torch.float8_e5m2: "e5m2"}

# An empty shard has no memory, yet it has to count the steps on which the others have a gradient.
NO_ELEMENTS = 256


def named_parameters(groups: list[Group]) -> Iterator[tuple[str, Tensor, int]]:
    """With the number of each one's group. One without a name is called by its key in `state_dict`."""
    first = 0
    for number, group in enumerate(groups):
        names = group.get("param_names", ())
        for index, parameter in enumerate(group["params"]):
            yield (names[index] if index < len(names) else f"params.{first + index}"), parameter, number
        first += len(group["params"])


def listed(group: Group) -> list[tuple[str, Tensor]] | None:
    """Of a group that no optimizer has taken yet, with any names. None if PyTorch will refuse them."""
    given = group["params"]
    if isinstance(given, set):
        return None
    group["params"] = [given] if isinstance(given, Tensor) else list(given)
    names = chain(group.get("param_names", ()), repeat(""))
    pairs = [
        item if isinstance(item, tuple) else (name, item)
        for item, name in zip(group["params"], names, strict=False)
    ]
    return pairs if all(isinstance(pair[-1], Tensor) for pair in pairs) else None


def part_of(group: Group, places: Sequence[int]) -> Group:
    """A copy of a group that has been `listed`, with some of its parameters."""
    lists = (key for key in ("params", "param_names") if key in group)
    return {**group, **{key: [group[key][place] for place in places] for key in lists}}


def firsts_then_rest(parts: Sequence[Sequence[Group]]) -> list[Group]:
    """Lines up the parts of divided groups, so that the groups that were given keep their places."""
    return [first for first, *_ in parts] + [part for _, *rest in parts for part in rest]


@dataclass
class Member:
    name: str
    parameter: Tensor = field(compare=False)
    group: int
    layout: Layout
    ties: list[Tensor] = field(default_factory=list, compare=False)  # other parameters over the same memory

    @property
    def weights(self) -> tuple[Tensor, ...]:
        return self.parameter, *self.ties

    @property
    def name_in_memory(self) -> str:
        """So that no checkpoint is loaded into elements that lie in another order."""
        order = ",".join(map(str, self.layout.order))
        return f"{self.name}.permute({order})" if self.layout.is_permuted else self.name


def members_of(groups: list[Group], state: Mapping[Tensor, Any]) -> tuple[list[Member], list[Tensor]]:
    """Returns the trained parameters, and then the frozen ones. One that was trained once keeps its state."""
    members: list[Member] = []
    frozen: list[Tensor] = []
    by_memory: dict[int, Member] = {}
    for name, parameter, group in named_parameters(groups):
        if not (parameter.requires_grad or parameter.grad is not None or state.get(parameter)):
            frozen.append(parameter)
            continue
        member = Member(name, parameter, group, Layout.of(parameter, name))
        address = local_of(parameter).data_ptr() if member.layout.size else id(parameter)
        if address == 0:
            raise ArgumentError(f"{name} has no memory of its own; it may be freed, quantized or wrapped")
        first = by_memory.setdefault(address, member)
        if first is member:
            members.append(member)
        elif (first.group, first.layout) != (member.group, member.layout):
            raise ArgumentError(
                f"{first.name} and {name} share their memory, but not their group, shape and type"
            )
        elif not any(parameter is other for other in first.weights):
            first.ties.append(parameter)
        if member.layout.device != members[0].layout.device:
            raise ArgumentError(
                f"{members[0].name} is on {members[0].layout.device} and {name} on {member.layout.device}; "
                "make an optimizer for each device"
            )
    return members, frozen


def align(member: Member) -> None:
    """A weight that is mapped from a file may start in the middle of an element."""
    if member.layout.mesh is None and member.parameter.data_ptr() % member.parameter.element_size():
        aligned = member.parameter.detach().clone()
        for parameter in member.weights:
            parameter.data = aligned


TRAITS_OF = operator.attrgetter("layout", "dtype", "shape", "device")


def are_as_usual(grads: Sequence[Any], usual: Sequence[tuple[Any, Any]]) -> bool:
    """Whether they are plain tensors with these traits and strides. It has no loop in Python."""
    return (
        set(map(type, grads)) <= {Tensor}
        and all(map(operator.eq, map(TRAITS_OF, grads), map(operator.itemgetter(0), usual)))
        and all(map(operator.eq, map(Tensor.stride, grads), map(operator.itemgetter(1), usual)))
        and not any(map(Tensor.is_neg, grads))
    )


@functools.cache
def shared(value: Any) -> Any:
    """One object for all equal ones, which stays in the processor's cache while a step compares with it."""
    return value


def identities(groups: list[Group]) -> list[list[int]]:
    return [list(map(id, group["params"])) for group in groups]


class Roster:
    """A step runs through the loops here for every tensor, so they do as little as they can."""

    def __init__(self, groups: list[Group], state: Mapping[Tensor, Any]) -> None:
        self.members, self._frozen = members_of(groups, state)
        self._identities = identities(groups)
        self._weights = [weight for member in self.members for weight in member.weights]
        self._is_sharded = any(member.layout.mesh is not None for member in self.members)
        self._usual_grads: list[tuple[Any, Any]] = [(None, None)] * len(self.members)
        self._settle()

    def addresses(self) -> list[int]:
        return [local_of(member.parameter).data_ptr() for member in self.members]

    def follow(self, groups: list[Group], state: Mapping[Tensor, Any], core: Core) -> bool:
        """Returns whether the same parameters are still trained, and have at most moved to other memory."""
        if identities(groups) != self._identities:
            return False
        if any(parameter.requires_grad or parameter.grad is not None for parameter in self._frozen):
            return False
        if all(map(operator.eq, self._fingerprints(), self._seen)):
            return True
        members, _ = members_of(groups, state)
        if members != self.members or [len(m.ties) for m in members] != [len(m.ties) for m in self.members]:
            return False
        self._settle()
        core.move_weights(self.addresses())
        return True

    def has_moved(self, index: int) -> bool:
        return local_of(self.members[index].parameter).data_ptr() != self._addresses[index]

    def gradients(self, core: Core) -> Gradients:
        return self._usual_gradients() or self._any_gradients(core)

    def gradient(self, index: int, core: Core) -> tuple[int, Tensor | None]:
        """One member's: its address or 0, and the tensor that has to outlive the use of that."""
        member = self.members[index]
        grads = [weight.grad for weight in member.weights if weight.grad is not None]
        if not grads:
            return 0, None
        run = self._usable_gradient(index, grads, core)
        return run.data_ptr() if member.layout.size else NO_ELEMENTS, run

    def _usual_gradients(self) -> Gradients | None:
        if len(self._weights) != len(self.members):
            return None
        every = list(map(operator.attrgetter("grad"), self._weights))
        is_present = [grad is not None for grad in every]
        lists: list[list[Any]] = [every, self._usual_grads, self._weights]
        grads, usual, stepped = (list(compress(each, is_present)) for each in lists)
        if not are_as_usual(grads, usual):
            return None
        addresses = [0 if grad is None else grad.data_ptr() for grad in every]
        if addresses.count(0) + len(grads) != len(every) or functools.reduce(operator.or_, addresses, 0) % 4:
            return None
        return addresses, stepped, []

    def _any_gradients(self, core: Core) -> Gradients:
        addresses: list[int] = []
        stepped: list[Tensor] = []
        copies: list[Tensor] = []
        for index, member in enumerate(self.members):
            address, run = self.gradient(index, core)
            addresses.append(address)
            if run is not None:
                copies.append(run)
                stepped += member.weights
        return addresses, stepped, copies

    def _usable_gradient(self, index: int, grads: list[Tensor], core: Core) -> Tensor:
        member = self.members[index]
        layout = member.layout
        for grad in grads:
            if grad.layout is not torch.strided or grad.dtype not in GRAD_TYPES:
                kind = grad.dtype if grad.layout is torch.strided else grad.layout
                raise ArgumentError(
                    f"the gradient of {member.name} is {kind}; it has to be dense, and of at most 32 bits"
                )
        grads = list(map(layout.sharded_alike, grads))  # tensor parallelism leaves some as partial sums
        total = local_of(grads[0])
        if (tuple(total.shape), total.device) != (layout.shape, layout.device):
            raise ArgumentError(
                f"{member.name} is {layout.shape} on {layout.device}, "
                f"but its gradient is {tuple(total.shape)} on {total.device}"
            )
        for grad in grads[1:]:
            total = total.float() + local_of(grad)
        run = layout.in_memory_order(total)
        is_plain = type(run) is Tensor and not run.is_neg() and run.data_ptr() != 0
        is_usable = is_plain and run.is_contiguous() and run.data_ptr() % run.element_size() == 0
        if not is_usable:
            run = torch.empty(run.shape, dtype=run.dtype, device=run.device).copy_(run)
        core.set_grad_type(index, GRAD_TYPES[run.dtype])
        self._usual_grads[index] = shared((TRAITS_OF(total), total.stride())) if is_usable else (None, None)
        return run

    def _settle(self) -> None:
        for member in self.members:
            align(member)
        self._addresses = self.addresses()
        self._seen = [(address, *map(shared, rest)) for address, *rest in self._fingerprints()]

    def _fingerprints(self) -> Iterator[tuple[Any, ...]]:
        weights = map(local_of, self._weights) if self._is_sharded else self._weights
        return ((weight.data_ptr(), weight.dtype, weight.shape, weight.stride()) for weight in weights)
