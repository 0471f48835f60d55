"""The upper triangle of matrices."""

from collections.abc import Container, Sequence

from caffe_facade.blob.tensor import Tensor
from caffe_facade.errors import ShapeError
from caffe_facade.layer_types.base import Blobs, Layer
from caffe_facade.layer_types.registry import register
from caffe_facade.ops.formula import Value, where
from caffe_facade.ops.protocol import Ops
from caffe_facade.proto.caffe_pb2 import LayerParameter


def _kept(x: Value, flag: Value) -> Value:
    return where(flag > 0.0, x, 0.0)  # A product would keep a NaN or an infinity.


@register
class Triu(Layer):
    """y[..., i, j] = x[..., i, j] where j - i >= diagonal, else 0."""

    works_in_place = True

    @classmethod
    def independent_axes(cls, spec: LayerParameter, axes: range) -> Container[int]:
        return axes[:-2]

    def setup(self, bottoms: Blobs, tops: Blobs) -> None:
        # One for each diagonal, from the bottom left: flags[rows + j - i] serves element (i, j).
        self._flags, self._matrix = Tensor((0,)), (0, 0)

    def reshape(self, bottoms: Blobs, tops: Blobs) -> None:
        shape = bottoms[0].shape
        if len(shape) < 2:
            raise ShapeError(f"it needs at least two axes, but the bottom has shape {shape}.")
        if shape[-2:] != self._matrix:
            rows, columns = shape[-2:]
            self._flags.reshape((rows + columns,))
            flags, first = self._flags.host(), max(0, rows + self.spec.triu_param.diagonal)
            flags[:first], flags[first:] = 0, 1
            self._matrix = rows, columns
        tops[0].reshape(*shape)

    def forward(self, ops: Ops, bottoms: Blobs, tops: Blobs) -> None:
        self._mask(ops, bottoms[0].values, tops[0].values)

    def backward(
        self, ops: Ops, tops: Blobs, propagate_down: Sequence[bool], bottoms: Blobs
    ) -> None:
        if propagate_down[0]:
            self._mask(ops, tops[0].grads, bottoms[0].grads)

    def _mask(self, ops: Ops, source: Tensor, target: Tensor) -> None:
        flags = self._flags.read().strided(self._matrix, (-1, 1), offset=self._matrix[0])
        ops.map(_kept, source.read(), flags, out=target.overwrite())
