"""The two layers that are called Normalize: SSD's, which learns a scale, and caffe-windows'."""

from collections.abc import Sequence

from caffe_facade.blob.tensor import Tensor
from caffe_facade.errors import DefinitionError, ShapeError
from caffe_facade.layer_types.base import Blobs, Layer, around_axis
from caffe_facade.layer_types.evidence import Evidence, Guess
from caffe_facade.layer_types.registry import register, register_variant
from caffe_facade.layer_types.saved_tensor import SavedTensor
from caffe_facade.ops.formula import (
    Value,
    identity,
    product,
    quotient,
    sign,
    sqrt,
    square,
    total,
    where,
)
from caffe_facade.ops.protocol import Array, Ops
from caffe_facade.proto.caffe_pb2 import FillerParameter, LayerParameter
from caffe_facade.util import glog

_USE_WINDOWS = 'give -fork windows, or fork="windows"'
_WINDOWS_TYPES = {"Flip", "Insanity"}


def _gain(squares: Value, eps: Value) -> Value:
    return 1.0 / sqrt(squares + eps)


def _product(a: Value, b: Value, c: Value) -> Value:
    return a * b * c


def _input_grad(x: Value, dy: Value, gain: Value, scale: Value, overlap: Value) -> Value:
    # The true gradient scales dy before it is summed into `overlap`. SSD's, which trained the
    # published detectors, scales last. The two are the same if all channels have one scale.
    return scale * gain * (dy - (x * gain) * (overlap * gain))


def _is_set_up_as_ssds(spec: LayerParameter) -> bool:
    """Only SSD's has a parameter."""
    return spec.HasField("norm_param") or bool(spec.param or spec.blobs)


def _comes_from_windows(spec: LayerParameter) -> bool:
    """Whether a layer of any type has a name or a field of caffe-windows."""
    fillers = spec.convolution_param.weight_filler, spec.inner_product_param.weight_filler
    return (
        spec.type in _WINDOWS_TYPES
        or spec.HasField("normalize_param")
        or spec.inner_product_param.HasField("normalize")
        or spec.softmax_param.HasField("normalize_type")
        or any(filler.HasField("alpha") for filler in fillers)
    )


@register
class Normalize(Layer):
    """y = scale * x / sqrt(sum of x² + eps), over channels, or with `across_spatial` an item."""

    works_in_place = True
    has_channel_vectors = True
    forks = ("windows",)
    fork_hints = ((0, 1, f"It is the Normalize of caffe-windows, not SSD's: {_USE_WINDOWS}."),)

    @classmethod
    def guess_fork(cls, spec: LayerParameter, evidence: Evidence) -> Guess | None:
        if spec.HasField("normalize_param"):
            return Guess("windows", "it has a normalize_param")
        if _is_set_up_as_ssds(spec):
            return None
        if len(spec.top) > 1:
            return Guess("windows", "it has a second top")
        saved = evidence.saved.get(spec.name)
        if saved and saved.type in ("", spec.type):
            if saved.blob_count:
                return Guess("ssd", "the weights hold a scale for it")
            return Guess("windows", "the weights hold no scale for it")
        if witness := next(filter(_comes_from_windows, evidence.layers), None):
            return Guess("windows", f"layer {witness.name!r} comes from there")
        return None

    def setup(self, bottoms: Blobs, tops: Blobs) -> None:
        if self.spec.HasField("normalize_param"):
            raise DefinitionError(
                "normalize_param belongs to the Normalize of caffe-windows, but the fork is "
                f"{self.spec.fork!r}. Use norm_param, or {_USE_WINDOWS}."
            )
        if self.training and not (self.spec.fork or _is_set_up_as_ssds(self.spec)):
            glog.warning(
                f"Layer {self.spec.name!r} is taken for SSD's Normalize, which learns a scale. For "
                f"that of caffe-windows, which has none, {_USE_WINDOWS}. To confirm SSD's, give "
                "the layer a norm_param."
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
            ops.reduce(product, x, dy, out=self._overlaps.overwrite())
            dx = bottoms[0].grads.overwrite().reshape(*self._sizes)
            ops.map(_input_grad, x, dy, gains, scales, self._overlaps.read(), out=dx)


def _column(array: Array) -> Array:
    return array.reshape(array.size, 1)


def _l2_norm(squares: Value, eps: Value) -> Value:
    return sqrt(squares + eps)


def _overlap(x: Value, norm: Value, dy: Value) -> Value:
    return x / norm * dy


def _unit_grad(
    x: Value, dy: Value, norm: Value, divisor: Value, overlap: Value, d_norm: Value, is_l1: Value
) -> Value:
    norm_slope = where(is_l1 > 0.0, sign(x), x / norm)
    return (dy - norm_slope * overlap) / divisor + norm_slope * d_norm


def _means_windows(spec: LayerParameter) -> bool:
    return spec.fork == "windows" or (not spec.fork and spec.HasField("normalize_param"))


@register_variant("Normalize", _means_windows)
class WindowsNormalize(Layer):
    """Divides each pixel by its L2 or L1 norm over the channels. A second top gets the norms."""

    top_counts = (1, 2)
    works_in_place = True
    fork_hints = ((1, 0, 'It is SSD\'s Normalize: give -fork ssd, or fork="ssd".'),)
    eps = 1e-6

    def setup(self, bottoms: Blobs, tops: Blobs) -> None:
        self._options = options = self.spec.normalize_param
        if self.spec.HasField("norm_param"):
            raise DefinitionError(
                "norm_param belongs to SSD's Normalize, but this is that of caffe-windows, which "
                "takes normalize_param."
            )
        if options.normalize_type not in ("L1", "L2"):
            raise DefinitionError(
                f'normalize_type is {options.normalize_type!r}, but must be "L2" or "L1".'
            )
        self.is_l1 = options.normalize_type == "L1"
        self._input = SavedTensor(bottoms[0].values, copies=bottoms[0] is tops[0])
        self._norms, self._overlaps = Tensor(), Tensor()

    def reshape(self, bottoms: Blobs, tops: Blobs) -> None:
        shape = bottoms[0].shape
        if not 2 <= len(shape) <= 4:
            raise ShapeError(f"its bottom must have 2 to 4 axes, but has shape {shape}.")
        images, channels, height, width = padded = (*shape, 1, 1)[:4]
        self._sizes = images, channels, height * width
        for tensor in self._norms, self._overlaps:
            tensor.reshape((images, 1, height * width))
        tops[0].reshape(*(shape if tops[0] is bottoms[0] else padded))
        for top in tops[1:]:
            top.reshape(images, 1, height, width)

    def forward(self, ops: Ops, bottoms: Blobs, tops: Blobs) -> None:
        x, norms = bottoms[0].values.read().reshape(*self._sizes), self._norms
        ops.reduce(abs if self.is_l1 else square, x, out=norms.overwrite())
        ops.map(total if self.is_l1 else _l2_norm, norms.read(), self.eps, out=norms.overwrite())
        if self.runs_backward:
            self._input.save(ops)
        ops.map(quotient, x, norms.read(), out=tops[0].values.overwrite().reshape(*self._sizes))
        for top in tops[1:]:
            ops.map(identity, norms.read(), out=top.values.overwrite().reshape(*norms.shape))

    def backward(
        self, ops: Ops, tops: Blobs, propagate_down: Sequence[bool], bottoms: Blobs
    ) -> None:
        if not propagate_down[0]:
            return
        x, dy = (a.reshape(*self._sizes) for a in (self._input.read(), tops[0].grads.read()))
        norms = self._norms.read()
        ops.reduce(_overlap, x, norms, dy, out=self._overlaps.overwrite())
        has_norm_grad = self._options.bp_norm and len(tops) == 2
        d_norm = tops[1].grads.read().reshape(*norms.shape) if has_norm_grad else 0.0
        # The fork obeys fix_gradient only on a GPU, which is where its models were trained.
        divisor = 1.0 if self._options.fix_gradient else norms
        dx = bottoms[0].grads.overwrite().reshape(*self._sizes)
        ops.map(
            _unit_grad, x, dy, norms, divisor, self._overlaps.read(), d_norm, self.is_l1, out=dx
        )
