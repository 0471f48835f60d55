"""What a net is rebuilt from, when it is pickled or deep-copied."""

from dataclasses import dataclass

from caffe_facade.blob import Blob
from caffe_facade.errors import WeightsError
from caffe_facade.layer_types.base import LayerMark
from caffe_facade.net.executor import Executor
from caffe_facade.ops.geometry import Shape
from caffe_facade.runtime import parse_device


@dataclass
class NetContents:
    """All that a net has come to hold since it was built from its definition."""

    blobs: dict[str, Blob]  # Those that a script may read.
    params: list[list[Blob]]  # This and the next two have an item for each layer.
    layer_states: list[bytes | None]
    saved_shapes: list[dict[int, Shape]]
    ties: list[tuple[int, int]]  # For each parameter, the first with its data and with its diff.
    reuses_memory: bool
    device: str | None

    @classmethod
    def of(cls, net: Executor) -> "NetContents":
        net.follow_seed()
        graph, states = net.graph, list[bytes | None]()
        for layer in (node.layer for node in graph.nodes):
            if layer.has_state:
                layer.save_state(state := LayerMark())
            states.append(state.SerializeToString() if layer.has_state else None)
        params = [list(node.layer.blobs) for node in graph.nodes]
        first: dict[object, int] = {}
        ties = [
            (first.setdefault(blob.values.storage, n), first.setdefault(blob.grads.storage, n))
            for n, blob in enumerate(blob for blobs in params for blob in blobs)
        ]
        own = net.context.choice.own
        return cls(
            {name: blob for name, blob in graph.blobs.items() if not blob.values.refusal},
            params,
            states,
            [node.saved_shapes for node in graph.nodes],
            ties,
            bool(net.reuse and not net.reuse.for_training),
            str(own) if own else None,
        )

    def restore(self, net: Executor) -> None:
        """`net` has just been built from the same definition."""
        graph = net.graph
        if self.device:
            net.context.move(parse_device(self.device))
        layers = zip(graph.nodes, self.params, self.layer_states, self.saved_shapes, strict=True)
        for node, params, state, shapes in layers:
            node.saved_shapes = shapes
            if len(params) != len(node.layer.blobs):
                raise WeightsError(
                    f"{graph.source}: layer {node.name!r} had {len(params)} blobs, but sets up "
                    f"{len(node.layer.blobs)} in the copy."
                )
            for own, given in zip(node.layer.blobs, params, strict=True):
                _adopt(own, given)
            if state is not None:
                node.layer.copy_state(LayerMark.FromString(state))
        params = [blob for node in graph.nodes for blob in node.layer.blobs]
        for blob, (values, grads) in zip(params, self.ties, strict=True):
            blob.values.share(params[values].values)
            blob.grads.share(params[grads].grads)
        for name, given in self.blobs.items():
            _adopt(graph.blobs[name], given)
        if self.reuses_memory:
            net.reuse_memory([graph.blobs[name] for name in self.blobs])
        net.is_fresh_copy = True


def _adopt(own: Blob, given: Blob) -> None:
    """Take a blob's values, and have it stand for ours, as whatever came with the net expects."""
    for ours, theirs in (own.values, given.values), (own.grads, given.grads):
        ours.reshape(theirs.shape)
        if not theirs.storage.is_blank:
            ours.host()[...] = theirs.peek()
    given.values, given.grads = own.values, own.grads
