"""What an optimizer says about its steps and its loads."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from .. import _native

logger = logging.getLogger("fp8opt")


@dataclass(frozen=True)
class StepReport:
    """What happened in one step. `Optimizer.last_step` returns it."""

    step: int
    """The step's number, from 1 and with skipped steps. It is 0 if there was none since the last load."""
    skipped: bool
    """Whether the step left the weights as they were."""
    skip_reason: str
    """Empty if it was not skipped. Otherwise `"overflow"` for a gradient that is not finite, `"spike"` for a
    norm above `spike_threshold`, or `"norm_too_large"` for one that would overflow the moments.
    """
    grad_norm: float
    """The global norm of the gradients, without the loss scale and before clipping."""
    clip_factor: float
    """What clipping multiplied the gradients by. It is 1 if they were not clipped."""
    loss_scale: float
    """The loss scale that these gradients were computed with."""
    lr: float
    """The first group's learning rate in this step."""
    overflow_parameter: str
    """The name of the first parameter whose gradient is not finite, or empty if there is none."""
    loss: float | None = None
    """The mean of the losses that the ranks gave to `Optimizer.report_loss`, or `None` if none did."""
    tensor_norms: dict[str, float] = field(default_factory=dict, hash=False)
    """The norm of each parameter's gradient, by name. It is empty without `tensor_norms=True`."""


@dataclass(frozen=True)
class LoadReport:
    """What `Optimizer.load` has loaded."""

    path: Path
    """The checkpoint that was read. In a run directory, that is the newest good one."""
    step: int
    """The step at which it was saved, counting skipped steps too."""
    user_data: bytes
    """The bytes that rank 0 gave to `Optimizer.save`."""
    missing: list[str]
    """With `partial=True`, the parameters that were not loaded because the checkpoint lacks them."""
    reshaped: list[str]
    """With `partial=True`, the parameters that were not loaded because they were saved in another shape."""
    extra: list[str]
    """With `partial=True`, the tensors in the checkpoint that no rank has a parameter for."""
    grown: list[str] = field(default_factory=list)
    """With `grow_rows=True`, the parameters that were saved with fewer rows."""


def report_of(step: "_native._Step", names: Mapping[str, str]) -> StepReport:
    """`names` leads from the library's name of a parameter to the model's."""
    return StepReport(*step[:-1], {names.get(name, name): norm for name, norm in step[-1]})


def pass_on_log() -> None:
    for is_warning, line in _native.take_log():
        logger.log(logging.WARNING if is_warning else logging.INFO, "%s", line)
