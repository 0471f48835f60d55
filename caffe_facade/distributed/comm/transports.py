"""The ways in which ranks add up the same part of their buffers, and a mean that uses any."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Protocol

import numpy as np

from caffe_facade.backends.cuda.context import Context
from caffe_facade.backends.cuda.nccl import Nccl
from caffe_facade.distributed.comm import mpi
from caffe_facade.distributed.comm.buffers import (
    Buffer,
    GpuBuffer,
    Part,
    buffer_on,
    chunks,
    offsets,
)
from caffe_facade.distributed.comm.mpi import MpiComm
from caffe_facade.distributed.comm.waiting import Task, tasks, wait_until
from caffe_facade.errors import UsageError
from caffe_facade.ops.protocol import FLOAT_BYTES, Device, HostArray


class Transport(Protocol):
    def start_sum(self, buffer: Buffer, bounds: Sequence[int], half: bool) -> None:
        """`bounds` delimit tensors that follow one another. With `half`, they travel as fp16."""

    def continue_unattended(self) -> None:
        """The caller is about to compute for a while."""

    def finish(self, buffer: Buffer) -> None:
        """Wait for the sums, which together must have covered the buffer."""


class Flat:
    """MPI's all-reduce on the whole part, whatever tensors lie in it."""

    def __init__(self, comm: MpiComm) -> None:
        self._comm = comm

    def start_sum(self, buffer: Buffer, bounds: Sequence[int], half: bool) -> None:
        parts = [buffer.host[start:stop] for start, stop in pairwise(self._cuts(bounds))]
        tasks.add(self._sum_all(buffer.start_fetch(bounds[0], bounds[-1]), parts, half))

    def continue_unattended(self) -> None:
        tasks.run_in_background()

    def finish(self, buffer: Buffer) -> None:
        tasks.finish()
        buffer.store()

    def _cuts(self, bounds: Sequence[int]) -> Sequence[int]:
        return bounds[0], bounds[-1]

    def _sum_all(self, fetched: Callable[[], None], parts: list[HostArray], half: bool) -> Task:
        fetched()
        for part in parts:
            for chunk in chunks(part):
                yield from self._sum(chunk, half)

    def _sum(self, values: HostArray, half: bool) -> Task:
        if half:
            yield from _sum_as_halves(self._comm, values)
        else:
            yield self._comm.Iallreduce(mpi.api().IN_PLACE, values)


class Naive(Flat):
    """A call for each tensor."""

    def _cuts(self, bounds: Sequence[int]) -> Sequence[int]:
        return bounds


class Hierarchical(Flat):
    """Within each host to its first rank, then between these alone, and then back out."""

    def __init__(self, within_host: MpiComm, between_hosts: MpiComm) -> None:
        super().__init__(between_hosts)
        self._local = within_host

    def _sum(self, values: HostArray, half: bool) -> Task:
        if self._local.rank:
            yield self._local.Ireduce(values, None)
        else:
            yield self._local.Ireduce(mpi.api().IN_PLACE, values)
            if self._comm.size > 1:
                yield from super()._sum(values, half)
        yield self._local.Ibcast(values)


def _sum_as_halves(comm: MpiComm, values: HostArray) -> Task:
    """MPI has no fp16 sum. So each rank adds one slice of everyone's, in float32, and shares it."""
    halves = np.zeros((comm.size, -(-values.size // comm.size)), np.float16)
    slices = np.empty_like(halves)
    halves.ravel()[: values.size] = values
    yield comm.Ialltoall(halves.view(np.uint16), slices.view(np.uint16))
    total = slices.sum(axis=0, dtype=np.float32).astype(np.float16)
    yield comm.Iallgather(total.view(np.uint16), halves.view(np.uint16))
    values[...] = halves.ravel()[: values.size]


class OverNccl:
    """From GPU to GPU. It connects at first use, so that a rank may choose its GPU until then."""

    def __init__(self, connect: Callable[[Context], Nccl]) -> None:
        self._connect = connect
        self._connections: dict[Context, Nccl] = {}

    def start_sum(self, buffer: Buffer, bounds: Sequence[int], half: bool) -> None:
        nccl, address = self._open(buffer)
        nccl.start_sum(address + bounds[0] * FLOAT_BYTES, bounds[-1] - bounds[0], half)

    def continue_unattended(self) -> None: ...

    def finish(self, buffer: Buffer) -> None:
        nccl, _ = self._open(buffer)
        nccl.join()
        # Waiting here, and not in some later CUDA call, shows the watchdog who waits for whom.
        wait_until(nccl.is_idle)

    def broadcast(self, buffer: Buffer, root: int) -> None:
        nccl, address = self._open(buffer)
        nccl.start_broadcast(address, buffer.count, root)
        self.finish(buffer)

    def abort(self) -> None:
        for connection in self._connections.values():
            connection.abort()

    def _open(self, buffer: Buffer) -> tuple[Nccl, int]:
        if not isinstance(buffer, GpuBuffer):
            raise UsageError("NCCL works on GPUs, but this rank is on the CPU.")
        if buffer.context not in self._connections:
            self._connections[buffer.context] = self._connect(buffer.context)
        return self._connections[buffer.context], buffer.address


class Mean:
    """Keeps its buffer, for repeated use. All ranks must make the same calls."""

    def __init__(
        self, tensors: Sequence[Part], transport: Transport, ranks: int, half: bool = False
    ) -> None:
        self._tensors, self._offsets = tensors, offsets(tensors)
        self._transport, self._ranks, self._half = transport, ranks, half
        self._buffer: Buffer | None = None
        self._started = 0

    def start(self, device: Device, count: int) -> None:
        """Start on the first `count` tensors, which are ready, while the caller computes more."""
        self._start(device, count)
        self._transport.continue_unattended()

    def finish(self, device: Device) -> None:
        """Start on those that are left, wait for all, and write the means to the tensors."""
        self._start(device, len(self._tensors))
        self._started = 0
        if self._buffer:
            self._transport.finish(self._buffer)
            self._buffer.scatter(self._tensors)

    def _start(self, device: Device, count: int) -> None:
        if count <= self._started:
            return
        self._buffer = buffer = buffer_on(device, self._offsets[-1], self._buffer)
        bounds = self._offsets[self._started : count + 1]
        buffer.gather(self._tensors[self._started : count], bounds[0])
        buffer.scale(1 / self._ranks, bounds[0], bounds[-1])  # First, so that fp16 holds the sum.
        self._transport.start_sum(buffer, bounds, self._half)
        self._started = count
