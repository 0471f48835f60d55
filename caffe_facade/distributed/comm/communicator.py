"""The communicator through which a script works with its other ranks."""

import functools
from collections.abc import Hashable, Sequence
from typing import Any, TypeVar

from caffe_facade import runtime
from caffe_facade.backends.cpu import CPU
from caffe_facade.distributed.comm import mpi
from caffe_facade.distributed.comm.arrays import Arrays
from caffe_facade.distributed.comm.buffers import Buffer, buffer_on, chunks, offsets
from caffe_facade.distributed.comm.group import Group
from caffe_facade.distributed.comm.messenger import Messenger
from caffe_facade.distributed.comm.transports import OverNccl
from caffe_facade.distributed.comm.waiting import Activity, pulse, wait
from caffe_facade.distributed.watchdog import DEFAULT_TIMEOUT, watchdog
from caffe_facade.errors import CaffeError, ShapeError, UsageError

KINDS = ("naive", "flat", "hierarchical", "pure_nccl")
Item = TypeVar("Item")


def create_communicator(
    kind: str = "flat",
    timeout: float = DEFAULT_TIMEOUT,
    host: Hashable | None = None,
    mpi_comm: Any = None,
) -> "Communicator":
    """The ranks of mpi4py's `mpi_comm`, or all that mpiexec or srun started. Each must call this.

    If those are the whole job, then from now on an uncaught exception on one rank ends them all, as
    does a rank that stalls for `timeout` seconds. Ranks with the same `host` count as one host: by
    default, those on a machine.
    """
    if kind not in KINDS:
        raise UsageError(f"The communicator is one of {', '.join(KINDS)}, not {kind!r}.")
    if not timeout >= 1:
        raise UsageError(f"The timeout is at least 1 second, not {timeout}.")
    world = mpi.api().COMM_WORLD if mpi_comm is None else mpi_comm
    if not (isinstance(world, mpi.api().Intracomm) and world):
        raise UsageError(f"mpi_comm is an Intracomm of mpi4py that has this rank, not {world!r}.")
    if world.size == mpi.api().COMM_WORLD.size:
        watchdog().timeout = timeout
    with pulse.showing(Activity.WAITING):
        machine = world.Split_type(mpi.api().COMM_TYPE_SHARED)
        first_here = machine.bcast(world.rank)
        machine.Free()
        own = kind, first_here if host is None else host
        kinds, hosts = zip(*world.allgather(own), strict=True)
        if len(set(kinds)) > 1:
            raise UsageError(f"All ranks need the same communicator, but they ask for {kinds}.")
        numbers = [hosts.index(name) for name in hosts]
        return Communicator(Group(world.Dup(), kind, numbers, first_here))


class Communicator:
    """Made by `create_communicator`. All ranks make the same calls, but for `send` and `recv`.

    `rank` counts from 0 to `size` - 1, and `intra_rank` to `intra_size` - 1 within the host.

    The methods for arrays work in place. They take blobs, gpuarrays, NumPy's and DLPack's arrays,
    and lists or dictionaries of those, such as `net.params`. With `diff` they take blobs' diffs.
    """

    def __init__(self, group: Group) -> None:
        self._group, self.kind = group, group.kind
        self.rank, self.size = group.rank, group.size
        self.intra_rank, self.intra_size = group.intra_rank, group.intra_size
        self._buffer: Buffer | None = None
        self._messenger = Messenger(group.duplicate(), over_nccl=self.kind == "pure_nccl")

    def __repr__(self) -> str:
        return f"<{self.kind} communicator, rank {self.rank} of {self.size}>"

    def barrier(self) -> None:
        """Wait until all ranks are here."""
        self._group.barrier()

    def bcast_obj(self, value: Item, root: int = 0) -> Item:
        """The root's value, which can be anything that pickles."""
        return self._group.bcast_obj(value, root)

    def allgather_obj(self, value: Item) -> list[Item]:
        """Every rank's value, in the order of the ranks."""
        return self._group.allgather_obj(value)

    def scatter_obj(self, values: Sequence[Item] | None, root: int = 0) -> Item:
        """This rank's item of the root's list."""
        return self._group.scatter_obj(values, root)

    def split(self, color: Hashable) -> "Communicator":
        """A communicator of the ranks that give an equal `color`, in their present order."""
        colors = self.allgather_obj(color)
        members = [rank for rank, theirs in enumerate(colors) if theirs == colors[self.rank]]
        return Communicator(self._group.among(members))

    def average(self, blobs: Any, diff: bool = False) -> None:
        """Replace each array by its mean over the ranks."""
        self._sum(*self._matching(blobs, diff, "average"), 1 / self.size)

    def sum(self, blobs: Any, diff: bool = False) -> None:
        """Replace each array by its sum over the ranks."""
        self._sum(*self._matching(blobs, diff, "sum"), 1.0)

    def broadcast(self, blobs: Any, diff: bool = False, root: int = 0) -> None:
        """Give every rank the root's values."""
        arrays, all_on_gpus = self._matching(blobs, diff, f"broadcast from {root}")
        buffer, is_root = self._buffer_for(arrays), self.rank == self._group.checked(root)
        if is_root:
            buffer.gather(arrays.parts)
        if all_on_gpus and isinstance(transport := self._group.transport, OverNccl):
            transport.broadcast(buffer, root)
        elif all_on_gpus and self._all_are_cuda_aware:
            with buffer.lent(reads=is_root, writes=not is_root) as pieces:
                for piece in pieces:
                    self._group.call("Bcast", piece, root)
        else:
            values = buffer.fetch() if is_root else buffer.receiving()
            wait(self._group.mpi.Ibcast(chunk, root) for chunk in chunks(values))
            buffer.store()
        if not is_root:
            buffer.scatter(arrays.parts)
        arrays.finish(has_written=not is_root)

    def send(self, blobs: Any, rank: int, diff: bool = False) -> None:
        """Wait until that rank takes the values, with `recv`."""
        arrays = self._arrays(blobs, diff)
        (buffer := self._buffer_for(arrays)).gather(arrays.parts)
        self._messenger.send(buffer, arrays.shapes, self._other(rank))
        arrays.finish(has_written=False)

    def recv(self, blobs: Any, rank: int | None = None, diff: bool = False) -> int:
        """Take what that rank sends, or else what any rank sends first. Returns the sender."""
        arrays, source = self._arrays(blobs, diff), None if rank is None else self._other(rank)
        sender = self._messenger.receive(buffer := self._buffer_for(arrays), arrays.shapes, source)
        buffer.scatter(arrays.parts)
        arrays.finish()
        return sender

    def _other(self, rank: int) -> int:
        if self._group.checked(rank, "other side") == self.rank:
            raise UsageError(f"Rank {rank} cannot send to itself, or receive from itself.")
        return rank

    def _sum(self, arrays: Arrays, all_on_gpus: bool, factor: float) -> None:
        if not arrays.parts:
            return
        buffer, over_nccl = self._buffer_for(arrays), self.kind == "pure_nccl"
        buffer.gather(arrays.parts)
        buffer.scale(factor)
        if all_on_gpus and not over_nccl and self._all_are_cuda_aware:
            with buffer.lent(reads=True, writes=True) as pieces:
                for piece in pieces:
                    self._group.call("Allreduce", mpi.api().IN_PLACE, piece)
        else:
            self._group.transport.start_sum(buffer, offsets(arrays.parts), half=False)
            self._group.transport.finish(buffer)
        buffer.scatter(arrays.parts)
        arrays.finish()

    @functools.cached_property
    def _all_are_cuda_aware(self) -> bool:
        return all(self.allgather_obj(mpi.is_cuda_aware()))

    def _arrays(self, given: Any, diff: bool) -> Arrays:
        return Arrays(given, diff, runtime.active_device() if self.kind == "pure_nccl" else CPU)

    def _buffer_for(self, arrays: Arrays) -> Buffer:
        self._buffer = buffer_on(arrays.device, offsets(arrays.parts)[-1], self._buffer)
        return self._buffer

    def _matching(self, given: Any, diff: bool, call: str) -> tuple[Arrays, bool]:
        """Also returns whether all ranks work on GPUs. What is wrong on one rank raises on all."""
        try:
            arrays = self._arrays(given, diff)
        except CaffeError as error:
            self.allgather_obj((call, str(error), True))
            raise
        own = call, arrays.shapes, arrays.device.is_host
        calls, shapes, on_host = zip(*self.allgather_obj(own), strict=True)
        for rank, theirs in enumerate(shapes):
            if isinstance(theirs, str):
                raise UsageError(f"On rank {rank}: {theirs}")
            if calls[rank] != calls[0]:
                raise UsageError(f"Rank {rank} asks to {calls[rank]}, but rank 0 to {calls[0]}.")
            if theirs != shapes[0]:
                raise ShapeError(f"Rank {rank} gives blobs of {theirs}, but rank 0 of {shapes[0]}.")
        return arrays, not any(on_host)


def group_of(comm: Communicator) -> Group:
    """For the rest of the package. A communicator's own members are those that scripts may use."""
    return comm._group  # noqa: SLF001
