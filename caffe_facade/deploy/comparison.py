"""Random inputs for a net, and how far another model's results on them are from the net's."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from math import prod

import numpy as np
from numpy.typing import NDArray

from caffe_facade.errors import ExportError, UsageError
from caffe_facade.net.graph import Graph
from caffe_facade.net.node import Node
from caffe_facade.ops.geometry import Shape
from caffe_facade.ops.protocol import HostArray
from caffe_facade.util import glog

TOLERANCE = 1e-3
Dimensions = tuple[int | str, ...]  # A name, or "?", for each axis that varies.
_MIN_SCALE = 1e-3  # An output that should be zero holds only rounding errors.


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
        if math.isnan(self.relative):
            return f"{self.blob} from {shapes}: not compared, as neither side has a finite value"
        return f"{self.blob} from {shapes}: {self.relative:.1e} ({self.absolute:.1e} absolute)"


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
    kinds = ("ArgMax", "DetectionOutput", "Filter", "PSROIPooling", "ROIPooling", "Threshold")
    return node.spec.type in kinds or (node.spec.type == "Pooling" and len(node.tops) == 2)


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
