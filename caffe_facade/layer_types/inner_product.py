"""The fully connected layer."""

from collections.abc import Container, Sequence
from math import prod

from caffe_facade.blob.tensor import Tensor
from caffe_facade.errors import DefinitionError, ShapeError
from caffe_facade.layer_types.base import Blobs, Layer, canonical_axis, require_range
from caffe_facade.layer_types.registry import register
from caffe_facade.ops.formula import Value, identity, sqrt, square, total
from caffe_facade.ops.protocol import Array, Ops
from caffe_facade.proto.caffe_pb2 import InnerProductParameter, LayerParameter
from caffe_facade.runtime import wants_direct_sums


def _to_unit_length(weight: Value, squares: Value, eps: Value) -> Value:
    return weight / sqrt(squares + eps)


@register
class InnerProduct(Layer):
    """y = x W' + b, with the axes from `axis` on flattened. With `transpose`, W' is stored.

    With caffe-windows' `normalize`, each row of W is first scaled to length 1. In TRAIN that is
    done to the stored weights, and the solver's step starts from them. In TEST it is done to a
    copy, so that a test net does not disturb the training net whose weights it shares.
    """

    reshape_only_sizes = True
    can_set_grads = True
    row_eps = 1e-6  # Added to a row's squared length.

    @classmethod
    def independent_axes(cls, spec: LayerParameter, axes: range) -> Container[int]:
        return axes[: spec.inner_product_param.axis] if len(spec.bottom) < 2 else ()

    def _read_options(self) -> InnerProductParameter:
        return self.spec.inner_product_param

    def setup(self, bottoms: Blobs, tops: Blobs) -> None:
        self._direct = wants_direct_sums()
        self._options = options = self._read_options()
        require_range("num_output", [options.num_output], 1)
        if options.normalize and options.transpose:
            raise DefinitionError("normalize scales the rows of weights, so it takes no transpose.")
        shape = bottoms[0].shape
        self._inputs = prod(shape[canonical_axis(options.axis, shape) :])
        self._weight_shape = (options.num_output, self._inputs)[:: -1 if options.transpose else 1]
        self.add_param(self._weight_shape, options.weight_filler)
        if options.bias_term:
            self.add_param((options.num_output,), options.bias_filler)
        if options.normalize:
            self._row_squares = Tensor((options.num_output, 1))
            self._unit_rows = Tensor(self._weight_shape)

    def rescales_param(self, param: int) -> bool:
        return self._options.normalize and self.training and param == 0

    @property
    def _applied_weights(self) -> Tensor:
        uses_copy = self._options.normalize and not self.training
        return self._unit_rows if uses_copy else self.blobs[0].values

    def _weights(self) -> Array:
        values = self._applied_weights
        weights = values.read() if self.training else values.read_lasting()
        return weights.reshape(*self._weight_shape)

    def _normalize_rows(self, ops: Ops) -> None:
        stored = self.blobs[0].values.read().reshape(*self._weight_shape)
        ops.reduce(square, stored, out=self._row_squares.overwrite())
        rows = self._applied_weights.overwrite().reshape(*self._weight_shape)
        ops.map(_to_unit_length, stored, self._row_squares.read(), self.row_eps, out=rows)

    def reshape(self, bottoms: Blobs, tops: Blobs) -> None:
        shape = bottoms[0].shape
        axis = canonical_axis(self._options.axis, shape)
        if prod(shape[axis:]) != self._inputs:
            raise ShapeError(
                f"its weights take {self._inputs} inputs, but a bottom of shape {shape} gives "
                f"{prod(shape[axis:])}."
            )
        self._x_shape = prod(shape[:axis]), self._inputs
        self._y_shape = prod(shape[:axis]), self._options.num_output
        tops[0].reshape(*shape[:axis], self._options.num_output)

    def multiply_adds(self, bottoms: Blobs, tops: Blobs) -> int:
        return bottoms[0].count * self._options.num_output

    def forward(self, ops: Ops, bottoms: Blobs, tops: Blobs) -> None:
        x = bottoms[0].values.read().reshape(*self._x_shape)
        y = tops[0].values.overwrite().reshape(*self._y_shape)
        if self._options.normalize:
            self._normalize_rows(ops)
        weights = self._weights()
        ops.gemm(x, weights, out=y, transpose_b=not self._options.transpose, direct=self._direct)
        if self._options.bias_term:
            ops.map(total, y, self.blobs[1].values.read().reshape(self._y_shape[1]), out=y)

    def backward(
        self, ops: Ops, tops: Blobs, propagate_down: Sequence[bool], bottoms: Blobs
    ) -> None:
        x = bottoms[0].values.read().reshape(*self._x_shape)
        dy = tops[0].grads.read().reshape(*self._y_shape)
        transposed, adds = self._options.transpose, self.adds_to_grads
        if self._options.bias_term and self.needs_param_grad[1]:
            bias_grad = self.param_grad(1).reshape(self._y_shape[1])
            ops.reduce(identity, dy, out=bias_grad, accumulate=adds)
        if self.needs_param_grad[0]:
            weight_grad = self.param_grad(0).reshape(*self._weight_shape)
            a, b = (x, dy) if transposed else (dy, x)
            ops.gemm(a, b, out=weight_grad, transpose_a=True, accumulate=adds)
        if propagate_down[0]:
            dx = bottoms[0].grads.overwrite().reshape(*self._x_shape)
            ops.gemm(dy, self._weights(), out=dx, transpose_b=transposed, direct=self._direct)
