"""Folds the maps after a convolution into its epilogue: a gain and a bias, and then a ReLU.

Any map that is affine in the convolution's output, with one value for each channel in its other
operands, can be folded. That covers BatchNorm by stored statistics, Scale and Bias. The weights
stay as they are, and the gain and bias are worked out in each pass, so every edit is seen.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from math import prod

from caffe_facade.blob.storage import Storage
from caffe_facade.engine.liveness import Liveness
from caffe_facade.engine.recorder import Op, layers_of
from caffe_facade.ops.formula import Formula, Term, Value, formula_name, relu
from caffe_facade.ops.protocol import Access, Array, Epilogue, Operand, Stage


def fuse_epilogues(ops: Sequence[Op], temporaries: Collection[Storage]) -> list[Op]:
    """A fused convolution takes the place of the last map that it has absorbed."""
    liveness, slots = Liveness(ops, temporaries), [[op] for op in ops]
    for start, convolution in enumerate(ops):
        index = start
        while convolution.kind == "convolve":
            follower = first_map(ops, liveness, convolution, start, index)
            # Another convolution may have taken the map, to have it add their results.
            if follower is None or slots[follower] != [ops[follower]]:
                break
            stage, y = ops[follower].stages[0], convolution.keywords["out"]
            if len(stage.outputs) > 1 or outlasts_map(liveness, follower, stage, y):
                break
            if not liveness.is_whole(stage.outputs[0]):  # The layout pass could not reorder that.
                break
            if not (fused := _absorb(convolution, ops[follower])):
                break
            slots[index].pop()
            index, slots[follower], convolution = follower, fused, fused[-1]
    return [op for slot in slots for op in slot]


def outlasts_map(liveness: Liveness, follower: int, stage: Stage, y: Array) -> bool:
    return not any(out.covers(y) for out in stage.outputs) and liveness.is_needed_after(follower, y)


def first_map(
    ops: Sequence[Op], liveness: Liveness, convolution: Op, start: int, index: int
) -> int | None:
    """The map that is first to use the convolution's output, if that could wait to be made by it.

    The convolution was op `start`, and has come to stand in for op `index`.
    """
    y = convolution.keywords["out"]
    follower = next((n for n, _ in liveness.uses_from(index + 1, y.storage)), None)
    if follower is None or ops[follower].kind != "map":
        return None
    inputs = {use.array.storage for use in convolution.uses if not use.writes}
    meanwhile = (liveness.uses_between(start + 1, follower + 1, storage) for storage in inputs)
    return None if any(use.writes for uses in meanwhile for use in uses) else follower


def _absorb(convolution: Op, follower: Op) -> list[Op]:
    """The ops that stand for both, of which the last is a convolution. Empty if there are none."""
    shape, x, weights, epilogue = convolution.arguments
    y, stage, layers = convolution.keywords["out"], follower.stage, layers_of(convolution, follower)
    assert stage
    (out,) = stage.outputs
    read = [
        n for n, a in enumerate(stage.inputs) if isinstance(a, Array) and a.storage is y.storage
    ]
    if epilogue.slope is not None or len(read) != 1 or not (y.size == out.size > 0):
        return []
    others = list(stage.inputs)
    seen = others.pop(read[0])
    assert isinstance(seen, Array)
    if not (seen.covers(y) and seen.shape == out.shape and out.is_contiguous):
        return []
    before = []
    if stage.formula is relu and read == [0] and not isinstance(others[0], Array):
        epilogue = epilogue._replace(slope=float(others[0]))
    else:
        planes = shape.images, shape.out_channels, prod(shape.out_size)
        columns = [_by_channel(operand, out, planes) for operand in others]
        fold = _Fold(stage.formula, read[0])
        if any(column is None for column in columns) or not fold.is_possible(len(others)):
            return []
        channels = shape.out_channels
        old = [
            a.reshape(channels, 1) if a else n for a, n in [(epilogue.gain, 1), (epilogue.bias, 0)]
        ]
        gain, bias = (Array(Storage(channels), (channels, 1), Access.WRITE) for _ in range(2))
        inputs = [*old, *(column for column in columns if column is not None)]
        before = [Op.of_stage(Stage(fold, inputs, (gain, bias)), follower.layers)]
        epilogue = Epilogue(bias, gain)
    return [*before, Op("convolve", (shape, x, weights, epilogue), {"out": out}, layers)]


def _by_channel(operand: Operand, out: Array, planes: tuple[int, int, int]) -> Operand | None:
    """The operand as a column, if it differs only from channel to channel."""
    if not isinstance(operand, Array):
        return operand
    view = operand.broadcast_to(out.shape).viewed_as(planes)
    if view is None or view.strides[0] or view.strides[2] or operand.storage is out.storage:
        return None
    return view.strided((planes[1], 1), (view.strides[1], 0))


@dataclass(frozen=True)
class _Fold:
    """The new gain and bias: for an affine f, f(y * gain + bias) = y * gain * f' + f(bias)."""

    formula: Formula
    position: int  # Of y among the formula's arguments.

    @property
    def __name__(self) -> str:
        return f"fold_{formula_name(self.formula)}"

    def is_possible(self, other_operands: int) -> bool:
        try:
            self(*(Value("argument") for _ in range(2 + other_operands)))
        except _NotAffineError:
            return False
        return True

    def __call__(self, gain: Value, bias: Value, *others: Value) -> tuple[Term, ...]:
        y = Value("copy", (bias,))  # A value of its own, which no other operand is made from.
        result = self.formula(*others[: self.position], y, *others[self.position :])
        if isinstance(result, tuple) or (slope := _slope(result, y)) is None:
            raise _NotAffineError
        return gain * slope, result


class _NotAffineError(Exception):
    pass


def _slope(term: Term, y: Value) -> Term | None:
    """The derivative by `y`, which must not vary with it. None if the term is free of `y`."""
    if term is y or not isinstance(term, Value):
        return 1.0 if term is y else None
    slopes = [_slope(operand, y) for operand in term.operands]
    if all(slope is None for slope in slopes):
        return None
    a, b = (0.0 if slope is None else slope for slope in (*slopes, None)[:2])
    match term.operation, [slope is not None for slope in slopes]:
        case "copy", _:
            return a
        case "negate", _:
            return -a
        case "add", _:
            return a + b
        case "subtract", _:
            return a - b
        case "multiply", [True, False]:
            return a * term.operands[1]
        case "multiply", [False, True]:
            return term.operands[0] * b
        case "divide", [True, False]:
            return a / term.operands[1]
    raise _NotAffineError
