"""The library's transport, over torch.distributed."""

import threading
import weakref
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ._entries import NUMBERS, Entry
from ._live_state import view_of
from ._roster import Member

Transfer = tuple[int, int, int]  # a peer, an address and a number of bytes

# Far from the tags that programs choose. Ranks open a group's channels in the same order.
FIRST_TAG = 0x00F80000
last_tags: "weakref.WeakKeyDictionary[dist.ProcessGroup, int]" = weakref.WeakKeyDictionary()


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

    def exchange(self, sends: Sequence[Transfer], receives: Sequence[Transfer], stream: int) -> None:
        with self._working_on(stream):
            for work in self.post(sends, receives):
                work.wait()

    def open_channel(self) -> "Channel | None":
        if "cpu:gloo" not in dist.get_backend_config(self.group):
            return None  # another backend may not bear a second thread
        last_tags[self.group] = last_tags.get(self.group, FIRST_TAG) + 1
        return Channel(self, last_tags[self.group])

    def post(self, sends: Sequence[Transfer], receives: Sequence[Transfer], tag: int = 0) -> list[Any]:
        """Returns the work that is under way."""
        operations = [
            dist.P2POp(
                operation,
                self._bytes(address, count),
                dist.get_global_rank(self.group, peer),
                self.group,
                tag,
            )
            for operation, transfers in ((dist.irecv, receives), (dist.isend, sends))
            for peer, address, count in transfers
        ]
        return dist.batch_isend_irecv(operations) if operations else []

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

    def _working_on(self, stream: int) -> AbstractContextManager[Any]:
        """Held gradients travel on a stream of their own, beside the backward pass."""
        if self._device.type != "cuda" or stream == torch.cuda.current_stream(self._device).cuda_stream:
            return nullcontext()
        return torch.cuda.stream(torch.cuda.ExternalStream(stream, self._device))  # type: ignore[no-untyped-call]

    def _bytes(self, address: int, count: int) -> Tensor:
        return view_of((address, count), self._device, self)


class Channel:
    """As the C++ `Channel`. Gloo tells that a transfer is over only to a thread that waits for it."""

    def __init__(self, transport: Transport, tag: int) -> None:
        self._transport = transport
        self._tag = tag

    def start(self, sends: Sequence[Transfer], receives: Sequence[Transfer]) -> None:
        self._outcome: Future[None] = Future()
        works = self._transport.post(sends, receives, self._tag)
        # A daemon, or a peer that has gone would keep Python from ending.
        threading.Thread(target=wait_for, args=(works, self._outcome), name="fp8opt", daemon=True).start()

    def finish(self, wait: bool) -> bool:
        if not (wait or self._outcome.done()):
            return False
        self._outcome.result()
        return True


def wait_for(works: list[Any], outcome: "Future[None]") -> None:
    try:
        while works:
            works.pop().wait()
    except Exception as error:
        outcome.set_exception(error)
    else:
        outcome.set_result(None)
