"""Replaces tensors by their means over ranks."""

from collections.abc import Sequence

from caffe_facade.backends.protocol import Device
from caffe_facade.blob.tensor import Tensor
from caffe_facade.distributed.buffers import Buffer, buffer_on, offsets
from caffe_facade.distributed.transports import Transport


class Mean:
    """Keeps its buffer, for repeated use. All ranks must make the same calls."""

    def __init__(
        self, tensors: Sequence[Tensor], transport: Transport, ranks: int, half: bool = False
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
