"""The randomised leaky ReLU of caffe-windows."""

import math
from collections.abc import Sequence

from caffe_facade.errors import DefinitionError
from caffe_facade.layer_types.activations import Elementwise, relu_grad
from caffe_facade.layer_types.base import Blobs
from caffe_facade.layer_types.device_rng import DeviceRng
from caffe_facade.layer_types.registry import register
from caffe_facade.ops.formula import Value, relu
from caffe_facade.ops.protocol import Operand, Ops


def _slope(chance: Value, low: Value, high: Value) -> Value:
    return 1.0 / (low + chance * (high - low))


@register
class Insanity(Elementwise):
    """In training, divides each negative element by a number drawn evenly from `lb` to `ub`.

    In testing it is a ReLU with the mean of those slopes.
    """

    is_elementwise = backward_reads_only_signs = True

    def setup(self, bottoms: Blobs, tops: Blobs) -> None:
        low, high = self._bounds = self.spec.insanity_param.lb, self.spec.insanity_param.ub
        if not 0 < low < high < math.inf:
            raise DefinitionError(f"lb is {low:g} and ub is {high:g}, but it needs 0 < lb < ub.")
        self.mean_slope = math.log(high / low) / (high - low)
        self._draws = DeviceRng()
        self.streams += [self._draws] if self.training else []

    def reshape(self, bottoms: Blobs, tops: Blobs) -> None:
        super().reshape(bottoms, tops)
        self._draws.values.reshape(bottoms[0].shape)

    def _slopes(self) -> Operand:
        return self._draws.values.read() if self.training else self.mean_slope

    def forward(self, ops: Ops, bottoms: Blobs, tops: Blobs) -> None:
        if self.training:
            chances = self._draws.draw(ops)
            ops.map(_slope, chances, *self._bounds, out=chances)
        ops.map(relu, bottoms[0].values.read(), self._slopes(), out=tops[0].values.overwrite())

    def backward(
        self, ops: Ops, tops: Blobs, propagate_down: Sequence[bool], bottoms: Blobs
    ) -> None:
        if propagate_down[0]:  # In place the bottom holds y, which has the signs of x.
            x, dy = bottoms[0].values.read(), tops[0].grads.read()
            ops.map(relu_grad, x, dy, self._slopes(), out=bottoms[0].grads.overwrite())
