"""Layers that treat each element on its own. All but AbsVal may run in place."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from caffe_facade.blob.tensor import Tensor
from caffe_facade.errors import DefinitionError
from caffe_facade.layer_types.base import Blobs, Layer
from caffe_facade.layer_types.device_rng import DeviceRng
from caffe_facade.layer_types.registry import register
from caffe_facade.layer_types.saved_tensor import SavedTensor
from caffe_facade.ops.formula import (
    Formula,
    Value,
    exp,
    identity,
    indicator,
    log,
    maximum,
    minimum,
    product,
    relu,
    sigmoid,
    sign,
    softplus,
    square,
    tanh,
    where,
)
from caffe_facade.ops.protocol import Ops


class Elementwise(Layer):
    reshape_only_sizes = True
    works_in_place = True

    def reshape(self, bottoms: Blobs, tops: Blobs) -> None:
        tops[0].reshape(*bottoms[0].shape)


class _Function(NamedTuple):
    value: Formula  # Of (x, *constants).
    gradient: Formula  # Of (x, y, dy, *constants). What it does not use is not loaded.
    constants: tuple[float, ...] = ()
    keeps_input: bool = False  # Otherwise, in place, the gradient is given y for x.


class _Activation(Elementwise, ABC):
    """A fixed function of each element."""

    is_elementwise = True

    @abstractmethod
    def _choose_function(self) -> _Function: ...

    def setup(self, bottoms: Blobs, tops: Blobs) -> None:
        self._function = self._choose_function()
        self._input = SavedTensor(bottoms[0].values, copies=bottoms[0] is tops[0])

    def forward(self, ops: Ops, bottoms: Blobs, tops: Blobs) -> None:
        value, _, constants, keeps_input = self._function
        if keeps_input and self.runs_backward:
            self._input.save(ops)
        ops.map(value, bottoms[0].values.read(), *constants, out=tops[0].values.overwrite())

    def backward(
        self, ops: Ops, tops: Blobs, propagate_down: Sequence[bool], bottoms: Blobs
    ) -> None:
        if propagate_down[0]:
            _, gradient, constants, keeps_input = self._function
            x = self._input.read() if keeps_input else bottoms[0].values.read()
            y, dy = tops[0].values.read(), tops[0].grads.read()
            ops.map(gradient, x, y, dy, *constants, out=bottoms[0].grads.overwrite())


def relu_grad(x: Value, dy: Value, slope: Value) -> Value:
    return dy * where(x > 0.0, 1.0, slope)


def _relu_grad(x: Value, y: Value, dy: Value, slope: Value) -> Value:
    return relu_grad(x, dy, slope)


@register
class ReLU(_Activation):
    """y = x where x > 0, else negative_slope * x."""

    backward_reads_only_signs = True

    @property
    def slope(self) -> float:
        return self.spec.relu_param.negative_slope

    def _choose_function(self) -> _Function:
        # For a slope of 0 or more, y is positive exactly where x is, and so can stand for it.
        return _Function(relu, _relu_grad, (self.slope,), keeps_input=self.slope < 0)


def _elu(x: Value, alpha: Value) -> Value:
    return maximum(x, 0.0) + alpha * (exp(minimum(x, 0.0)) - 1.0)


def _elu_grad(x: Value, y: Value, dy: Value, alpha: Value) -> Value:
    return relu_grad(x, dy, alpha + y)


@register
class ELU(_Activation):
    """y = x where x > 0, else alpha * (exp(x) - 1)."""

    def _choose_function(self) -> _Function:
        alpha = self.spec.elu_param.alpha
        return _Function(_elu, _elu_grad, (alpha,), keeps_input=alpha < 0)


def _sigmoid_grad(x: Value, y: Value, dy: Value) -> Value:
    return dy * y * (1.0 - y)


@register
class Sigmoid(_Activation):
    """y = 1 / (1 + exp(-x))."""

    def _choose_function(self) -> _Function:
        return _Function(sigmoid, _sigmoid_grad)


def _tanh_grad(x: Value, y: Value, dy: Value) -> Value:
    return dy * (1.0 - y * y)


@register
class TanH(_Activation):
    """y = tanh(x)."""

    def _choose_function(self) -> _Function:
        return _Function(tanh, _tanh_grad)


def _swish(x: Value, beta: Value) -> Value:
    return x * sigmoid(beta * x)


def _swish_grad(x: Value, y: Value, dy: Value, beta: Value) -> Value:
    gate = sigmoid(beta * x)
    return dy * gate * (1.0 + beta * x * (1.0 - gate))


@register
class Swish(_Activation):
    """y = x * sigmoid(beta * x)."""

    def _choose_function(self) -> _Function:
        return _Function(_swish, _swish_grad, (self.spec.swish_param.beta,), keeps_input=True)


def _softplus_grad(x: Value, y: Value, dy: Value) -> Value:
    return dy * sigmoid(x)


@register
class BNLL(_Activation):
    """y = log(1 + exp(x))."""

    def _choose_function(self) -> _Function:
        return _Function(softplus, _softplus_grad, keeps_input=True)


def _abs_grad(x: Value, y: Value, dy: Value) -> Value:
    return dy * sign(x)


@register
class AbsVal(_Activation):
    """y = |x|."""

    works_in_place = False

    def _choose_function(self) -> _Function:
        return _Function(abs, _abs_grad)


def _clip(x: Value, low: Value, high: Value) -> Value:
    return maximum(minimum(x, high), low)


def _clip_grad(x: Value, y: Value, dy: Value, low: Value, high: Value) -> Value:
    return dy * indicator((x >= low) & (x <= high))


@register
class Clip(_Activation):
    """y = x, held between `min` and `max`."""

    def _choose_function(self) -> _Function:
        options = self.spec.clip_param
        if not options.IsInitialized():
            raise DefinitionError("it needs a clip_param with both min and max.")
        return _Function(_clip, _clip_grad, (options.min, options.max), keeps_input=True)


def _constant(x: Value, scale: Value, shift: Value, power: Value) -> Value:
    return shift**power


def _constant_grad(*unused: Value) -> float:
    return 0.0


def _linear(x: Value, scale: Value, shift: Value, power: Value) -> Value:
    return scale * x + shift


def _linear_grad(x: Value, y: Value, dy: Value, scale: Value, shift: Value, power: Value) -> Value:
    return dy * scale


def _square(x: Value, scale: Value, shift: Value, power: Value) -> Value:
    return square(scale * x + shift)


def _square_grad(x: Value, y: Value, dy: Value, scale: Value, shift: Value, power: Value) -> Value:
    return dy * (2.0 * scale) * (scale * x + shift)


def _power(x: Value, scale: Value, shift: Value, power: Value) -> Value:
    return (scale * x + shift) ** power


def _power_grad(x: Value, y: Value, dy: Value, scale: Value, shift: Value, power: Value) -> Value:
    return dy * (power * scale) * _power(x, scale, shift, power - 1.0)


@register
class Power(_Activation):
    """y = (scale * x + shift) ** power."""

    def _choose_function(self) -> _Function:
        options = self.spec.power_param
        constants = options.scale, options.shift, options.power
        if options.scale == 0 or options.power == 0:
            return _Function(_constant, _constant_grad, constants)
        if options.power == 1:
            return _Function(_linear, _linear_grad, constants)
        if options.power == 2:
            return _Function(_square, _square_grad, constants, keeps_input=True)
        return _Function(_power, _power_grad, constants, keeps_input=True)


def _natural_log(base: float) -> float:
    if base != -1 and not 0 < base < math.inf:
        raise DefinitionError(f"base is {base:g}, but must be positive and finite, or -1 for e.")
    return 1.0 if base == -1 else math.log(base)


def _exp(x: Value, scale: Value, shift: Value) -> Value:
    return exp(scale * x + shift)


def _exp_grad(x: Value, y: Value, dy: Value, scale: Value, shift: Value) -> Value:
    return dy * y * scale


@register
class Exp(_Activation):
    """y = base ** (scale * x + shift)."""

    def _choose_function(self) -> _Function:
        options = self.spec.exp_param
        factor = _natural_log(options.base)
        return _Function(_exp, _exp_grad, (options.scale * factor, options.shift * factor))


def _log(x: Value, scale: Value, shift: Value, factor: Value) -> Value:
    return log(scale * x + shift) * factor


def _log_grad(x: Value, y: Value, dy: Value, scale: Value, shift: Value, factor: Value) -> Value:
    return dy * (scale * factor) / (scale * x + shift)


@register
class Log(_Activation):
    """y = the logarithm of scale * x + shift, to `base`."""

    def _choose_function(self) -> _Function:
        options = self.spec.log_param
        if options.base == 1:
            raise DefinitionError("base is 1, and there is no logarithm to that base.")
        constants = options.scale, options.shift, 1 / _natural_log(options.base)
        return _Function(_log, _log_grad, constants, keeps_input=True)


def _exceeds(x: Value, threshold: Value) -> Value:
    return indicator(x > threshold)


@register
class Threshold(Elementwise):
    """y = 1 where x > threshold, else 0."""

    is_elementwise = True

    def forward(self, ops: Ops, bottoms: Blobs, tops: Blobs) -> None:
        threshold = self.spec.threshold_param.threshold
        ops.map(_exceeds, bottoms[0].values.read(), threshold, out=tops[0].values.overwrite())

    def can_force_backward(self, bottom: int) -> bool:
        return False

    def backward(
        self, ops: Ops, tops: Blobs, propagate_down: Sequence[bool], bottoms: Blobs
    ) -> None:
        self.refuse_gradient(propagate_down, 0, "input")


def _drop(x: Value, chance: Value, ratio: Value, scale: Value) -> Value:
    return x * where(chance >= ratio, scale, 0.0)


@register
class Dropout(Elementwise):
    """In training, zeroes a random share of the elements and scales the rest up to match.

    Forks can drop in testing too (`sample_weights_test`), or scale down there (`scale_train`).
    """

    is_elementwise = keeps_signs = True

    def setup(self, bottoms: Blobs, tops: Blobs) -> None:
        self._options = options = self.spec.dropout_param
        self._ratio = options.dropout_ratio
        self.drops = self.training or options.sample_weights_test
        if (self.drops or not options.scale_train) and not 0 <= self._ratio < 1:
            raise DefinitionError(f"dropout_ratio is {self._ratio:g}, but must be in [0, 1).")
        self._chances = DeviceRng()
        self.streams += [self._chances] if self.drops else []

    def reshape(self, bottoms: Blobs, tops: Blobs) -> None:
        super().reshape(bottoms, tops)
        self._chances.values.reshape(bottoms[0].shape)

    def forward(self, ops: Ops, bottoms: Blobs, tops: Blobs) -> None:
        if self.drops:
            self._chances.draw(ops)
        self._mask(ops, bottoms[0].values, tops[0].values)

    def backward(
        self, ops: Ops, tops: Blobs, propagate_down: Sequence[bool], bottoms: Blobs
    ) -> None:
        if propagate_down[0]:
            self._mask(ops, tops[0].grads, bottoms[0].grads)

    def _mask(self, ops: Ops, source: Tensor, target: Tensor) -> None:
        if self.drops:
            chances = self._chances.values.read()
            scale = 1 / (1 - self._ratio) if self._options.scale_train else 1
            ops.map(_drop, source.read(), chances, self._ratio, scale, out=target.overwrite())
        elif not self._options.scale_train:
            ops.map(product, source.read(), 1 - self._ratio, out=target.overwrite())
        elif source is not target:
            ops.map(identity, source.read(), out=target.overwrite())
