"""Layers that change the size of images."""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from caffe_facade.blob.tensor import Tensor
from caffe_facade.errors import DefinitionError, ShapeError
from caffe_facade.layer_types.base import Blobs, Layer, require_range
from caffe_facade.layer_types.composition import clear_grads
from caffe_facade.layer_types.pooling import image_shape
from caffe_facade.layer_types.registry import register
from caffe_facade.ops.geometry import Taps
from caffe_facade.ops.protocol import Array, Ops
from caffe_facade.proto.caffe_pb2 import UpsampleParameter

_BAD_PLACE = (
    "the mask holds {index}, but a plane of the top has {count} pixels, from 0 to {last}. Give "
    "the size of the pooling's bottom as "
)


class _Resampling:
    """Resamples the rows of images, and then their columns."""

    def __init__(self) -> None:
        self._between = Tensor()

    def reshape(self, planes: int, down: Taps, across: Taps) -> None:
        self._planes, self._down, self._across = planes, down, across
        self._between.reshape((planes, down.in_size, across.out_size))

    def forward(self, ops: Ops, x: Array, y: Array) -> None:
        self._along_rows(ops, self._across, x, self._between.overwrite())
        self._along_columns(ops, self._down, self._between.read(), y)

    def backward(self, ops: Ops, dy: Array, dx: Array) -> None:
        self._along_columns(ops, self._down.transposed(), dy, self._between.overwrite())
        self._along_rows(ops, self._across.transposed(), self._between.read(), dx)

    def _along_rows(self, ops: Ops, taps: Taps, x: Array, out: Array) -> None:
        rows = self._planes * self._down.in_size
        x, out = x.reshape(rows, taps.in_size, 1), out.reshape(rows, taps.out_size, 1)
        ops.resample(taps, x, out=out)

    def _along_columns(self, ops: Ops, taps: Taps, x: Array, out: Array) -> None:
        planes, width = self._planes, self._across.out_size
        x, out = x.reshape(planes, taps.in_size, width), out.reshape(planes, taps.out_size, width)
        ops.resample(taps, x, out=out)


def _nearest(size: int, scale: int) -> Taps:
    targets = np.arange(size * scale)
    return Taps(size, targets.size, targets // scale, targets, np.ones(targets.size, np.float32))


def _linear(size: int, start: int, length: int, out_size: int) -> Taps:
    """The ends of the output meet those of `length` inputs from `start` on."""
    step = np.float32(length - 1) / np.float32(max(out_size - 1, 1))
    places = np.minimum(np.arange(out_size, dtype=np.float32) * step, np.float32(length - 1))
    before = np.minimum(places.astype(np.int64), length - 1)
    beyond = places - np.floor(places)
    sources, weights = start + np.append(before, before + 1), np.append(1 - beyond, beyond)
    used = (weights != 0) & (sources < start + length)
    return Taps(size, out_size, sources[used], np.tile(np.arange(out_size), 2)[used], weights[used])


@register
class Interp(Layer):
    """Bilinear resizing with the corners aligned, of what a negative pad leaves.

    A second bottom lends its height and width to the top.
    """

    bottom_counts = (1, 2)

    def setup(self, bottoms: Blobs, tops: Blobs) -> None:
        self._options = options = self.spec.interp_param
        if max(options.pad_beg, options.pad_end) > 0:
            raise DefinitionError("pad_beg and pad_end crop, and must be 0 or negative.")
        factors = sum(map(options.HasField, ("shrink_factor", "zoom_factor")))
        # In the forks, a lone factor overrules a size, but a size overrules two factors.
        self.has_size = factors != 1 and options.HasField("height") and options.HasField("width")
        if len(bottoms) == 2:
            if factors or options.HasField("height") or options.HasField("width"):
                raise DefinitionError(
                    "its second bottom gives the size, so it takes no height, width or factor."
                )
        elif self.has_size:
            require_range("height and width", [options.height, options.width], 1)
        elif not factors:
            raise DefinitionError(
                "it needs zoom_factor, shrink_factor, or both height and width, or else a second "
                "bottom of the size wanted."
            )
        require_range("shrink_factor", [options.shrink_factor], 1)
        require_range("zoom_factor", [options.zoom_factor], 1)
        self._resampling = _Resampling()

    def reshape(self, bottoms: Blobs, tops: Blobs) -> None:
        options, (images, channels, *size) = self._options, image_shape(bottoms[0])
        lengths = [n + options.pad_beg + options.pad_end for n in size]
        if min(lengths) < 1:
            raise ShapeError(f"pad_beg and pad_end leave nothing of a bottom {bottoms[0].shape}.")
        scaled = [(n - 1) // options.shrink_factor * options.zoom_factor + 1 for n in lengths]
        out_size = [options.height, options.width] if self.has_size else scaled
        for pattern in bottoms[1:]:
            out_size = list(image_shape(pattern)[2:])
        tops[0].reshape(images, channels, *out_size)
        axes = zip(size, lengths, out_size, strict=True)
        taps = (_linear(n, -options.pad_beg, length, out) for n, length, out in axes)
        self._resampling.reshape(images * channels, *taps)

    def forward(self, ops: Ops, bottoms: Blobs, tops: Blobs) -> None:
        self._resampling.forward(ops, bottoms[0].values.read(), tops[0].values.overwrite())

    def backward(
        self, ops: Ops, tops: Blobs, propagate_down: Sequence[bool], bottoms: Blobs
    ) -> None:
        if propagate_down[0]:
            self._resampling.backward(ops, tops[0].grads.read(), bottoms[0].grads.overwrite())
        clear_grads(ops, propagate_down, bottoms, first=1)


@register
class Upsample(Layer):
    """With one bottom it repeats each pixel. With a max pooling's mask it undoes that pooling."""

    bottom_counts: ClassVar[tuple[int, int | None]] = (1, 2)
    _size_fields = "upsample_h and upsample_w"

    def setup(self, bottoms: Blobs, tops: Blobs) -> None:
        self._options = options = self.spec.upsample_param
        given = {field.name for field, _ in options.ListFields()}
        self.unpools = len(bottoms) == 2
        if not self.unpools and given - {"scale"}:
            raise DefinitionError(
                f"{min(given - {'scale'})} is for unpooling, which needs a mask as second bottom."
            )
        for pair in ("scale_h", "scale_w"), ("upsample_h", "upsample_w"):
            if len(given.intersection(pair)) == 1:
                raise DefinitionError(f"give both {pair[0]} and {pair[1]}, or neither.")
        if "upsample_h" in given:
            require_range("upsample_h and upsample_w", [options.upsample_h, options.upsample_w], 1)
        elif {"scale", "scale_h"} <= given:
            raise DefinitionError("give either scale, or scale_h and scale_w.")
        scale = options.scale if self.unpools or given else 1
        self.scales = (options.scale_h, options.scale_w) if "scale_h" in given else (scale, scale)
        require_range("scale", self.scales, 1)
        self._resampling = _Resampling()

    def can_force_backward(self, bottom: int) -> bool:
        return bottom == 0

    def reshape(self, bottoms: Blobs, tops: Blobs) -> None:
        options, (images, channels, height, width) = self._options, image_shape(bottoms[0])
        if bottoms[-1].shape != bottoms[0].shape:
            raise ShapeError(f"its mask is {bottoms[1].shape}, but its values {bottoms[0].shape}.")
        down, across = self.scales
        out_height = options.upsample_h or height * down - options.pad_out_h
        out_width = options.upsample_w or width * across - options.pad_out_w
        if not (out_height and out_width):
            raise ShapeError(f"pad_out leaves nothing of a bottom of shape {bottoms[0].shape}.")
        tops[0].reshape(images, channels, out_height, out_width)
        if not self.unpools:
            taps = _nearest(height, down), _nearest(width, across)
            self._resampling.reshape(images * channels, *taps)

    def forward(self, ops: Ops, bottoms: Blobs, tops: Blobs) -> None:
        x, y = bottoms[0].values.read(), tops[0].values.overwrite()
        if self.unpools:
            ops.unpool(_planes(x), self._checked_mask(ops, bottoms, tops), out=_planes(y))
        else:
            self._resampling.forward(ops, x, y)

    def backward(
        self, ops: Ops, tops: Blobs, propagate_down: Sequence[bool], bottoms: Blobs
    ) -> None:
        if propagate_down[0]:
            dy, dx = tops[0].grads.read(), bottoms[0].grads.overwrite()
            if self.unpools:
                mask = self._checked_mask(ops, bottoms, tops)
                ops.unpool_grad(_planes(dy), mask, out=_planes(dx))
            else:
                self._resampling.backward(ops, dy, dx)
        clear_grads(ops, propagate_down, bottoms, first=1)

    def _checked_mask(self, ops: Ops, bottoms: Blobs, tops: Blobs) -> Array:
        mask = bottoms[1].values.read()
        fault = self.faults.site(self.spec.name, f"{_BAD_PLACE}{self._size_fields}.")
        ops.check_indices(mask, tops[0].height * tops[0].width, fault)
        return mask


@register
class Unpooling(Upsample):
    """DeconvNet's name for undoing a max pooling. The mask places each value, not the window."""

    bottom_counts = (2, 2)
    _size_fields = "unpool_size, or unpool_h and unpool_w"

    def setup(self, bottoms: Blobs, tops: Blobs) -> None:
        options = self.spec.unpooling_param
        given = [options.HasField(name) for name in ("unpool_size", "unpool_h", "unpool_w")]
        if given not in ([True, False, False], [False, True, True]):
            raise DefinitionError(f"it needs the top's size, as either {self._size_fields}.")
        height, width = (options.unpool_size or n for n in (options.unpool_h, options.unpool_w))
        require_range("the top's size", [height, width], 1)
        self._options = UpsampleParameter(upsample_h=height, upsample_w=width)
        self.unpools, self.scales = True, (1, 1)


def _planes(array: Array) -> Array:
    images, channels, height, width = array.shape
    return array.reshape(images * channels, height * width)
