"""Fused optimizers with compressed state.

The optimizers are in `fp8opt.torch`. This module has the errors, and does not import PyTorch. The library
logs to the logger called `fp8opt`.
"""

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

Error.__doc__ = "The base of all of fp8opt's errors."
ArgumentError.__doc__ = "An argument is wrong, or a call came at the wrong time. It is also a `ValueError`."
ConfigError.__doc__ = "A setting is malformed, out of range or not supported. It is also a `ValueError`."
LossScaleError.__doc__ = "Gradients overflow even at the lowest loss scale. The state can still be saved."
CheckpointError.__doc__ = "A checkpoint is damaged, is not one this version reads, or does not fit the model."
IoError.__doc__ = "The file system refused an operation. It is also an `OSError`."
DeviceError.__doc__ = "The GPU is missing, is out of memory or has failed."
CommunicationError.__doc__ = "Another rank has failed, or did not answer in time."


def has_checkpoint(path: str | os.PathLike[str]) -> bool:
    """Returns whether `path` is a checkpoint that `fp8opt.torch.Optimizer.save` wrote, or holds one.

    Use it to choose between starting and resuming a run. It does not check the checkpoint's contents.
    """
    return _native.has_checkpoint(Path(path))
