"""Finds the axes that may vary at run time, by reshaping the net and seeing what follows."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import combinations, product

from caffe_facade.errors import CaffeError, ShapeError
from caffe_facade.layer_types.forks.transpositions import Transposition
from caffe_facade.layer_types.recurrent import LSTM, RNN, LSTMUnit
from caffe_facade.net.graph import Graph
from caffe_facade.ops.geometry import Shape
from caffe_facade.util import glog

Axis = tuple[str, int]  # A blob, and one of its axes.
# The axis of the tops whose size depends on the values in the bottoms.
_COUNTED = {"DetectionOutput": 2, "Filter": 0}
_MAX_COMBINED = 8  # Of more axes than this, only ones, pairs and all together are tried.


class Axes:
    """`names` has each axis that varies, with "" if it is not simply one of the inputs' axes.

    `stated` and `grown` are the inputs' shapes as given, and with each such axis made longer.
    `sized` has the axes that depend on a free height or width, which `deploy.sizes` adds.
    """

    def __init__(self, graph: Graph) -> None:
        self._graph, self._refusal = graph, ""
        self.names: dict[Axis, str] = {}
        self.sized: set[Axis] = set()
        self.stated = {name: graph.blobs[name].shape for name in graph.inputs}
        self.grown = dict(self.stated)
        self._shapes = self.reshape(self.stated)
        sequences = _time_first(graph)
        self._find_groups([(name, int(name in sequences)) for name in graph.inputs], "batch")
        self._find_groups([(name, 0) for name in graph.inputs if name in sequences], "steps")
        if graph.inputs and "batch" not in self.names.values():
            glog.warning(f"The batch size is fixed, as the net takes no other. {self._refusal}")
        self._find_counted()
        self.reshape(self.stated)

    def varying(self, blob: str) -> frozenset[int]:
        axes = range(len(self._shapes[blob]))
        return frozenset(axis for axis in axes if (blob, axis) in self.names)

    def _find_groups(self, axes: Sequence[Axis], symbol: str) -> None:
        """A group is the fewest of these axes that must grow together. The first is `symbol`."""
        by_size: dict[int, list[Axis]] = defaultdict(list)
        for name, axis in axes:
            if axis < len(self.stated[name]):
                by_size[self.stated[name][axis]].append((name, axis))
        for size, alike in by_size.items():
            # A Slice or a Reshape may need a multiple.
            for group, longer in product(subsets(alike), sorted({size + 1, 2 * size})):
                if self.names.keys().isdisjoint(group):
                    self._try_growing(group, size, longer, f"{group[0][0]}_{symbol}")
        first = next((self.names[axis] for axis in axes if axis in self.names), None)
        self.names = {axis: symbol if n == first else n for axis, n in self.names.items()}

    def _try_growing(self, group: Sequence[Axis], size: int, longer: int, symbol: str) -> None:
        inputs = dict(self.grown)
        for name, axis in group:
            inputs[name] = _resized(inputs[name], axis, longer)
        try:
            shapes = self.reshape(inputs)
        except CaffeError as error:
            self._refusal = f"With {longer}, {error}"
            return
        for place, change in self._changes(shapes):
            follows = change == (size, longer) and place not in self.names
            self.names[place] = symbol if follows else ""
        self.grown, self._shapes = inputs, shapes

    def _find_counted(self) -> None:
        nodes = self._graph.nodes
        for index, node in enumerate(nodes):
            # A Filter with one bottom prunes channels, by its weights.
            if (axis := _COUNTED.get(node.spec.type)) is None or len(node.bottoms) == 1:
                continue
            self.reshape(self.grown)
            for top in node.tops:
                top.reshape(*_resized(top.shape, axis, 2 * top.shape[axis]))
            try:
                for later in nodes[index + 1 :]:
                    later.reshape()
            except ShapeError:
                pass  # Caffe, too, would fail on any other count.
            shapes = {name: blob.shape for name, blob in self._graph.blobs.items()}
            self.names.update((place, "") for place, _ in self._changes(shapes))

    def _changes(self, shapes: dict[str, Shape]) -> Iterator[tuple[Axis, tuple[int, int]]]:
        for name, shape in shapes.items():
            for axis, (old, new) in enumerate(zip(self._shapes[name], shape, strict=True)):
                if old != new:
                    yield (name, axis), (old, new)

    def reshape(self, inputs: dict[str, Shape]) -> dict[str, Shape]:
        """Returns the shapes of all blobs."""
        for name, shape in inputs.items():
            self._graph.blobs[name].reshape(*shape)
        for node in self._graph.nodes:
            node.reshape()
        return {name: blob.shape for name, blob in self._graph.blobs.items()}


def _time_first(graph: Graph) -> set[str]:
    """The blobs from which recurrent layers get all but their static inputs."""
    found: set[str] = set()
    for node in reversed(graph.nodes):
        if isinstance(node.layer, Transposition) and any(node.layer.order[:1]):
            continue  # Before it, time is not the first axis.
        bottoms = list(node.spec.bottom)
        if isinstance(node.layer, LSTM | RNN) and node.layer.has_static:
            del bottoms[2]
        if isinstance(node.layer, LSTM | LSTMUnit | RNN) or not found.isdisjoint(node.top_names):
            found.update(bottoms)
    return found


def subsets(axes: Sequence[Axis]) -> Iterator[Sequence[Axis]]:
    counts = range(1, len(axes) + 1) if len(axes) <= _MAX_COMBINED else (1, 2, len(axes))
    for count in counts:
        yield from combinations(axes, count)


def _resized(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])
