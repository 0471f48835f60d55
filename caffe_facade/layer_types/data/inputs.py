"""Layers whose tops the user or a filler makes."""

from collections.abc import Sequence
from typing import TypeVar

from caffe_facade import rng
from caffe_facade.data.sampler import Shard
from caffe_facade.errors import DefinitionError
from caffe_facade.formats.definitions import UNKNOWN_SHAPE
from caffe_facade.layer_types.base import Blobs, Layer, Source
from caffe_facade.layer_types.fillers import draw_values
from caffe_facade.layer_types.registry import register
from caffe_facade.ops.geometry import Shape
from caffe_facade.ops.protocol import Device
from caffe_facade.proto.caffe_pb2 import FillerParameter

Option = TypeVar("Option")


@register
class Input(Layer):
    """Tops that the user fills, and may reshape."""

    is_input = True
    bottom_counts = (0, 0)
    top_counts = (1, None)

    def setup(self, bottoms: Blobs, tops: Blobs) -> None:
        if not (given := self.spec.input_param.shape):
            return
        shapes = [tuple(shape.dim) for shape in _for_each_top("shape", given, tops)]
        for name, top, shape in zip(self.spec.top, tops, shapes, strict=True):
            if shape == UNKNOWN_SHAPE:
                raise DefinitionError(
                    f"input {name!r} has no shape, and the sizes of the net's weights follow from "
                    "it. Give one after the `input`, such as "
                    "input_shape { dim: [1, 3, 224, 224] }. The net can be reshaped later."
                )
            top.reshape(*shape)


@register
class DummyData(Source):
    """Tops drawn from fillers. Constant ones are filled once, so what is written there stays."""

    top_counts = (1, None)

    def setup(self, bottoms: Blobs, tops: Blobs) -> None:
        fillers = self.spec.dummy_data_param.data_filler or [FillerParameter()]
        self._fillers = _for_each_top("data_filler", fillers, tops)
        self._stream = rng.Stream()
        self.streams.append(self._stream)
        for top, shape, filler in zip(tops, self._shapes(tops), self._fillers, strict=True):
            top.reshape(*shape)
            values = draw_values(filler, shape, self._stream.at(0))  # Also checks the options.
            if filler.type == "constant":
                top.data[...] = values

    def produce(self, device: Device, tops: Blobs) -> None:
        for top, filler in zip(tops, self._fillers, strict=True):
            if filler.type != "constant":
                values = draw_values(filler, top.shape, self._stream.next())
                top.values.storage.write(device, values)

    def shard(self, shard: Shard) -> None:
        self._stream.rename(self._stream.name)
        self.vary_by_rank(shard.rank)

    def _shapes(self, tops: Blobs) -> list[Shape]:
        options = self.spec.dummy_data_param
        legacy = {axis: getattr(options, axis) for axis in ("num", "channels", "height", "width")}
        if not any(legacy.values()):
            return [tuple(shape.dim) for shape in _for_each_top("shape", options.shape, tops)]
        if options.shape:
            raise DefinitionError("give shape, or num, channels, height and width, but not both.")
        return list(zip(*(_for_each_top(*axis, tops) for axis in legacy.items()), strict=True))


def _for_each_top(name: str, options: Sequence[Option], tops: Blobs) -> list[Option]:
    if len(options) not in (1, len(tops)):
        raise DefinitionError(
            f"{name} is given {len(options)} times, but is needed once, or once for each of the "
            f"{len(tops)} tops."
        )
    return list(options) * (len(tops) // len(options))
