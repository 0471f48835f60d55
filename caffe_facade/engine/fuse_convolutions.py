"""Joins channels-last convolutions with what follows them, for kernels that can do that.

These rewrites come after the layout pass, and are otherwise as those of `fuse`.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from math import prod

from caffe_facade.blob.storage import Storage
from caffe_facade.engine.fuse_epilogues import first_map, outlasts_map
from caffe_facade.engine.liveness import Liveness
from caffe_facade.engine.recorder import Op, layers_of
from caffe_facade.ops.array import Array, Layout
from caffe_facade.ops.formula import Formula, Term, Value, as_tuple, formula_name, identity
from caffe_facade.ops.geometry import Shape


def absorb_maps(ops: Sequence[Op], temporaries: Collection[Storage]) -> list[Op]:
    """Join each convolution or input gradient with the first map of it.

    The new op's kind ends in `_and_map`. It takes a formula and its inputs after the convolution's
    arguments, and stores formula(y, *inputs). The inputs have a value for each element, for each
    channel or for all, and an array may be some channels of a wider blob, as in a Concat.
    """
    ops = [part for op in ops for part in _with_first_map_apart(op)]
    liveness, result = Liveness(ops, temporaries), dict(enumerate(ops))
    # Where two could take a map, the later one has less of a way to move.
    for index, op in reversed(result.copy().items()):
        if op.kind not in ("convolve", "convolve_input_grad"):
            continue
        follower = first_map(ops, liveness, op, index, index)
        if follower is None or result[follower] is not ops[follower]:
            continue
        y, stage = op.keywords["out"], ops[follower].stages[0].broadcast()
        if y.layout is not Layout.CHANNELS_LAST or stage.shape != y.shape:
            continue
        seen = [isinstance(x, Array) and x.storage is y.storage for x in stage.inputs]
        is_y = [_view(array) == _view(y) for array in stage.arrays if array.storage is y.storage]
        if not (any(seen) and all(is_y) and all(map(_is_matrix, stage.arrays))):
            continue
        keeps_y = outlasts_map(liveness, follower, stage, y)
        formula = _OfSums(stage.formula, tuple(seen), keeps_y)
        others = [x for x, is_seen in zip(stage.inputs, seen, strict=True) if not is_seen]
        arguments, out = (*op.arguments, formula, *others), (*[y] * keeps_y, *stage.outputs)
        layers = layers_of(op, ops[follower])
        result[follower] = Op(f"{op.kind}_and_map", arguments, {"out": out}, layers)
        del result[index]
    return list(result.values())


def join_separable(ops: Sequence[Op], temporaries: Collection[Storage]) -> list[Op]:
    """After `absorb_maps`, join a depthwise convolution with a 1x1 one that alone needs it.

    `convolve_separable(x, depthwise, pointwise, out)` has the arguments of two `convolve_and_map`s,
    each without its x.
    """
    liveness, result = Liveness(ops, temporaries), dict(enumerate(ops))
    for index, (first, second) in enumerate(pairwise(ops)):
        if not {first.kind, second.kind} <= {"convolve", "convolve_and_map"}:
            continue
        (shape, x, *_), (after, y, *_) = first.arguments, second.arguments
        is_plain = after.groups == prod(after.kernel) == 1 and after.in_size == after.out_size
        if not (shape.is_depthwise and is_plain and not any(after.pad)):
            continue
        made, out = ([use.array for use in op.uses if use.writes] for op in (first, second))
        reads = [use.array.storage for op in (first, second) for use in op.uses if not use.writes]
        is_fed = len(made) == 1 and made[0].shape == y.shape and made[0].covers(y)
        if not is_fed or reads.count(y.storage) > 1 or liveness.is_needed_after(index + 1, y):
            continue
        if any(array.layout is not Layout.CHANNELS_LAST for array in (x, y, *out)):
            continue
        # One band's outputs must not replace what another band is still to be made from.
        if any(array.storage in reads for array in out):
            continue
        halves = (
            (op.arguments[0], *op.arguments[2:], *[identity] * (op.kind == "convolve"))
            for op in (first, second)
        )
        layers = layers_of(first, second)
        result[index + 1] = Op("convolve_separable", (x, *halves), {"out": tuple(out)}, layers)
        del result[index]
    return list(result.values())


def _with_first_map_apart(op: Op) -> list[Op]:
    """Channels last, the stages of a `by_channel` run one after another anyway."""
    if op.kind != "by_channel" or op.stages[0].sums:
        return [op]
    first, *rest = op.stages
    if first.outputs[0].layout is not Layout.CHANNELS_LAST:
        return [op]
    return [Op.of_stage(first, op.layers), replace(op, arguments=(tuple(rest),))]


def _view(array: Array) -> Shape:
    return array.offset, *array.canonical_strides


def _is_matrix(array: Array) -> bool:
    """Whether it has a contiguous row of channels for each pixel, or one row or value for all."""
    matrix = array.transpose(0, 2, 1).viewed_as((array.size // array.shape[1], array.shape[1]))
    if matrix is None:
        return False
    rows, columns = matrix.canonical_strides
    return columns == 1 or not (columns or (rows and array.shape[1] > 1))


@dataclass(frozen=True)
class _OfSums:
    """Takes y, and then the formula's other arguments."""

    formula: Formula
    is_y: tuple[bool, ...]
    keeps_y: bool

    @property
    def __name__(self) -> str:
        return formula_name(self.formula)

    def __call__(self, y: Value, *others: Value) -> tuple[Term, ...]:
        rest = iter(others)
        results = self.formula(*(y if is_y else next(rest) for is_y in self.is_y))
        return (*[y] * self.keeps_y, *as_tuple(results))
