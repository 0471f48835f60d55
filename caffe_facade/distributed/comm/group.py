"""Some ranks, and what they can do together. `Communicator` is its face for scripts."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

from caffe_facade.backends.cuda import nccl
from caffe_facade.backends.cuda.context import Context
from caffe_facade.blob.tensor import Tensor
from caffe_facade.distributed.comm import mpi, transports
from caffe_facade.distributed.comm.buffers import Part, chunks
from caffe_facade.distributed.comm.transports import Mean
from caffe_facade.distributed.comm.waiting import Activity, listen, pulse, wait
from caffe_facade.errors import UsageError

Item = TypeVar("Item")


class _Family(NamedTuple):
    """All that has been made from one group."""

    comms: list[mpi.MpiComm]
    nccl: list[transports.OverNccl]


class Group:
    """Every rank must call each method, in the same order."""

    def __init__(
        self,
        comm: mpi.MpiComm,
        kind: str,
        hosts: Sequence[int],
        machine: int,
        parent: "Group | None" = None,
    ) -> None:
        from mpi4py.util import pkl5  # Which sends arrays without copying them, and past 2 GB.

        # pkl5 works on a hidden duplicate, which `revoke` could not reach.
        self.kind, self.mpi = kind, comm if mpi.is_fault_tolerant() else pkl5.Intracomm(comm)
        self._family: _Family = parent._family if parent else _Family([comm], [])  # noqa: SLF001
        self.hosts, self.machine = hosts, machine  # Each named by the first rank on it.
        self.rank: int = comm.rank
        self.size: int = comm.size
        self._neighbours = [rank for rank, host in enumerate(hosts) if host == hosts[self.rank]]
        self.intra_rank, self.intra_size = self._neighbours.index(self.rank), len(self._neighbours)

    def barrier(self) -> None:
        wait([self.mpi.Ibarrier()])

    def bcast_obj(self, value: Item, root: int = 0) -> Item:
        received: Item = self.call("bcast", value, self.checked(root))
        return received

    def allgather_obj(self, value: Item) -> list[Item]:
        return list(self.call("allgather", value))

    def scatter_obj(self, values: Sequence[Item] | None, root: int = 0) -> Item:
        count = self.bcast_obj(None if values is None else len(values), root)
        if count != self.size:
            raise UsageError(f"The root must give {self.size} values to scatter, not {count}.")
        received: Item = self.call("scatter", values, root)
        return received

    def broadcast(self, tensors: Iterable[Tensor], root: int = 0) -> None:
        """Through the host, a tensor at a time, so that it needs no buffer."""
        self.checked(root)
        for tensor in tensors:
            values = (tensor.peek() if self.rank == root else tensor.host()).reshape(-1)
            wait(self.mpi.Ibcast(chunk, root) for chunk in chunks(values))

    def mean_of(self, tensors: Sequence[Tensor], half: bool = False) -> Mean:
        return Mean(tensors, self.transport, self.size, half)

    def sum_of(self, parts: Sequence[Part]) -> Mean:
        return Mean(parts, self.transport, ranks=1)

    def among(self, ranks: Sequence[int], kind: str | None = None) -> "Group":
        """Splits this one. Each rank names the members of its own part, in rising order."""
        part, hosts = self._derive("Split", ranks[0], self.rank), [self.hosts[r] for r in ranks]
        return Group(part, kind or self.kind, hosts, self.machine, self)

    @functools.cached_property
    def within_host(self) -> "Group":
        return self.among(self._neighbours)

    def duplicate(self) -> mpi.MpiComm:
        """The same ranks, for messages that no other use of this one can be mistaken for."""
        return mpi.api().Intracomm(self._derive("Dup"))

    def checked(self, root: int, role: str = "root") -> int:
        if not 0 <= root < self.size:
            raise UsageError(f"The {role} is a rank from 0 to {self.size - 1}, not {root}.")
        return root

    def revoke(self) -> None:
        """End every rank's calls on this group, and on all made from it. One rank can ask this."""
        for comm in self._family.comms:
            comm.Revoke()
        for over_nccl in self._family.nccl:
            over_nccl.abort()

    def require_unbroken(self) -> None:
        """Raise MPI's error if a rank is known to have died, or to have called `revoke`."""
        self.mpi.Iprobe()  # For any sender, and so for the dead too.
        if any(comm.Is_revoked() for comm in self._family.comms):
            raise mpi.api().Exception(mpi.api().ERR_REVOKED)

    def call(self, method: str, *arguments: Any) -> Any:
        """A blocking collective."""
        self.barrier()  # Or it would spin until the last rank came.
        with pulse.showing(Activity.WAITING):
            result = getattr(self.mpi, method)(*arguments)
        listen()  # As after any wait.
        return result

    def _derive(self, method: str, *arguments: Any) -> mpi.MpiComm:
        comm = self.call(method, *arguments)
        self._family.comms.append(comm)
        return comm

    @functools.cached_property
    def transport(self) -> transports.Transport:
        if self.kind == "pure_nccl":
            over_nccl = transports.OverNccl(self._connect_nccl)
            self._family.nccl.append(over_nccl)
            return over_nccl
        if self.kind == "hierarchical":
            within = self._derive("Split", self._neighbours[0], self.rank)
            return transports.Hierarchical(
                within, self._derive("Split", self.intra_rank, self.rank)
            )
        return (transports.Naive if self.kind == "naive" else transports.Flat)(self.duplicate())

    def _connect_nccl(self, context: Context) -> nccl.Nccl:
        name = self.bcast_obj(nccl.unique_id() if self.rank == 0 else b"")
        with pulse.showing(Activity.WAITING):
            return nccl.Nccl(context, name, self.rank, self.size)
