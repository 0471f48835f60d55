"""Layers that run on blobs which are spread over ranks. All ranks make the same calls."""

from collections.abc import Sequence
from typing import Any

from caffe_facade.distributed.comm.communicator import group_of
from caffe_facade.distributed.comm.transports import Mean
from caffe_facade.distributed.placed.blobs import (
    PlacedBlob,
    Placement,
    Replicate,
    Shard,
    local_tensor,
    move_values,
    require_agreement,
    require_placed,
    resized,
)
from caffe_facade.errors import ShapeError, UsageError
from caffe_facade.formats.definitions import input_layer
from caffe_facade.formats.prototxt import parse_text
from caffe_facade.layer_types.base import Layer
from caffe_facade.layer_types.registry import layer_class
from caffe_facade.net.net import Net, executor_of, net_from
from caffe_facade.ops.geometry import Shape
from caffe_facade.proto.caffe_pb2 import TEST, TRAIN, LayerParameter, NetParameter


class PlacedLayer:
    """A layer on placed bottoms, defined by a `LayerParameter` or the text of one.

    Its `tops` have its `placement`. `blobs` are its parameters, which start as rank 0's.
    """

    def __init__(
        self, definition: LayerParameter | str, *bottoms: PlacedBlob, phase: int = TRAIN
    ) -> None:
        spec = _parsed(definition)
        require_placed(bottoms)
        self.bottoms, self._comm = bottoms, bottoms[0].comm
        require_agreement(self._comm, "layer", (spec.type, phase))
        self.placement = _placement_for(spec, bottoms)
        self._inputs = [PlacedBlob(bottom.shape, self._comm, self.placement) for bottom in bottoms]
        self._net = _lone_layer(spec, [blob.local.shape for blob in self._inputs], phase)
        self._executor = executor_of(self._net)
        self._node, self._has_run = self._executor.graph.nodes[1], False
        for blob, local in zip(self._inputs, self._node.bottoms, strict=True):
            blob.local = local
        self.tops = [PlacedBlob(shape, self._comm, self.placement) for shape in self._top_shapes()]
        for blob, local in zip(self.tops, self._node.tops, strict=True):
            blob.local = local
        self.blobs = self._node.layer.blobs
        self._comm.broadcast(self.blobs)
        self._is_sharded = isinstance(self.placement, Shard)
        self._copies_rank_0 = not self._is_sharded and _may_be_random(self._node.layer)
        if self._is_sharded:
            self._node.layer.vary_by_rank(self._comm.rank)
        # A mean that divides by 1.
        self._sum = Mean(
            [blob.grads for blob in self.blobs], group_of(self._comm).transport, ranks=1
        )

    def forward(self) -> None:
        """Overwrite the tops' data. This follows the bottoms' shapes."""
        if self._is_sharded and len(shapes := {bottom.shape for bottom in self.bottoms}) > 1:
            raise ShapeError(f"The bottoms of {self._node.name!r} differ: {sorted(shapes)}.")
        for bottom, own in zip(self.bottoms, self._inputs, strict=True):
            if own.shape != bottom.shape:
                own.reshape(*bottom.shape)
            if bottom.placement == self.placement:
                own.local.values.share(local_tensor(bottom, diff=False))
                own.local.grads.share(local_tensor(bottom, diff=True))
            else:
                move_values(bottom, own, diff=False)
        self._executor.forward()
        self._executor.graph.faults.check()
        for top, shape in zip(self.tops, self._top_shapes(), strict=True):
            top.shape = shape
        if self._copies_rank_0:
            group_of(self._comm).broadcast(top.values for top in self._node.tops)
        self._has_run = True

    def backward(self) -> None:
        """Overwrite the bottoms' diffs, and add the whole gradient to the parameters' diffs."""
        if not self._has_run or [b.shape for b in self.bottoms] != [b.shape for b in self._inputs]:
            raise UsageError(f"{self._node.name!r} has not run forward on bottoms of these shapes.")
        if self._is_sharded and self._comm.rank:
            self.clear_param_diffs()  # What earlier passes left must enter the sum only once.
        self._executor.backward()
        if self._is_sharded:
            self._sum.finish(self._executor.device)
        elif self._copies_rank_0:
            group_of(self._comm).broadcast(b.grads for b in (*self._node.bottoms, *self.blobs))
        for bottom, own, wanted in zip(
            self.bottoms, self._inputs, self._node.propagate_down, strict=True
        ):
            if wanted and bottom.placement != self.placement:
                move_values(own, bottom, diff=True)

    def clear_param_diffs(self) -> None:
        """Zero the parameters' diffs, to which `backward` adds."""
        self._net.clear_param_diffs()

    def _top_shapes(self) -> list[Shape]:
        shapes = [top.shape for top in self._node.tops]
        if isinstance(self.placement, Replicate):
            return shapes
        axis = self.placement.axis
        return [resized(shape, axis, self.bottoms[0].shape[axis]) for shape in shapes]


def _placement_for(spec: LayerParameter, bottoms: Sequence[PlacedBlob]) -> Placement:
    """The first of the bottoms' shards that the layer can keep."""
    if (kind := layer_class(spec.type)) and len({bottom.shape for bottom in bottoms}) == 1:
        rule, axes = kind.independent_axes, range(len(bottoms[0].shape))
        for bottom in bottoms:
            if isinstance(bottom.placement, Shard) and bottom.placement.axis in rule(spec, axes):
                return bottom.placement
    return Replicate()


def _may_be_random(layer: Layer) -> bool:
    return layer.runs_user_code or bool(layer.streams)


def _parsed(definition: LayerParameter | str) -> LayerParameter:
    if isinstance(definition, LayerParameter):
        return definition
    if not isinstance(definition, str):
        raise UsageError(f"A layer is a LayerParameter or text, not {type(definition).__name__}.")
    return parse_text(definition, LayerParameter, "A placed layer's definition")


def _lone_layer(spec: LayerParameter, shapes: Sequence[Shape], phase: Any) -> Net:
    """A net of an Input and this layer, never in place."""
    if phase not in (TRAIN, TEST):
        raise UsageError(f"The phase is the constant TRAIN or TEST, not {phase!r}.")
    definition = NetParameter(force_backward=True)
    definition.state.phase = phase
    source = input_layer("bottoms", [f"bottom{number}" for number in range(len(shapes))], shapes)
    definition.layer.extend([source, spec])
    layer = definition.layer[1]
    layer.name, layer.bottom[:] = spec.name or spec.type, source.top
    layer.top[:] = [f"top{number}" for number in range(len(spec.top) or 1)]
    del layer.include[:], layer.exclude[:]
    return net_from(definition, "A placed layer")
