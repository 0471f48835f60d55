"""The InnerProduct of caffe-windows, in which other layers supply the weights."""

from collections.abc import Sequence
from math import prod

from caffe_facade.errors import DefinitionError, ShapeError
from caffe_facade.layer_types.base import Blobs, Layer, canonical_axis
from caffe_facade.layer_types.registry import register_variant
from caffe_facade.ops.formula import identity, total
from caffe_facade.ops.protocol import Ops


@register_variant("InnerProduct", lambda spec: len(spec.bottom) > 1)
class InnerProductOfBottoms(Layer):
    """y = x W' + b, where W is the second bottom, and b the third or else its only parameter.

    As in the fork, W alone decides the number of outputs, and `normalize` does not apply to it.
    """

    bottom_counts = (2, 3)

    def setup(self, bottoms: Blobs, tops: Blobs) -> None:
        self._options = options = self.spec.inner_product_param
        if options.transpose:
            raise DefinitionError("its second bottom is its weights, which take no transpose.")
        if len(bottoms) == 3 and not options.bias_term:
            raise DefinitionError("its third bottom is its bias, but bias_term is false.")
        if len(bottoms) == 2 and options.bias_term:
            self.add_param(bottoms[1].shape[:1], options.bias_filler)

    def reshape(self, bottoms: Blobs, tops: Blobs) -> None:
        shape, weights = bottoms[0].shape, bottoms[1].shape
        axis = canonical_axis(self._options.axis, shape)
        rows, inputs = prod(shape[:axis]), prod(shape[axis:])
        if len(weights) < 2 or prod(weights[1:]) != inputs:
            raise ShapeError(
                f"it takes 1 bottom, unless a second is its weights. Those must be (outputs, "
                f"{inputs}), but {self.spec.bottom[1]!r} has shape {weights}."
            )
        outputs = weights[0]
        self._biases = [*bottoms[2:], *self.blobs]  # One or none.
        for bias in self._biases:
            if bias.count != outputs:
                raise ShapeError(f"it has {outputs} outputs, but a bias of shape {bias.shape}.")
        self._x_shape, self._y_shape = (rows, inputs), (rows, outputs)
        self._weight_shape = outputs, inputs
        tops[0].reshape(*shape[:axis], outputs)

    def multiply_adds(self, bottoms: Blobs, tops: Blobs) -> int:
        return bottoms[0].count * bottoms[1].shape[0]

    def forward(self, ops: Ops, bottoms: Blobs, tops: Blobs) -> None:
        x = bottoms[0].values.read().reshape(*self._x_shape)
        y = tops[0].values.overwrite().reshape(*self._y_shape)
        ops.gemm(x, bottoms[1].values.read().reshape(*self._weight_shape), out=y, transpose_b=True)
        for bias in self._biases:
            ops.map(total, y, bias.values.read().reshape(bias.count), out=y)

    def backward(
        self, ops: Ops, tops: Blobs, propagate_down: Sequence[bool], bottoms: Blobs
    ) -> None:
        x, weights = bottoms[:2]
        dy, outputs = tops[0].grads.read().reshape(*self._y_shape), self._y_shape[1]
        if propagate_down[0]:
            dx = x.grads.overwrite().reshape(*self._x_shape)
            ops.gemm(dy, weights.values.read().reshape(*self._weight_shape), out=dx)
        if propagate_down[1]:
            dw = weights.grads.overwrite().reshape(*self._weight_shape)
            ops.gemm(dy, x.values.read().reshape(*self._x_shape), out=dw, transpose_a=True)
        if any(propagate_down[2:]):
            ops.reduce(identity, dy, out=bottoms[2].grads.overwrite().reshape(outputs))
        if self.blobs and self.needs_param_grad[0]:
            bias_grad = self.blobs[0].grads.modify().reshape(outputs)
            ops.reduce(identity, dy, out=bias_grad, accumulate=True)
