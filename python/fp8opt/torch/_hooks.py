"""How held and released gradients get from autograd to their optimizer."""

import gc
import threading
import weakref
from collections.abc import Iterable
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from .._native import ArgumentError
from ._roster import named_parameters

if TYPE_CHECKING:
    from ._driver import Driver

attached: "weakref.WeakSet[Hooks]" = weakref.WeakSet()


def hooks_on(parameter: Tensor) -> list["Hooks"]:
    every = parameter._post_accumulate_grad_hooks or {}
    return [hook for hook in every.values() if isinstance(hook, Hooks)]


def refuse_takers(parameter: Tensor, most: int) -> None:
    """Raises ArgumentError if more optimizers than `most` would take its gradient."""

    def names() -> list[str]:
        return [name for hooks in hooks_on(parameter) if (name := hooks.name_of(parameter))]

    if len(hooks_on(parameter)) <= most or len(names()) <= most:
        return
    gc.collect()  # one that has been replaced may linger in a cycle
    if len(found := names()) > most:
        raise ArgumentError(
            f"{found[0]} belongs to two optimizers, but one that holds or releases gradients leaves none for "
            "another. Delete the one that is out of use, and whatever refers to it, such as its scheduler"
        )


def refuse_hooked(optimizer: "Driver") -> None:
    """For one that borrows gradients, and would find none."""
    if attached:
        for _, parameter, _ in named_parameters(optimizer.param_groups):
            refuse_takers(parameter, 0)


class Hooks:
    """The hook on each of an optimizer's parameters. It keeps neither alive, and goes with the optimizer."""

    def __init__(self, optimizer: "Driver") -> None:
        self._optimizer = weakref.ref(optimizer)
        self._handles: list[RemovableHandle] = []
        self._watched_passes: set[int] = set()
        self._lock = threading.RLock()  # several threads may make backward passes
        attached.add(self)
        weakref.finalize(optimizer, self._remove)

    def attach(self, parameters: Iterable[Tensor]) -> None:
        for parameter in parameters:
            if parameter.requires_grad and parameter.is_leaf and self not in hooks_on(parameter):
                self._handles.append(parameter.register_post_accumulate_grad_hook(self))  # type: ignore[no-untyped-call]

    def revive(self, parameters: Iterable[Tensor]) -> None:
        """After `torch.utils.swap_tensors` a parameter still lists its hooks, but autograd has lost them."""
        if torch._C._current_autograd_node() is None:  # or else one of them may be running
            for parameter in filter(hooks_on, parameters):
                parameter._post_accumulate_grad_hooks = parameter._post_accumulate_grad_hooks

    def name_of(self, parameter: Tensor) -> str:
        """Empty if the optimizer has gone, or no longer has the parameter."""
        optimizer = self._optimizer()
        members = named_parameters(optimizer.param_groups if optimizer else [])
        return next((name for name, member, _ in members if member is parameter), "")

    @torch.compiler.disable
    def __call__(self, parameter: Tensor) -> None:
        refuse_takers(parameter, 1)
        if (optimizer := self._optimizer()) is not None:
            with self._lock, torch.no_grad(), torch._C.DisableTorchFunction():
                optimizer._take(parameter)
                self._watch_pass()

    def _watch_pass(self) -> None:
        number = torch._C._current_graph_task_id()
        if number >= 0 and number not in self._watched_passes:
            self._watched_passes.add(number)
            torch.autograd.Variable._execution_engine.queue_callback(lambda: self._end_pass(number))

    def _end_pass(self, number: int) -> None:
        self._watched_passes.discard(number)
        if (node := torch._C._current_autograd_node()) is not None:
            # A re-entrant checkpoint has made this pass inside a node of another, which is not over.
            def resume(*_: object) -> None:
                handle.remove()
                self._watch_pass()

            handle = node.register_hook(resume)
        elif (optimizer := self._optimizer()) is not None:
            with self._lock, torch.no_grad(), torch._C.DisableTorchFunction():
                optimizer._end_pass()

    def _remove(self) -> None:
        attached.discard(self)
        for handle in self._handles:
            handle.remove()
