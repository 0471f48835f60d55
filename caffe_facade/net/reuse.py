"""Which blobs must stay readable after a pass, once `reuse_memory` has let the others go."""

from collections.abc import Collection, Sequence

from caffe_facade.blob import Blob
from caffe_facade.blob.storage import Storage
from caffe_facade.engine.recorder import Op
from caffe_facade.errors import UsageError
from caffe_facade.layer_types.base import HostLayer
from caffe_facade.net.graph import Graph

_REMEDY = "Name it in reuse_memory(keep=[...])."


class Reuse:
    def __init__(self, graph: Graph, kept: Collection[Blob], for_training: bool) -> None:
        self._graph, self.for_training = graph, for_training
        nodes = graph.nodes
        on_host = (node for node in nodes if isinstance(node.layer, HostLayer))
        losses = (node for node in nodes if node.layer.is_loss or any(node.loss_weights))
        readable = {*kept, *(blob for node in on_host for blob in (*node.bottoms, *node.tops))}
        readable.update(top for node in losses for top in node.tops)
        # What the tops of these layers hold must outlast a pass.
        self._lasting = readable.union(*(node.tops for node in nodes if not node.bottoms))
        self._spans: dict[Blob, range] = {}  # From the first layer that uses a blob to the last.
        for index, node in enumerate(nodes):
            for blob in *node.bottoms, *node.tops:
                first = self._spans[blob].start if blob in self._spans else index
                self._spans[blob] = range(first, index + 1)
            node.layer.runs_backward &= for_training
        for name, blob in graph.blobs.items():
            if blob not in readable:
                blob.values.refusal = blob.grads.refusal = (
                    f"{graph.source}: blob {name!r} cannot be used, as the net reuses its memory. "
                    + _REMEDY
                )

    def observed(self, finished: range, pending: range, ops: Sequence[Op]) -> set[Storage]:
        """Of the storages that a segment's ops use, those that something may read after it.

        The segment does the last of the work of the `finished` layers, and some of the `pending`.
        """
        nodes = self._graph.nodes
        labels = {nodes[index].label for index in pending}
        observed = {use.array.storage for op in ops if labels & {*op.layers} for use in op.uses}
        for node in nodes[finished.start : finished.stop]:
            if isinstance(node.layer, HostLayer):  # Its backward pass follows the segment.
                observed.update(saved.storage for saved in node.saved.values())
            for blob in *node.bottoms, *node.tops, *node.layer.blobs:
                span = self._spans.get(blob)
                is_inner = span and span[0] in finished and span[-1] in finished
                if blob in self._lasting or not is_inner:
                    observed |= {blob.values.storage, blob.grads.storage}
        return observed

    def check_forward_from(self, start: int) -> None:
        self._check_cut(start, start, "values")

    def check_backward_from(self, start: int) -> None:
        self._check_cut(start + 1, start, "grads")

    def _check_cut(self, cut: int, start: int, side: str) -> None:
        """A pass that starts between two layers needs the blobs that cross there."""
        graph = self._graph
        if not 0 < cut < len(graph.nodes):
            return
        lasting = {getattr(blob, side).storage for blob in self._lasting}
        for name, blob in graph.blobs.items():
            span = self._spans[blob]
            if span.start < cut < span.stop and getattr(blob, side).storage not in lasting:
                raise UsageError(
                    f"{graph.source}: a pass from layer {graph.nodes[start].name!r} needs blob "
                    f"{name!r}, whose memory the net reuses. {_REMEDY}"
                )
