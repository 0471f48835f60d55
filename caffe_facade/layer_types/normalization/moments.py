"""The statistics by which a layer standardizes, and the gradient through them."""

from caffe_facade.blob.tensor import Tensor
from caffe_facade.layer_types.base import SumOverRanks
from caffe_facade.layer_types.composition import average
from caffe_facade.layer_types.saved_tensor import SavedTensor
from caffe_facade.ops.formula import Value, identity, product, sqrt, where
from caffe_facade.ops.protocol import Array, Operand, Ops


def inverse_std(variance: Value, eps: Value) -> Value:
    return 1.0 / sqrt(variance + eps)


def standardize(x: Value, mean: Value, inv_std: Value) -> Value:
    return (x - mean) * inv_std


def _squared_deviation(x: Value, mean: Value) -> Value:
    deviation = x - mean
    return deviation * deviation


def _gradient_terms(x: Value, mean: Value, inv_std: Value, dy: Value) -> tuple[Value, Value]:
    return dy, dy * standardize(x, mean, inv_std)


def _input_grad(x: Value, mean: Value, inv_std: Value, dy: Value, *others: Value) -> Value:
    dy_sum, overlap, share, scale = others
    return (dy - dy_sum * share - overlap * share * standardize(x, mean, inv_std)) * (
        inv_std * scale
    )


def _share_and_correction(count: Value) -> tuple[Value, Value]:
    return 1.0 / where(count > 1.0, count, 1.0), count / where(count > 2.0, count - 1.0, 1.0)


class Moments:
    """Of an array seen as (outer, groups, inner). In each group, y = (x - mean) * inv_std.

    `input` is a copy of x, which outlasts the layers that go on to work in place on the blob.
    With `sum_over_ranks` a group spans all ranks' arrays, which may differ in size.
    """

    def __init__(self, x: Tensor, sum_over_ranks: SumOverRanks | None = None) -> None:
        self.sum_over_ranks = sum_over_ranks
        self._share, self._correction = Tensor((1, 1)), Tensor((1, 1))  # For a group over ranks.
        self.input = SavedTensor(x, copies=True)
        self.means, self.variances, self.inv_std = Tensor(), Tensor(), Tensor()
        self.dy_sums, self.overlaps = Tensor(), Tensor()  # The sums of dy and of dy * y.
        self.is_lent = False

    def reshape(self, sizes: tuple[int, int, int]) -> None:
        self.sizes, self.group_size = sizes, sizes[0] * sizes[2]
        for tensor in self.means, self.variances, self.inv_std, self.dy_sums, self.overlaps:
            tensor.reshape((sizes[1], 1))

    def outdate(self) -> None:
        """Have the plans that use them recorded again."""
        self.means.outdate()

    def measure(self, ops: Ops, x: Array) -> None:
        """In two passes, since E[x²] - E[x]² loses its digits when the mean is large."""
        count, means, variances = self.group_size, self.means, self.variances
        if not self.sum_over_ranks:
            average(ops, identity, x, count=count, out=means)
            average(ops, _squared_deviation, x, means.read(), count=count, out=variances)
            return
        share, correction = self._share, self._correction
        ops.map(identity, float(count), out=share.overwrite())
        ops.reduce(identity, x, out=means.overwrite())
        self.sum_over_ranks(ops, [means.modify(), share.modify()])
        ops.map(
            _share_and_correction, share.read(), out=(share.overwrite(), correction.overwrite())
        )
        ops.map(product, means.read(), share.read(), out=means.overwrite())
        ops.reduce(_squared_deviation, x, means.read(), out=variances.overwrite())
        self.sum_over_ranks(ops, [variances.modify()])
        ops.map(product, variances.read(), share.read(), out=variances.overwrite())

    @property
    def bessel_correction(self) -> Operand:
        """The factor that makes the measured variances unbiased."""
        count = self.group_size
        return self._correction.read() if self.sum_over_ranks else count / max(count - 1, 1)

    def sum_gradients(self, ops: Ops, dy: Array) -> None:
        out = self.dy_sums.overwrite(), self.overlaps.overwrite()
        ops.reduce(_gradient_terms, *self._seen(), dy.reshape(*self.sizes), out=out)

    def propagate(self, ops: Ops, dy: Array, scale: Operand, *, out: Array) -> None:
        """The gradient of scale * y, once `sum_gradients` has seen dy.

        Parameters take their gradients from the sums first, as these may now span all ranks.
        """
        share: Operand = 1 / max(self.group_size, 1)
        if self.sum_over_ranks:
            self.sum_over_ranks(ops, [self.dy_sums.modify(), self.overlaps.modify()])
            share = self._share.read()
        sums = self.dy_sums.read(), self.overlaps.read(), share
        dy, out = dy.reshape(*self.sizes), out.reshape(*self.sizes)
        ops.map(_input_grad, *self._seen(), dy, *sums, scale, out=out)

    def _seen(self) -> tuple[Array, Array, Array]:
        return self.input.read().reshape(*self.sizes), self.means.read(), self.inv_std.read()
