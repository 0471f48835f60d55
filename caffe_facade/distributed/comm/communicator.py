"""The communicator through which a script works with its other ranks."""

from collections.abc import Hashable, Iterable, Sequence
from typing import TypeVar

from caffe_facade.blob import Blob
from caffe_facade.blob.tensor import Tensor
from caffe_facade.distributed.comm import mpi
from caffe_facade.distributed.comm.group import Group
from caffe_facade.distributed.comm.waiting import Activity, pulse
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
        numbers = [hosts.index(name) for name in hosts]
        return Communicator(Group(world.Dup(), kind, numbers, first_here))


class Communicator:
    """Made by `create_communicator`. Every rank must call each method, in the same order.

    `rank` counts from 0 to `size` - 1, and `intra_rank` to `intra_size` - 1 within the host.
    """

    def __init__(self, group: Group) -> None:
        self._group, self.kind = group, group.kind
        self.rank, self.size = group.rank, group.size
        self.intra_rank, self.intra_size = group.intra_rank, group.intra_size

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

    def average(self, blobs: Iterable[Blob], diff: bool = False) -> None:
        """Replace the blobs' data, or their diffs, by the mean over ranks, on their device."""
        blobs = list(blobs)
        if tensors := self._matching(blobs, diff):
            self._group.mean_of(tensors).finish(blobs[0].values.choice.device)

    def broadcast(self, blobs: Iterable[Blob], diff: bool = False, root: int = 0) -> None:
        """Give every rank the root's data, or diffs."""
        self._group.broadcast(self._matching(list(blobs), diff), root)

    def _matching(self, blobs: Sequence[Blob], diff: bool) -> list[Tensor]:
        shapes = self.allgather_obj([blob.shape for blob in blobs])
        for rank, theirs in enumerate(shapes):
            if theirs != shapes[0]:
                raise ShapeError(f"Rank {rank} gives blobs of {theirs}, but rank 0 of {shapes[0]}.")
        return [blob.grads if diff else blob.values for blob in blobs]


def group_of(comm: Communicator) -> Group:
    """For the rest of the package. A communicator's own members are those that scripts may use."""
    return comm._group  # noqa: SLF001
