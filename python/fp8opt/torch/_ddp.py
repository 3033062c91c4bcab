"""DDP reduces `.grad` after the hooks have emptied it, so it would average nothing, and say nothing."""

import gc
from collections.abc import Collection

import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from .._native import ArgumentError

REFUSAL = (
    "DistributedDataParallel cannot average gradients that the optimizer holds or releases. Leave the model "
    'unwrapped, and give the optimizer gradients="held" and a process_group: it then averages them itself'
)


def is_any_wrapped(parameters: Collection[Tensor]) -> bool:
    """Nothing leads from a parameter to its wrapper, so this looks through all objects."""
    own = set(map(id, parameters))
    wrappers = (each for each in gc.get_objects() if issubclass(type(each), DistributedDataParallel))
    return any(not own.isdisjoint(map(id, vars(each).get("_module_parameters", ()))) for each in wrappers)


def refuse_wrapped(parameters: Collection[Tensor]) -> None:
    if dist.is_initialized() and is_any_wrapped(parameters):
        gc.collect()  # the wrapper may have been dropped
        if is_any_wrapped(parameters):
            raise ArgumentError(REFUSAL)


def refuse_written_back(parameters: Collection[Tensor]) -> None:
    """After a backward pass. It finds a wrapper that came later, or that `gc.freeze` hid."""
    if not dist.is_initialized():
        return
    if {parameter.grad is not None for parameter in parameters if parameter.requires_grad} == {True}:
        raise ArgumentError(f"every parameter has a gradient again after the backward pass. {REFUSAL}")
