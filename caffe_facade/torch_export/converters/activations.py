"""Layers that treat each element on its own, and Softmax."""

import math

from caffe_facade.proto.caffe_pb2 import TRAIN, LayerParameter
from caffe_facade.torch_export.registry import Site, converts
from caffe_facade.torch_export.syntax import as_written, call, code, times, total, unless

_MODULES = {"BNLL": "Softplus", "Mish": "Mish", "Sigmoid": "Sigmoid", "TanH": "Tanh"}
_METHODS = {"AbsVal": "{}.abs()", "NegSquare": "-{}.square()"}


@converts(*_MODULES)
def plain_module(site: Site, x: str) -> str:
    return site.apply(f"nn.{_MODULES[site.spec.type]}()", x)


@converts(*_METHODS)
def plain_method(site: Site, x: str) -> str:
    return _METHODS[site.spec.type].format(x)


@converts("ReLU")
def relu(site: Site, x: str) -> str:
    slope = site.spec.relu_param.negative_slope
    return site.apply(call("nn.LeakyReLU", slope) if slope else "nn.ReLU()", x)


@converts("ReLU6")
def relu6(site: Site, x: str) -> str:
    if slope := site.layer.slope:
        return site.apply(call("nn.LeakyReLU", slope), x) + ".clamp(max=6)"
    return site.apply("nn.ReLU6()", x)


@converts("PReLU")
def prelu(site: Site, x: str) -> str:
    slopes = site.weight(0, (-1,))
    return site.apply(call("nn.PReLU", slopes.values.size), x, weight=slopes)


@converts("ELU")
def elu(site: Site, x: str) -> str:
    return site.apply(call("nn.ELU", alpha=unless(site.spec.elu_param.alpha, 1)), x)


@converts("Swish")
def swish(site: Site, x: str) -> str:
    beta = site.spec.swish_param.beta
    return site.apply("nn.SiLU()", x) if beta == 1 else f"{x} * torch.sigmoid({times(x, beta)})"


@converts("Clip")
def clip(site: Site, x: str) -> str:
    options = site.spec.clip_param
    # If the bounds cross, Caffe gives the lower one, and PyTorch the upper.
    return call(f"{x}.clamp", options.min, max(options.min, options.max))


def _linear(x: str, scale: float, shift: float) -> str:
    return total(times(x, scale), code(shift)) if shift else times(x, scale)


@converts("Power")
def power(site: Site, x: str) -> str:
    options = site.spec.power_param
    base = _linear(x, options.scale, options.shift)
    return base if options.power == 1 else call("torch.pow", base, options.power)


@converts("Exp")
def exp(site: Site, x: str) -> str:
    options = site.spec.exp_param
    exponent = _linear(x, options.scale, options.shift)
    if options.base == -1:
        return call("torch.exp", exponent)
    return call("torch.pow", options.base, exponent)


@converts("Log")
def log(site: Site, x: str) -> str:
    options = site.spec.log_param
    natural = call("torch.log", _linear(x, options.scale, options.shift))
    return natural if options.base == -1 else f"{natural} / {code(math.log(options.base))}"


@converts("Threshold")
def threshold(site: Site, x: str) -> str:
    return site.apply(call("Threshold", site.spec.threshold_param.threshold), x)


def _always_drops(spec: LayerParameter) -> str | None:
    options = spec.dropout_param
    if options.sample_weights_test or spec.phase == TRAIN:
        cause = "sample_weights_test" if options.sample_weights_test else "phase: TRAIN"
        return f"{cause} has it drop in testing too. Remove that, and call its train() in PyTorch."
    if not 0 <= options.dropout_ratio <= 1:
        return f"its dropout_ratio is {options.dropout_ratio:g}, but must be from 0 to 1."
    return None


@converts("Dropout", unless=_always_drops)
def dropout(site: Site, x: str) -> str:
    options = site.spec.dropout_param
    y = site.apply(call("nn.Dropout", options.dropout_ratio), x)
    # This undoes PyTorch's scaling in training, and is the fork's own in testing.
    return y if options.scale_train else times(y, 1 - as_written(options.dropout_ratio))


def _is_random(spec: LayerParameter) -> str | None:
    return "phase: TRAIN makes its slopes random in testing too." if spec.phase == TRAIN else None


@converts("Insanity", unless=_is_random)
def insanity(site: Site, x: str) -> str:
    options = site.spec.insanity_param
    return site.apply(call("Insanity", options.lb, options.ub), x)


@converts("Softmax")
def softmax(site: Site, x: str) -> str:
    return site.apply(call("nn.Softmax", dim=site.spec.softmax_param.axis), x)
