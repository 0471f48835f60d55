"""Has the loops that would load a map's result compute it instead, where that moves fewer bytes.

So BatchNorm's output, a residual sum and a ReLU become one map, and the ReLU's gradient becomes a
part of BatchNorm's two backward loops. Those then get the ReLU's mask from the input they read.
"""

from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass

from caffe_facade.blob.storage import Storage
from caffe_facade.engine.recorder import Op, Use, layers_of
from caffe_facade.ops.formula import (
    Formula,
    Term,
    Value,
    as_tuple,
    as_value,
    formula_name,
    trace_formula,
)
from caffe_facade.ops.protocol import Array, Operand, Stage

# These bound a kernel's size, and the arithmetic that is worth doing more than once.
_MAX_OPERANDS, _MAX_VALUES, _MAX_REPEATED_VALUES = 24, 128, 32
_COSTLY = {"exp", "log", "log1p", "power", "tanh"}


def inline_maps(ops: Sequence[Op], temporaries: Collection[Storage]) -> list[Op]:
    """Drop each result that only loops need, if they then load less than it took to make."""
    table = _EditableOps(ops)
    for index in reversed(range(len(ops))):
        if ops[index].kind == "map" and (stage := ops[index].stage):
            for result in reversed(range(len(stage.outputs))):
                _inline(table, index, result, temporaries)
    return table.remaining()


def recompute_maps(ops: Sequence[Op], temporaries: Collection[Storage]) -> list[Op]:
    """A result that is stored anyway is not loaded by a loop that has all it was made from."""
    table = _EditableOps(ops)
    for index, op in enumerate(ops):
        for array in filter(_is_large, op.stage.broadcast().inputs if op.stage else ()):
            assert isinstance(array, Array)
            maker = table.last_writer(index, array.storage)
            if maker is None or table[maker].kind != "map" or not _is_cheap(table.stage(maker)):
                continue
            made, reader = table.stage(maker), table.stage(index)
            results = [n for n, y in enumerate(made.outputs) if y.storage is array.storage]
            if len(results) != 1 or not table.keeps(_input_arrays(made), maker, index):
                continue
            if (new := _fed(reader, made, results[0])) and _loads(new) < _loads(reader):
                table.replace(index, new, table[index])
    return table.remaining()


def _inline(
    table: "_EditableOps", index: int, result: int, temporaries: Collection[Storage]
) -> None:
    made = table.stage(index)
    y, rest = made.outputs[result], _without_result(made, result)
    readers = table.sole_readers(index, y, y.storage in temporaries)
    if not readers or ((len(readers) > 1 or rest) and not _is_cheap(made)):
        return
    inputs = _input_arrays(made)
    # The other results are still stored, and must not replace what this one is made from.
    if rest and {x.storage for x in inputs} & {other.storage for other in rest.outputs}:
        return
    if not table.keeps(inputs, index + 1, readers[-1]):
        return
    fed = {n: new for n in readers if (new := _fed(table.stage(n), made, result))}
    added = sum(_loads(new) - _loads(table.stage(n)) for n, new in fed.items())
    # It would save its own loads and a store. But left as it is, it can join the next loop, which
    # saves one load too.
    if len(fed) < len(readers) or added > (0 if rest else _loads(made)):
        return
    for reader, new in fed.items():
        table.replace(reader, new, table[index], table[reader])
    table.replace(index, rest, table[index])


class _EditableOps:
    """A list whose loops can be replaced, and which still knows the ops that use each storage."""

    def __init__(self, ops: Sequence[Op]) -> None:
        self._ops: dict[int, Op] = {}
        self._users: dict[Storage, list[int]] = defaultdict(list)
        for index, op in enumerate(ops):
            self._put(index, op)

    def __getitem__(self, index: int) -> Op:
        return self._ops[index]

    def stage(self, index: int) -> Stage:
        stage = self._ops[index].stage
        assert stage
        return stage.broadcast()

    def remaining(self) -> list[Op]:
        return [self._ops[index] for index in sorted(self._ops)]

    def replace(self, index: int, stage: Stage | None, *origins: Op) -> None:
        for storage in {use.array.storage for use in self._ops.pop(index).uses}:
            self._users[storage].remove(index)
        if stage:
            self._put(index, Op.of_stage(stage, layers_of(*origins)))

    def last_writer(self, index: int, storage: Storage) -> int | None:
        users = self._users[storage]
        for user in reversed(users[: bisect_left(users, index)]):
            if any(use.writes and use.array.storage is storage for use in self._ops[user].uses):
                return user
        return None

    def keeps(self, arrays: Sequence[Array], start: int, stop: int) -> bool:
        """Whether the ops in that range leave these alone."""
        writers = (self.last_writer(stop, array.storage) for array in arrays)
        return all(writer is None or writer < start for writer in writers)

    def sole_readers(self, index: int, y: Array, is_temporary: bool) -> list[int]:
        """The loops that read what op `index` writes to `y`. Empty if anything else needs that."""
        readers: dict[int, None] = {}
        for user, use in self._uses_after(index, y.storage):
            if not use.writes and self._ops[user].stage:
                readers[user] = None
            else:
                return list(readers) if not use.reads and use.array.covers(y) else []
        return list(readers) if is_temporary else []

    def _uses_after(self, index: int, storage: Storage) -> Iterator[tuple[int, Use]]:
        users = self._users[storage]
        for user in users[bisect_left(users, index + 1) :]:
            yield from ((user, use) for use in self._ops[user].uses if use.array.storage is storage)

    def _put(self, index: int, op: Op) -> None:
        self._ops[index] = op
        for storage in {use.array.storage for use in op.uses}:
            insort(self._users[storage], index)


def _fed(reader: Stage, made: Stage, result: int) -> Stage | None:
    """`reader` with that result of `made` computed where it was loaded, if that can be."""
    if not made.outputs[result].size:
        return None
    pair = (reader, made.reshaped(reader.shape)), (reader.reshaped(made.shape), made)
    if not (fitted := next(((a, b) for a, b in pair if a and b), None)):
        return None
    reader, made = fitted
    y = made.outputs[result]
    seen = [x for x in _input_arrays(reader) if x.storage is y.storage]
    if not (y.is_contiguous and seen) or any(_view(x) != _view(y) for x in seen):
        return None
    # A thread may overwrite only the elements that it alone reads.
    for x in _input_arrays(made):
        if any(x.storage is out.storage and _view(x) != _view(out) for out in reader.outputs):
            return None
    operands: dict[Hashable, Operand] = {}

    def place(x: Operand) -> int:
        key = _view(x) if isinstance(x, Array) else object()
        operands.setdefault(key, x)
        return list(operands).index(key)

    outer = tuple(None if any(x is one for one in seen) else place(x) for x in reader.inputs)
    formula = _Inlined(reader.formula, outer, made.formula, tuple(map(place, made.inputs)), result)
    symbols, used = trace_formula(formula, len(operands))
    if len(operands) + len(reader.outputs) > _MAX_OPERANDS or len(used) > _MAX_VALUES:
        return None
    inputs = [x if s in used else 0.0 for x, s in zip(operands.values(), symbols, strict=True)]
    if reader.sums and not any(map(_is_large, inputs)):
        return None  # Its arrays' shapes must still tell how many terms there are.
    return reader._replace(formula=formula, inputs=inputs)


def _without_result(stage: Stage, result: int) -> Stage | None:
    outputs = [y for n, y in enumerate(stage.outputs) if n != result]
    return Stage(_Without(stage.formula, result), stage.inputs, outputs) if outputs else None


@dataclass(frozen=True)
class _Inlined:
    """Each formula's arguments are given by their places among this one's."""

    outer: Formula
    outer_places: tuple[int | None, ...]  # None stands for the inner formula's result.
    inner: Formula
    inner_places: tuple[int, ...]
    result: int

    @property
    def __name__(self) -> str:
        return f"{formula_name(self.inner)}+{formula_name(self.outer)}"

    def __call__(self, *values: Value) -> Term | tuple[Term, ...]:
        fed = as_value(as_tuple(self.inner(*(values[n] for n in self.inner_places)))[self.result])
        return self.outer(*(fed if n is None else values[n] for n in self.outer_places))


@dataclass(frozen=True)
class _Without:
    formula: Formula
    result: int

    @property
    def __name__(self) -> str:
        return formula_name(self.formula)

    def __call__(self, *values: Value) -> tuple[Term, ...]:
        return tuple(y for n, y in enumerate(as_tuple(self.formula(*values))) if n != self.result)


def _is_cheap(stage: Stage) -> bool:
    """An operand that varies by image, but not by pixel, would keep a sum off its fast kernel."""
    _, used = trace_formula(stage.formula, len(stage.inputs))
    if len(used) > _MAX_REPEATED_VALUES or any(value.operation in _COSTLY for value in used):
        return False
    return not any(x.is_broadcast and x.strides[0] for x in _input_arrays(stage))


def _loads(stage: Stage) -> int:
    """How many arrays of its own size it reads."""
    return len({_view(x) for x in _input_arrays(stage) if _is_large(x)})


def _is_large(operand: Operand) -> bool:
    return isinstance(operand, Array) and not operand.is_broadcast


def _input_arrays(stage: Stage) -> list[Array]:
    return [x for x in stage.inputs if isinstance(x, Array)]


def _view(array: Array) -> Hashable:
    """Among arrays of one shape, equal for those that have the same element at each index."""
    return array.storage, array.offset, array.canonical_strides
