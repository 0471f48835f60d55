"""What several families need in order to compose a layer from `map` and `reduce`."""

from collections.abc import Sequence

from caffe_facade.backends.formula import Formula, quotient
from caffe_facade.backends.protocol import Operand, Ops
from caffe_facade.blob.tensor import Tensor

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
