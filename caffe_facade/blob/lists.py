"""The containers in which pycaffe hands out blobs."""

from collections import OrderedDict
from collections.abc import Iterator
from typing import Any, SupportsIndex, SupportsInt, TypeVar

from caffe_facade.blob.blob import Blob
from caffe_facade.errors import ShapeError, UsageError

Item = TypeVar("Item")


class BlobVec(list[Blob]):
    """A layer's parameters."""

    _in_net = False

    def __setitem__(self, place: SupportsIndex | slice, given: Any) -> None:
        """In a net, the blob in that place stays, and shares the given one's data and diff."""
        if not self._in_net:
            super().__setitem__(place, given)
            return
        ours, theirs = (
            (self[place], list(given)) if isinstance(place, slice) else ([self[place]], [given])
        )
        if len(ours) != len(theirs):
            raise UsageError(f"{len(ours)} parameters cannot be replaced by {len(theirs)}.")
        for blob, other in zip(ours, theirs, strict=True):
            _require_replacement(blob, other)
        for blob, other in zip(ours, theirs, strict=True):
            blob.grads.is_assigned |= blob.grads.storage is not other.grads.storage
            blob.values.share(other.values)
            blob.grads.share(other.grads)

    def __reduce__(self) -> tuple[Any, ...]:
        return BlobVec, (list(self),)  # A copy is in no net.

    def add_blob(self, *shape: SupportsInt) -> None:
        """Append a blob of zeros."""
        self.append(Blob(shape))


def hold_in_net(blobs: BlobVec) -> None:
    """Plans and solvers are about to refer to these very blobs, so they must not be replaced."""
    blobs._in_net = True  # noqa: SLF001


def _require_replacement(blob: Blob, other: object) -> None:
    if not isinstance(other, Blob):
        raise UsageError(
            f"A parameter is a Blob, not {type(other).__name__}. Assign values to its data[...]."
        )
    if other.count != blob.count:
        raise ShapeError(f"A parameter of shape {blob.shape} cannot share a blob of {other.shape}.")


class ByName(OrderedDict[str, Item]):
    """An ordered dictionary that also answers Python 2's methods."""

    def iteritems(self) -> Iterator[tuple[str, Item]]:
        """An iterator over `items()`."""
        return iter(self.items())

    def iterkeys(self) -> Iterator[str]:
        """An iterator over the names."""
        return iter(self)

    def itervalues(self) -> Iterator[Item]:
        """An iterator over `values()`."""
        return iter(self.values())

    def has_key(self, name: str) -> bool:
        """The same as `name in self`."""
        return name in self
