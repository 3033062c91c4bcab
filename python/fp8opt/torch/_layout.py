"""How this rank's elements of a parameter lie in memory, and in the whole tensor."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from .._native import ArgumentError

WEIGHT_TYPES = {torch.float32: "f32", torch.float16: "f16", torch.bfloat16: "bf16"}


def local_of(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


@dataclass(frozen=True)
class Layout:
    """The library sees a parameter's elements in the order of its memory, as one flat run."""

    device: torch.device
    dtype: torch.dtype
    shape: tuple[int, ...]
    order: tuple[int, ...]  # its dimensions, from the outermost in memory
    whole_shape: tuple[int, ...]
    offsets: tuple[int, ...]
    mesh: Any  # these two are a DTensor's
    placements: tuple[Any, ...]

    @classmethod
    def of(cls, parameter: Tensor, name: str) -> "Layout":
        local = local_of(parameter)
        if local.layout is not torch.strided or local.dtype not in WEIGHT_TYPES:
            kind = local.dtype if local.layout is torch.strided else local.layout
            raise ArgumentError(f"{name} is {kind}; fp8opt takes dense float32, float16 and bfloat16 tensors")
        if local.device.type not in ("cpu", "cuda"):
            raise ArgumentError(f"{name} is on {local.device}; fp8opt runs on the CPU and on CUDA")
        order = tuple(range(local.dim()))
        if not local.is_contiguous():
            order = tuple(sorted(order, key=local.stride, reverse=True))
            if local is not parameter or not local.permute(order).is_contiguous():
                raise ArgumentError(f"{name} has the strides {local.stride()}; make it contiguous")
        shapes = local.device, local.dtype, tuple(local.shape), order, tuple(parameter.shape)
        if not isinstance(parameter, DTensor):
            return cls(*shapes, (0,) * local.dim(), None, ())
        if any(placement.is_partial() for placement in parameter.placements):
            raise ArgumentError(f"{name} has the placements {parameter.placements}; reduce it first")
        if parameter.device_mesh.device_type != local.device.type:
            raise ArgumentError(
                f"{name} is offloaded from its mesh's device, which fp8opt does not support; instead of "
                "FSDP2's CPUOffloadPolicy, give the optimizer offload=1 to keep its state in host memory"
            )
        (chunk,) = parameter.__create_chunk_list__()  # type: ignore[no-untyped-call]
        offsets = tuple(chunk.offsets) if local.numel() else (0,) * local.dim()
        return cls(*shapes, offsets, parameter.device_mesh, tuple(parameter.placements))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_permuted(self) -> bool:
        return self.order != tuple(range(len(self.order)))

    @property
    def is_plain(self) -> bool:
        """Whether its run is the whole tensor's, in the usual order."""
        return self.mesh is None and not self.is_permuted

    @property
    def shape_in_memory(self) -> tuple[int, ...]:
        return tuple(self.shape[dimension] for dimension in self.order)

    def in_memory_order(self, local: Tensor) -> Tensor:
        """Here and below, a tensor may have further dimensions after the parameter's."""
        return local.permute((*self.order, *range(len(self.order), local.dim())))

    def flat(self, tensor: Tensor) -> Tensor:
        """This rank's run of a tensor with the parameter's shape, which is sharded alike or not at all."""
        if isinstance(tensor, DTensor):
            local = tensor.to_local()
        else:
            local = tensor[
                tuple(slice(at, at + size) for at, size in zip(self.offsets, self.shape, strict=True))
            ]
        return self.in_memory_order(local).reshape(self.size, *local.shape[len(self.shape) :])

    def shaped(self, run: Tensor) -> Tensor:
        """The inverse of `flat`, as a view if the run is on the right device."""
        further = run.shape[1:]
        back = sorted(range(len(self.order)), key=self.order.__getitem__)
        local = run.view((*self.shape_in_memory, *further))
        local = local.permute((*back, *range(len(back), local.dim())))
        if self.mesh is None:
            return local
        whole = torch.empty((*self.whole_shape, *further), device="meta")
        return DTensor.from_local(local, self.mesh, self.placements, shape=whole.shape, stride=whole.stride())

    def sharded_alike(self, tensor: Tensor) -> Tensor:
        if not isinstance(tensor, DTensor) or self.takes(tensor):
            return tensor
        return tensor.redistribute(self.mesh, self.placements)

    def takes(self, tensor: Tensor) -> bool:
        """Whether `flat` can take this rank's elements from it."""
        return not isinstance(tensor, DTensor) or (tensor.device_mesh, tuple(tensor.placements)) == (
            self.mesh,
            self.placements,
        )
