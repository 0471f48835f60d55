"""The contract between a net and its layers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Sequence
from math import prod
from typing import ClassVar

from caffe_facade import rng
from caffe_facade.blob import Blob
from caffe_facade.blob.lists import BlobVec
from caffe_facade.data.sampler import Shard
from caffe_facade.engine.faults import FaultLog
from caffe_facade.errors import DefinitionError, ShapeError, WeightsError, located
from caffe_facade.formats.blobs import read_data_as
from caffe_facade.layer_types.device_rng import DeviceRng
from caffe_facade.layer_types.evidence import Evidence, Guess
from caffe_facade.layer_types.fillers import draw_values
from caffe_facade.ops.geometry import Shape
from caffe_facade.ops.protocol import Array, Device, Ops
from caffe_facade.proto.caffe_pb2 import TRAIN, FillerParameter, LayerParameter, SolverState

Blobs = Sequence[Blob]
LayerMark = SolverState.LayerMark  # What a layer carries between passes, in a solver state.
SumOverRanks = Callable[[Ops, Sequence[Array]], None]  # Records it, in place.


class Layer:
    """A layer holds no device and no raw array.

    `forward` and `backward` *record* ops. They run again only when a shape or a binding has
    changed, each time after `reshape`, so they must not depend on anything else that varies.
    """

    # The fewest and the most blobs, or None for any number.
    bottom_counts: ClassVar[tuple[int, int | None]] = (1, 1)
    top_counts: ClassVar[tuple[int, int | None]] = (1, 1)
    works_in_place: ClassVar[bool] = False
    is_loss: ClassVar[bool] = False
    can_set_grads: ClassVar[bool] = False  # Whether `backward` obeys `adds_to_grads`.
    # Whether `reshape` only sets shapes and what recording needs: it shares no memory and writes
    # no values. For shapes that it has seen, the net then calls it only before a recording.
    reshape_only_sizes: ClassVar[bool] = False
    # The rest of the package asks these traits, and never a layer's type.
    is_input: ClassVar[bool] = False  # Whether a script fills its tops.
    takes_arrays: ClassVar[bool] = False  # Whether `Net.set_input_arrays` feeds it.
    scores_detections: ClassVar[bool] = False  # Whether a test takes its top's average precision.
    runs_user_code: ClassVar[bool] = False
    is_elementwise: ClassVar[bool] = False  # Whether it treats all places in its blobs alike.
    only_moves_values: ClassVar[bool] = False  # Whether its tops hold its bottoms' very numbers.
    # The bottoms that only its host work reads, so that their shapes do not decide what it records.
    host_only_bottoms: ClassVar[tuple[int, ...]] = ()
    statistics: tuple[int, ...] = ()  # Which of its blobs are measured, and cannot be learned.
    # A layer of the first kind may overwrite the top of one of the second, as Dropout does ReLU's.
    keeps_signs: ClassVar[bool] = False  # Of every element through which it passes a gradient.
    backward_reads_only_signs: ClassVar[bool] = False
    # Whether its blobs are vectors, which forks save as (C,), (1, C) or (1, C, 1, 1).
    has_channel_vectors: ClassVar[bool] = False
    keeps_saved_shapes: ClassVar[bool] = False  # Whether they must be saved in the shapes loaded.
    # The numbers of blobs saved and needed that betray another fork's layer, and what to say then.
    fork_hints: ClassVar[tuple[tuple[int, int, str], ...]] = ()
    # The forks in which its type's name means another layer. `spec.fork` says which was chosen.
    forks: ClassVar[tuple[str, ...]] = ()
    # The fields of `formats.unsupported_fields` that it obeys, as in "transform_param.crop_h".
    obeys: ClassVar[frozenset[str]] = frozenset()

    @classmethod
    def guess_fork(cls, spec: LayerParameter, evidence: Evidence) -> Guess | None:
        """Which of `forks` the layer comes from, if the user has not said and the files tell."""
        return None

    @classmethod
    def independent_axes(cls, spec: LayerParameter, axes: range) -> Container[int]:
        """Those of its bottoms' `axes` along which ranks could each take a part.

        Its tops have them in the same places.
        """
        return axes if cls.is_elementwise else ()

    def __init__(self, spec: LayerParameter, faults: FaultLog) -> None:
        self.spec, self.faults = spec, faults
        self.blobs = BlobVec()
        # The net decides these after `setup`. A layer that never runs backward need keep nothing.
        self.runs_backward = False
        self.needs_param_grad: list[bool] = []
        self.adds_to_grads = True  # The net decides this for each backward pass that it records.
        self.streams: list[rng.Stream | DeviceRng] = []  # Those that its passes draw from.
        self._param_shapes: list[Shape] = []

    @property
    def type(self) -> str:
        """As the definition spells it, such as "Convolution"."""
        return self.spec.type

    @property
    def training(self) -> bool:
        """Whether the layer's phase is TRAIN."""
        return self.spec.phase == TRAIN

    @property
    def public(self) -> object:
        """What stands for it in `net.layers`."""
        return self

    def multiply_adds(self, bottoms: Blobs, tops: Blobs) -> int:
        """By its weights, in a forward pass."""
        return 0

    def setup(self, bottoms: Blobs, tops: Blobs) -> None:
        """Check the options and create the parameters. Called once."""

    def reshape(self, bottoms: Blobs, tops: Blobs) -> None:
        """Check the bottoms, and shape the tops to suit them."""

    def forward(self, ops: Ops, bottoms: Blobs, tops: Blobs) -> None:
        """Overwrite the tops' data."""

    def backward(
        self, ops: Ops, tops: Blobs, propagate_down: Sequence[bool], bottoms: Blobs
    ) -> None:
        """Overwrite the bottoms' diffs that `propagate_down` asks for. Add to the parameters'."""

    def forward_with(self, previous: "Layer", ops: Ops, bottoms: Blobs, tops: Blobs) -> bool:
        """Record the previous layer and this one together, if they can share some algebra.

        It is offered to a layer that works in place on the previous one's only top. `bottoms` are
        that layer's. Returns whether it has recorded them.
        """
        return False

    def backward_with(
        self,
        previous: "Layer",
        ops: Ops,
        tops: Blobs,
        propagate_down: Sequence[bool],
        bottoms: Blobs,
    ) -> bool:
        """As `forward_with`. `propagate_down` is this layer's own."""
        return False

    def param_grad(self, param: int) -> Array:
        """For an op that accumulates if `adds_to_grads`."""
        grads = self.blobs[param].grads
        return grads.modify() if self.adds_to_grads else grads.overwrite()

    def refuse_gradient(self, propagate_down: Sequence[bool], bottom: int, role: str) -> None:
        """Raise if the net wants a gradient for that bottom. `role` says what it holds."""
        if propagate_down[bottom]:
            raise DefinitionError(
                f"it has no gradient for its {role}, but {self.spec.bottom[bottom]!r} asks for "
                "one. Set propagate_down to false for that bottom."
            )

    def can_force_backward(self, bottom: int) -> bool:
        """Whether the net's `force_backward` applies to a bottom."""
        return True

    def forward_writes(self, param: int) -> bool:
        """Whether a parameter is a statistic, which ranks average as a value."""
        return False

    def rescales_param(self, param: int) -> bool:
        """Whether each forward pass rescales a learned parameter, for the update to start from."""
        return False

    def backward_writes(self, param: int) -> bool:
        """Whether a parameter gets a gradient. Clipping counts it, even if nothing is learned."""
        return any(self.needs_param_grad[param : param + 1])

    @property
    def needs_every_batch(self) -> bool:
        """Whether testing would give another result if ranks each ran some of the batches."""
        return False

    def restart_streams(self) -> None:
        """Follow a new random seed."""
        for stream in self.streams:
            stream.restart()

    def vary_by_rank(self, rank: int) -> None:
        """Draw other random numbers than the other ranks. Rank 0 draws as a lone process does."""
        for stream in self.streams:
            stream.vary_by_rank(rank)

    def share_batch_statistics(self, sum_over_ranks: SumOverRanks | None) -> None:
        """Take them over all ranks' batches from now on, or with None over its own again."""

    @property
    def has_state(self) -> bool:
        """Whether a pass depends on those before it, other than through the parameters."""
        return bool(self.streams)

    def save_state(self, saved_state: LayerMark) -> None:
        """Note all that `load_state` needs for the next pass to be the one that would come now."""
        save_streams(self.streams, saved_state)

    def load_state(self, saved_state: LayerMark) -> None:
        """It may come from a run with other options, or other data."""
        load_streams(self.streams, saved_state)

    def copy_state(self, saved_state: LayerMark) -> None:
        """As `load_state`, in a copy of a net, which has yet to take the original's shapes."""
        self.load_state(saved_state)

    def add_param(self, shape: Shape, filler: FillerParameter) -> None:
        """Create a parameter, from the values in the definition if it has any."""
        blob, index = Blob(shape), len(self.blobs)
        if index < len(self.spec.blobs):
            with located(f"blob {index}"):
                blob.data[...] = read_data_as(self.spec.blobs[index], shape)
        else:
            blob.data[...] = draw_values(filler, shape, rng.Stream().next())
        self.blobs.append(blob)
        self._param_shapes.append(shape)

    def check_params(self) -> None:
        """Kernels trust sizes, and Python may have reshaped a parameter."""
        shapes = [blob.shape for blob in self.blobs]
        if list(map(prod, shapes)) != list(map(prod, self._param_shapes)):
            raise WeightsError(f"its parameters are {shapes}, but it needs {self._param_shapes}.")


class HostLayer(Layer):
    """A layer with work for the host in every forward pass, which ends a segment before it."""

    has_host_backward: ClassVar[bool] = False  # Whether to call `run_backward_on_host`.

    def run_on_host(self, device: Device, bottoms: Blobs, tops: Blobs) -> None:
        """Runs once the bottoms are ready, and before this layer's `reshape` and recorded ops."""

    def run_backward_on_host(
        self, tops: Blobs, propagate_down: Sequence[bool], bottoms: Blobs
    ) -> None:
        """Runs after this layer's recorded `backward`, and before that of any earlier layer."""


class Source(HostLayer, ABC):
    """A layer whose tops the host makes afresh before each forward pass."""

    bottom_counts = (0, 0)
    # The `Shard.key` that keeps the order in which this layer, if seeded, reads alone.
    order_key = 0

    @property
    def has_state(self) -> bool:
        return True

    def run_on_host(self, device: Device, bottoms: Blobs, tops: Blobs) -> None:
        self.produce(device, tops)

    def produce(self, device: Device, tops: Blobs) -> None:
        """Write the next batch to the tops, reshaping them if need be."""

    def stage(self, device: Device, tops: Blobs) -> None:
        """Start to upload the batch after that, if it is ready. The GPU is at work meanwhile."""

    @abstractmethod
    def shard(self, shard: Shard) -> None:
        """Start again from the beginning of the data, and read only one rank's part of it."""


def save_streams(streams: Sequence[rng.Stream | DeviceRng], saved_state: LayerMark) -> None:
    for stream in streams:
        name = stream.name.to_bytes((stream.name.bit_length() + 7) // 8)
        saved_state.stream.add(name=name, draws=stream.draws)


def load_streams(streams: Sequence[rng.Stream | DeviceRng], saved_state: LayerMark) -> None:
    if len(streams) == len(saved_state.stream):  # Or the layer's options have changed since.
        for stream, saved in zip(streams, saved_state.stream, strict=True):
            stream.rename(int.from_bytes(saved.name), saved.draws)


def shape_top(bottom: Blob, top: Blob, shape: Shape) -> None:
    """For a layer that may work in place, but only where its top keeps the bottom's shape."""
    if top is bottom and shape != bottom.shape:
        raise ShapeError(
            f"it cannot work in place, as it turns shape {bottom.shape} into {shape}. "
            "Rename its top."
        )
    top.reshape(*shape)


def canonical_axis(axis: int, shape: Shape) -> int:
    """Negative axes count from the end."""
    if not -len(shape) <= axis < len(shape):
        raise ShapeError(f"axis {axis} does not exist in a bottom of shape {shape}.")
    return axis % len(shape)


def around_axis(axis: int, shape: Shape) -> tuple[int, int, int]:
    """The number of elements before an axis, along it, and after it."""
    axis = canonical_axis(axis, shape)
    return prod(shape[:axis]), shape[axis], prod(shape[axis + 1 :])


def require_range(name: str, values: Sequence[int], least: int) -> None:
    # The schema's uint32 admits values that no kernel's int can hold.
    if not all(least <= value < 2**31 for value in values):
        found = ", ".join(map(str, values))
        raise DefinitionError(f"{name} is {found}, but must be at least {least} (and below 2^31).")
