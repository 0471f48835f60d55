"""A group of ranks, and what they can do together."""

import functools
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, TypeVar

from caffe_facade.backends.cuda import nccl
from caffe_facade.backends.cuda.context import Context
from caffe_facade.blob import Blob
from caffe_facade.blob.tensor import Tensor
from caffe_facade.distributed import mpi, transports
from caffe_facade.distributed.buffers import chunks
from caffe_facade.distributed.means import Mean
from caffe_facade.distributed.stalls import Activity
from caffe_facade.distributed.waiting import pulse, wait
from caffe_facade.distributed.watchdog import DEFAULT_TIMEOUT, watchdog
from caffe_facade.errors import ShapeError, UsageError

KINDS = ("naive", "flat", "hierarchical", "pure_nccl")
Item = TypeVar("Item")


def create_communicator(
    kind: str = "flat", timeout: float = DEFAULT_TIMEOUT, host: Hashable | None = None
) -> "Communicator":
    """All the ranks that mpiexec or srun started, each of which must call this.

    From now on an uncaught exception on one rank ends them all, as does a rank that stalls for
    `timeout` seconds. Ranks with the same `host` count as one host: by default, those on a machine.
    """
    if kind not in KINDS:
        raise UsageError(f"The communicator is one of {', '.join(KINDS)}, not {kind!r}.")
    if not timeout >= 1:
        raise UsageError(f"The timeout is at least 1 second, not {timeout}.")
    watchdog().timeout = timeout
    world = mpi.api().COMM_WORLD
    with pulse.showing(Activity.WAITING):
        machine = world.Split_type(mpi.api().COMM_TYPE_SHARED)
        first_here = machine.bcast(world.rank)
        machine.Free()
        own = kind, first_here if host is None else host
        kinds, hosts = zip(*world.allgather(own), strict=True)
        if len(set(kinds)) > 1:
            raise UsageError(f"All ranks need the same communicator, but they ask for {kinds}.")
        return Communicator(world.Dup(), kind, [hosts.index(name) for name in hosts], first_here)


class Communicator:
    """Made by `create_communicator`. Every rank must call each method, in the same order.

    `rank` counts from 0 to `size` - 1, and `intra_rank` to `intra_size` - 1 within the host.
    """

    def __init__(self, comm: mpi.MpiComm, kind: str, hosts: Sequence[int], machine: int) -> None:
        from mpi4py.util import pkl5  # Which sends arrays without copying them, and past 2 GB.

        self.kind, self._mpi = kind, pkl5.Intracomm(comm)
        self._hosts, self._machine = hosts, machine  # Each named by the first rank on it.
        self.rank: int = comm.rank
        self.size: int = comm.size
        self._neighbours = [rank for rank, host in enumerate(hosts) if host == hosts[self.rank]]
        self.intra_rank, self.intra_size = self._neighbours.index(self.rank), len(self._neighbours)

    def __repr__(self) -> str:
        return f"<{self.kind} communicator, rank {self.rank} of {self.size}>"

    def barrier(self) -> None:
        """Wait until all ranks are here."""
        wait([self._mpi.Ibarrier()])

    def bcast_obj(self, value: Item, root: int = 0) -> Item:
        """The root's value, which can be anything that pickles."""
        received: Item = self._call("bcast", value, self._checked(root))
        return received

    def allgather_obj(self, value: Item) -> list[Item]:
        """Every rank's value, in the order of the ranks."""
        return list(self._call("allgather", value))

    def scatter_obj(self, values: Sequence[Item] | None, root: int = 0) -> Item:
        """This rank's item of the root's list."""
        count = self.bcast_obj(None if values is None else len(values), root)
        if count != self.size:
            raise UsageError(f"The root must give {self.size} values to scatter, not {count}.")
        received: Item = self._call("scatter", values, root)
        return received

    def average(self, blobs: Iterable[Blob], diff: bool = False) -> None:
        """Replace the blobs' data, or their diffs, by the mean over ranks, on their device."""
        blobs = list(blobs)
        if tensors := self._matching(blobs, diff):
            self._mean_of(tensors).finish(blobs[0]._placement.device)

    def broadcast(self, blobs: Iterable[Blob], diff: bool = False, root: int = 0) -> None:
        """Give every rank the root's data, or diffs."""
        self._broadcast(self._matching(list(blobs), diff), self._checked(root))

    def _matching(self, blobs: Sequence[Blob], diff: bool) -> list[Tensor]:
        shapes = self.allgather_obj([blob.shape for blob in blobs])
        for rank, theirs in enumerate(shapes):
            if theirs != shapes[0]:
                raise ShapeError(f"Rank {rank} gives blobs of {theirs}, but rank 0 of {shapes[0]}.")
        return [blob.grads if diff else blob.values for blob in blobs]

    def _broadcast(self, tensors: Iterable[Tensor], root: int = 0) -> None:
        for tensor in tensors:
            values = (tensor.peek() if self.rank == root else tensor.host()).reshape(-1)
            wait(self._mpi.Ibcast(chunk, root) for chunk in chunks(values))

    def _mean_of(self, tensors: Sequence[Tensor], half: bool = False) -> Mean:
        return Mean(tensors, self._transport, self.size, half)

    def _among(self, ranks: Sequence[int], kind: str | None = None) -> "Communicator":
        """Splits this one. Each rank names the members of its own part, in rising order."""
        part, hosts = self._call("Split", ranks[0], self.rank), [self._hosts[r] for r in ranks]
        return Communicator(part, kind or self.kind, hosts, self._machine)

    @functools.cached_property
    def _within_host(self) -> "Communicator":
        return self._among(self._neighbours)

    def _private(self) -> mpi.MpiComm:
        """The same ranks, for messages that no other use of this one can be mistaken for."""
        return mpi.api().Intracomm(self._call("Dup"))

    def _checked(self, root: int) -> int:
        if not 0 <= root < self.size:
            raise UsageError(f"The root is a rank from 0 to {self.size - 1}, not {root}.")
        return root

    def _call(self, method: str, *arguments: Any) -> Any:
        self.barrier()  # The blocking call would spin until the last rank came.
        with pulse.showing(Activity.WAITING):
            return getattr(self._mpi, method)(*arguments)

    @functools.cached_property
    def _transport(self) -> transports.Transport:
        if self.kind == "pure_nccl":
            return transports.OverNccl(self._connect_nccl)
        if self.kind == "hierarchical":
            within = self._call("Split", self._neighbours[0], self.rank)
            return transports.Hierarchical(within, self._call("Split", self.intra_rank, self.rank))
        return (transports.Naive if self.kind == "naive" else transports.Flat)(self._private())

    def _connect_nccl(self, context: Context) -> nccl.Nccl:
        name = self.bcast_obj(nccl.unique_id() if self.rank == 0 else b"")
        with pulse.showing(Activity.WAITING):
            return nccl.Nccl(context, name, self.rank, self.size)
