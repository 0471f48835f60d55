"""An ONNX graph as plain objects, whose values can be renamed until it is written."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from caffe_facade.ops.geometry import Shape

FLOAT, INT64, BOOL, DOUBLE = 1, 7, 9, 11  # ONNX's numbers for these types.
END = 2**63 - 1  # Of a slice.
# Python's floats become float32 constants, and its integers int64 ones.
Operand: TypeAlias = "Value | float | Sequence[int] | NDArray[Any]"
Size: TypeAlias = "int | Value"  # If it varies, a value of shape (1,).


@dataclass(eq=False)
class Label:
    name: str


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor in the graph. Only one that stands for a blob has `shape` and `varying`."""

    builder: Builder
    label: Label
    shape: Shape = ()
    varying: frozenset[int] = frozenset()  # The axes whose sizes are known only at run time.

    def op(self, kind: str, *others: Operand | None, **attributes: Any) -> Value:
        return self.builder.op(kind, self, *others, **attributes)

    def __add__(self, other: Operand) -> Value:
        return self if _is_number(other, 0) else self.op("Add", other)

    def __sub__(self, other: Operand) -> Value:
        return self if _is_number(other, 0) else self.op("Sub", other)

    def __mul__(self, other: Operand) -> Value:
        return self if _is_number(other, 1) else self.op("Mul", other)

    __rmul__ = __mul__

    def __truediv__(self, other: Operand) -> Value:
        return self if _is_number(other, 1) else self.op("Div", other)

    def __floordiv__(self, other: Operand) -> Value:
        """For sizes. ONNX rounds integers towards zero, so neither may be negative."""
        return self / other

    def cast(self, to: int) -> Value:
        return self.op("Cast", to=to)

    def size(self, axis: int) -> Size:
        if axis in self.varying:
            return self.measure(axis, axis + 1)
        return self.shape[axis]

    def measure(self, start: int, stop: int) -> Value:
        """The sizes of those axes at run time. The value need not stand for a blob."""
        return self.op("Shape", start=start, end=stop)

    def sizes(self, start: int = 0, stop: int | None = None) -> list[Size]:
        return [self.size(axis) for axis in range(len(self.shape))[start:stop]]

    def reshape(self, *sizes: Size) -> Value:
        """As in ONNX, 0 keeps the size of the same axis, and -1 takes what is left."""
        return self.op("Reshape", self.builder.vector(sizes))

    def merge(self, start: int, stop: int) -> Value:
        """Join the axes from `start` to before `stop`. If there are none, insert one."""
        if stop == start + 1:
            return self
        if (start, stop) == (1, len(self.shape)):
            return self.op("Flatten")
        fixed = self.varying.isdisjoint(range(start, stop))
        size = int(np.prod(self.shape[start:stop])) if fixed else -1
        return self.reshape(*[0] * start, size, *self.sizes(stop))

    def slice(self, axis: int, start: int, stop: int = END) -> Value:
        return self.op("Slice", [start], [stop], [axis])

    def split(self, axis: int, count: int) -> list[Value]:
        return self.builder.ops("Split", [self], count, axis=axis)

    def transpose(self, *order: int) -> Value:
        return self.op("Transpose", perm=order)


@dataclass
class Operation:
    kind: str
    inputs: list[Label]
    outputs: list[Label]
    attributes: dict[str, Any]
    name: str

    def needs(self) -> Iterable[Label]:
        yield from self.inputs
        for body in self.attributes.values():
            if isinstance(body, Body):
                yield from (label for inner in body.operations for label in inner.needs())


@dataclass
class Body:
    """The graph that a loop repeats. Its inputs and outputs are float32."""

    inputs: list[Label]
    outputs: list[Label]
    operations: list[Operation] = field(default_factory=list)


class Builder:
    def __init__(self, reserved: Iterable[str]) -> None:
        """No value gets a `reserved` name unless it is renamed."""
        self.operations: list[Operation] = []
        self.constants: dict[Label, NDArray[Any]] = {}
        self.scope = ""  # What new names begin with.
        self._taken = {"", *reserved}
        self._known: dict[Hashable, Value] = {}

    def unique(self, name: str) -> str:
        free, number = name, 1
        while free in self._taken:
            number += 1
            free = f"{name}_{number}"
        self._taken.add(free)
        return free

    def fresh(self, stem: str) -> Value:
        return Value(self, Label(self.unique(f"{self.scope}/{stem}")))

    def constant(self, values: Operand, stem: str = "constant", key: Hashable = None) -> Value:
        """Constants that have the same `key` are stored once."""
        if isinstance(values, Value):
            return values
        if key in self._known:
            return self._known[key]
        array, value = np.asarray(values), self.fresh(stem)
        is_real = array.dtype.kind == "f" and (array.size or isinstance(values, np.ndarray))
        self.constants[value.label] = array.astype(np.float32 if is_real else np.int64, copy=False)
        if key is not None:
            self._known[key] = value
        return value

    def vector(self, sizes: Sequence[Size]) -> Value:
        fixed = [size for size in sizes if not isinstance(size, Value)]
        if len(fixed) == len(sizes):
            return self.constant(fixed)
        parts = (size if isinstance(size, Value) else [size] for size in sizes)
        return self.op("Concat", *parts, axis=0)

    def reals(self, sizes: Sequence[Size]) -> Value:
        """As `vector`, in float32."""
        return self.vector(sizes).cast(FLOAT)

    def count_to(self, size: Size) -> Value:
        """From 0 to before `size`, in float32."""
        if isinstance(size, Value):
            return self.op("Range", 0, size.op("Squeeze"), 1).cast(FLOAT)
        return self.constant(np.arange(size, dtype=np.float32))

    def op(self, kind: str, *inputs: Operand | None, **attributes: Any) -> Value:
        return self.ops(kind, inputs, 1, **attributes)[0]

    def ops(
        self, kind: str, inputs: Sequence[Operand | None], count: int, **attributes: Any
    ) -> list[Value]:
        """An operation with `count` outputs. None stands for an input that is left out."""
        labels = [Label("") if x is None else self.constant(x).label for x in inputs]
        outputs = [self.fresh(kind) for _ in range(count)]
        results = [output.label for output in outputs]
        self.operations.append(Operation(kind, labels, results, attributes, results[0].name))
        return outputs

    def scan(
        self, step: Callable[..., Sequence[Value]], states: Sequence[Value], *sequences: Value
    ) -> list[Value]:
        """Loop along the first axis. `step` maps states and items to new states and results.

        Returns the last states, and then each result for all steps.
        """
        arguments = [self.fresh("step") for _ in (*states, *sequences)]
        body = Body([argument.label for argument in arguments], [])
        outer, self.operations = self.operations, body.operations
        body.outputs = [result.op("Identity").label for result in step(*arguments)]
        self.operations = outer
        inputs = [*states, *sequences]
        return self.ops(
            "Scan", inputs, len(body.outputs), body=body, num_scan_inputs=len(sequences)
        )

    def prune(self, outputs: Iterable[Label]) -> None:
        """Drop what the outputs do not depend on."""
        needed, kept = set(outputs), []
        for operation in reversed(self.operations):
            if not needed.isdisjoint(operation.outputs):
                needed.update(operation.needs())
                kept.append(operation)
        self.operations = kept[::-1]
        self.constants = {label: a for label, a in self.constants.items() if label in needed}


def at_most(size: Size, limit: int) -> Size:
    return size.op("Min", [limit]) if isinstance(size, Value) else min(size, limit)


def _is_number(operand: Operand, number: int) -> bool:
    return isinstance(operand, int | float) and operand == number
