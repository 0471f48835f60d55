"""Lets blobs that are never needed at the same time share their memory, for inference."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field

from caffe_facade.blob import Blob
from caffe_facade.blob.storage import Storage
from caffe_facade.blob.tensor import Pool
from caffe_facade.errors import UsageError
from caffe_facade.layer_types.base import HostLayer
from caffe_facade.net.graph import Graph


@dataclass(eq=False)
class _Life:
    """The blobs that name one piece of data, and the first and last layers that use any."""

    first: int
    last: int = 0
    blobs: set[Blob] = field(default_factory=set)

    @property
    def count(self) -> int:
        return max(blob.count for blob in self.blobs)


class Reuse:
    """Made once, for a graph whose shapes are up to date. Later shapes only make pools grow."""

    def __init__(self, graph: Graph, kept: Collection[Blob]) -> None:
        self._graph = graph
        nodes = graph.nodes
        on_host = (node for node in nodes if isinstance(node.layer, HostLayer))
        readable = {*kept, *(blob for node in on_host for blob in (*node.bottoms, *node.tops))}
        # What these tops hold must outlast a pass, or is a layer's own.
        fixed = (n for n in nodes if not n.bottoms or n.layer.is_loss or any(n.loss_weights))
        apart = readable.union(*(node.tops for node in fixed))
        # Shapes can change after a host layer, and a pool that grows loses its contents.
        cuts = [index for index, node in enumerate(nodes) if isinstance(node.layer, HostLayer)]
        self._pooled = [
            life
            for life in _lives(graph)
            if apart.isdisjoint(life.blobs) and not any(life.first < c <= life.last for c in cuts)
        ]
        for lives in _share_out(self._pooled):
            Pool([blob.values for life in lives for blob in life.blobs])
        for node in nodes:
            node.layer.runs_backward = False
        for name, blob in graph.blobs.items():
            if blob not in readable:
                blob._refusal = (
                    f"{graph.source}: blob {name!r} cannot be used, as the net reuses its memory. "
                    f"Name it in reuse_memory(keep=[...])."
                )

    def check_start(self, start: int) -> None:
        for life in self._pooled:
            if life.first < start <= life.last:
                name = next(name for name, blob in self._graph.blobs.items() if blob in life.blobs)
                raise UsageError(
                    f"{self._graph.source}: a pass from layer {self._graph.nodes[start].name!r} "
                    f"needs blob {name!r}, whose memory the net reuses. Name it in "
                    "reuse_memory(keep=[...])."
                )


def _lives(graph: Graph) -> list[_Life]:
    """In the order of their first layers."""
    lives: dict[Storage, _Life] = {}
    for index, node in enumerate(graph.nodes):
        for blob in *node.bottoms, *node.tops:
            life = lives.setdefault(blob.values.storage, _Life(index))
            life.last = index
            life.blobs.add(blob)
    return list(lives.values())


def _share_out(lives: list[_Life]) -> list[list[_Life]]:
    """Each takes the free pool that is nearest to its size, and preferably large enough."""
    pools: list[list[_Life]] = []
    sizes: list[int] = []
    free: set[int] = set()
    freed_at: defaultdict[int, list[int]] = defaultdict(list)
    layer = 0
    for life in lives:
        while layer < life.first:
            free.update(freed_at.pop(layer, ()))
            layer += 1
        fits = [(sizes[n] < life.count, abs(sizes[n] - life.count), n) for n in free]
        if fits:
            free.remove(number := min(fits)[2])
        else:
            number = len(pools)
            pools.append([])
            sizes.append(0)
        pools[number].append(life)
        sizes[number] = max(sizes[number], life.count)
        freed_at[life.last].append(number)
    return pools
