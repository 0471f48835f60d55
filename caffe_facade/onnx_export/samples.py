"""Random inputs that a net can take: indices in range, and regions inside the image."""

from collections.abc import Callable, Iterator, Sequence
from math import prod

import numpy as np
from numpy.typing import NDArray

from caffe_facade.backends.geometry import Shape
from caffe_facade.backends.protocol import HostArray
from caffe_facade.net.graph import Graph
from caffe_facade.net.node import Node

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
