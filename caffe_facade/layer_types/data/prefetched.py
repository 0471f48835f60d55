"""The base of the data layers whose batches a thread reads ahead."""

import math
from collections.abc import Sequence
from typing import Protocol

from caffe_facade import rng
from caffe_facade.backends.cpu.memory import require_room
from caffe_facade.data.prefetch import Prefetcher
from caffe_facade.data.sampler import Position, Shard
from caffe_facade.errors import located
from caffe_facade.layer_types.base import (
    Blobs,
    LayerMark,
    Source,
    load_streams,
    save_streams,
)
from caffe_facade.ops.geometry import Shape
from caffe_facade.ops.protocol import FLOAT_BYTES, Device, HostArray
from caffe_facade.util import glog

_BURST_VALUES, _LONGEST_BURST = 2**19, 8
# More would only fill the memory, and the depth changes no result.
_DEEPEST_PREFETCH, _PREFETCH_BYTES = 256, 2**30
_ITEM_BYTES = 100


class Reader(Protocol):
    order_key: int
    streams: list[rng.Stream]

    def shard(self, shard: Shard) -> None: ...

    def read(self, position: Position) -> tuple[Sequence[HostArray], Position]: ...


class Prefetched(Source):
    def start_reading(self, tops: Blobs, shapes: Sequence[Shape], reader: Reader) -> None:
        self._reader, self.order_key = reader, reader.order_key
        self._batch_size = self._records_per_batch = shapes[0][0]
        for top, shape in zip(tops, shapes, strict=False):
            top.reshape(*shape)
        # Caffe takes the depth from data_param for every type.
        depth = min(max(1, self.spec.data_param.prefetch), _DEEPEST_PREFETCH)
        # While it is read, each item is a few Python objects too.
        self._batch_bytes = FLOAT_BYTES * sum(map(math.prod, shapes)) + _ITEM_BYTES * shapes[0][0]
        depth = min(depth, max(1, _PREFETCH_BYTES // self._batch_bytes))
        self._has_room = False
        # Waking the thread, with cold caches, costs more than reading a small batch.
        burst = _BURST_VALUES // max(1, sum(map(math.prod, shapes)))
        burst = min(max(1, burst), _LONGEST_BURST)
        self._batches = Prefetcher(reader.read, Position(), depth, burst)

    def shard(self, shard: Shard) -> None:
        self._batches.move_to(Position())
        self._reader.shard(shard)
        self._records_per_batch = self._batch_size * shard.size

    def save_state(self, saved_state: LayerMark) -> None:
        saved_state.batches, saved_state.key, saved_state.files, saved_state.row = (
            self._batches.position
        )
        saved_state.records_per_batch = self._records_per_batch
        save_streams(self._reader.streams, saved_state)

    def load_state(self, saved_state: LayerMark) -> None:
        # With another batch size, or other workers, a list goes on near the same record.
        batches = saved_state.batches * saved_state.records_per_batch // self._records_per_batch
        self._batches.move_to(
            Position(batches, saved_state.key, saved_state.files, saved_state.row)
        )
        load_streams(self._reader.streams, saved_state)

    def produce(self, device: Device, tops: Blobs) -> None:
        if not self._has_room:  # For the tops, the batch that is taken, and the next.
            with located(f"a batch of {self._batch_size}"):
                require_room(3 * self._batch_bytes)
            self._has_room = True
        fill_tops(device, tops, self._batches.take())

    def stage(self, device: Device, tops: Blobs) -> None:
        for top, values in zip(tops, self._batches.peek() or (), strict=False):
            top.values.storage.stage(device, values)


def logged(shapes: Sequence[Shape]) -> Sequence[Shape]:
    """Logs the first, which is that of the images, in Caffe's words."""
    glog.info(f"output data size: {','.join(map(str, shapes[0]))}")
    return shapes


def fill_tops(device: Device, tops: Blobs, batch: Sequence[HostArray]) -> None:
    for top, values in zip(tops, batch, strict=False):
        top.reshape(*values.shape)
        top.values.storage.write(device, values)
