"""Convolution over any number of spatial axes."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod

from caffe_facade.backends import geometry
from caffe_facade.backends.formula import identity
from caffe_facade.backends.geometry import Shape
from caffe_facade.backends.protocol import Ops
from caffe_facade.errors import DefinitionError, ShapeError
from caffe_facade.layer_types.base import Blobs, Layer, canonical_axis, require_range
from caffe_facade.layer_types.registry import register
from caffe_facade.proto.caffe_pb2 import ConvolutionParameter


@register
class Convolution(Layer):
    """Applies the same filters to each bottom. The axes after `axis` are the spatial ones."""

    bottom_counts = (1, None)
    top_counts = (1, None)

    def setup(self, bottoms: Blobs, tops: Blobs) -> None:
        options, shape = self.spec.convolution_param, bottoms[0].shape
        if len(bottoms) != len(tops):
            raise DefinitionError(f"it needs a top for each of its {len(bottoms)} bottoms.")
        require_range("num_output", [options.num_output], 1)
        require_range("group", [options.group], 1)
        self._axis = canonical_axis(options.axis, shape)
        channels, rank = shape[self._axis], len(shape) - self._axis - 1
        if not channels:
            raise ShapeError(f"its bottom, of shape {shape}, has no channels.")
        if channels % options.group or options.num_output % options.group:
            raise ShapeError(
                f"group is {options.group}, and must divide both the {channels} input channels "
                f"and the {options.num_output} outputs."
            )
        self._shape = geometry.Convolution(
            images=0,
            in_channels=channels,
            out_channels=options.num_output,
            groups=options.group,
            in_size=shape[self._axis + 1 :],
            kernel=_per_axis(options, "kernel_size", "kernel", rank, default=None),
            stride=_per_axis(options, "stride", "stride", rank, default=1),
            pad=_per_axis(options, "pad", "pad", rank, default=0),
            dilation=_per_axis(options, "dilation", None, rank, default=1),
        )
        weight_shape = options.num_output, self._shape.group_inputs, *self._shape.kernel
        self.add_param(weight_shape, options.weight_filler)
        if options.bias_term:
            self.add_param((options.num_output,), options.bias_filler)

    def reshape(self, bottoms: Blobs, tops: Blobs) -> None:
        shape, axis, known = bottoms[0].shape, self._axis, self._shape
        if any(bottom.shape != shape for bottom in bottoms):
            raise ShapeError(f"its bottoms must be alike, but are {[b.shape for b in bottoms]}.")
        rank = axis + 1 + len(known.kernel)
        if len(shape) != rank or shape[axis] != known.in_channels:
            raise ShapeError(
                f"its weights need {rank} axes with {known.in_channels} channels on axis {axis}, "
                f"but the bottom has shape {shape}."
            )
        self._shape = replace(known, images=prod(shape[:axis]), in_size=shape[axis + 1 :])
        if min(self._shape.out_size + self._shape.in_size, default=1) < 1:
            raise ShapeError(
                f"its kernel spans {known.reach}, which does not fit an input of size "
                f"{self._shape.in_size} with pad {known.pad}."
            )
        for top in tops:
            top.reshape(*shape[:axis], known.out_channels, *self._shape.out_size)

    def forward(self, ops: Ops, bottoms: Blobs, tops: Blobs) -> None:
        weights = self.blobs[0].values.read()
        bias = self.blobs[1].values.read() if len(self.blobs) > 1 else None
        for x, y in zip(bottoms, tops, strict=True):
            ops.convolve(self._shape, x.values.read(), weights, bias, out=y.values.overwrite())

    def backward(self, ops: Ops, tops: Blobs, wanted: Sequence[bool], bottoms: Blobs) -> None:
        shape, weights = self._shape, self.blobs[0]
        for x, y, is_wanted in zip(bottoms, tops, wanted, strict=True):
            dy = y.grads.read().reshape(shape.images, shape.out_channels, prod(shape.out_size))
            if len(self.blobs) > 1 and self.needs_param_grad[1]:
                bias_grad = self.blobs[1].grads.modify().reshape(shape.out_channels, 1)
                ops.reduce(identity, dy, out=bias_grad, accumulate=True)
            if self.needs_param_grad[0]:
                ops.convolve_weight_grad(shape, x.values.read(), dy, out=weights.grads.modify())
            if is_wanted:
                ops.convolve_input_grad(shape, dy, weights.values.read(), out=x.grads.overwrite())


def _per_axis(
    options: ConvolutionParameter, name: str, stem: str | None, rank: int, default: int | None
) -> Shape:
    """An option given once, once for each spatial axis, or as STEM_h and STEM_w."""
    values = list(getattr(options, name))
    pair = [f"{stem}_h", f"{stem}_w"] if stem else []
    if any(map(options.HasField, pair)):
        if values or rank != 2:
            raise DefinitionError(
                f"{' and '.join(pair)} are for two spatial axes (there are {rank}), and cannot "
                f"stand beside {name}."
            )
        name, values = " and ".join(pair), [getattr(options, field) for field in pair]
    elif not values and default is not None:
        values = [default]
    if len(values) not in (1, rank):
        raise DefinitionError(
            f"{name} is given {len(values)} times, but is needed once, or once for each of the "
            f"{rank} spatial axes."
        )
    require_range(name, values, 0 if default == 0 else 1)
    return tuple(values * rank if len(values) == 1 else values)
