"""A convolution's `Finish` as a pass of its own, for where the kernel cannot include it."""

from math import prod

from caffe_facade.backends.formula import Value, maximum, minimum
from caffe_facade.backends.geometry import Convolution
from caffe_facade.backends.protocol import Array, Finish, Ops


def _affine(y: Value, gain: Value, bias: Value) -> Value:
    return y * gain + bias


def _rectified(y: Value, gain: Value, bias: Value, slope: Value) -> Value:
    y = _affine(y, gain, bias)
    return maximum(y, 0.0) + slope * minimum(y, 0.0)


def finish_in_place(ops: Ops, shape: Convolution, finish: Finish, out: Array) -> None:
    if finish == Finish():
        return
    y = out.reshape(shape.images, shape.out_channels, prod(shape.out_size))
    gain = finish.gain.reshape(shape.out_channels, 1) if finish.gain else 1.0
    bias = finish.bias.reshape(shape.out_channels, 1) if finish.bias else 0.0
    if finish.slope is None:
        ops.map(_affine, y, gain, bias, out=y)
    else:
        ops.map(_rectified, y, gain, bias, finish.slope, out=y)
