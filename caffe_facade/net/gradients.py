"""Decides which layers run backward, and for which of their bottoms and parameters."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

from caffe_facade.blob import Blob
from caffe_facade.errors import UsageError
from caffe_facade.net.node import Node
from caffe_facade.net.overwrites import save_overwritten_blobs

if TYPE_CHECKING:
    from caffe_facade.net.graph import Graph


def mark_gradients(nodes: Sequence[Node], forced: bool) -> None:
    _mark_what_learns(nodes)
    _unmark_what_no_loss_reaches(nodes)
    if forced:
        for node in nodes:
            layer = node.layer
            layer.runs_backward = True
            node.propagate_down = [
                w or layer.can_force_backward(i) for i, w in enumerate(node.propagate_down)
            ]
            layer.needs_param_grad = [True] * len(layer.blobs)
    save_overwritten_blobs(nodes)


def set_lr_mults(graph: "Graph", layer: str, multipliers: Sequence[float]) -> None:
    """A shared parameter changes in all its layers. The net's plans must be recorded again."""
    node = next((node for node in graph.nodes if node.name == layer and node.layer.blobs), None)
    if node is None:
        raise UsageError(f"{graph.source} has no layer {layer!r} with parameters.")
    count, statistics = len(node.layer.blobs), node.layer.statistics
    if len(multipliers) not in (1, count) or not all(map(math.isfinite, multipliers)):
        raise UsageError(
            f"Layer {layer!r} takes one finite multiplier, or {count}, not {list(multipliers)}."
        )
    if len(multipliers) == 1 and len(statistics) < count:
        multipliers = [0 if index in statistics else multipliers[0] for index in range(count)]
    if any(multipliers[index % len(multipliers)] for index in statistics):
        raise UsageError(
            f"Blobs {list(statistics)} of layer {layer!r} are statistics, which cannot be learned."
        )
    for parameter in graph.parameters.learnable:
        for position in (position for user, position in parameter.uses if user is node):
            parameter.options.lr_mult = multipliers[position % len(multipliers)]
            for user, index in parameter.uses:
                while len(user.spec.param) <= index:
                    user.spec.param.add()
                user.spec.param[index].lr_mult = parameter.options.lr_mult
    for each in graph.nodes:
        if not each.layer.runs_user_code:
            each.reshape()
    mark_gradients(graph.nodes, graph.forces_backward)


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
        node.propagate_down = list(spec.propagate_down) or upstream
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
            node.propagate_down = [False] * len(node.bottoms)
        if leads_to_loss:
            before_a_loss.update(node.bottoms)
        cut_off.update(
            b for b, wanted in zip(node.bottoms, node.propagate_down, strict=True) if not wanted
        )
