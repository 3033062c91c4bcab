"""What an optimizer says about its steps and its loads."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from .. import _native

logger = logging.getLogger("fp8opt")


@dataclass(frozen=True)
class StepReport:
    step: int  # counts from 1, skipped steps included; 0 if there has been none since the last load
    skipped: bool
    skip_reason: str  # empty, "overflow", "norm_too_large" or "spike"
    grad_norm: float  # unscaled, and before clipping
    clip_factor: float
    loss_scale: float  # the one that these gradients were made with
    lr: float  # of the first group
    overflow_parameter: str  # the first whose gradient is not finite
    loss: float | None = None  # the mean over the ranks that reported one
    tensor_norms: dict[str, float] = field(default_factory=dict, hash=False)  # like grad_norm, by name


@dataclass(frozen=True)
class LoadReport:
    path: Path  # in a run directory, that of the newest good checkpoint
    step: int
    user_data: bytes

    # What a partial load left out.
    missing: list[str]
    reshaped: list[str]
    extra: list[str]

    grown: list[str] = field(default_factory=list)  # those that had fewer rows


def report_of(step: "_native._Step", names: Mapping[str, str]) -> StepReport:
    """`names` leads from the library's name of a parameter to the model's."""
    return StepReport(*step[:-1], {names.get(name, name): norm for name, norm in step[-1]})


def pass_on_log() -> None:
    for is_warning, line in _native.take_log():
        logger.log(logging.WARNING if is_warning else logging.INFO, "%s", line)
