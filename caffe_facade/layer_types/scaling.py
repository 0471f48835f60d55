"""Layers with a small array, such as a value for each channel, that is broadcast over a bottom."""

from collections.abc import Container, Sequence

from caffe_facade.blob import Blob
from caffe_facade.errors import ShapeError
from caffe_facade.layer_types.activations import Elementwise, relu_grad
from caffe_facade.layer_types.base import Blobs, Layer, around_axis, canonical_axis
from caffe_facade.layer_types.normalization.batch_norm import BatchNorm
from caffe_facade.layer_types.normalization.moments import Moments
from caffe_facade.layer_types.registry import register
from caffe_facade.layer_types.saved_tensor import SavedTensor
from caffe_facade.ops.formula import Value, identity, minimum, product, relu, total
from caffe_facade.ops.geometry import Shape
from caffe_facade.ops.protocol import Array, Ops
from caffe_facade.proto.caffe_pb2 import FillerParameter, LayerParameter


def _spanned(shape: Shape, axis: int, count: int) -> Shape:
    """The sizes of `count` axes from `axis` on, or of all of them for -1."""
    start = canonical_axis(axis, shape) if count else 0
    if not -1 <= count <= len(shape) - start:
        raise ShapeError(f"a bottom of shape {shape} does not have {count} axes from axis {axis}.")
    return shape[start:] if count == -1 else shape[start : start + count]


class _Broadcasting(Elementwise):
    def _align(self, axis: int, shape: Shape, small: Blobs) -> None:
        """Check that the small blobs match the bottom's axes from `axis` on."""
        for blob in small:
            needed = _spanned(shape, axis, len(blob.shape))
            if blob.shape != needed or blob.shape != small[0].shape:
                raise ShapeError(
                    f"it applies values of shape {blob.shape} from axis {axis} on, where a bottom "
                    f"of shape {shape} has {needed}."
                )
        sizes = small[0].shape
        self._padded = sizes and sizes + (1,) * (len(shape) - axis % len(shape) - len(sizes))

    def _spread(self, small: Array) -> Array:
        return small.reshape(*self._padded)


class _Affine(_Broadcasting):
    """Its operand is the second bottom if there is one, and else its first parameter."""

    has_channel_vectors = True
    bottom_counts = (1, 2)
    can_set_grads = True

    def _operand(self, bottoms: Blobs) -> Blob:
        return bottoms[1] if len(bottoms) == 2 else self.blobs[0]

    def _operand_grad(self, propagate_down: Sequence[bool], bottoms: Blobs) -> Array | None:
        """Where the operand's gradient goes, if it is needed."""
        if len(bottoms) == 2:
            return self._spread(bottoms[1].grads.overwrite()) if propagate_down[1] else None
        return self._spread(self.param_grad(0)) if self.needs_param_grad[0] else None


@register
class Bias(_Affine):
    """y = x + b, where b spans some axes of x from `axis` on."""

    def setup(self, bottoms: Blobs, tops: Blobs) -> None:
        options = self.spec.bias_param
        if len(bottoms) == 1:
            shape = _spanned(bottoms[0].shape, options.axis, options.num_axes)
            self.add_param(shape, options.filler)

    def reshape(self, bottoms: Blobs, tops: Blobs) -> None:
        self._align(self.spec.bias_param.axis, bottoms[0].shape, [self._operand(bottoms)])
        super().reshape(bottoms, tops)

    def forward(self, ops: Ops, bottoms: Blobs, tops: Blobs) -> None:
        bias = self._spread(self._operand(bottoms).values.read())
        ops.map(total, bottoms[0].values.read(), bias, out=tops[0].values.overwrite())

    def backward(
        self, ops: Ops, tops: Blobs, propagate_down: Sequence[bool], bottoms: Blobs
    ) -> None:
        dy = tops[0].grads.read()
        if bias_grad := self._operand_grad(propagate_down, bottoms):
            adds = len(bottoms) == 1 and self.adds_to_grads
            ops.reduce(identity, dy, out=bias_grad, accumulate=adds)
        if propagate_down[0] and bottoms[0] is not tops[0]:
            ops.map(identity, dy, out=bottoms[0].grads.overwrite())


def _scale_and_shift(x: Value, scale: Value, bias: Value) -> Value:
    return x * scale + bias


def _scale_and_shift_grads(x: Value, dy: Value) -> tuple[Value, Value]:
    return x * dy, dy


@register
class Scale(_Affine):
    """y = x * s, where s spans some axes of x from `axis` on. `bias_term` adds a learned bias."""

    def setup(self, bottoms: Blobs, tops: Blobs) -> None:
        self._options = options = self.spec.scale_param
        self._learned = len(bottoms) == 1
        self._borrowed: Moments | None = None  # Stands for its input, after `forward_with`.
        self._input = SavedTensor(bottoms[0].values, copies=bottoms[0] is tops[0])
        if len(bottoms) == 1:
            filler = options.filler if options.HasField("filler") else FillerParameter(value=1)
            self.add_param(_spanned(bottoms[0].shape, options.axis, options.num_axes), filler)
        if options.bias_term:
            self.add_param(self._operand(bottoms).shape, options.bias_filler)

    def reshape(self, bottoms: Blobs, tops: Blobs) -> None:
        shape = bottoms[0].shape
        self._align(self._options.axis, shape, [*bottoms[1:], *self.blobs])
        self._acts_on_channels = len(self._padded) == len(shape) - 1 > 0 and (
            self._operand(bottoms).shape == shape[1:2]
        )
        super().reshape(bottoms, tops)

    @property
    def _keeps_input(self) -> bool:
        return self.runs_backward and (not self._learned or self.needs_param_grad[0])

    def forward(self, ops: Ops, bottoms: Blobs, tops: Blobs) -> None:
        self._borrow(None)
        if self._keeps_input:
            self._input.save(ops)
        self._apply(ops, bottoms, tops)

    def forward_with(self, previous: Layer, ops: Ops, bottoms: Blobs, tops: Blobs) -> bool:
        """After a BatchNorm, its saved input and statistics stand for this layer's saved input."""
        if norm := self._partner(previous):
            norm.normalize(ops, bottoms, tops)
            self._borrow(norm.moments)
            self._apply(ops, tops, tops)
        return bool(norm)

    def backward_with(
        self, previous: Layer, ops: Ops, tops: Blobs, propagate_down: Sequence[bool], bottoms: Blobs
    ) -> bool:
        """The two layers' gradients need the same pair of sums."""
        norm = self._partner(previous)
        if not (norm and propagate_down[0]) or (
            self._keeps_input and self._borrowed is not norm.moments
        ):
            return False
        dy, factors = tops[0].grads.read(), self.blobs[0].values.read()
        self._sum_gradients_by(ops, norm.moments, dy)
        dx = bottoms[0].grads.overwrite()
        norm.moments.propagate(ops, dy, factors.reshape(factors.size, 1), out=dx)
        if bottoms[0] is not tops[0]:
            self._propagate(ops, tops, tops)
        return True

    def _partner(self, previous: Layer) -> BatchNorm | None:
        if isinstance(previous, BatchNorm) and previous.keeps_input and self._acts_on_channels:
            return previous
        return None

    def _borrow(self, moments: Moments | None) -> None:
        """Plans for other cuts of the net were recorded for the old state, and must not run."""
        if moments is not self._borrowed:
            for changed in filter(None, (self._borrowed, moments)):
                changed.is_lent = changed is moments
                changed.outdate()
            self._input.outdate()
            self._borrowed = moments

    def _apply(self, ops: Ops, bottoms: Blobs, tops: Blobs) -> None:
        small = [self._spread(blob.values.read()) for blob in (*bottoms[1:], *self.blobs)]
        formula = _scale_and_shift if self._options.bias_term else product
        ops.map(formula, bottoms[0].values.read(), *small, out=tops[0].values.overwrite())

    def backward(
        self, ops: Ops, tops: Blobs, propagate_down: Sequence[bool], bottoms: Blobs
    ) -> None:
        dy = tops[0].grads.read()
        if self._borrowed:
            self._borrowed.reshape(around_axis(1, dy.shape))
            self._sum_gradients_by(ops, self._borrowed, dy)
        else:
            self._sum_gradients(ops, dy, propagate_down, bottoms)
        if propagate_down[0]:
            self._propagate(ops, tops, bottoms)

    def _sum_gradients(
        self, ops: Ops, dy: Array, propagate_down: Sequence[bool], bottoms: Blobs
    ) -> None:
        x, adds = self._input.read(), self.adds_to_grads
        scale_grad, bias_grad = self._operand_grad(propagate_down, bottoms), None
        if self._options.bias_term and self.needs_param_grad[-1]:
            bias_grad = self._spread(self.param_grad(-1))
        if scale_grad and bias_grad and self._learned:
            ops.reduce(_scale_and_shift_grads, x, dy, out=(scale_grad, bias_grad), accumulate=adds)
            return
        if scale_grad:
            ops.reduce(product, x, dy, out=scale_grad, accumulate=adds and self._learned)
        if bias_grad:
            ops.reduce(identity, dy, out=bias_grad, accumulate=adds)

    def _sum_gradients_by(self, ops: Ops, moments: Moments, dy: Array) -> None:
        """The parameters' gradients are the very sums that BatchNorm's own gradient needs."""
        moments.sum_gradients(ops, dy)
        for param, sums in enumerate([moments.overlaps, moments.dy_sums][: len(self.blobs)]):
            if self.needs_param_grad[param]:
                grad = self.param_grad(param).reshape(*sums.shape)
                ops.map(total, sums.read(), *[grad] * self.adds_to_grads, out=grad)

    def _propagate(self, ops: Ops, tops: Blobs, bottoms: Blobs) -> None:
        scale = self._spread(self._operand(bottoms).values.read())
        ops.map(product, tops[0].grads.read(), scale, out=bottoms[0].grads.overwrite())


def _slope_grad(x: Value, dy: Value) -> Value:
    return dy * minimum(x, 0.0)


@register
class PReLU(_Broadcasting):
    """A ReLU that learns its negative slope, for each channel or with `channel_shared` for all."""

    @classmethod
    def independent_axes(cls, spec: LayerParameter, axes: range) -> Container[int]:
        return axes if spec.prelu_param.channel_shared else {*axes} - {1}

    def setup(self, bottoms: Blobs, tops: Blobs) -> None:
        options = self.spec.prelu_param
        filler = options.filler if options.HasField("filler") else FillerParameter(value=0.25)
        self.add_param(_spanned(bottoms[0].shape, 1, 0 if options.channel_shared else 1), filler)
        self._input = SavedTensor(bottoms[0].values, copies=bottoms[0] is tops[0])

    def reshape(self, bottoms: Blobs, tops: Blobs) -> None:
        self._align(1, bottoms[0].shape, self.blobs)
        super().reshape(bottoms, tops)

    def forward(self, ops: Ops, bottoms: Blobs, tops: Blobs) -> None:
        slopes = self._spread(self.blobs[0].values.read())
        if self.runs_backward:
            self._input.save(ops)
        ops.map(relu, bottoms[0].values.read(), slopes, out=tops[0].values.overwrite())

    def backward(
        self, ops: Ops, tops: Blobs, propagate_down: Sequence[bool], bottoms: Blobs
    ) -> None:
        x, dy = self._input.read(), tops[0].grads.read()
        if self.needs_param_grad[0]:
            slope_grad = self._spread(self.blobs[0].grads.modify())
            ops.reduce(_slope_grad, x, dy, out=slope_grad, accumulate=True)
        if propagate_down[0]:
            slopes = self._spread(self.blobs[0].values.read())
            ops.map(relu_grad, x, dy, slopes, out=bottoms[0].grads.overwrite())
