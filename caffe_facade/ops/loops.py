"""Reduces a broadcast `map` or `reduce` to the fewest loops, for either back end to spell."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod

import numpy as np

from caffe_facade.ops.array import DType
from caffe_facade.ops.formula import Formula, spell
from caffe_facade.ops.geometry import Shape
from caffe_facade.ops.protocol import Array, Operand, Resolver
from caffe_facade.util.fork_safety import cached_property


@dataclass(frozen=True)
class Pattern:
    """All that a kernel's source depends on. Sizes and addresses are its arguments.

    Generated source calls the arrays p0, p1..., the scalars s0, s1..., and the extent and the
    index of each axis n0, n1... and i0, i1... A stride that is no constant is tARRAY_AXIS.
    """

    formula: Formula
    inputs: tuple[int | None, ...]  # Each argument's array, or None for the next scalar.
    outputs: tuple[int, ...]
    strides: tuple[tuple[int | None, ...], ...]  # [array][axis]: 0, 1, or None for any other.
    dtypes: tuple[DType, ...]

    @cached_property
    def varies(self) -> list[list[bool]]:
        """[array][axis]; False where it is broadcast."""
        return [[stride != 0 for stride in strides] for strides in self.strides]

    @property
    def stride_names(self) -> list[str]:
        return [
            f"t{array}_{axis}"
            for array, strides in enumerate(self.strides)
            for axis, stride in enumerate(strides)
            if stride is None
        ]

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
        return f"p{array}[{self.offset(array)}]"

    def offset(self, array: int) -> str:
        terms = [
            f"i{axis}" if stride else f"i{axis} * t{array}_{axis}"
            for axis, stride in enumerate(self.strides[array])
            if stride != 0
        ]
        return " + ".join(terms) or "0"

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
    strides: Sequence[Shape]  # [array][axis]

    @property
    def arguments(self) -> tuple[int | float, ...]:
        open_strides = (s for strides in self.strides for s in strides if s not in (0, 1))
        return (*self.addresses, *self.scalars, *self.extents, *open_strides)

    def count(self, axes: Sequence[int]) -> int:
        return prod(self.extents[axis] for axis in axes)


def plan_loop(
    resolve: Resolver, formula: Formula, inputs: Sequence[Operand], out: Array | Sequence[Array]
) -> Loop:
    outputs = [out] if isinstance(out, Array) else out
    arrays = [operand for operand in (*inputs, *outputs) if isinstance(operand, Array)]
    full = np.broadcast_shapes(*(array.shape for array in arrays))
    # An output that is also an input becomes one pointer, or compilers would refuse to vectorise.
    slots: dict[tuple[int, Shape, DType], int] = {}

    def slot_of(array: Array) -> int:
        strides = (0,) * (len(full) - len(array.shape)) + array.canonical_strides
        return slots.setdefault((resolve(array), strides, array.dtype), len(slots))

    input_slots = tuple(slot_of(x) if isinstance(x, Array) else None for x in inputs)
    output_slots = tuple(slot_of(y) for y in outputs)
    if 0 in full:  # Strides mean nothing then, and all that matters is whether there are outputs.
        extents, by_axis = _empty_axes(outputs[0].size, len(slots), output_slots)
    else:
        extents, by_axis = _merged_axes(full, [strides for _, strides, _ in slots])
    by_array = list(zip(*by_axis, strict=True))
    constants = tuple(tuple(s if s in (0, 1) else None for s in strides) for strides in by_array)
    return Loop(
        Pattern(formula, input_slots, output_slots, constants, tuple(dtype for *_, dtype in slots)),
        tuple(extents),
        tuple(address for address, *_ in slots),
        tuple(float(x) for x in inputs if not isinstance(x, Array)),
        by_array,
    )


def _merged_axes(shape: Shape, arrays: Sequence[Shape]) -> tuple[list[int], list[Shape]]:
    """Extents, and each axis's strides, after joining the axes that all arrays run through."""
    extents: list[int] = []
    by_axis: list[Shape] = []
    for extent, strides in zip(shape, zip(*arrays, strict=True), strict=True):
        if extent == 1:
            continue
        if by_axis and by_axis[-1] == tuple(stride * extent for stride in strides):
            by_axis.pop()
            extent *= extents.pop()
        extents.append(extent)
        by_axis.append(strides)
    return extents or [1], by_axis or [(1,) * len(arrays)]


def _empty_axes(outputs: int, arrays: int, written: Sequence[int]) -> tuple[list[int], list[Shape]]:
    """A loop that reads nothing. If it has outputs, they are contiguous sums of no terms."""
    kept = tuple(int(slot in written) for slot in range(arrays))
    if outputs == 0:
        return [0], [kept]
    return [0, outputs], [tuple(1 - stride for stride in kept), kept]


def unravel(flat: str, axes: Sequence[int], assign: str, divide: str) -> list[str]:
    """Statements that set the indices of `axes` from their position `flat` in C order."""
    statements = []
    for position, axis in enumerate(axes):
        index = flat + "".join(f" {divide} n{later}" for later in axes[position + 1 :])
        statements.append(assign.format(f"i{axis}", f"{index} % n{axis}" if position else index))
    return statements


def even_share(total: int, most: int) -> int:
    """The size of the fewest nearly equal parts that are no larger than `most`."""
    return ceil_div(total, ceil_div(total, most))


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)
