"""Which of a net's parameters ranks must combine, and in what order."""

from collections.abc import Sequence
from typing import NamedTuple

from caffe_facade.distributed.buffers import CHUNK
from caffe_facade.errors import ShapeError
from caffe_facade.net.graph import Graph
from caffe_facade.net.parameters import Parameter


class Description(NamedTuple):
    layer: str
    blob: int
    shape: tuple[int, ...]
    lr_mult: float

    def __str__(self) -> str:
        return f"blob {self.blob} of {self.layer!r}, {self.shape}, with lr_mult {self.lr_mult:g}"


def describe(graph: Graph) -> list[Description]:
    parameters = graph.parameters.learnable
    return [Description(p.owner, p.uses[0][1], p.blob.shape, p.options.lr_mult) for p in parameters]


def require_same(descriptions: Sequence[Sequence[Description]]) -> None:
    first = descriptions[0]
    for rank, theirs in enumerate(descriptions):
        if theirs != first:
            pairs = zip([*first, "nothing more"], [*theirs, "nothing more"], strict=False)
            expected, found = next(pair for pair in pairs if pair[0] != pair[1])
            raise ShapeError(
                f"All ranks need the same parameters, but rank {rank} has {found}, where rank 0 "
                f"has {expected}."
            )


def is_statistic(parameter: Parameter) -> bool:
    return any(node.layer.forward_writes(index) for node, index in parameter.uses)


def is_trained(parameter: Parameter) -> bool:
    """Under force_backward a frozen one counts too, as clipping looks at its gradient."""
    has_gradient = any(any(n.layer.needs_param_grad[i : i + 1]) for n, i in parameter.uses)
    return (has_gradient or parameter.options.lr_mult != 0) and not is_statistic(parameter)


class Buckets(NamedTuple):
    """`order` is that in which a backward pass completes the gradients.

    Once it has run down to a layer in `ready`, so many are complete, and worth a message.
    """

    order: list[Parameter]
    ready: dict[int, int]


def plan_buckets(graph: Graph) -> Buckets:
    positions = {node: position for position, node in enumerate(graph.nodes)}

    def last_layer(parameter: Parameter) -> int:
        return min(positions[node] for node, _ in parameter.uses)

    order = sorted(filter(is_trained, graph.parameters.learnable), key=last_layer, reverse=True)
    ready, waiting = {}, 0
    for count, parameter in enumerate(order[:-1], 1):
        waiting += parameter.blob.count
        if waiting >= CHUNK and last_layer(order[count]) != last_layer(parameter):
            ready[last_layer(parameter)], waiting = count, 0
    return Buckets(order, ready)
