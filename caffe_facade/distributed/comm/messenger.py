"""Sends a buffer from one rank to another, by the most direct way that both have."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from caffe_facade.backends.cuda import nccl
from caffe_facade.distributed.comm import mpi
from caffe_facade.distributed.comm.buffers import Buffer, GpuBuffer
from caffe_facade.distributed.comm.waiting import Activity, pulse, wait, wait_until
from caffe_facade.errors import ShapeError
from caffe_facade.ops.geometry import Shape

_OFFER, _REPLY, _NCCL_ID, _VALUES = range(4)  # Tags.


class _Header(NamedTuple):
    shapes: Sequence[Shape]
    gpu: int | None


class Messenger:
    """The two sides first swap headers, so that both raise if their arrays differ."""

    def __init__(self, link: mpi.MpiComm, over_nccl: bool) -> None:
        self._link, self._over_nccl = link, over_nccl
        # Connecting all ranks would need those too that take no part, so each pair connects itself.
        self._pairs: dict[tuple[int, int | None, int | None], nccl.Nccl] = {}

    def send(self, buffer: Buffer, shapes: Sequence[Shape], rank: int) -> None:
        ours = _header(buffer, shapes)
        self._tell(ours, rank, _OFFER)
        theirs, _ = self._hear(rank, _REPLY)
        self._transfer(buffer, rank, ours, theirs, sends=True)

    def receive(self, buffer: Buffer, shapes: Sequence[Shape], rank: int | None) -> int:
        """From that rank, or from any. Returns the sender."""
        ours = _header(buffer, shapes)
        theirs, sender = self._hear(mpi.api().ANY_SOURCE if rank is None else rank, _OFFER)
        self._tell(ours, sender, _REPLY)
        self._transfer(buffer, sender, ours, theirs, sends=False)
        return sender

    def _transfer(
        self, buffer: Buffer, rank: int, ours: _Header, theirs: _Header, sends: bool
    ) -> None:
        if theirs.shapes != ours.shapes:
            raise ShapeError(
                f"Rank {rank} has arrays of {theirs.shapes}, but rank {self._link.rank} of "
                f"{ours.shapes}. Nothing was sent."
            )
        if self._over_nccl and isinstance(buffer, GpuBuffer) and theirs.gpu is not None:
            if (key := (rank, ours.gpu, theirs.gpu)) not in self._pairs:
                self._pairs[key] = self._connect(buffer, rank)
            pair, is_second = self._pairs[key], self._link.rank > rank
            pair.start_broadcast(buffer.address, buffer.count, root=int(is_second == sends))
            pair.join()
            wait_until(pair.is_idle)
            return
        start = self._link.Isend if sends else self._link.Irecv
        with buffer.lent(reads=sends, writes=not sends) as chunks:
            wait(start(chunk, rank, _VALUES) for chunk in chunks)

    def _connect(self, buffer: GpuBuffer, rank: int) -> nccl.Nccl:
        if is_second := self._link.rank > rank:
            name, _ = self._hear(rank, _NCCL_ID)
        else:
            self._tell(name := nccl.unique_id(), rank, _NCCL_ID)
        with pulse.showing(Activity.WAITING):
            return nccl.Nccl(buffer.context, name, int(is_second), 2)

    def _tell(self, value: object, rank: int, tag: int) -> None:
        wait([self._link.isend(value, rank, tag)])

    def _hear(self, rank: int, tag: int) -> tuple[Any, int]:
        status = mpi.api().Status()
        wait_until(lambda: self._link.Iprobe(rank, tag, status))
        return self._link.recv(source=status.source, tag=tag), status.source


def _header(buffer: Buffer, shapes: Sequence[Shape]) -> _Header:
    return _Header(shapes, buffer.context.index if isinstance(buffer, GpuBuffer) else None)
