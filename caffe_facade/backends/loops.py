"""Reduces a broadcast `map` or `reduce` to the fewest loops, for either back end to spell."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from math import prod

import numpy as np

from caffe_facade.backends.formula import Formula, spell
from caffe_facade.backends.geometry import Shape
from caffe_facade.backends.protocol import Array, Operand, Resolver


@dataclass(frozen=True)
class Pattern:
    """All that a kernel's source depends on. Sizes and addresses are its arguments.

    Generated source calls the arrays p0, p1..., the scalars s0, s1..., and the extent and the
    index of each axis n0, n1... and i0, i1...
    """

    formula: Formula
    inputs: tuple[int | None, ...]  # Each argument's array, or None for the next scalar.
    outputs: tuple[int, ...]
    varies: tuple[tuple[bool, ...], ...]  # [array][axis]; False where it is broadcast.

    @property
    def rank(self) -> int:
        return len(self.varies[0])

    @property
    def scalar_count(self) -> int:
        return self.inputs.count(None)

    @property
    def kept(self) -> list[int]:
        """The axes of the outputs."""
        return [axis for axis in range(self.rank) if self.varies[self.outputs[0]][axis]]

    @property
    def summed(self) -> list[int]:
        return [axis for axis in range(self.rank) if axis not in self.kept]

    def element(self, array: int) -> str:
        """The expression for an array's element at the current indices."""
        offset = ""
        for axis in range(self.rank):
            if self.varies[array][axis]:
                offset = f"({offset}) * n{axis} + i{axis}" if offset else f"i{axis}"
        return f"p{array}[{offset or 0}]"

    def spell(
        self, dialect: Mapping[str, str], elements: Mapping[int, str] | None = None
    ) -> tuple[list[str], list[str]]:
        """The formula's statements and results. `elements` overrides how arrays are read."""
        scalars = iter(range(self.scalar_count))
        arguments = [
            f"s{next(scalars)}" if a is None else (elements or {}).get(a) or self.element(a)
            for a in self.inputs
        ]
        return spell(self.formula, arguments, dialect)


@dataclass(frozen=True)
class Loop:
    pattern: Pattern
    extents: Shape
    addresses: tuple[int, ...]
    scalars: tuple[float, ...]

    def count(self, axes: Sequence[int]) -> int:
        return prod(self.extents[axis] for axis in axes)


def plan_loop(
    resolve: Resolver, formula: Formula, inputs: Sequence[Operand], out: Array | Sequence[Array]
) -> Loop:
    outputs = [out] if isinstance(out, Array) else out
    arrays = [operand for operand in (*inputs, *outputs) if isinstance(operand, Array)]
    full = np.broadcast_shapes(*(array.shape for array in arrays))
    # An output that is also an input becomes one pointer, or compilers would refuse to vectorise.
    slots: dict[tuple[int, Shape], int] = {}

    def slot_of(array: Array) -> int:
        shape = (1,) * (len(full) - len(array.shape)) + array.shape
        return slots.setdefault((resolve(array), shape), len(slots))

    input_slots = tuple(slot_of(x) if isinstance(x, Array) else None for x in inputs)
    output_slots = tuple(slot_of(y) for y in outputs)

    def variation(axis: int) -> tuple[bool, ...]:
        return tuple(shape[axis] != 1 for _, shape in slots)

    # Neighbouring axes along which the same arrays vary are contiguous in all of them.
    runs = groupby((axis for axis, extent in enumerate(full) if extent != 1), variation)
    merged = [(flags, prod(full[axis] for axis in axes)) for flags, axes in runs]
    flags_by_axis, extents = zip(*(merged or [((True,) * len(slots), 1)]), strict=True)
    return Loop(
        Pattern(formula, input_slots, output_slots, tuple(zip(*flags_by_axis, strict=True))),
        extents,
        tuple(address for address, _ in slots),
        tuple(float(x) for x in inputs if not isinstance(x, Array)),
    )


def unravel(flat: str, axes: Sequence[int], assign: str, divide: str) -> list[str]:
    """Statements that set the indices of `axes` from their position `flat` in C order."""
    statements = []
    for position, axis in enumerate(axes):
        index = flat + "".join(f" {divide} n{later}" for later in axes[position + 1 :])
        statements.append(assign.format(f"i{axis}", f"{index} % n{axis}" if position else index))
    return statements


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)
