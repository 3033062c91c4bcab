"""Fused optimizers with compressed state. The optimizers are in `fp8opt.torch`."""

import os
from pathlib import Path

from . import _native
from ._native import (
    ArgumentError,
    CheckpointError,
    CommunicationError,
    ConfigError,
    DeviceError,
    Error,
    IoError,
    LossScaleError,
)

__all__ = [
    "ArgumentError",
    "CheckpointError",
    "CommunicationError",
    "ConfigError",
    "DeviceError",
    "Error",
    "IoError",
    "LossScaleError",
    "has_checkpoint",
]
__version__ = _native.version


def has_checkpoint(path: str | os.PathLike[str]) -> bool:
    """Whether the path is one of fp8opt's checkpoints, or a run directory that holds one."""
    return _native.has_checkpoint(Path(path))
