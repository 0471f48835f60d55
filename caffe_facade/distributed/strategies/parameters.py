"""What ranks must agree on, which parameters they must combine, and in what order."""

from collections.abc import Sequence
from typing import NamedTuple

from caffe_facade.distributed.comm.buffers import CHUNK
from caffe_facade.errors import ShapeError, UsageError
from caffe_facade.net.graph import Graph
from caffe_facade.net.parameters import Parameter, distinct
from caffe_facade.proto.caffe_pb2 import SolverParameter

_OWN_OPTIONS = (
    "net", "train_net", "test_net", "weights", "random_seed", "solver_mode", "device_id",
    "device_ids", "snapshot_prefix", "snapshot_format",
)  # fmt: skip


class Description(NamedTuple):
    layer: str
    blob: int
    shape: tuple[int, ...]
    lr_mult: float

    def __str__(self) -> str:
        return f"blob {self.blob} of {self.layer!r}, {self.shape}, with lr_mult {self.lr_mult:g}"


def describe(graph: Graph) -> list[Description]:
    parameters = distinct(graph.parameters.learnable).values()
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


def require_same_options(all_options: Sequence[dict[str, str]]) -> None:
    """Given what `common_options` returns on each rank."""
    for rank, theirs in enumerate(all_options):
        for name, expected in all_options[0].items():
            if theirs[name] != expected:
                raise UsageError(
                    f"All ranks need the same {name}, but rank {rank}'s solver has "
                    f"{theirs[name]}, and rank 0's {expected}."
                )


def common_options(options: SolverParameter) -> dict[str, str]:
    """Those in which ranks cannot differ without drifting apart, or waiting in vain."""
    fields = (field for field in options.DESCRIPTOR.fields if not field.message_type)
    return {f.name: str(getattr(options, f.name)) for f in fields if f.name not in _OWN_OPTIONS}


def is_statistic(parameter: Parameter) -> bool:
    return any(node.layer.forward_writes(index) for node, index in parameter.uses)


def is_trained(parameter: Parameter) -> bool:
    return parameter.options.lr_mult != 0 and not is_statistic(parameter)


def affects_update(parameter: Parameter) -> bool:
    """A frozen one may still get a gradient, which clipping counts."""
    has_gradient = any(node.layer.backward_writes(index) for node, index in parameter.uses)
    return has_gradient or is_trained(parameter)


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

    parameters = distinct(graph.parameters.learnable).values()
    order = sorted(filter(affects_update, parameters), key=last_layer, reverse=True)
    ready, waiting = {}, 0
    for count, parameter in enumerate(order[:-1], 1):
        waiting += parameter.blob.count
        if waiting >= CHUNK and last_layer(order[count]) != last_layer(parameter):
            ready[last_layer(parameter)], waiting = count, 0
    return Buckets(order, ready)
