"""Optimizers that take the place of `torch.optim`'s, with compressed state and master weights."""

from ._config import from_config
from ._muon import Muon
from ._optimizer import Optimizer
from ._optimizers import SGD, Adagrad, Adam, AdamW, Lion
from ._reports import LoadReport, StepReport

__all__ = [
    "SGD",
    "Adagrad",
    "Adam",
    "AdamW",
    "Lion",
    "LoadReport",
    "Muon",
    "Optimizer",
    "StepReport",
    "from_config",
]
