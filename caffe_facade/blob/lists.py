"""The containers in which pycaffe hands out blobs."""

from collections import OrderedDict
from collections.abc import Iterator
from typing import SupportsInt, TypeVar

from caffe_facade.blob.blob import Blob

Item = TypeVar("Item")


class BlobVec(list[Blob]):
    """A layer's parameters."""

    def add_blob(self, *shape: SupportsInt) -> None:
        """Append a blob of zeros."""
        self.append(Blob(shape))


class ByName(OrderedDict[str, Item]):
    """An ordered dictionary that also answers Python 2's methods."""

    def iteritems(self) -> Iterator[tuple[str, Item]]:
        return iter(self.items())

    def iterkeys(self) -> Iterator[str]:
        return iter(self)

    def itervalues(self) -> Iterator[Item]:
        return iter(self.values())

    def has_key(self, name: str) -> bool:
        return name in self
