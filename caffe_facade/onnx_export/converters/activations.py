"""Layers that treat each element on its own."""

import math

from caffe_facade.onnx_export.builder import FLOAT, Value
from caffe_facade.onnx_export.registry import Site, converts
from caffe_facade.proto.caffe_pb2 import TRAIN, LayerParameter

_OPERATORS = {"AbsVal": "Abs", "BNLL": "Softplus", "Sigmoid": "Sigmoid", "TanH": "Tanh"}


@converts(*_OPERATORS, any_size=True)
def plain(site: Site, x: Value) -> Value:
    return x.op(_OPERATORS[site.spec.type])


@converts("ReLU", any_size=True)
def relu(site: Site, x: Value) -> Value:
    slope = site.spec.relu_param.negative_slope
    return x.op("LeakyRelu", alpha=slope) if slope else x.op("Relu")


@converts("ELU", any_size=True)
def elu(site: Site, x: Value) -> Value:
    return x.op("Elu", alpha=site.spec.elu_param.alpha)


@converts("Swish", any_size=True)
def swish(site: Site, x: Value) -> Value:
    return x * (x * site.spec.swish_param.beta).op("Sigmoid")


@converts("Clip", any_size=True)
def clip(site: Site, x: Value) -> Value:
    options = site.spec.clip_param
    # If the bounds cross, Caffe gives the lower one, and ONNX the upper.
    return x.op("Clip", options.min, max(options.min, options.max))


@converts("Power", any_size=True)
def power(site: Site, x: Value) -> Value:
    options = site.spec.power_param
    base = x * options.scale + options.shift
    return base if options.power == 1 else base.op("Pow", options.power)


def _natural_log(base: float) -> float:
    return 1.0 if base == -1 else math.log(base)


@converts("Exp", any_size=True)
def exp(site: Site, x: Value) -> Value:
    options = site.spec.exp_param
    factor = _natural_log(options.base)
    return (x * (options.scale * factor) + options.shift * factor).op("Exp")


@converts("Log", any_size=True)
def log(site: Site, x: Value) -> Value:
    options = site.spec.log_param
    return (x * options.scale + options.shift).op("Log") / _natural_log(options.base)


@converts("Threshold", any_size=True)
def threshold(site: Site, x: Value) -> Value:
    return x.op("Greater", site.spec.threshold_param.threshold).cast(FLOAT)


def _drops(spec: LayerParameter) -> str | None:
    if spec.dropout_param.sample_weights_test:
        return "it drops at random, as sample_weights_test is set."
    return "it drops at random, as its phase is TRAIN." if spec.phase == TRAIN else None


@converts("Dropout", unless=_drops, any_size=True)
def dropout(site: Site, x: Value) -> Value:
    options = site.spec.dropout_param
    return x if options.scale_train else x * (1 - options.dropout_ratio)


@converts("Softmax", any_size=True)
def softmax(site: Site, x: Value) -> Value:
    return x.op("Softmax", axis=site.spec.softmax_param.axis)


@converts("ReLU6", any_size=True)
def relu6(site: Site, x: Value) -> Value:
    if slope := site.layer.slope:
        return x.op("LeakyRelu", alpha=slope).op("Min", 6.0)
    return x.op("Clip", 0.0, 6.0)
