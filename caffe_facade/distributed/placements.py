"""Blobs that are spread over ranks, and layers that run on them. All ranks make the same calls."""

import operator
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, SupportsInt

import numpy as np
from google.protobuf import text_format
from numpy.typing import ArrayLike

from caffe_facade.backends.geometry import Shape
from caffe_facade.backends.protocol import HostArray
from caffe_facade.blob import Blob
from caffe_facade.blob.tensor import Tensor
from caffe_facade.distributed.communicator import Communicator
from caffe_facade.distributed.datasets import scatter_from
from caffe_facade.distributed.means import Mean
from caffe_facade.errors import DefinitionError, ShapeError, UsageError
from caffe_facade.formats.syntax import for_python_parser
from caffe_facade.layer_types.activations import Dropout
from caffe_facade.layer_types.base import Layer
from caffe_facade.layer_types.python import Python
from caffe_facade.net.net import Net
from caffe_facade.net.plan import Engines
from caffe_facade.proto.caffe_pb2 import TEST, TRAIN, LayerParameter, NetParameter, PoolingParameter


@dataclass(frozen=True)
class Shard:
    """Each rank holds a stretch of `axis`, as `numpy.array_split` cuts it."""

    axis: int

    def __post_init__(self) -> None:
        if not hasattr(self.axis, "__index__"):
            raise UsageError(f"A shard's axis is a whole number, not {self.axis!r}.")


@dataclass(frozen=True)
class Replicate:
    """Each rank holds the whole blob."""


Placement = Shard | Replicate

_ELEMENTWISE = (
    "AbsVal", "BNLL", "Clip", "Dropout", "ELU", "Eltwise", "Exp", "Log", "Power", "ReLU",
    "Sigmoid", "Split", "Swish", "TanH", "Threshold",
)  # fmt: skip

# Which of its bottoms' `axes` a layer treats independently. Its tops have them in the same places.
_INDEPENDENT_AXES: dict[str, Callable[[LayerParameter, range], Container[int]]] = {
    **dict.fromkeys(_ELEMENTWISE, lambda spec, axes: axes),
    "PReLU": lambda spec, axes: axes if spec.prelu_param.channel_shared else {*axes} - {1},
    "Softmax": lambda spec, axes: {*axes} - {spec.softmax_param.axis % len(axes)},
    "Convolution": lambda spec, axes: axes[: spec.convolution_param.axis],
    "Deconvolution": lambda spec, axes: axes[: spec.convolution_param.axis],
    "InnerProduct": lambda spec, axes: axes[: spec.inner_product_param.axis],
    "Pooling": lambda spec, axes: axes[:1],
    "Triu": lambda spec, axes: axes[:-2],
}


class PlacedBlob:
    """A blob of zeros with the whole `shape`, of which `local` is this rank's part.

    Data and diff are placed alike, so a replicated diff is the whole gradient on every rank.
    """

    def __init__(
        self, shape: Iterable[SupportsInt], comm: Communicator, placement: Placement
    ) -> None:
        self.comm, self.local = comm, Blob((0,))
        self.shape = _whole_shape(shape)
        self.placement = _canonical(placement, self.shape)
        self.reshape(*self.shape)

    def __repr__(self) -> str:
        return f"PlacedBlob({self.shape}, {self.placement})"

    def reshape(self, *sizes: SupportsInt) -> None:
        """Change the sizes of the whole blob. The values are then undefined."""
        shape = _whole_shape(sizes)
        _require_agreement(self.comm, "blob", (shape, self.placement))
        if len(shape) != len(self.shape):
            raise ShapeError(f"{self} keeps its number of axes, and cannot become {shape}.")
        self.shape = shape
        self.local.reshape(*self._local_shape)

    @property
    def _local_shape(self) -> Shape:
        if isinstance(self.placement, Replicate):
            return self.shape
        length, extra = divmod(self.shape[self.placement.axis], self.comm.size)
        return _resized(self.shape, self.placement.axis, length + (self.comm.rank < extra))

    def _tensor(self, diff: bool) -> Tensor:
        if self.local.shape != self._local_shape:
            raise ShapeError(
                f"Rank {self.comm.rank}'s part of {self} is {self._local_shape}, but it was "
                f"reshaped to {self.local.shape}. Reshape the placed blob, and not its part."
            )
        return self.local.grads if diff else self.local.values


def distribute(
    array: ArrayLike | Blob | None, comm: Communicator, placement: Placement, root: int = 0
) -> PlacedBlob:
    """A new blob with the root's array as its data."""

    def cut() -> list[tuple[Shape, HostArray]]:
        if array is None:
            raise UsageError("it needs an array or a blob, not None.")
        whole = np.asarray(array.data if isinstance(array, Blob) else array, np.float32)
        parts = _parts(whole, _canonical(placement, whole.shape), comm.size)
        return [(whole.shape, part) for part in parts]

    shape, part = scatter_from(comm, root, cut)
    blob = PlacedBlob(shape, comm, placement)
    blob.local.copy_from(part)
    return blob


def redistribute(blob: PlacedBlob, placement: Placement) -> PlacedBlob:
    """A copy of the blob's data and diff, placed in another way."""
    _require_placed([blob])
    copy = PlacedBlob(blob.shape, blob.comm, placement)
    for diff in False, True:
        _move(blob, copy, diff)
    return copy


class PlacedLayer:
    """A layer on placed bottoms, defined by a `LayerParameter` or the text of one.

    Its `tops` have its `placement`. `blobs` are its parameters, which start as rank 0's.
    """

    def __init__(
        self, definition: LayerParameter | str, *bottoms: PlacedBlob, phase: int = TRAIN
    ) -> None:
        spec = _parsed(definition)
        _require_placed(bottoms)
        self.bottoms, self._comm = bottoms, bottoms[0].comm
        _require_agreement(self._comm, "layer", (spec.type, phase))
        self.placement = _placement_for(spec, bottoms)
        self._inputs = [PlacedBlob(bottom.shape, self._comm, self.placement) for bottom in bottoms]
        self._net = _lone_layer(spec, [blob.local.shape for blob in self._inputs], phase)
        self._node, self._has_run = self._net._graph.nodes[1], False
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
        self._sum = Mean([blob.grads for blob in self.blobs], self._comm._transport, ranks=1)

    def forward(self) -> None:
        """Overwrite the tops' data. This follows the bottoms' shapes."""
        if self._is_sharded and len(shapes := {bottom.shape for bottom in self.bottoms}) > 1:
            raise ShapeError(f"The bottoms of {self._node.name!r} differ: {sorted(shapes)}.")
        for bottom, own in zip(self.bottoms, self._inputs, strict=True):
            if own.shape != bottom.shape:
                own.reshape(*bottom.shape)
            if bottom.placement == self.placement:
                own.local.values.share(bottom._tensor(diff=False))
                own.local.grads.share(bottom._tensor(diff=True))
            else:
                _move(bottom, own, diff=False)
        self._net._passes.forward()
        self._net._graph.faults.check()
        for top, shape in zip(self.tops, self._top_shapes(), strict=True):
            top.shape = shape
        if self._copies_rank_0:
            self._comm.broadcast(self._node.tops)
        self._has_run = True

    def backward(self) -> None:
        """Overwrite the bottoms' diffs, and add the whole gradient to the parameters' diffs."""
        if not self._has_run or [b.shape for b in self.bottoms] != [b.shape for b in self._inputs]:
            raise UsageError(f"{self._node.name!r} has not run forward on bottoms of these shapes.")
        if self._is_sharded and self._comm.rank:
            self.clear_param_diffs()  # What earlier passes left must enter the sum only once.
        self._net._passes.backward()
        if self._is_sharded:
            self._sum.finish(self._net._engines.placement.device)
        elif self._copies_rank_0:
            self._comm.broadcast([*self._node.bottoms, *self.blobs], diff=True)
        for bottom, own, wanted in zip(self.bottoms, self._inputs, self._node.wanted, strict=True):
            if wanted and bottom.placement != self.placement:
                _move(own, bottom, diff=True)

    def clear_param_diffs(self) -> None:
        """Zero the parameters' diffs, to which `backward` adds."""
        self._net.clear_param_diffs()

    def _top_shapes(self) -> list[Shape]:
        shapes = [top.shape for top in self._node.tops]
        if isinstance(self.placement, Replicate):
            return shapes
        axis = self.placement.axis
        return [_resized(shape, axis, self.bottoms[0].shape[axis]) for shape in shapes]


def _placement_for(spec: LayerParameter, bottoms: Sequence[PlacedBlob]) -> Placement:
    """The first of the bottoms' shards that the layer can keep."""
    if spec.type in _INDEPENDENT_AXES and len({bottom.shape for bottom in bottoms}) == 1:
        rule, axes = _INDEPENDENT_AXES[spec.type], range(len(bottoms[0].shape))
        for bottom in bottoms:
            if isinstance(bottom.placement, Shard) and bottom.placement.axis in rule(spec, axes):
                return bottom.placement
    return Replicate()


def _may_be_random(layer: Layer) -> bool:
    spec = layer.spec
    samples = PoolingParameter.STOCHASTIC in (spec.pooling_param.pool, spec.spp_param.pool)
    drops = isinstance(layer, Dropout) and layer.drops
    return isinstance(layer, Python) or drops or (layer.training and samples)


def _move(source: PlacedBlob, target: PlacedBlob, diff: bool) -> None:
    comm, old, new = source.comm, source.placement, target.placement
    own = source._tensor(diff).peek()
    if old == new:
        values = own
    elif isinstance(old, Replicate):
        values = _parts(own, new, comm.size)[comm.rank]
    elif isinstance(new, Replicate):
        values = np.concatenate(comm.allgather_obj(own), old.axis)
    else:  # Each rank deals out its part in turn, so that none holds the whole.
        parts = _parts(own, new, comm.size)
        values = np.concatenate([comm.scatter_obj(parts, r) for r in range(comm.size)], old.axis)
    target._tensor(diff).storage.write_host(values.shape, values)


def _parts(array: HostArray, placement: Placement, ranks: int) -> list[HostArray]:
    if isinstance(placement, Replicate):
        return [array] * ranks
    return np.array_split(array, ranks, placement.axis)


def _whole_shape(sizes: Iterable[SupportsInt]) -> Shape:
    """Checked as a blob's is. That takes no memory, which a blob gets at its first use."""
    return Blob(sizes).shape


def _resized(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def _canonical(placement: object, shape: Shape) -> Placement:
    if isinstance(placement, Replicate):
        return placement
    if not isinstance(placement, Shard):
        raise UsageError(f"A placement is Shard(axis) or Replicate(), not {placement!r}.")
    if not -len(shape) <= placement.axis < len(shape):
        raise ShapeError(f"A blob of shape {shape} has no axis {placement.axis} to shard.")
    return Shard(operator.index(placement.axis) % len(shape))


def _require_agreement(comm: Communicator, what: str, own: object) -> None:
    first, *others = comm.allgather_obj(own)
    for rank, theirs in enumerate(others, 1):
        if theirs != first:
            raise UsageError(f"Rank {rank} asks for the {what} {theirs}, but rank 0 for {first}.")


def _require_placed(blobs: Sequence[Any]) -> None:
    if not blobs or not all(isinstance(blob, PlacedBlob) for blob in blobs):
        found = ", ".join(type(blob).__name__ for blob in blobs) or "none"
        raise UsageError(f"This takes placed blobs, as from distribute(), but was given {found}.")
    if any(blob.comm is not blobs[0].comm for blob in blobs):
        raise UsageError("A layer's bottoms must all have the same communicator.")
    if len(set(blobs)) < len(blobs):
        raise UsageError("A layer takes a blob once. Give each use its own top of a Split layer.")


def _parsed(definition: LayerParameter | str) -> LayerParameter:
    if isinstance(definition, LayerParameter):
        return definition
    if not isinstance(definition, str):
        raise UsageError(f"A layer is a LayerParameter or text, not {type(definition).__name__}.")
    try:
        return text_format.Parse(for_python_parser(definition), LayerParameter())
    except text_format.ParseError as error:
        raise DefinitionError(f"A placed layer's definition: {error}") from None


def _lone_layer(spec: LayerParameter, shapes: Sequence[Shape], phase: Any) -> Net:
    """A net of an Input and this layer, never in place."""
    if phase not in (TRAIN, TEST):
        raise UsageError(f"The phase is the constant TRAIN or TEST, not {phase!r}.")
    definition = NetParameter(force_backward=True)
    definition.state.phase = phase
    source = definition.layer.add(name="bottoms", type="Input")
    for number, shape in enumerate(shapes):
        source.top.append(f"bottom{number}")
        source.input_param.shape.add(dim=shape)
    definition.layer.append(spec)
    layer = definition.layer[1]
    layer.name, layer.bottom[:] = spec.name or spec.type, source.top
    layer.top[:] = [f"top{number}" for number in range(len(spec.top) or 1)]
    del layer.include[:], layer.exclude[:]
    return Net._from_definition(definition, "A placed layer", Engines())
