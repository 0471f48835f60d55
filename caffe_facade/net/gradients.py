"""Decides which layers run backward, and for which of their bottoms and parameters."""

from collections import Counter
from collections.abc import Sequence

from caffe_facade.blob import Blob
from caffe_facade.net.node import Node


def mark_gradients(nodes: Sequence[Node], forced: bool) -> None:
    _mark_what_learns(nodes)
    _unmark_what_no_loss_reaches(nodes)
    if forced:
        for node in nodes:
            layer = node.layer
            layer.runs_backward = True
            node.wanted = [w or layer.can_force_backward(i) for i, w in enumerate(node.wanted)]
            layer.needs_param_grad = [True] * len(layer.blobs)


def sole_writers(nodes: Sequence[Node]) -> set[Node]:
    """The layers that can overwrite their parameters' diffs, as nothing else uses that memory."""
    blobs = (blob for node in nodes for blob in (*node.layer.blobs, *node.tops))
    users = Counter(blob.grads.storage for blob in blobs)
    return {
        node
        for node in nodes
        if node.layer.can_set_grads
        and node.layer.runs_backward
        and all(users[blob.grads.storage] == 1 for blob in node.layer.blobs)
    }


def _mark_what_learns(nodes: Sequence[Node]) -> None:
    after_a_parameter: set[Blob] = set()
    for node in nodes:
        spec, layer = node.spec, node.layer
        rates = [param.lr_mult for param in spec.param]
        rates += [1.0] * (len(layer.blobs) - len(rates))
        layer.needs_param_grad = [rate != 0 for rate in rates]
        upstream = [bottom in after_a_parameter for bottom in node.bottoms]
        node.wanted = list(spec.propagate_down) or upstream
        layer.runs_backward = any(upstream) or any(layer.needs_param_grad)
        if layer.runs_backward:
            after_a_parameter.update(node.tops)


def _unmark_what_no_loss_reaches(nodes: Sequence[Node]) -> None:
    before_a_loss: set[Blob] = set()
    cut_off: set[Blob] = set()
    for node in reversed(nodes):
        leads_to_loss = any(node.loss_weights) or not before_a_loss.isdisjoint(node.tops)
        if not leads_to_loss or (node.layer.runs_backward and cut_off.issuperset(node.tops)):
            node.layer.runs_backward = False
            node.wanted = [False] * len(node.bottoms)
        if leads_to_loss:
            before_a_loss.update(node.bottoms)
        cut_off.update(b for b, wanted in zip(node.bottoms, node.wanted, strict=True) if not wanted)
