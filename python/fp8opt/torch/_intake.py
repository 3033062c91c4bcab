"""The steps of a Binding whose gradients are held or released: each is open from its first gradient on."""

from collections.abc import Iterable

import torch
from torch import Tensor

from .._native import ArgumentError
from ._binding import Binding
from ._ddp import refuse_wrapped, refuse_written_back
from ._rules import Rule, on_gpu


def snapshot(rules: list[Rule]) -> list[object]:
    """Reading a tensor on a GPU would wait, so its count of writes stands for its value."""

    def of(value: float | Tensor) -> object:
        return (id(value), value._version) if isinstance(value, Tensor) and on_gpu(value) else float(value)

    return [(rule.form, *map(of, rule.values)) for rule in rules]


class Intake:
    def __init__(self, binding: Binding) -> None:
        self._binding = binding
        self._core = binding.core
        self.releases = self._core.releases()
        self._has_looked_for_ddp = False
        self._has_had_pass = False  # in this step
        self._released_with: list[object] = []

    @property
    def is_mid_step(self) -> bool:
        return self._core.is_mid_step()

    def begin(self, rules: list[Rule]) -> None:
        self._has_had_pass = False
        if self.releases:
            self._released_with = snapshot(rules)
            with self._binding.ordered():
                self._binding.send(rules)

    def take(self, parameter: Tensor) -> None:
        """In a backward pass."""
        if not self._has_looked_for_ddp:
            refuse_wrapped(self._binding.index)
            self._has_looked_for_ddp = True
        index = self._binding.index.get(parameter)
        if index is None:
            return
        if self.releases and self._has_had_pass:
            raise self._dropping(index, "comes from a second backward pass", "Call step() after each")
        weights = self._binding.roster.members[index].weights
        if all(weight.grad is not None for weight in weights if weight.requires_grad):
            self._take(index)

    def take_all(self, parameters: Iterable[Tensor]) -> None:
        for parameter in parameters:
            self._take(self._binding.index[parameter])

    def end_pass(self) -> None:
        """Buckets wait for their unused parameters, and the loop may next wait for the other ranks."""
        self._has_had_pass = self.is_mid_step
        if self._has_had_pass and not self.releases:
            with self._binding.ordered():
                self._core.fill_in_missing()

    def refuse_ddp(self) -> None:
        if self._has_had_pass:
            refuse_written_back(self._binding.index)

    def step(self, rules: list[Rule], loss: Tensor | float | None) -> None:
        self._has_had_pass = False
        with self._binding.updating():
            self._core.fill_in_missing()
            if not self.releases:
                self._binding.send(rules)
            self._binding.report_loss(loss)
            self._core.step_with_taken()
        if not self.releases:
            # Which of them had a gradient on another rank is known only to the backend.
            torch.autograd.graph.increment_version(
                [each for each in self._binding.index if each.requires_grad]
            )
        elif snapshot(rules) != self._released_with:
            raise ArgumentError(
                "lr or another setting has changed between backward() and step(), but released gradients are "
                "applied in backward(). The step has been made with the earlier values; change them before it"
            )

    def discard(self) -> None:
        with self._binding.ordered():
            self._core.discard_taken()
        self._has_had_pass = False

    def refuse_change(self) -> None:
        """Another binding would lose what has been taken."""
        if self.is_mid_step:
            raise ArgumentError(
                "the parameters, their type or device, or optimizer.state have changed in the middle of a "
                "step. Undo that and call step()" + ("" if self.releases else ", or call zero_grad()")
            )

    def _take(self, index: int) -> None:
        weights = self._binding.roster.members[index].weights
        address, gradient = self._binding.roster.gradient(index, self._core)
        if gradient is None:
            return
        if self.releases and self._core.has_taken(index):
            advice = "Checkpoint a shared parameter with use_reentrant=False"
            raise self._dropping(index, "is its second in this step", advice)
        if self.releases and self._binding.roster.has_moved(index):
            raise self._dropping(
                index, "is for a weight that has moved in this step", "Move it between steps"
            )
        with self._binding.updating():
            self._core.take_grad(index, address)
        for weight in weights:
            weight.grad = None
        if self.releases:
            torch.autograd.graph.increment_version(weights)

    def _dropping(self, index: int, what: str, advice: str) -> ArgumentError:
        """Left in `.grad`, the gradient would keep the step from being closed."""
        member = self._binding.roster.members[index]
        for weight in member.weights:
            weight.grad = None
        return ArgumentError(
            f"a gradient of {member.name} {what}, and has been dropped, since released gradients are applied "
            f'at once. {advice}, or use gradients="held"'
        )
