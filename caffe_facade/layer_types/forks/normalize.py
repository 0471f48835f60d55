"""SSD's L2 normalisation."""

from collections.abc import Sequence

from caffe_facade.blob.tensor import Tensor
from caffe_facade.errors import DefinitionError, ShapeError
from caffe_facade.layer_types.base import Blobs, Layer, around_axis
from caffe_facade.layer_types.registry import register
from caffe_facade.layer_types.saved_tensor import SavedTensor
from caffe_facade.ops.formula import Value, sqrt, square
from caffe_facade.ops.protocol import Array, Ops
from caffe_facade.proto.caffe_pb2 import FillerParameter


def _gain(squares: Value, eps: Value) -> Value:
    return 1.0 / sqrt(squares + eps)


def _product(a: Value, b: Value, c: Value) -> Value:
    return a * b * c


def _input_grad(x: Value, dy: Value, gain: Value, scale: Value, overlap: Value) -> Value:
    return gain * (dy * scale - (x * gain) * (overlap * gain))


@register
class Normalize(Layer):
    """y = scale * x / sqrt(sum of x² + eps), over channels, or with `across_spatial` an item."""

    works_in_place = True
    has_channel_vectors = True
    fork_hints = (
        (0, 1, "It is the Normalize of caffe-windows, which is not supported, not SSD's."),
    )

    def setup(self, bottoms: Blobs, tops: Blobs) -> None:
        if self.spec.HasField("normalize_param"):
            raise DefinitionError(
                "normalize_param belongs to the Normalize of caffe-windows, which is not "
                "implemented. This layer is SSD's, and takes norm_param."
            )
        self._options = options = self.spec.norm_param
        channels = around_axis(1, bottoms[0].shape)[1]
        stated = options.HasField("scale_filler")
        filler = options.scale_filler if stated else FillerParameter(value=1)
        self.add_param(() if options.channel_shared else (channels,), filler)
        self._input = SavedTensor(bottoms[0].values, copies=bottoms[0] is tops[0])
        self._gains, self._overlaps = Tensor(), Tensor()

    def reshape(self, bottoms: Blobs, tops: Blobs) -> None:
        images, channels, pixels = self._sizes = around_axis(1, bottoms[0].shape)
        if not self._options.channel_shared and channels != self.blobs[0].count:
            raise ShapeError(
                f"its scales are for {self.blobs[0].count} channels, but the bottom has shape "
                f"{bottoms[0].shape}."
            )
        for tensor in self._gains, self._overlaps:
            tensor.reshape((images, 1, 1 if self._options.across_spatial else pixels))
        tops[0].reshape(*bottoms[0].shape)

    def forward(self, ops: Ops, bottoms: Blobs, tops: Blobs) -> None:
        x, gains = bottoms[0].values.read().reshape(*self._sizes), self._gains
        ops.reduce(square, x, out=gains.overwrite())
        ops.map(_gain, gains.read(), self._options.eps, out=gains.overwrite())
        scales = _column(self.blobs[0].values.read())
        if self.runs_backward:
            self._input.save(ops)
        y = tops[0].values.overwrite().reshape(*self._sizes)
        ops.map(_product, x, gains.read(), scales, out=y)

    def backward(
        self, ops: Ops, tops: Blobs, propagate_down: Sequence[bool], bottoms: Blobs
    ) -> None:
        x, dy = (a.reshape(*self._sizes) for a in (self._input.read(), tops[0].grads.read()))
        gains, scales = self._gains.read(), _column(self.blobs[0].values.read())
        if self.needs_param_grad[0]:
            out = _column(self.blobs[0].grads.modify())
            ops.reduce(_product, x, gains, dy, out=out, accumulate=True)
        if propagate_down[0]:
            ops.reduce(_product, x, scales, dy, out=self._overlaps.overwrite())
            dx = bottoms[0].grads.overwrite().reshape(*self._sizes)
            ops.map(_input_grad, x, dy, gains, scales, self._overlaps.read(), out=dx)


def _column(array: Array) -> Array:
    return array.reshape(array.size, 1)
