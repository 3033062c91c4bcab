"""The library's transport, over torch.distributed."""

from collections.abc import Mapping, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from ._entries import NUMBERS, Entry
from ._live_state import view_of
from ._roster import Member

Transfer = tuple[int, int, int]  # a peer, an address and a number of bytes


def group_of_meshes(members: Sequence[Member]) -> dist.ProcessGroup | None:
    """The ranks of the largest mesh, if any parameter is a DTensor."""
    meshes = [member.layout.mesh for member in members if member.layout.mesh is not None]
    if not meshes:
        return None
    mesh = max(meshes, key=lambda mesh: mesh.size())
    if mesh.ndim == 1:
        return mesh.get_group()
    if mesh.size() == dist.get_world_size():
        return dist.group.WORLD
    return dist.new_group(mesh.mesh.flatten().tolist(), use_local_synchronization=True)


class Transport:
    """As the C++ `Communicator`. Neither Gloo nor NCCL reduces unsigned integers for PyTorch."""

    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        self.group = group
        self.rank = dist.get_rank(group)
        self.size = dist.get_world_size(group)
        self._device = device

    def sum(self, address: int, count: int) -> None:
        dist.all_reduce(self._bytes(address, count).view(torch.int64), group=self.group)

    def max(self, address: int, count: int) -> None:
        values = self._bytes(address, count).view(torch.int32)
        wide = values.long() & 0xFFFFFFFF
        dist.all_reduce(wide, dist.ReduceOp.MAX, group=self.group)
        values.copy_(wide)

    def exchange(self, sends: Sequence[Transfer], receives: Sequence[Transfer]) -> None:
        operations = [
            dist.P2POp(
                operation, self._bytes(address, count), dist.get_global_rank(self.group, peer), self.group
            )
            for operation, transfers in ((dist.irecv, receives), (dist.isend, sends))
            for peer, address, count in transfers
        ]
        for work in dist.batch_isend_irecv(operations):
            work.wait()

    def gather(self, shard: Mapping[str, Tensor], begin: int, to: int | None) -> Entry | None:
        """Joins the ranks' runs of one entry on the CPU of rank `to`, or of every rank."""
        own = begin, {key: run.to("cpu", copy=True) for key, run in shard.items()}
        shards = [own] * self.size
        if to is None:
            dist.all_gather_object(shards, own, self.group)
        else:
            receiver = dist.get_global_rank(self.group, to)
            dist.gather_object(own, shards if to == self.rank else None, receiver, self.group)
            if to != self.rank:
                return None
        shards.sort(key=lambda shard: shard[0])
        return {
            key: run if key in NUMBERS else torch.cat([runs[key] for _, runs in shards])
            for key, run in own[1].items()
        }

    def _bytes(self, address: int, count: int) -> Tensor:
        return view_of((address, count), self._device, self)
