"""Random inputs for a net, and how far another model's results on them are from the net's."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from math import prod

import numpy as np
from numpy.typing import NDArray

from caffe_facade.errors import ExportError, UsageError
from caffe_facade.formats.names import printable
from caffe_facade.layer_types.recurrent import LSTM, RNN
from caffe_facade.net.graph import Graph
from caffe_facade.net.net import Net, executor_of
from caffe_facade.net.node import Node
from caffe_facade.ops.geometry import Shape
from caffe_facade.ops.protocol import HostArray
from caffe_facade.util import glog

TOLERANCE = 1e-3
Dimensions = tuple[int | str, ...]  # A name, or "?", for each axis that varies.
_MIN_SCALE = 1e-3  # An output that should be zero holds only rounding errors.
_DECIDING = (
    *("Accuracy", "ArgMax", "CTCGreedyDecoder", "DetectionOutput", "Filter", "Proposal"),
    *("PSROIPooling", "ROIPooling", "Threshold", "YoloDetectionOutput", "Yolov3DetectionOutput"),
    "Softmax",  # Random input often saturates it, and then its top would hide a wrong bottom.
)


@dataclass(frozen=True)
class Difference:
    """The greatest difference in one blob, also as a share of the blob's largest magnitude.

    Both are NaN if neither side has a finite value to compare.
    """

    blob: str
    input_shapes: tuple[tuple[int, ...], ...]
    absolute: float
    relative: float

    def __str__(self) -> str:
        shapes = ", ".join(map(spelled, self.input_shapes)) or "nothing"
        start = f"{printable(self.blob)} from {shapes}"
        if math.isnan(self.relative):
            return f"{start}: not compared, as neither side has a finite value"
        return f"{start}: {self.relative:.1e} ({self.absolute:.1e} absolute)"


def spelled(sizes: Dimensions) -> str:
    return " x ".join(map(str, sizes)) or "scalar"


def check_tolerance(tolerance: float) -> None:
    if not tolerance >= 0:
        raise UsageError(f"The tolerance is {tolerance}, but must be 0 or more.")


def require_agreement(differences: Sequence[Difference], tolerance: float, peer: str) -> None:
    """`peer` names what ran the other model."""
    if large := [difference for difference in differences if difference.relative > tolerance]:
        lines = "".join(f"\n  {difference}" for difference in large)
        raise ExportError(
            f"{peer}'s results differ from the net's by more than {tolerance:g} of the "
            f"largest value, so nothing was written:{lines}\n"
            "To write the model anyway, raise the tolerance or turn the check off (-nocheck)."
        )


def decides(node: Node) -> bool:
    """Whether a rounding error in the bottoms can change the tops by much."""
    return node.spec.type in _DECIDING or (node.spec.type == "Pooling" and len(node.tops) == 2)


def run_beside(
    net: Net,
    inputs: Mapping[str, HostArray],
    their_bottoms: Callable[[Node], Iterable[tuple[str, str, HostArray]]],
) -> Iterator[tuple[str, HostArray, HostArray]]:
    """Run the net. Before a layer that decides, yield its bottoms beside another model's.

    Ours are then replaced by theirs. So both sides decide on the same numbers, and a near tie
    cannot pass for a wrong export. `their_bottoms` gives a blob, its name in reports, and values.
    """
    for name, values in inputs.items():
        net.blobs[name].data[...] = values
    start = 0
    for index, node in enumerate(executor_of(net).graph.nodes):
        if isinstance(node.layer, LSTM | RNN):
            node.layer.forget()
        if decides(node):
            net._forward(start, index - 1)
            start = index
            for blob, name, theirs in their_bottoms(node):
                ours = net.blobs[blob].data
                yield name, ours, theirs
                if ours.shape == theirs.shape:
                    ours[...] = theirs
    net._forward(start, len(net.layers) - 1)


@contextmanager
def errors_of(peer: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # A runtime's exceptions have no other common base.
        raise ExportError(
            f"{peer} cannot run the model, so nothing was written: {error}"
        ) from error


def greatest(differences: Iterable[Difference]) -> float | None:
    """The greatest relative difference, which is NaN if any is."""
    shares = [difference.relative for difference in differences]
    return math.nan if any(map(math.isnan, shares)) else max(shares, default=None)


def measure(peer: str, blob: str, ours: HostArray, theirs: HostArray) -> tuple[float, float]:
    """The absolute and the relative difference."""
    finite = np.isfinite(ours)
    if ours.shape != theirs.shape:
        glog.warning(f"{blob!r} has shape {ours.shape}, but {theirs.shape} in {peer}.")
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


_Draw = Callable[[np.random.Generator, Node, Shape], NDArray[np.generic]]


def _regions(random: np.random.Generator, node: Node, shape: Shape) -> NDArray[np.generic]:
    spec, (images, _, height, width) = node.spec, node.bottoms[0].shape
    options = spec.roi_pooling_param if spec.type == "ROIPooling" else spec.psroi_pooling_param
    rows = prod(shape) // 5 + 1
    corners = np.sort(random.random((rows, 2, 2)), axis=1) * (width, height) / options.spatial_scale
    table = np.column_stack([random.integers(images, size=rows), corners.reshape(rows, 4)])
    return np.resize(table, shape)


def _image_info(random: np.random.Generator, node: Node, shape: Shape) -> NDArray[np.generic]:
    """The height, the width and the scale."""
    size = np.multiply(node.bottoms[0].shape[2:], node.spec.proposal_param.feat_stride)
    return np.resize([*size, 1, 1], shape)


def _indices(count: Callable[[Node], int]) -> _Draw:
    return lambda random, node, shape: random.integers(count(node), size=shape)


# For a type, the bottom that cannot hold just any numbers.
_SPECIAL: dict[str, tuple[int, _Draw]] = {
    "BatchReindex": (1, _indices(lambda node: node.bottoms[0].shape[0])),
    "Embed": (0, _indices(lambda node: node.spec.embed_param.input_dim)),
    "Filter": (-1, lambda random, node, shape: np.resize([1, 0, 1], shape)),
    "Proposal": (2, _image_info),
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
