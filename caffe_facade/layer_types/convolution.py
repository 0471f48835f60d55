"""Convolution, its transpose and its unfolding, over any number of spatial axes."""

from abc import ABC, abstractmethod
from collections.abc import Container, Sequence
from dataclasses import replace
from itertools import product
from math import prod

from caffe_facade.blob.tensor import Tensor
from caffe_facade.errors import DefinitionError, ShapeError
from caffe_facade.layer_types.base import (
    Blobs,
    Layer,
    around_axis,
    canonical_axis,
    require_range,
    shape_top,
)
from caffe_facade.layer_types.registry import register
from caffe_facade.layer_types.saved_tensor import SavedTensor
from caffe_facade.ops import geometry
from caffe_facade.ops.formula import identity, total, zero
from caffe_facade.ops.geometry import Shape
from caffe_facade.ops.protocol import Array, Epilogue, Ops
from caffe_facade.proto.caffe_pb2 import LayerParameter
from caffe_facade.runtime import wants_direct_sums


class ZeroPad:
    """Places planes in larger ones. Where the two are of one size, nothing is copied."""

    def __init__(self) -> None:
        self._larger = Tensor()

    def reshape(self, planes: int, size: Shape, corner: Shape, larger_size: Shape) -> None:
        self._planes, self._needed = (planes, *size), size != larger_size
        self._inside = slice(None), *(slice(a, a + n) for a, n in zip(corner, size, strict=True))
        self._larger.reshape((planes, *larger_size))

    def add(self, ops: Ops, x: Array) -> Array:
        larger = self.room_for(x)
        if self._needed:
            ops.map(zero, out=larger)
            ops.map(identity, x.reshape(*self._planes), out=larger[self._inside])
        return larger

    def room_for(self, array: Array) -> Array:
        """Where the larger planes of `array` go."""
        return self._larger.overwrite() if self._needed else array.reshape(*self._planes)

    def remove(self, ops: Ops, *, out: Array) -> None:
        """Complete `out` from what was written to `room_for(out)`."""
        if self._needed:
            ops.map(identity, self._larger.read()[self._inside], out=out.reshape(*self._planes))


class _Windowed(Layer):
    """Slides a kernel over the axes after `axis`, which are the spatial ones."""

    def setup(self, bottoms: Blobs, tops: Blobs) -> None:
        options, shape = self.spec.convolution_param, bottoms[0].shape
        self._axis = canonical_axis(options.axis, shape)
        rank = len(shape) - self._axis - 1
        self._shape = geometry.Convolution(
            images=0,
            in_channels=0,
            out_channels=0,
            groups=1,
            in_size=shape[self._axis + 1 :],
            kernel=self._per_axis("kernel_size", "kernel", rank, default=None),
            stride=self._per_axis("stride", "stride", rank, default=1),
            pad=self._per_axis("pad", "pad", rank, default=0),
            dilation=self._per_axis("dilation", None, rank, default=1),
            direct=options.engine == options.CAFFE or wants_direct_sums(),
        )
        self._padding = ZeroPad()

    def _per_axis(self, name: str, stem: str | None, rank: int, default: int | None) -> Shape:
        """An option given once, once for each spatial axis, or as STEM_h and STEM_w."""
        options = self.spec.convolution_param
        values = list(getattr(options, name))
        pair = [f"{stem}_h", f"{stem}_w"] if stem else []
        if any(map(options.HasField, pair)):
            if values or rank != 2:
                raise DefinitionError(
                    f"{' and '.join(pair)} are for two spatial axes (there are {rank}), and "
                    f"cannot stand beside {name}."
                )
            name, values = " and ".join(pair), [getattr(options, field) for field in pair]
        elif not values and default is not None:
            values = [default]
        elif not values:
            raise DefinitionError(f"it needs a {name}.")
        if len(values) not in (1, rank):
            raise DefinitionError(
                f"{name} is given {len(values)} times, but is needed once, or once for each of "
                f"the {rank} spatial axes."
            )
        require_range(name, values, 0 if default == 0 else 1)
        return tuple(values * rank if len(values) == 1 else values)

    @property
    def geometry(self) -> geometry.Convolution:
        return self._shape

    def _slide_over(self, size: Shape) -> Shape:
        """Take the size of a bottom's images, and return that of a top's."""
        shape = self._shape
        # Caffe's division rounds towards zero, so a kernel that overhangs the input by less than
        # a stride still gives an output. The input is lengthened with zeros to meet it.
        axes = zip(size, shape.reach, shape.pad, shape.stride, strict=True)
        lengthened = tuple(
            reach - 2 * pad if 0 < reach - 2 * pad - n < stride else n
            for n, reach, pad, stride in axes
        )
        self._shape = shape = replace(shape, in_size=lengthened)
        if min(shape.out_size + size, default=1) < 1:
            raise ShapeError(
                f"its kernel spans {shape.reach}, which does not fit an input of size "
                f"{size} with pad {shape.pad}."
            )
        return shape.out_size


class _Filters(_Windowed, ABC):
    """Applies the same learned filters to each bottom."""

    reshape_only_sizes = True
    bottom_counts = (1, None)
    top_counts = (1, None)
    works_in_place = True
    can_set_grads = True

    @classmethod
    def independent_axes(cls, spec: LayerParameter, axes: range) -> Container[int]:
        return axes[: spec.convolution_param.axis]

    def setup(self, bottoms: Blobs, tops: Blobs) -> None:
        options, shape = self.spec.convolution_param, bottoms[0].shape
        if len(bottoms) != len(tops):
            raise DefinitionError(f"it needs a top for each of its {len(bottoms)} bottoms.")
        require_range("num_output", [options.num_output], 1)
        require_range("group", [options.group], 1)
        super().setup(bottoms, tops)
        self._channels, self._outputs = shape[self._axis], options.num_output
        if not self._channels:
            raise ShapeError(f"its bottom, of shape {shape}, has no channels.")
        if self._channels % options.group or self._outputs % options.group:
            raise ShapeError(
                f"group is {options.group}, and must divide both the {self._channels} input "
                f"channels and the {self._outputs} outputs."
            )
        ins, outs = self._convolved_channels()
        self._shape = replace(self._shape, in_channels=ins, out_channels=outs, groups=options.group)
        pairs = list(zip(bottoms, tops, strict=True))
        self._inputs = [SavedTensor(x.values, copies=x is y) for x, y in pairs]
        self._top_grads = [SavedTensor(y.grads, copies=x is y) for x, y in pairs]
        self.add_param((outs, self._shape.group_inputs, *self._shape.kernel), options.weight_filler)
        if options.bias_term:
            self.add_param((self._outputs,), options.bias_filler)

    def _convolved_channels(self) -> tuple[int, int]:
        """The inputs and outputs of the convolution that the ops are given."""
        return self._channels, self._outputs

    def reshape(self, bottoms: Blobs, tops: Blobs) -> None:
        shape, axis = bottoms[0].shape, self._axis
        if any(bottom.shape != shape for bottom in bottoms):
            raise ShapeError(f"its bottoms must be alike, but are {[b.shape for b in bottoms]}.")
        rank = axis + 1 + len(self._shape.kernel)
        if len(shape) != rank or shape[axis] != self._channels:
            raise ShapeError(
                f"its weights need {rank} axes with {self._channels} channels on axis {axis}, "
                f"but the bottom has shape {shape}."
            )
        self._shape = replace(self._shape, images=prod(shape[:axis]))
        size = self._slide_over(shape[axis + 1 :])
        self._top_planes = self._shape.images, self._outputs, prod(size)
        for bottom, top in zip(bottoms, tops, strict=True):
            shape_top(bottom, top, (*shape[:axis], self._outputs, *size))
        self._shape.require_fit()

    def backward(
        self, ops: Ops, tops: Blobs, propagate_down: Sequence[bool], bottoms: Blobs
    ) -> None:
        weights, adds = self.blobs[0], self.adds_to_grads
        for number, (bottom, propagates) in enumerate(zip(bottoms, propagate_down, strict=True)):
            dy = self._top_grads[number].save(ops).reshape(*self._top_planes)
            if len(self.blobs) > 1 and self.needs_param_grad[1]:
                bias_grad = self.param_grad(1).reshape(self._outputs, 1)
                ops.reduce(identity, dy, out=bias_grad, accumulate=adds)
            if self.needs_param_grad[0]:
                self._weight_grad(ops, self._inputs[number].read(), dy, self.param_grad(0), adds)
            if propagates:
                self._input_grad(ops, dy, weights.values.read(), bottom.grads.overwrite())
            adds = True

    @abstractmethod
    def _weight_grad(self, ops: Ops, x: Array, dy: Array, out: Array, adds: bool) -> None: ...

    @abstractmethod
    def _input_grad(self, ops: Ops, dy: Array, weights: Array, out: Array) -> None: ...


@register
class Convolution(_Filters):
    """The weights are (num_output, channels / group, *kernel)."""

    def multiply_adds(self, bottoms: Blobs, tops: Blobs) -> int:
        return sum(top.count for top in tops) * self._shape.fan_in

    def _slide_over(self, size: Shape) -> Shape:
        out_size, planes = super()._slide_over(size), self._shape.images * self._channels
        self._padding.reshape(planes, size, (0,) * len(size), self._shape.in_size)
        return out_size

    def forward(self, ops: Ops, bottoms: Blobs, tops: Blobs) -> None:
        values = self.blobs[0].values
        weights = values.read() if self.training else values.read_lasting()
        finish = Epilogue(self.blobs[1].values.read() if len(self.blobs) > 1 else None)
        for saved, top in zip(self._inputs, tops, strict=True):
            x = self._padding.add(ops, saved.save(ops))
            ops.convolve(self._shape, x, weights, finish, out=top.values.overwrite())

    def _weight_grad(self, ops: Ops, x: Array, dy: Array, out: Array, adds: bool) -> None:
        x = self._padding.add(ops, x)
        ops.convolve_weight_grad(self._shape, x, dy, out=out, accumulate=adds)

    def _input_grad(self, ops: Ops, dy: Array, weights: Array, out: Array) -> None:
        ops.convolve_input_grad(self._shape, dy, weights, out=self._padding.room_for(out))
        self._padding.remove(ops, out=out)


@register
class Deconvolution(_Filters):
    """The transpose of a convolution from the top to the bottom, whose weights it has."""

    def multiply_adds(self, bottoms: Blobs, tops: Blobs) -> int:
        return sum(bottom.count for bottom in bottoms) * self._shape.fan_in

    def _convolved_channels(self) -> tuple[int, int]:
        return self._outputs, self._channels

    def _slide_over(self, size: Shape) -> Shape:
        shape = self._shape
        axes = zip(size, shape.stride, shape.reach, shape.pad, strict=True)
        grown = tuple((n - 1) * stride + reach - 2 * pad for n, stride, reach, pad in axes)
        if min(size + grown, default=1) < 1:
            raise ShapeError(
                f"an input of size {size} leaves no output, with a kernel that spans "
                f"{shape.reach}, stride {shape.stride} and pad {shape.pad}."
            )
        self._shape = replace(shape, in_size=grown)
        return grown

    def forward(self, ops: Ops, bottoms: Blobs, tops: Blobs) -> None:
        weights = self.blobs[0].values.read()
        for saved, top in zip(self._inputs, tops, strict=True):
            y = top.values.overwrite().reshape(*self._top_planes)
            ops.convolve_input_grad(self._shape, saved.save(ops), weights, out=y)
            if len(self.blobs) > 1:
                ops.map(total, y, self.blobs[1].values.read().reshape(self._outputs, 1), out=y)

    def _weight_grad(self, ops: Ops, x: Array, dy: Array, out: Array, adds: bool) -> None:
        ops.convolve_weight_grad(self._shape, dy, x, out=out, accumulate=adds)

    def _input_grad(self, ops: Ops, dy: Array, weights: Array, out: Array) -> None:
        ops.convolve(self._shape, dy, weights, Epilogue(), out=out)


@register
class Im2col(_Windowed):
    """Gives each channel of the bottom a channel of the top for each tap of the kernel."""

    def reshape(self, bottoms: Blobs, tops: Blobs) -> None:
        shape, axis, kernel = bottoms[0].shape, self._axis, self._shape.kernel
        if len(shape) != axis + 1 + len(kernel):
            raise ShapeError(f"it needs {axis + 1 + len(kernel)} axes, but the bottom is {shape}.")
        size, planes = shape[axis + 1 :], prod(shape[: axis + 1])
        out_size = self._slide_over(size)
        tops[0].reshape(*shape[:axis], shape[axis] * prod(kernel), *out_size)
        self._columns, pads = (planes, *kernel, *out_size), self._shape.pad
        padded = tuple(n + 2 * pad for n, pad in zip(self._shape.in_size, pads, strict=True))
        self._padding.reshape(planes, size, pads, padded)
        replace(self._shape, in_channels=shape[axis]).require_fit()

    def forward(self, ops: Ops, bottoms: Blobs, tops: Blobs) -> None:
        x = self._padding.add(ops, bottoms[0].values.read())
        ops.map(identity, self._windows(x), out=tops[0].values.overwrite().reshape(*self._columns))

    def backward(
        self, ops: Ops, tops: Blobs, propagate_down: Sequence[bool], bottoms: Blobs
    ) -> None:
        if not propagate_down[0]:
            return
        dx, dy = bottoms[0].grads.overwrite(), tops[0].grads.read().reshape(*self._columns)
        padded = self._padding.room_for(dx)
        ops.map(zero, out=padded)
        # Windows overlap, but the places of any one tap do not.
        for tap in product([slice(None)], *map(range, self._shape.kernel)):
            places = self._windows(padded)[tap]
            ops.map(total, places, dy[tap], out=places)
        self._padding.remove(ops, out=dx)

    def _windows(self, padded: Array) -> Array:
        """A view of padded planes as (plane, *tap, *position)."""
        plane, *steps = padded.strides
        distances = self._shape.dilation + self._shape.stride
        scaled = (distance * step for distance, step in zip(distances, steps * 2, strict=True))
        return padded.strided(self._columns, (plane, *scaled))


@register
class DepthwiseConvolution(Convolution):
    """A fork's Convolution in all but name. Its definition gives `group`."""


@register
class ConvolutionDepthwise(Convolution):
    """One filter for each channel. As in its fork, `group` and `num_output` have no say."""

    def setup(self, bottoms: Blobs, tops: Blobs) -> None:
        options = self.spec.convolution_param
        channels = around_axis(options.axis, bottoms[0].shape)[1]
        options.group = options.num_output = max(channels, 1)
        super().setup(bottoms, tops)
