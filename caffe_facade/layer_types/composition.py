"""What several families need in order to compose a layer from `map` and `reduce`."""

import functools
from collections.abc import Sequence

from caffe_facade.backends.formula import Formula, Term, Value, quotient
from caffe_facade.backends.protocol import Array, Operand, Ops
from caffe_facade.blob import Blob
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


class KeptInput:
    """For a gradient that needs the bottom's values, which a layer in place would overwrite."""

    def __init__(self, bottom: Blob, top: Blob) -> None:
        self._bottom, self._top = bottom.values, top.values
        self._kept = Tensor() if bottom is top else bottom.values

    def map(self, ops: Ops, formula: Formula, x: Array, *others: Operand, keep: bool) -> None:
        """top = formula(x, *others), where `x` is the bottom under any shape."""
        y = self._top.overwrite().reshape(*x.shape)
        if keep and self._bottom is self._top:
            kept = self._whole().overwrite().reshape(*x.shape)
            ops.map(_with_first_argument(formula), x, *others, out=(y, kept))
        else:
            ops.map(formula, x, *others, out=y)

    def read(self) -> Array:
        """The bottom as the last `map` found it, if that kept it."""
        return self._whole().read()

    def outdate(self) -> None:
        self._kept.outdate()

    def _whole(self) -> Tensor:
        self._kept.reshape(self._bottom.shape)
        return self._kept


@functools.cache  # Kernels are looked up by their formula's identity.
def _with_first_argument(formula: Formula) -> Formula:
    def both(x: Value, *others: Value) -> tuple[Term, ...]:
        result = formula(x, *others)
        assert not isinstance(result, tuple)
        return result, x

    return both
