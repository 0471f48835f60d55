"""First values for parameters and dummy data."""

from __future__ import annotations

from collections.abc import Callable
from math import ceil, prod, sqrt

import numpy as np

from caffe_facade.backends.cpu.memory import require_room
from caffe_facade.errors import DefinitionError
from caffe_facade.ops.geometry import Shape
from caffe_facade.ops.protocol import FLOAT_BYTES, HostArray
from caffe_facade.proto.caffe_pb2 import FillerParameter


def draw_values(filler: FillerParameter, shape: Shape, random: np.random.Generator) -> HostArray:
    if filler.type not in _FILLERS:
        raise DefinitionError(f"unknown filler type {filler.type!r}. Use: {', '.join(_FILLERS)}.")
    if filler.sparse != -1 and (filler.type != "gaussian" or filler.sparse < 0):
        raise DefinitionError(
            f"the {filler.type} filler has sparse: {filler.sparse}, but only the gaussian filler "
            "can be sparse, with a count of 0 or more."
        )
    if 0 in shape:
        return np.zeros(shape, np.float32)
    require_room(2 * FLOAT_BYTES * prod(shape))  # The values, and their copy in a blob.
    return _FILLERS[filler.type](filler, shape or (1,), random).reshape(shape)


def _constant(filler: FillerParameter, shape: Shape, random: np.random.Generator) -> HostArray:
    return np.full(shape, filler.value, np.float32)


def _uniform(filler: FillerParameter, shape: Shape, random: np.random.Generator) -> HostArray:
    if filler.min > filler.max:
        raise DefinitionError(f"the uniform filler's min, {filler.min:g}, exceeds its max.")
    return _stretch(random.random(shape, np.float32), filler.max - filler.min, filler.min)


def _gaussian(filler: FillerParameter, shape: Shape, random: np.random.Generator) -> HostArray:
    if filler.std < 0:
        raise DefinitionError(f"the gaussian filler's std, {filler.std:g}, is negative.")
    values = _stretch(random.standard_normal(shape, np.float32), filler.std, filler.mean)
    if filler.sparse >= 0:
        values[random.random(shape, np.float32) >= filler.sparse / shape[0]] = 0
    return values


def _unitball(filler: FillerParameter, shape: Shape, random: np.random.Generator) -> HostArray:
    rows = _stretch(random.random((shape[0], prod(shape[1:])), np.float32), -1, 1)  # Never 0.
    rows /= rows.sum(axis=1, keepdims=True)
    return rows


def _xavier(filler: FillerParameter, shape: Shape, random: np.random.Generator) -> HostArray:
    bound = sqrt(3 / _fan(filler, shape))
    return _stretch(random.random(shape, np.float32), 2 * bound, -bound)


def _msra(filler: FillerParameter, shape: Shape, random: np.random.Generator) -> HostArray:
    # `alpha`, a field of caffe-windows, is the slope of the leaky ReLU that the weights are for.
    variance = 2 / _fan(filler, shape) / (1 + filler.alpha**2)
    return _stretch(random.standard_normal(shape, np.float32), sqrt(variance), 0)


def _bilinear(filler: FillerParameter, shape: Shape, random: np.random.Generator) -> HostArray:
    if len(shape) != 4 or shape[2] != shape[3]:
        raise DefinitionError(f"the bilinear filler needs square 2-D kernels, not shape {shape}.")
    # Centred at every size, as in Caffe's master branch. 1.0 agrees at sizes 4, 5, 8, 9...
    side = shape[3]
    ramp = 1 - abs(np.arange(side) - (side - 1) / 2) / ceil(side / 2)
    return np.broadcast_to(np.outer(ramp, ramp), shape).astype(np.float32)


def _fan(filler: FillerParameter, shape: Shape) -> float:
    fan_in, fan_out = prod(shape[1:]), prod(shape[:1] + shape[2:])
    fans = {filler.FAN_IN: fan_in, filler.FAN_OUT: fan_out, filler.AVERAGE: (fan_in + fan_out) / 2}
    return fans[filler.variance_norm]


def _stretch(values: HostArray, scale: float, shift: float) -> HostArray:
    values *= scale
    values += shift
    return values


_FILLERS: dict[str, Callable[[FillerParameter, Shape, np.random.Generator], HostArray]] = {
    "constant": _constant,
    "uniform": _uniform,
    "gaussian": _gaussian,
    "positive_unitball": _unitball,
    "xavier": _xavier,
    "msra": _msra,
    "bilinear": _bilinear,
}
