"""Runs a model in ONNX Runtime beside the net. Only this module needs that package."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from math import prod
from pathlib import Path

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from caffe_facade.backends.cpu.threads import thread_count
from caffe_facade.errors import ExportError
from caffe_facade.layer_types.recurrent import LSTM, RNN
from caffe_facade.net.graph import Graph
from caffe_facade.net.net import Net, executor_of
from caffe_facade.net.node import Node
from caffe_facade.onnx_export.report import Difference
from caffe_facade.onnx_export.translation import Translation
from caffe_facade.ops.geometry import Shape
from caffe_facade.ops.protocol import HostArray
from caffe_facade.util import glog

_MIN_SCALE = 1e-3  # An output that should be zero holds only rounding errors.
_ONLY_FATAL = 4  # The others arrive as exceptions.


def _decides(node: Node) -> bool:
    """Whether a rounding error in the bottoms can change the tops by much."""
    kinds = ("ArgMax", "DetectionOutput", "Filter", "PSROIPooling", "ROIPooling", "Threshold")
    return node.spec.type in kinds or (node.spec.type == "Pooling" and len(node.tops) == 2)


class Comparison:
    """Before a layer that decides, its bottoms are compared, and ours replaced by theirs.

    So both sides decide on the same numbers, and a near tie cannot pass for a wrong export.
    """

    def __init__(self, net: Net, translation: Translation) -> None:
        self._net, self._outputs = net, translation.outputs
        live = {label for op in translation.builder.operations for label in op.outputs}
        self._taps = {
            node: {
                name: value.label.name
                for name, value in zip(node.spec.bottom, values, strict=True)
                if value.label in live
            }
            for node, values in translation.bottoms.items()
            if _decides(node)
        }
        tapped = {name for names in self._taps.values() for name in names.values()}
        self.needed = sorted(tapped | {value.label.name for value in self._outputs.values()})

    def run(self, model: bytes | Path, trials: list[dict[str, Shape]]) -> list[Difference]:
        """`model` has the `needed` outputs. A trial gives the inputs' shapes."""
        options, random = onnxruntime.SessionOptions(), np.random.default_rng(0)
        options.log_severity_level = _ONLY_FATAL
        options.intra_op_num_threads = thread_count()
        with _runtime_errors():
            session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
        differences: list[Difference] = []
        for shapes in trials:
            for name, shape in shapes.items():
                self._net.blobs[name].reshape(*shape)
            self._net.reshape()
            inputs = draw_inputs(executor_of(self._net).graph, random)
            with _runtime_errors():
                theirs = dict(zip(self.needed, session.run(self.needed, inputs), strict=True))
            differences += [
                Difference(blob, tuple(shapes.values()), *_measure(blob, *pair))
                for blob, *pair in self._pairs(inputs, theirs)
            ]
        return differences

    def _pairs(
        self, inputs: Mapping[str, HostArray], theirs: Mapping[str, HostArray]
    ) -> Iterator[tuple[str, HostArray, HostArray]]:
        net, start = self._net, 0
        for name, values in inputs.items():
            net.blobs[name].data[...] = values
        for index, node in enumerate(executor_of(net).graph.nodes):
            if isinstance(node.layer, LSTM | RNN):
                node.layer.forget()
            if self._taps.get(node):
                net._forward(start, index - 1)
                start = index
                for blob, name in self._taps[node].items():
                    ours = net.blobs[blob].data
                    yield name, ours, theirs[name]
                    if ours.shape == theirs[name].shape:
                        ours[...] = theirs[name]
        net._forward(start, len(net.layers) - 1)
        for blob, value in self._outputs.items():
            yield value.label.name, net.blobs[blob].data, theirs[value.label.name]


def _measure(blob: str, ours: HostArray, theirs: HostArray) -> tuple[float, float]:
    """The absolute and the relative difference."""
    finite = np.isfinite(ours)
    if ours.shape != theirs.shape:
        glog.warning(f"{blob!r} has shape {ours.shape}, but {theirs.shape} in ONNX Runtime.")
        return np.inf, np.inf
    if not finite.all():
        glog.warning(f"On random input {blob!r} is not all finite, which weakens the comparison.")
    alike = np.array_equal(ours[~finite], theirs[~finite], equal_nan=True)
    if not alike or not np.isfinite(theirs[finite]).all():
        return np.inf, np.inf
    if ours.size and not finite.any():
        return np.nan, np.nan
    absolute = float(np.abs(ours[finite].astype(np.float64) - theirs[finite]).max(initial=0))
    return absolute, absolute / float(np.abs(ours[finite]).max(initial=_MIN_SCALE))


@contextmanager
def _runtime_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Its exceptions have no other common base.
        raise ExportError(
            f"ONNX Runtime cannot run the model, so nothing was written: {error}"
        ) from error


_Draw = Callable[[np.random.Generator, Node, Shape], NDArray[np.generic]]


def _regions(random: np.random.Generator, node: Node, shape: Shape) -> NDArray[np.generic]:
    spec, (images, _, height, width) = node.spec, node.bottoms[0].shape
    options = spec.roi_pooling_param if spec.type == "ROIPooling" else spec.psroi_pooling_param
    rows = prod(shape) // 5 + 1
    corners = np.sort(random.random((rows, 2, 2)), axis=1) * (width, height) / options.spatial_scale
    table = np.column_stack([random.integers(images, size=rows), corners.reshape(rows, 4)])
    return np.resize(table, shape)


def _indices(count: Callable[[Node], int]) -> _Draw:
    return lambda random, node, shape: random.integers(count(node), size=shape)


# For a type, the bottom that cannot hold just any numbers.
_SPECIAL: dict[str, tuple[int, _Draw]] = {
    "BatchReindex": (1, _indices(lambda node: node.bottoms[0].shape[0])),
    "Embed": (0, _indices(lambda node: node.spec.embed_param.input_dim)),
    "Filter": (-1, lambda random, node, shape: np.resize([1, 0, 1], shape)),
    "PSROIPooling": (1, _regions),
    "ROIPooling": (1, _regions),
    "Upsample": (1, _indices(lambda node: prod(node.tops[0].shape[2:]))),
}


def draw_inputs(graph: Graph, random: np.random.Generator) -> dict[str, HostArray]:
    """In the shapes that the net has now."""
    shapes = {name: graph.blobs[name].shape for name in graph.inputs}
    drawn: dict[str, NDArray[np.generic]] = {
        name: random.uniform(-1, 1, shape) for name, shape in shapes.items()
    }
    makers = {top: node for node in reversed(graph.nodes) for top in node.top_names}

    def sources(blobs: Sequence[str]) -> Iterator[str]:
        for blob in blobs:
            if blob in shapes:
                yield blob
            elif makers[blob].layer.only_moves_values:
                yield from sources(makers[blob].spec.bottom)

    for node in graph.nodes:
        if node.spec.type in _SPECIAL:
            position, draw = _SPECIAL[node.spec.type]
            for name in sources(node.spec.bottom[position:][:1]):
                drawn[name] = draw(random, node, shapes[name])
    return {name: np.asarray(values, np.float32) for name, values in drawn.items()}
