"""An op as data, and the recorder that collects a pass's ops in a list."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from caffe_facade.blob.storage import Storage
from caffe_facade.blob.tensor import Tensor
from caffe_facade.errors import located
from caffe_facade.ops.formula import Formula, trace_formula
from caffe_facade.ops.protocol import Access, Array, Device, Operand, Ops, Program, Stage
from caffe_facade.util.fork_safety import cached_property

TABLE_OPS = "map_each", "by_channel", "convert"
# Given the addresses of an op's arrays, it returns what the host is to do with them in each run.
HostCall = Callable[[Device, Sequence[int]], Program]


class LayerName(NamedTuple):
    name: str
    type: str

    def __str__(self) -> str:
        return f"layer {self.name!r} ({self.type})"


class Use(NamedTuple):
    """What an op does with one array."""

    array: Array
    reads: bool
    writes: bool  # All of the array's elements, unless it also reads.


@dataclass(frozen=True, eq=False)
class Op:
    """A call of the method `kind` of `Ops`, whose arrays refer to `Storage`s.

    As in that protocol, inputs are among the positional arguments, and outputs are keywords.
    Only the `TABLE_OPS` differ: they take a table whose rows have both.
    """

    kind: str
    arguments: tuple[Any, ...]
    keywords: Mapping[str, Any]
    layers: tuple[LayerName, ...] = ()  # Those whose work it does, for errors and profiles.

    @classmethod
    def of_stage(cls, stage: Stage, layers: tuple[LayerName, ...]) -> "Op":
        arguments, out = (stage.formula, *stage.inputs), tuple(stage.outputs)
        if stage.sums:
            return cls("reduce", arguments, {"out": out, "accumulate": stage.accumulate}, layers)
        return cls("map", arguments, {"out": out}, layers)

    @classmethod
    def of_conversions(cls, copies: Iterable[Stage]) -> "Op":
        """Each is a map of `identity`, between Caffe's order and a `ChannelsLast.array`."""
        return cls("convert", (tuple(copies),), {})

    @cached_property
    def stage(self) -> Stage | None:
        """The parts of a `map` or a `reduce`, by name."""
        if self.kind not in ("map", "reduce"):
            return None
        formula, *inputs = self.arguments
        return Stage.of(formula, inputs, **self.keywords, sums=self.kind == "reduce")

    @cached_property
    def stages(self) -> list[Stage]:
        """Its maps and sums, of which the `TABLE_OPS` have several, and coarse ops none."""
        if self.kind == "map_each":
            return [Stage(self.arguments[0], *row) for row in self.arguments[1]]
        if self.kind in TABLE_OPS:
            return list(self.arguments[0])
        return [self.stage] if self.stage else []

    @cached_property
    def uses(self) -> list[Use]:
        """In the order in which they happen."""
        if self.stage or self.kind in TABLE_OPS:
            uses = []
            for stage in self.stages:
                uses += [Use(x, True, False) for x in stage.inputs if isinstance(x, Array)]
                uses += [Use(y, stage.accumulate, True) for y in stage.outputs]
            return uses
        adds = self.keywords.get("accumulate", False) or self.kind == "scatter_add"
        # An input that was asked for by `modify`, such as a generator's state, is written too.
        uses = [Use(x, True, x.access is _MODIFY) for x in _arrays_in(self.arguments)]
        outputs = _arrays_in(self.keywords.values())
        return uses + [Use(y, adds or Access.READ in y.access, True) for y in outputs]

    def with_arrays(self, change: Callable[[Array], Array]) -> "Op":
        return self.with_inputs(change).with_outputs(change)

    def with_inputs(self, change: Callable[[Array], Array]) -> "Op":
        return Op(self.kind, _changed(self.arguments, change), self.keywords, self.layers)

    def with_outputs(self, change: Callable[[Array], Array]) -> "Op":
        keywords = {name: _changed(value, change) for name, value in self.keywords.items()}
        return Op(self.kind, self.arguments, keywords, self.layers)

    def call(self, backend: Ops) -> None:
        getattr(backend, self.kind)(*self.arguments, **self.keywords)


_MODIFY = Access.READ | Access.WRITE


def layers_of(*ops: Op) -> tuple[LayerName, ...]:
    """For the op that these are fused into."""
    return tuple(dict.fromkeys(layer for op in ops for layer in op.layers))


def _arrays_in(values: Iterable[Any]) -> Iterator[Array]:
    for value in values:
        if isinstance(value, Array):
            yield value
        elif isinstance(value, tuple | list):
            yield from _arrays_in(value)


def _changed(value: Any, change: Callable[[Array], Array]) -> Any:
    if isinstance(value, Array):
        return change(value)
    if isinstance(value, tuple | list):
        items = [_changed(item, change) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    return value


def _without_unused_arrays(formula: Formula, *inputs: Operand) -> tuple[Any, ...]:
    """An activation's gradient, say, is offered both x and y. Only one need be kept for it."""
    symbols, used = trace_formula(formula, len(inputs))
    return formula, *(
        0.0 if isinstance(x, Array) and symbol not in used else x
        for x, symbol in zip(inputs, symbols, strict=True)
    )


class Recorder:
    """Has every method of `Ops`. Each appends its own call to `ops`, and computes nothing."""

    def __init__(self) -> None:
        self.ops: list[Op] = []
        self.tensors: set[Tensor] = set()  # All that the ops use.
        self.tensors_outside_layers: set[Tensor] = set()
        self._layers: tuple[LayerName, ...] = ()
        self._stand_ins: Mapping[Storage, Tensor] = {}

    @contextmanager
    def substituting(self, stand_ins: Mapping[Storage, Tensor]) -> Iterator[None]:
        """Have the block's ops use other tensors in place of some storages."""
        self._stand_ins = stand_ins
        try:
            yield
        finally:
            self._stand_ins = {}

    @contextmanager
    def in_layers(self, *layers: LayerName) -> Iterator[None]:
        """Attribute the block's ops to these layers, and its errors to the first."""
        self._layers = layers
        try:
            with located(str(layers[0])):
                yield
        finally:
            self._layers = ()

    def call_host(self, bind: HostCall, arrays: Sequence[Array]) -> None:
        """Have the host change contiguous arrays in place, between the ops before and after.

        Unlike a host layer it ends no plan, so the values that cross it may still be temporaries.
        """
        op = Op("call_host", (bind,), {"out": tuple(arrays)}, self._layers)
        self.ops.append(op.with_arrays(self._bind))

    def __getattr__(self, kind: str) -> Any:
        if not hasattr(Ops, kind):
            raise AttributeError(f"there is no op {kind!r}")

        def record(*arguments: Any, **keywords: Any) -> None:
            if kind == "map":
                arguments = _without_unused_arrays(*arguments)
            self.ops.append(Op(kind, arguments, keywords, self._layers).with_arrays(self._bind))

        return record

    def _bind(self, array: Array) -> Array:
        """Several tensors may share one storage, and only that tells which ops meet."""
        tensor = self._stand_ins.get(array.storage.storage, array.storage)
        self.tensors.add(tensor)
        if not self._layers:
            self.tensors_outside_layers.add(tensor)
        return array.moved(tensor.storage, array.offset)
