"""Finds the first layer of a net that holds or makes a NaN or an infinity."""

from collections.abc import Iterable
from math import isfinite
from typing import NamedTuple

import numpy as np

from caffe_facade.blob import Blob
from caffe_facade.layer_types.base import Source
from caffe_facade.net.executor import Executor
from caffe_facade.net.node import Node

_SMALLER_STEPS = "If the loss had been growing, lower base_lr or set clip_gradients."


class Culprit(NamedTuple):
    node: Node
    cause: str


def find_bad_weights(nodes: Iterable[Node]) -> Culprit | None:
    """Among the parameters that training changes."""
    bad = [node for node in nodes if any(map(_count_bad, _changing_blobs(node)))]
    if not bad:
        return None
    cause = "its weights are not finite. They were loaded so, or bad data or a step made them so"
    if len(bad) > 1:
        cause += (
            f". {len(bad)} layers have such weights, and a bad gradient would have begun at the "
            f"last of them, {bad[-1].name!r}, or after it"
        )
    return Culprit(bad[0], f"{cause}. {_SMALLER_STEPS}")


def run_checked(net: Executor, add_to_loss: bool) -> Culprit | None:
    """A forward pass, layer by layer, that traces the first NaN or bad loss to where it began.

    An infinity that leads to neither, such as a mask before a softmax, is not to blame.
    """
    origins: dict[Blob, Culprit] = {}
    for index, node in enumerate(net.graph.nodes):
        if not node.tops:  # It cannot go bad, and may write a file.
            continue
        inputs = _largest(node.bottoms)  # Now, as it may work in place.
        inherited = next((origins[blob] for blob in node.bottoms if blob in origins), None)
        if node.bottoms or isinstance(node.layer, Source):  # A Python layer's data cannot rewind.
            net.forward(index, index + 1, add_to_loss)
            add_to_loss = True
        cause = _examine(node, inputs)
        for top, weight in zip(node.tops, node.loss_weights, strict=True):
            origins.pop(top, None)
            if cause and _count_bad(top):
                origins[top] = inherited or Culprit(node, cause)
                if weight or np.isnan(top.values.peek()).any():
                    return origins[top]
        if any(node.loss_weights) and add_to_loss and not isfinite(net.read_loss()):
            return Culprit(node, "its top is finite, but overflows once it is weighted and summed.")
    return None


def _examine(node: Node, inputs: float) -> str | None:
    for name, top in zip(node.top_names, node.tops, strict=True):
        if count := _count_bad(top):
            found = f"{count} of the {top.count} values of its top {name!r} are not finite"
            if not node.bottoms:
                return f"{found}. Check the data."
            weights = f", and its weights {_largest(node.layer.blobs):g}" * bool(node.layer.blobs)
            return f"{found}. Its inputs reach {inputs:g} in magnitude{weights}. {_SMALLER_STEPS}"
    return None


def _changing_blobs(node: Node) -> list[Blob]:
    layer = node.layer
    return [
        blob
        for index, blob in enumerate(layer.blobs)
        if layer.backward_writes(index) or layer.forward_writes(index)
    ]


def _count_bad(blob: Blob) -> int:
    return blob.count - int(np.count_nonzero(np.isfinite(blob.values.peek())))


def _largest(blobs: Iterable[Blob]) -> float:
    return float(np.max([np.abs(blob.values.peek()).max(initial=0) for blob in blobs], initial=0))
