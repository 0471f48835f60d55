"""Runs the folded net beside the original."""

from collections.abc import Iterator, Sequence

import numpy as np

from caffe_facade.blob import Blob
from caffe_facade.deploy.comparison import Difference, decides, draw_inputs, measure
from caffe_facade.layer_types.base import Source
from caffe_facade.net.net import Net, executor_of
from caffe_facade.net.node import Node

PEER = "The folded net"


def compare(original: Net, folded: Net, outputs: Sequence[str]) -> list[Difference]:
    inputs = draw_inputs(executor_of(original).graph, np.random.default_rng(0))
    for net in original, folded:
        for name, values in inputs.items():
            net.blobs[name].data[...] = values
    shapes = tuple(values.shape for values in inputs.values())
    return [
        Difference(name, shapes, *measure(PEER.lower(), name, ours.data, theirs.data))
        for name, ours, theirs in _pairs(original, folded, outputs)
    ]


def _pairs(original: Net, folded: Net, outputs: Sequence[str]) -> Iterator[tuple[str, Blob, Blob]]:
    """Each is compared before the nets go on.

    Both stop at the layers that decide or may be random, which no fold changes. The folded net is
    then handed the original's bottoms or tops, so that neither a tie nor chance looks like a fault.
    """
    nets, starts = (original, folded), [0, 0]
    for (i, ours), (j, theirs) in zip(*map(_stops, nets), strict=True):
        for net, start, stop in zip(nets, starts, (i, j), strict=True):
            net._forward(start, stop - 1)
        yield from zip(ours.spec.bottom, ours.bottoms, theirs.bottoms, strict=True)
        _copy(ours.bottoms, theirs.bottoms)
        original._forward(i, i)
        folded._forward(j, j)
        if _may_vary(ours):
            _copy(ours.tops, theirs.tops)
        starts = [i + 1, j + 1]
    for net, start in zip(nets, starts, strict=True):
        net._forward(start, len(net.layers) - 1)
    for name in outputs:
        yield name, original.blobs[name], folded.blobs[name]


def _stops(net: Net) -> list[tuple[int, Node]]:
    nodes = enumerate(executor_of(net).graph.nodes)
    return [(index, node) for index, node in nodes if decides(node) or _may_vary(node)]


def _may_vary(node: Node) -> bool:
    layer = node.layer
    return bool(layer.streams) or layer.runs_user_code or isinstance(layer, Source)


def _copy(sources: Sequence[Blob], targets: Sequence[Blob]) -> None:
    for source, target in zip(sources, targets, strict=True):
        target.reshape(*source.shape)
        target.data[...] = source.data
