"""Changes which parameters of a built net learn."""

import math
from collections.abc import Sequence

from caffe_facade.errors import UsageError
from caffe_facade.net.gradients import mark_gradients
from caffe_facade.net.graph import Graph


def set_lr_mults(graph: Graph, layer: str, multipliers: Sequence[float]) -> None:
    """A shared parameter changes in all its layers. The net's plans must be recorded again."""
    node = next((node for node in graph.nodes if node.name == layer and node.layer.blobs), None)
    if node is None:
        raise UsageError(f"{graph.source} has no layer {layer!r} with parameters.")
    if node.spec.type == "BatchNorm":
        raise UsageError(f"The blobs of layer {layer!r} are statistics, which cannot be learned.")
    count = len(node.layer.blobs)
    if len(multipliers) not in (1, count) or not all(map(math.isfinite, multipliers)):
        raise UsageError(
            f"Layer {layer!r} takes one finite multiplier, or {count}, not {list(multipliers)}."
        )
    for parameter in graph.parameters.learnable:
        for position in (position for user, position in parameter.uses if user is node):
            parameter.options.lr_mult = multipliers[position % len(multipliers)]
            for user, index in parameter.uses:
                while len(user.spec.param) <= index:
                    user.spec.param.add()
                user.spec.param[index].lr_mult = parameter.options.lr_mult
    mark_gradients(graph.nodes, graph.forces_backward)
