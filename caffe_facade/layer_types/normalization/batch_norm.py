"""Batch normalisation: one core, and an adapter for the blobs of Caffe's and of each fork's."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from caffe_facade.blob.tensor import Tensor
from caffe_facade.errors import DefinitionError, ShapeError
from caffe_facade.layer_types.base import Blobs, Layer, SumOverRanks, around_axis
from caffe_facade.layer_types.normalization.moments import Moments, inverse_std, standardize
from caffe_facade.layer_types.registry import register, register_variant
from caffe_facade.ops.formula import Value, equal, identity, total, where
from caffe_facade.ops.protocol import Array, Operand, Ops
from caffe_facade.proto.caffe_pb2 import FillerParameter, LayerParameter
from caffe_facade.util import glog


def _with_inverse_std(mean: Value, variance: Value, eps: Value) -> tuple[Value, Value]:
    return mean, inverse_std(variance, eps)


def _standardize_and_scale(x: Value, mean: Value, inv_std: Value, *affine: Value) -> Value:
    scale, shift = affine
    return standardize(x, mean, inv_std) * scale + shift


def _grad_by_fixed_statistics(dy: Value, inv_std: Value, scale: Value) -> Value:
    return dy * (inv_std * scale)


class _Normalization(Layer, ABC):
    """Standardizes each channel, by the batch's statistics or by stored ones."""

    reshape_only_sizes = True
    works_in_place = has_channel_vectors = True
    # An adapter's `setup` sets these.
    eps: float
    use_global_stats: bool
    _affine: tuple[int, ...] = ()  # Which blobs are a learned scale and shift, if it has any.

    def setup(self, bottoms: Blobs, tops: Blobs) -> None:
        self._channels = self._around_channels(bottoms)[1]
        self.moments = Moments(bottoms[0].values)

    @abstractmethod
    def _load_statistics(self, ops: Ops) -> None:
        """Set the means and the inverse deviations from the blobs."""

    @abstractmethod
    def _store_statistics(self, ops: Ops) -> None:
        """Take the batch's means and variances into the blobs."""

    def _count_batch(self, ops: Ops) -> None:
        """This comes first, since work that is not for each channel would stop the rest fusing."""

    @property
    def keeps_input(self) -> bool:
        learns = any(self.needs_param_grad[param] for param in self._affine)
        return self.runs_backward and (learns or not self.use_global_stats)

    def share_batch_statistics(self, sum_over_ranks: SumOverRanks | None) -> None:
        self.moments.sum_over_ranks = sum_over_ranks

    def _around_channels(self, bottoms: Blobs) -> tuple[int, int, int]:
        return around_axis(1, bottoms[0].shape)

    def reshape(self, bottoms: Blobs, tops: Blobs) -> None:
        self._sizes = self._around_channels(bottoms)
        if self._sizes[1] != self._channels:
            raise ShapeError(
                f"its statistics are for {self._channels} channels, but the bottom has shape "
                f"{bottoms[0].shape}."
            )
        self.moments.reshape(self._sizes)
        tops[0].reshape(*bottoms[0].shape)

    def forward(self, ops: Ops, bottoms: Blobs, tops: Blobs) -> None:
        if self.moments.is_lent:  # The Scale layer that has them must not see this pass.
            self.moments.outdate()
            self.moments = Moments(bottoms[0].values, self.moments.sum_over_ranks)
            self.moments.reshape(self._sizes)
        self.normalize(ops, bottoms, tops)

    def normalize(self, ops: Ops, bottoms: Blobs, tops: Blobs) -> None:
        moments, x = self.moments, bottoms[0].values.read().reshape(*self._sizes)
        if self.use_global_stats:
            self._load_statistics(ops)
        else:
            # An empty batch has no statistics to store.
            if stores := bool(x.size or moments.sum_over_ranks):
                self._count_batch(ops)
            moments.measure(ops, x)
            if stores:
                self._store_statistics(ops)
            ops.map(
                inverse_std, moments.variances.read(), self.eps, out=moments.inv_std.overwrite()
            )
        if self.keeps_input:
            moments.input.save(ops)
        formula = _standardize_and_scale if self._affine else standardize
        terms = moments.means.read(), moments.inv_std.read(), *map(self._read, self._affine)
        ops.map(formula, x, *terms, out=tops[0].values.overwrite().reshape(*self._sizes))

    def backward(
        self, ops: Ops, tops: Blobs, propagate_down: Sequence[bool], bottoms: Blobs
    ) -> None:
        moments, dy = self.moments, tops[0].grads.read().reshape(*self._sizes)
        if self.keeps_input:
            moments.sum_gradients(ops, dy)
        for param, sums in zip(self._affine, (moments.overlaps, moments.dy_sums), strict=False):
            if self.needs_param_grad[param]:
                grad = _column(self.blobs[param].grads.modify())
                ops.map(total, grad, sums.read(), out=grad)
        if self._affine and not propagate_down[0]:  # Caffe's own writes this diff regardless.
            return
        scale = self._read(self._affine[0]) if self._affine else 1.0
        dx = bottoms[0].grads.overwrite().reshape(*self._sizes)
        if self.use_global_stats:
            ops.map(_grad_by_fixed_statistics, dy, moments.inv_std.read(), scale, out=dx)
        else:
            moments.propagate(ops, dy, scale, out=dx)

    def _read(self, param: int) -> Array:
        return _column(self.blobs[param].values.read())

    def _modify(self, param: int) -> Array:
        return _column(self.blobs[param].values.modify())

    def _statistics_out(self) -> tuple[Array, Array]:
        return self.moments.means.overwrite(), self.moments.inv_std.overwrite()


def _column(array: Array) -> Array:
    return array.reshape(array.size, 1)


def _from_sums(
    mean_sum: Value, variance_sum: Value, weight: Value, eps: Value
) -> tuple[Value, Value]:
    share = where(equal(weight, 0.0), 0.0, 1.0 / weight)
    return _with_inverse_std(mean_sum * share, variance_sum * share, eps)


def _decay_and_add(old: Value, decay: Value, new: Value, factor: Value) -> Value:
    return old * decay + new * factor


@register
class BatchNorm(_Normalization):
    """Its blobs are decayed sums of the means and of the unbiased variances, and their weight."""

    statistics = 0, 1, 2
    fork_hints = ((5, 3, "It is NVCaffe's: give it batch_norm_param { scale_bias: true }."),)

    def setup(self, bottoms: Blobs, tops: Blobs) -> None:
        super().setup(bottoms, tops)
        self._options = options = self.spec.batch_norm_param
        stated, self.eps = options.HasField("use_global_stats"), options.eps
        self.use_global_stats = options.use_global_stats if stated else not self.training
        for size in self._channels, self._channels, 1:
            self.add_param((size,), FillerParameter())
        entries = self.spec.param
        if any(entry.lr_mult for entry in entries):
            raise DefinitionError(
                "its blobs are statistics, which cannot be learned. Remove its `param` entries, "
                "or give each lr_mult: 0."
            )
        while len(entries) < len(self.blobs):
            entries.add(lr_mult=0)

    def forward_writes(self, param: int) -> bool:
        return not self.use_global_stats

    def _around_channels(self, bottoms: Blobs) -> tuple[int, int, int]:
        shape = bottoms[0].shape
        return (shape[0], 1, 1) if len(shape) == 1 else around_axis(1, shape)

    def _load_statistics(self, ops: Ops) -> None:
        ops.map(_from_sums, *map(self._read, range(3)), self.eps, out=self._statistics_out())

    def _count_batch(self, ops: Ops) -> None:
        self._add_to_sums(ops, 2, 1, 1)

    def _store_statistics(self, ops: Ops) -> None:
        self._add_to_sums(ops, 0, self.moments.means.read(), 1)
        self._add_to_sums(ops, 1, self.moments.variances.read(), self.moments.bessel_correction)

    def _add_to_sums(self, ops: Ops, param: int, term: Operand, factor: Operand) -> None:
        sums, decay = self._modify(param), self._options.moving_average_fraction
        ops.map(_decay_and_add, sums, decay, term, factor, out=sums)


def _blend(old: Value, new: Value, decay: Value) -> Value:
    return old * decay + new * (1.0 - decay)


def _blend_from_third_batch(old: Value, new: Value, decay: Value, batches: Value) -> Value:
    return where(batches > 2.0, _blend(old, new, decay), new)


def _is_nvcaffes(spec: LayerParameter) -> bool:
    options = spec.batch_norm_param
    return options.scale_bias or options.HasField("scale_filler") or options.HasField("bias_filler")


@register_variant("BatchNorm", _is_nvcaffes)
class ScaledBatchNorm(_Normalization):
    """Its blobs are moving averages of the means and variances, a 1, the scales and the shifts.

    It follows NVCaffe 0.17. The phase alone chooses the statistics, and a net's first two batches
    replace the averages.
    """

    statistics = 0, 1, 2
    _affine = 3, 4
    _MIN_EPS = 1e-5

    def setup(self, bottoms: Blobs, tops: Blobs) -> None:
        super().setup(bottoms, tops)
        self._options = options = self.spec.batch_norm_param
        self.eps, self.use_global_stats = max(options.eps, self._MIN_EPS), not self.training
        if options.HasField("use_global_stats") and options.use_global_stats == self.training:
            glog.warning(f"As in NVCaffe, the phase overrides use_global_stats in {self.spec.name}")
        one = FillerParameter(value=1)
        scales = options.scale_filler if options.HasField("scale_filler") else one
        fillers = FillerParameter(), FillerParameter(), one, scales, options.bias_filler
        for index, filler in enumerate(fillers):
            self.add_param((1 if index == 2 else self._channels,), filler)
            entries = self.spec.param
            entry = entries[index] if index < len(entries) else entries.add()
            entry.lr_mult = entry.decay_mult = index in self._affine
        self._batches = Tensor((1, 1))

    def forward_writes(self, param: int) -> bool:
        return self.training and param < 2

    def _load_statistics(self, ops: Ops) -> None:
        ops.map(
            _with_inverse_std, self._read(0), self._read(1), self.eps, out=self._statistics_out()
        )

    def _count_batch(self, ops: Ops) -> None:
        count = self._batches.modify()
        ops.map(total, count, 1, out=count)

    def _store_statistics(self, ops: Ops) -> None:
        settings = self._options.moving_average_fraction, self._batches.read()
        for param, new in enumerate([self.moments.means, self.moments.variances]):
            old = self._modify(param)
            ops.map(_blend_from_third_batch, old, new.read(), *settings, out=old)


@register
class BN(_Normalization):
    """The two layers that forks wrote before BVLC had one. Their first blobs scale and shift.

    SegNet's has no more, and in its INFERENCE mode only scales and shifts. PSPNet's also keeps a
    running mean and variance, which it uses in TEST or when `frozen`. In LEARN mode, further tops
    of SegNet's get the batch's mean and variance, from which scripts make the INFERENCE weights.
    """

    top_counts = (1, 3)
    keeps_saved_shapes = True  # Each fork that has one loads only its own shapes.
    fork_hints = (
        (4, 2, "It is PSPNet's BN, not SegNet's: give it bn_param { eps: 1e-5 }."),
        (2, 4, "It is SegNet's BN, not PSPNet's: give it bn_param { bn_mode: INFERENCE }."),
    )
    _affine = 0, 1
    _SEGNET_FIELDS = frozenset({"scale_filler", "shift_filler", "bn_mode"})
    _SEGNET_EPS = 1e-9

    def setup(self, bottoms: Blobs, tops: Blobs) -> None:
        super().setup(bottoms, tops)
        self._options = options = self.spec.bn_param
        self.has_statistics = self._is_pspnets()
        if self.has_statistics:
            self.eps, self.use_global_stats = options.eps, options.frozen or not self.training
            statistics = FillerParameter(), FillerParameter(value=float(options.frozen))
            fillers = [options.slope_filler, options.bias_filler, *statistics]
            self.statistics = 2, 3
            self._hide_from_solver(first=0 if options.frozen else 2)
        else:
            self.eps, self.use_global_stats = self._SEGNET_EPS, options.bn_mode != options.LEARN
            fillers = [options.scale_filler, options.shift_filler]
        if tops[1:] and (self.has_statistics or self.use_global_stats):
            raise DefinitionError("only SegNet's BN in LEARN mode has tops for the statistics.")
        for filler in fillers:
            self.add_param((1, self._channels, 1, 1), filler)

    def _is_pspnets(self) -> bool:
        given = {field.name for field, _ in self._options.ListFields()}
        segnets, others = given & self._SEGNET_FIELDS, given - self._SEGNET_FIELDS
        if segnets and others:
            raise DefinitionError(
                f"{min(segnets)} belongs to SegNet's BN and {min(others)} to PSPNet's, which are "
                "different layers. Use the fields of one."
            )
        return bool(others) if given else max(len(self.spec.param), len(self.spec.blobs)) > 2

    def _hide_from_solver(self, first: int) -> None:
        entries = self.spec.param
        while len(entries) < 4:
            entries.add()
        for entry in entries[first:]:
            entry.lr_mult = entry.decay_mult = 0

    def forward_writes(self, param: int) -> bool:
        return param >= 2 and not self.use_global_stats

    def reshape(self, bottoms: Blobs, tops: Blobs) -> None:
        super().reshape(bottoms, tops)
        for top in tops[1:]:
            top.reshape(1, self._channels, 1, 1)

    def forward(self, ops: Ops, bottoms: Blobs, tops: Blobs) -> None:
        super().forward(ops, bottoms, tops)
        statistics = self.moments.means, self.moments.variances
        for top, measured in zip(tops[1:], statistics, strict=False):
            ops.map(identity, measured.read(), out=_column(top.values.overwrite()))

    def _load_statistics(self, ops: Ops) -> None:
        out = self._statistics_out()
        if self.has_statistics:
            ops.map(_with_inverse_std, self._read(2), self._read(3), self.eps, out=out)
        else:
            ops.map(identity, 0, 1, out=out)

    def _store_statistics(self, ops: Ops) -> None:
        if self.has_statistics:
            for param, measured in (2, self.moments.means), (3, self.moments.variances):
                running = self._modify(param)
                ops.map(_blend, running, measured.read(), self._options.momentum, out=running)
