"""Blobs that are spread over ranks. All ranks make the same calls."""

import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, SupportsInt

import numpy as np
from numpy.typing import ArrayLike

from caffe_facade.blob import Blob
from caffe_facade.blob.tensor import Tensor
from caffe_facade.distributed.comm.communicator import Communicator
from caffe_facade.distributed.placed.datasets import scatter_from
from caffe_facade.errors import ShapeError, UsageError
from caffe_facade.ops.geometry import Shape
from caffe_facade.ops.protocol import HostArray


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
        require_agreement(self.comm, "blob", (shape, self.placement))
        if len(shape) != len(self.shape):
            raise ShapeError(f"{self} keeps its number of axes, and cannot become {shape}.")
        self.shape = shape
        self.local.reshape(*_local_shape(self))


def local_tensor(blob: PlacedBlob, diff: bool) -> Tensor:
    """The data or the diff of this rank's part."""
    needed = _local_shape(blob)
    if blob.local.shape != needed:
        raise ShapeError(
            f"Rank {blob.comm.rank}'s part of {blob} is {needed}, but it was "
            f"reshaped to {blob.local.shape}. Reshape the placed blob, and not its part."
        )
    return blob.local.grads if diff else blob.local.values


def _local_shape(blob: PlacedBlob) -> Shape:
    if isinstance(blob.placement, Replicate):
        return blob.shape
    length, extra = divmod(blob.shape[blob.placement.axis], blob.comm.size)
    return resized(blob.shape, blob.placement.axis, length + (blob.comm.rank < extra))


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
    require_placed([blob])
    copy = PlacedBlob(blob.shape, blob.comm, placement)
    for diff in False, True:
        move_values(blob, copy, diff)
    return copy


def move_values(source: PlacedBlob, target: PlacedBlob, diff: bool) -> None:
    comm, old, new = source.comm, source.placement, target.placement
    own = local_tensor(source, diff).peek()
    if old == new:
        values = own
    elif isinstance(old, Replicate):
        values = _parts(own, new, comm.size)[comm.rank]
    elif isinstance(new, Replicate):
        values = np.concatenate(comm.allgather_obj(own), old.axis)
    else:  # Each rank deals out its part in turn, so that none holds the whole.
        parts = _parts(own, new, comm.size)
        values = np.concatenate([comm.scatter_obj(parts, r) for r in range(comm.size)], old.axis)
    local_tensor(target, diff).storage.write_host(values.shape, values)


def _parts(array: HostArray, placement: Placement, ranks: int) -> list[HostArray]:
    if isinstance(placement, Replicate):
        return [array] * ranks
    return np.array_split(array, ranks, placement.axis)


def _whole_shape(sizes: Iterable[SupportsInt]) -> Shape:
    """Checked as a blob's is. That takes no memory, which a blob gets at its first use."""
    return Blob(sizes).shape


def resized(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def _canonical(placement: object, shape: Shape) -> Placement:
    if isinstance(placement, Replicate):
        return placement
    if not isinstance(placement, Shard):
        raise UsageError(f"A placement is Shard(axis) or Replicate(), not {placement!r}.")
    if not -len(shape) <= placement.axis < len(shape):
        raise ShapeError(f"A blob of shape {shape} has no axis {placement.axis} to shard.")
    return Shard(operator.index(placement.axis) % len(shape))


def require_agreement(comm: Communicator, what: str, own: object) -> None:
    first, *others = comm.allgather_obj(own)
    for rank, theirs in enumerate(others, 1):
        if theirs != first:
            raise UsageError(f"Rank {rank} asks for the {what} {theirs}, but rank 0 for {first}.")


def require_placed(blobs: Sequence[Any]) -> None:
    if not blobs or not all(isinstance(blob, PlacedBlob) for blob in blobs):
        found = ", ".join(type(blob).__name__ for blob in blobs) or "none"
        raise UsageError(f"This takes placed blobs, as from distribute(), but was given {found}.")
    if any(blob.comm is not blobs[0].comm for blob in blobs):
        raise UsageError("A layer's bottoms must all have the same communicator.")
    if len(set(blobs)) < len(blobs):
        raise UsageError("A layer takes a blob once. Give each use its own top of a Split layer.")
