"""What several families need in order to compose a layer from `map` and `reduce`."""

from collections.abc import Sequence

from caffe_facade.blob.tensor import Tensor
from caffe_facade.layer_types.base import Blobs
from caffe_facade.ops.formula import Formula, quotient, zero
from caffe_facade.ops.protocol import Operand, Ops

OPERANDS_AT_ONCE = 8  # Bounds a kernel's size, however many blobs a layer has.


def fold(
    ops: Ops,
    formula: Formula,
    operands: Sequence[Operand],
    out: Tensor,
    resume: Sequence[Operand] = (),
) -> None:
    """out = formula(*operands), in steps. Later ones begin with `resume` and the result so far."""
    for start in range(0, len(operands), OPERANDS_AT_ONCE):
        so_far = [*resume, out.read()] if start else []
        ops.map(formula, *so_far, *operands[start : start + OPERANDS_AT_ONCE], out=out.overwrite())


def average(ops: Ops, formula: Formula, *inputs: Operand, count: float, out: Tensor) -> None:
    """The sum that `reduce` gives, divided by `count`. An empty batch gives zeros."""
    ops.reduce(formula, *inputs, out=out.overwrite())
    ops.map(quotient, out.read(), count or 1, out=out.overwrite())


def clear_grads(ops: Ops, propagate_down: Sequence[bool], bottoms: Blobs, first: int) -> None:
    """Those from `first` on get zeros. Published nets ask for these, so they cannot be refused."""
    for bottom, propagates in zip(bottoms[first:], propagate_down[first:], strict=True):
        if propagates:
            ops.map(zero, out=bottom.grads.overwrite())
