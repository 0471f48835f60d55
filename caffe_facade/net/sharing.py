"""Has a net read one rank's part of its data."""

from collections.abc import Sequence

from caffe_facade.data.sharing import Share
from caffe_facade.layer_types.base import Source
from caffe_facade.net.node import Node


def order_keys(nodes: Sequence[Node]) -> list[int]:
    """What decides each source's shuffling. Ranks must use the same, or they would overlap."""
    return [source.order_key for source in _sources(nodes)]


def share_out(
    nodes: Sequence[Node], rank: int, size: int, keys: Sequence[int], by_batch: bool = False
) -> None:
    for node in nodes:
        node.layer.vary_by_rank(rank)
    for source, key in zip(_sources(nodes), keys, strict=True):
        source.share(Share(rank, size, by_batch, key))


def can_share_out(nodes: Sequence[Node]) -> bool:
    """Whether ranks can split a test. They cannot if the user supplies some of the data."""
    return not any(node.layer.needs_every_batch or node.spec.type == "Input" for node in nodes)


def _sources(nodes: Sequence[Node]) -> list[Source]:
    return [node.layer for node in nodes if isinstance(node.layer, Source)]
