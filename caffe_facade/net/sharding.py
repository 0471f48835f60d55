"""Has a net read one rank's part of its data."""

from collections.abc import Sequence

from caffe_facade import ranks, rng
from caffe_facade.data.sampler import Shard
from caffe_facade.layer_types.base import Source
from caffe_facade.net.node import Node


def order_keys(nodes: Sequence[Node]) -> list[int]:
    """What decides each source's shuffling. Ranks must use the same, or they would overlap."""
    return [source.order_key for source in _sources(nodes)]


def shard_sources(
    nodes: Sequence[Node], rank: int, size: int, keys: Sequence[int], by_batch: bool = False
) -> None:
    for node in nodes:
        node.layer.vary_by_rank(rank)
    for source, key in zip(_sources(nodes), keys, strict=True):
        source.shard(Shard(rank, size, by_batch, key))


def shard_by_solver_rank(nodes: Sequence[Node]) -> None:
    """By `solver_rank` and `solver_count`, for a training net."""
    ranks.check()
    # Caffe reads all of a MemoryData layer's arrays, so its scripts give each rank its own.
    nodes = [node for node in nodes if not node.layer.takes_arrays]
    # These ranks cannot talk yet. Without a seed, only a constant gives them one shuffle.
    keys = [key if rng.is_seeded() else 1 for key in order_keys(nodes)]
    shard_sources(nodes, ranks.solver_rank(), ranks.solver_count(), keys)


def can_shard(nodes: Sequence[Node]) -> bool:
    """Whether ranks can split a test, and get the result of one process."""
    return not any(node.layer.needs_every_batch or node.layer.is_input for node in nodes)


def _sources(nodes: Sequence[Node]) -> list[Source]:
    return [node.layer for node in nodes if isinstance(node.layer, Source)]
