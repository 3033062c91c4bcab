"""Steps go to TensorBoard, where the configuration asks for it."""

import importlib.util
from collections.abc import Mapping
from typing import Any

import torch.distributed as dist

from .. import _native
from ..tensorboard import _scalars_of
from ._reports import logger, report_of

# Reading the history waits for a GPU, so it is not done on every step.
STEPS_BETWEEN_WRITES = 20


def require_tensorboard() -> None:
    if importlib.util.find_spec("tensorboard") is None:
        raise _native.ConfigError("the configuration turns TensorBoard on; run `pip install tensorboard`")


class Monitor:
    def __init__(self, core: _native.Core, names: Mapping[str, str], folder: str, every: int) -> None:
        self._core, self._names, self._folder, self._every = core, names, folder, every
        self._writer: Any = None
        self._written = 0  # the last step
        self._waiting = 0
        self._has_failed = False

    def after_step(self) -> None:
        self._waiting += 1
        if self._writer is None or self._waiting >= self._every:
            self._write()

    def flush(self) -> None:
        if self._writer is not None:
            self._write()

    def close(self) -> None:
        """A later step begins a new file, which hides what an abandoned branch has written from there on."""
        self.flush()
        if self._writer is not None:
            self._writer.close()
        self._writer = None

    def _write(self) -> None:
        if self._has_failed:
            return
        try:
            if self._writer is None:
                from torch.utils.tensorboard import SummaryWriter

                self._written = max((step[0] - 1 for step in self._core.steps_after(0)), default=0)
                self._writer = SummaryWriter(self._folder, purge_step=self._written + 1)  # type: ignore[no-untyped-call]
            for step in self._core.steps_after(self._written):
                report = report_of(step, self._names)
                for tag, value in _scalars_of(vars(report)):
                    self._writer.add_scalar(tag, value, report.step)
                self._written = report.step
            self._writer.flush()
        except OSError as error:  # metrics are not worth a run
            logger.warning("no more metrics go to %s: %s", self._folder, error)
            self._has_failed, self._writer = True, None
        self._waiting = 0


def monitor_for(core: _native.Core, settings: str, names: Mapping[str, str]) -> Monitor | None:
    """Only the first rank has one."""
    resolved = _native.resolve_config(settings, {}, {})
    if not resolved["metrics_folder"] or (dist.is_initialized() and dist.get_rank() != 0):
        return None
    every = min(STEPS_BETWEEN_WRITES, resolved["history_length"])
    return Monitor(core, names, resolved["metrics_folder"], every)
