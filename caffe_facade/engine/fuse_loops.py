"""Joins the maps and sums that follow one another.

Two maps over the same elements become one formula. A sum for each channel gathers the maps and
sums around it into one `Ops.by_channel`.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

from caffe_facade.blob.storage import Storage
from caffe_facade.engine.liveness import Liveness
from caffe_facade.engine.recorder import Op, layers_of
from caffe_facade.ops.formula import Formula, Term, Value, as_tuple, as_value, formula_name
from caffe_facade.ops.geometry import Shape
from caffe_facade.ops.protocol import Array, Stage

# These bound a kernel's size.
_MAX_OPERANDS, _MAX_STAGES, _MAX_OPS = 20, 16, 64


def fuse_loops(ops: Sequence[Op], temporaries: Collection[Storage]) -> list[Op]:
    liveness, fused = Liveness(ops, temporaries), list[Op | _Group]()
    for index, op in enumerate(ops):
        if not (loop := _as_loop(op)):
            fused.append(op)
        elif not (fused and isinstance(fused[-1], _Group) and fused[-1].join(op, index, *loop)):
            fused.append(_Group(liveness, op, *loop))
    return [item.as_op() if isinstance(item, _Group) else item for item in fused]


def _as_loop(op: Op) -> tuple[Stage, Shape | None] | None:
    """A stage with all its arrays broadcast, and a sum's shape as (images, channels, pixels).

    None for an op that cannot be joined, such as a sum that is not one for each channel.
    """
    if not op.stage:
        return None
    stage = op.stage.broadcast()
    if 0 in (shape := stage.shape):
        return None
    if not stage.sums:
        return stage, None
    kept = [axis for axis, step in enumerate(stage.outputs[0].strides) if step]
    if len(kept) != 1:
        return None
    planes = prod(shape[: kept[0]]), shape[kept[0]], prod(shape[kept[0] + 1 :])
    return (stage, planes) if stage.reshaped(planes) else None


class _Group:
    """Consecutive ops that are to run as one."""

    def __init__(self, liveness: Liveness, op: Op, stage: Stage, planes: Shape | None) -> None:
        stage = (planes and stage.reshaped(planes)) or stage
        self._liveness, self._ops, self._stages = liveness, [op], [stage]
        self._planes = planes  # (images, channels, pixels), once a stage sums.
        self._accesses = _accesses(stage)

    def as_op(self) -> Op:
        if len(self._stages) == 1:
            return Op.of_stage(self._stages[0], layers_of(*self._ops))
        return Op("by_channel", (tuple(self._stages),), {}, layers_of(*self._ops))

    def join(self, op: Op, index: int, stage: Stage, planes: Shape | None) -> bool:
        """Take in the next op, which is op `index` of the list, if that is possible."""
        stages, planes = self._stages, self._planes or planes
        if planes:
            first = stages[-1] if self._planes else _over_planes(stages[0], planes)
            second = _over_planes(stage, planes)
        elif second := stage.reshaped(stages[0].shape):
            first = stages[0]
        else:
            first, second = stages[0].reshaped(stage.shape), stage
        if not (first and second) or len(stages) == _MAX_STAGES or len(self._ops) == _MAX_OPS:
            return False
        before, now = self._accesses if self._planes else _accesses(first), _accesses(second)
        overlaps = [(a, b) for a in before for b in now if a.overlaps(b)]
        # With no memory in common there is nothing to gain. With memory that is written and seen
        # in two ways, an element could be read before it is ready.
        if not overlaps or any((a.writes or b.writes) and a.view != b.view for a, b in overlaps):
            return False
        composed = self._compose(first, second, index)
        if not (composed or planes):
            return False
        stages[-1:] = [composed] if composed else [first, second]
        self._ops.append(op)
        self._accesses, self._planes = before | now, planes
        return True

    def _compose(self, first: Stage, second: Stage, index: int) -> Stage | None:
        """One map for two. The first one's results are stored only if something needs them."""
        if first.sums or second.sums or first.shape != second.shape:
            return None
        made = {_view(array): number for number, array in enumerate(first.outputs)}
        feeds = [made.get(_view(x)) if isinstance(x, Array) else None for x in second.inputs]
        rewritten = set(map(_view, second.outputs))
        kept = tuple(
            number
            for view, number in made.items()
            if view not in rewritten
            and self._liveness.is_needed_after(index, first.outputs[number])
        )
        unfed = (x for x, feed in zip(second.inputs, feeds, strict=True) if feed is None)
        inputs = *first.inputs, *unfed
        outputs = *(first.outputs[number] for number in kept), *second.outputs
        if len(inputs) + len(outputs) > _MAX_OPERANDS:
            return None
        formula = _Composed(first.formula, second.formula, len(first.inputs), tuple(feeds), kept)
        return Stage(formula, inputs, outputs)


@dataclass(frozen=True)
class _Composed:
    """Takes the arguments of `first`, and then those of `second` that it does not feed."""

    first: Formula
    second: Formula
    first_count: int
    feeds: tuple[int | None, ...]  # For each argument of `second`, which result of `first` it is.
    kept: tuple[int, ...]  # The results of `first` that come before those of `second`.

    @property
    def __name__(self) -> str:
        return f"{formula_name(self.first)}+{formula_name(self.second)}"

    def __call__(self, *values: Value) -> tuple[Term, ...]:
        early = as_tuple(self.first(*values[: self.first_count]))
        rest = iter(values[self.first_count :])
        arguments = (next(rest) if n is None else as_value(early[n]) for n in self.feeds)
        return (*(early[n] for n in self.kept), *as_tuple(self.second(*arguments)))


class _View(NamedTuple):
    """Two arrays with one view have the same element at the same indices."""

    storage: Storage
    offset: int
    strides: Shape


def _view(array: Array) -> _View:
    return _View(array.storage, array.offset, array.strides)


class _Access(NamedTuple):
    view: _View
    extent: range
    writes: bool

    def overlaps(self, other: "_Access") -> bool:
        a, b = self.extent, other.extent
        return self.view.storage is other.view.storage and a.start < b.stop and b.start < a.stop


def _accesses(stage: Stage) -> set[_Access]:
    reads = {_Access(_view(x), x.extent, False) for x in stage.inputs if isinstance(x, Array)}
    return reads | {_Access(_view(y), y.extent, True) for y in stage.outputs}


def _over_planes(stage: Stage, planes: Shape) -> Stage | None:
    """The stage over those planes or their channels, if no two channels share an output."""
    fitted = stage.reshaped(planes) or stage.reshaped((1, planes[1], 1))
    return fitted if fitted and all(array.strides[1] for array in fitted.outputs) else None
