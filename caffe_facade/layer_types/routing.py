"""Layers that pass values on unchanged: to several consumers, in a new shape, or in parts."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from math import prod
from typing import ClassVar

from caffe_facade.blob import Blob
from caffe_facade.errors import DefinitionError, ShapeError
from caffe_facade.layer_types.base import Blobs, Layer, around_axis, canonical_axis, require_range
from caffe_facade.layer_types.composition import clear_grads, fold
from caffe_facade.layer_types.edge_forks import EDGE_FORKS, guess_edge_fork
from caffe_facade.layer_types.evidence import Evidence, Guess
from caffe_facade.layer_types.registry import register
from caffe_facade.ops.formula import identity, total, zero
from caffe_facade.ops.geometry import Shape
from caffe_facade.ops.protocol import Array, Ops
from caffe_facade.proto.caffe_pb2 import (
    ConcatParameter,
    FillerParameter,
    LayerParameter,
    SliceParameter,
)


def _alias(top: Blob, source: Blob, shape: Shape) -> None:
    """Make `top` another name for the data and diff of `source`, so that neither pass has work."""
    top.reshape(*shape)
    top.values.share(source.values)
    top.grads.share(source.grads)


def _resized(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


@register
class Split(Layer):
    """Gives each consumer of a blob a diff of its own, over the same data."""

    is_elementwise = only_moves_values = True
    top_counts = (1, None)

    def reshape(self, bottoms: Blobs, tops: Blobs) -> None:
        for top in tops:
            top.reshape(*bottoms[0].shape)
            top.values.share(bottoms[0].values)

    def backward(
        self, ops: Ops, tops: Blobs, propagate_down: Sequence[bool], bottoms: Blobs
    ) -> None:
        if propagate_down[0]:
            fold(ops, total, [top.grads.read() for top in tops], bottoms[0].grads)


@register
class Silence(Layer):
    """Consumes blobs, so that they are not outputs of the net."""

    bottom_counts = (1, None)
    top_counts = (0, 0)

    def backward(
        self, ops: Ops, tops: Blobs, propagate_down: Sequence[bool], bottoms: Blobs
    ) -> None:
        for bottom, propagates in zip(bottoms, propagate_down, strict=True):
            if propagates:
                ops.map(zero, out=bottom.grads.overwrite())


@register
class Parameter(Layer):
    """A parameter as a top. They have one diff, which a backward pass therefore overwrites."""

    bottom_counts = (0, 0)

    def setup(self, bottoms: Blobs, tops: Blobs) -> None:
        self.add_param(tuple(self.spec.parameter_param.shape.dim), FillerParameter())

    def reshape(self, bottoms: Blobs, tops: Blobs) -> None:
        _alias(tops[0], self.blobs[0], tuple(self.spec.parameter_param.shape.dim))


@register
class Flatten(Layer):
    """Joins the axes from `axis` to `end_axis`, over the bottom's own memory."""

    only_moves_values = True

    def reshape(self, bottoms: Blobs, tops: Blobs) -> None:
        options, shape = self.spec.flatten_param, bottoms[0].shape
        start = canonical_axis(options.axis, shape)
        stop = canonical_axis(options.end_axis, shape) + 1
        if stop < start:
            raise ShapeError(
                f"end_axis {options.end_axis} comes before axis {options.axis} in shape {shape}."
            )
        _alias(tops[0], bottoms[0], (*shape[:start], prod(shape[start:stop]), *shape[stop:]))


@register
class Reshape(Layer):
    """Replaces `num_axes` axes, over the bottom's own memory. 0 copies a size, -1 infers one."""

    only_moves_values = True

    def setup(self, bottoms: Blobs, tops: Blobs) -> None:
        self._dims = dims = list(self.spec.reshape_param.shape.dim)
        if dims.count(-1) > 1 or min(dims, default=0) < -1:
            raise DefinitionError(f"its shape is {dims}, but only one dim may be negative, as -1.")

    def reshape(self, bottoms: Blobs, tops: Blobs) -> None:
        old = bottoms[0].shape
        start, stop = self._replaced_axes(old)
        if 0 in self._dims[len(old) - start :]:
            raise ShapeError(f"a 0 in its shape {self._dims} has no axis of {old} to copy.")
        sizes = [size or old[axis] for axis, size in enumerate(self._dims, start)]
        new = [*old[:start], *sizes, *old[stop:]]
        if -1 in new:
            # Empty axes are left out, so that an empty batch keeps the size of an item.
            known = [size for size in new if size != -1]
            whole = prod(filter(None, old)) if 0 in known else prod(old)
            new[new.index(-1)] = whole // prod(filter(None, known))
        if prod(new) != prod(old):
            raise ShapeError(
                f"a bottom of shape {old} has {prod(old)} elements, which do not fill the shape "
                f"{(*old[:start], *sizes, *old[stop:])}."
            )
        _alias(tops[0], bottoms[0], tuple(new))

    def _replaced_axes(self, shape: Shape) -> tuple[int, int]:
        axis, count = self.spec.reshape_param.axis, self.spec.reshape_param.num_axes
        start = axis if axis >= 0 else len(shape) + 1 + axis  # -1 is after the last axis.
        stop = len(shape) if count == -1 else start + count
        if not 0 <= start <= stop <= len(shape):
            raise ShapeError(
                f"axis {axis} and num_axes {count} do not fit a bottom of shape {shape}."
            )
        return start, stop


def _chosen_axis(options: ConcatParameter | SliceParameter, old_name: str) -> int:
    given = {field.name: value for field, value in options.ListFields()}
    if "axis" in given and old_name in given:
        raise DefinitionError(f"give axis or {old_name}, not both.")
    return int(given.get(old_name, options.axis))


def _sections(whole: Array, parts: Blobs, axis: int) -> Iterator[Array]:
    """The view of `whole` that each part takes up, with the parts side by side along `axis`."""
    start = 0
    for part in parts:
        yield whole.strided(part.shape, whole.strides, start * whole.strides[axis])
        start += part.shape[axis]


@register
class Concat(Layer):
    """Joins its bottoms along `axis`. A single bottom shares its memory with the top."""

    only_moves_values = True
    bottom_counts = (1, None)

    def reshape(self, bottoms: Blobs, tops: Blobs) -> None:
        first = bottoms[0].shape
        self._axis = axis = canonical_axis(
            _chosen_axis(self.spec.concat_param, "concat_dim"), first
        )
        for name, bottom in zip(self.spec.bottom, bottoms, strict=True):
            shape = bottom.shape
            if len(shape) != len(first) or _resized(shape, axis, first[axis]) != first:
                raise ShapeError(
                    f"its bottoms may differ only along axis {axis}, but {self.spec.bottom[0]!r} "
                    f"has shape {first} and {name!r} has {shape}."
                )
        if len(bottoms) == 1:
            _alias(tops[0], bottoms[0], first)
        else:
            tops[0].reshape(*_resized(first, axis, sum(b.shape[axis] for b in bottoms)))

    def forward(self, ops: Ops, bottoms: Blobs, tops: Blobs) -> None:
        if len(bottoms) > 1:
            sections = _sections(tops[0].values.overwrite(), bottoms, self._axis)
            for bottom, section in zip(bottoms, sections, strict=True):
                ops.map(identity, bottom.values.read(), out=section)

    def backward(
        self, ops: Ops, tops: Blobs, propagate_down: Sequence[bool], bottoms: Blobs
    ) -> None:
        if len(bottoms) > 1:
            sections = _sections(tops[0].grads.read(), bottoms, self._axis)
            for bottom, section, propagates in zip(bottoms, sections, propagate_down, strict=True):
                if propagates:
                    ops.map(identity, section, out=bottom.grads.overwrite())


@register
class Slice(Layer):
    """Cuts along `axis`, evenly or at each `slice_point`. A single top shares the memory."""

    only_moves_values = True
    top_counts = (1, None)

    def setup(self, bottoms: Blobs, tops: Blobs) -> None:
        self._points = points = list(self.spec.slice_param.slice_point)
        if len(points) not in (0, len(tops) - 1):
            raise DefinitionError(
                f"it has {len(points)} slice points, but {len(tops)} tops need {len(tops) - 1}."
            )
        if any(start >= stop for start, stop in pairwise([0, *points])):
            raise DefinitionError(f"its slice points are {points}, but must rise from above 0.")

    def reshape(self, bottoms: Blobs, tops: Blobs) -> None:
        shape = bottoms[0].shape
        self._axis = axis = canonical_axis(_chosen_axis(self.spec.slice_param, "slice_dim"), shape)
        if len(tops) == 1:
            _alias(tops[0], bottoms[0], shape)
            return
        for top, size in zip(tops, self._sizes(shape, len(tops)), strict=True):
            top.reshape(*_resized(shape, axis, size))

    def _sizes(self, shape: Shape, count: int) -> list[int]:
        length, place = shape[self._axis], f"axis {self._axis} of shape {shape}"
        if not self._points:
            if length % count:
                raise ShapeError(f"{count} tops do not divide {place} evenly. Give slice_point.")
            return [length // count] * count
        if self._points[-1] > length:
            raise ShapeError(f"slice_point {self._points[-1]} is beyond the end of {place}.")
        return [stop - start for start, stop in pairwise([0, *self._points, length])]

    def forward(self, ops: Ops, bottoms: Blobs, tops: Blobs) -> None:
        if len(tops) > 1:
            sections = _sections(bottoms[0].values.read(), tops, self._axis)
            for top, section in zip(tops, sections, strict=True):
                ops.map(identity, section, out=top.values.overwrite())

    def backward(
        self, ops: Ops, tops: Blobs, propagate_down: Sequence[bool], bottoms: Blobs
    ) -> None:
        if propagate_down[0] and len(tops) > 1:
            sections = _sections(bottoms[0].grads.overwrite(), tops, self._axis)
            for top, section in zip(tops, sections, strict=True):
                ops.map(identity, top.grads.read(), out=section)


class Cutout(Layer):
    """Its top is a window on its first bottom."""

    starts: list[int]  # Where the window begins on each axis. `reshape` sets it.

    def _window(self, top: Blob) -> tuple[slice, ...]:
        return tuple(slice(a, a + n) for a, n in zip(self.starts, top.shape, strict=True))

    def forward(self, ops: Ops, bottoms: Blobs, tops: Blobs) -> None:
        x = bottoms[0].values.read()[self._window(tops[0])]
        ops.map(identity, x, out=tops[0].values.overwrite())

    def backward(
        self, ops: Ops, tops: Blobs, propagate_down: Sequence[bool], bottoms: Blobs
    ) -> None:
        clear_grads(ops, propagate_down, bottoms, first=0)
        if propagate_down[0]:
            dx = bottoms[0].grads.modify()[self._window(tops[0])]
            ops.map(identity, tops[0].grads.read(), out=dx)


@register
class Crop(Cutout):
    """Cuts the first bottom to the second's sizes from `axis` on, starting at `offset`.

    In the forks of HED and RCF, one with no offset aligns itself with its second bottom. That takes
    the layers before it, so `net.alignment` sets its `offsets` once the net is built.
    """

    bottom_counts = (2, 2)
    forks: ClassVar[tuple[str, ...]] = EDGE_FORKS

    @classmethod
    def guess_fork(cls, spec: LayerParameter, evidence: Evidence) -> Guess | None:
        return None if spec.crop_param.offset else guess_edge_fork(evidence)

    def setup(self, bottoms: Blobs, tops: Blobs) -> None:
        self.offsets = list(self.spec.crop_param.offset)
        self.aligns_itself = not self.offsets and self.spec.fork in EDGE_FORKS

    def reshape(self, bottoms: Blobs, tops: Blobs) -> None:
        shape, pattern = bottoms[0].shape, bottoms[1].shape
        self.axis = axis = canonical_axis(self.spec.crop_param.axis, shape)
        cropped, offsets = len(shape) - axis, self.offsets or [0]
        if len(offsets) not in (1, cropped):
            raise DefinitionError(
                f"it has {len(offsets)} offsets, but needs one, or one for each of the {cropped} "
                f"axes that it crops in shape {shape}."
            )
        if len(pattern) < len(shape):
            raise ShapeError(f"it cannot crop shape {shape} to {pattern}, which has fewer axes.")
        self.starts = starts = [0] * axis + offsets * (cropped // len(offsets))
        sizes = shape[:axis] + pattern[axis : len(shape)]
        if any(a + n > whole for a, n, whole in zip(starts, sizes, shape, strict=True)):
            raise ShapeError(
                f"a crop of shape {sizes} at {tuple(starts)} does not fit within shape {shape}."
            )
        tops[0].reshape(*sizes)


@register
class Tile(Layer):
    """Repeats the bottom `tiles` times along `axis`."""

    only_moves_values = True

    def setup(self, bottoms: Blobs, tops: Blobs) -> None:
        require_range("tiles", [self.spec.tile_param.tiles], 1)

    def reshape(self, bottoms: Blobs, tops: Blobs) -> None:
        options, shape = self.spec.tile_param, bottoms[0].shape
        outer, size, inner = around_axis(options.axis, shape)
        self._once, self._tiled = (outer, 1, size * inner), (outer, options.tiles, size * inner)
        tops[0].reshape(*_resized(shape, options.axis % len(shape), size * options.tiles))

    def forward(self, ops: Ops, bottoms: Blobs, tops: Blobs) -> None:
        x = bottoms[0].values.read().reshape(*self._once)
        ops.map(identity, x, out=tops[0].values.overwrite().reshape(*self._tiled))

    def backward(
        self, ops: Ops, tops: Blobs, propagate_down: Sequence[bool], bottoms: Blobs
    ) -> None:
        if propagate_down[0]:
            dy = tops[0].grads.read().reshape(*self._tiled)
            ops.reduce(identity, dy, out=bottoms[0].grads.overwrite().reshape(*self._once))
