"""A shape over a storage: a blob's data, its diff, or a layer's private buffer."""

from contextlib import AbstractContextManager, nullcontext
from math import prod

from caffe_facade.blob.epochs import BINDINGS
from caffe_facade.blob.storage import Storage
from caffe_facade.ops.geometry import Shape, require_blob_shape
from caffe_facade.ops.protocol import Access, Array, HostArray
from caffe_facade.runtime import DeviceChoice

_FOLLOWS_THE_MODE = DeviceChoice()


class Tensor:
    # These matter for a blob's two tensors, and a net sets them.
    choice = _FOLLOWS_THE_MODE  # Where its net runs.
    segments: AbstractContextManager[None] = nullcontext()  # Waits for its net's running plan.
    refusal = ""  # Why scripts may not have its memory, if they may not.
    is_assigned = False  # Whether a script has tied it to another parameter, by assigning that.

    def __init__(self, shape: Shape = ()) -> None:
        self.shape: Shape = (0,)
        self.storage = Storage(0)
        self.version = 0  # Counts every change, after which its plans must be looked at again.
        self.revision = 0  # Counts calls of `outdate`, after which they must be recorded again.
        self.reshape(shape)

    @property
    def count(self) -> int:
        return prod(self.shape)

    def reshape(self, shape: Shape) -> None:
        """Storage that holds anything only grows. The values survive unless it has to.

        A blank one shrinks too, so that a shape for which there was no memory can be taken back.
        """
        if shape != self.shape:
            require_blob_shape(shape)
            self.resize(shape)

    def resize(self, shape: Shape) -> None:
        """As `reshape`, to a shape that is known to be valid."""
        if shape == self.shape:
            return
        self.shape = shape
        self._note_change()
        count, storage = self.count, self.storage
        if count > storage.count or (count < storage.count and storage.is_blank):
            self.storage = Storage(count, storage.purpose)

    def share(self, other: "Tensor") -> None:
        """Use the memory of a tensor with as many elements."""
        assert self.count == other.count
        if self.storage is not other.storage:
            self.storage = other.storage
            self._note_change()

    def outdate(self) -> None:
        """Have the plans that involve it recorded again."""
        self.revision += 1
        self._note_change()

    def _note_change(self) -> None:
        self.version += 1
        BINDINGS.advance()

    def host(self) -> HostArray:
        return self.storage.lease(self.shape)

    def peek(self) -> HostArray:
        return self.storage.peek()[: self.count].reshape(self.shape)

    def read(self) -> Array:
        return Array(self, self.shape, Access.READ)

    def read_lasting(self) -> Array:
        """For values that seldom change, so that an op may keep them in a form of its own."""
        return Array(self, self.shape, Access.READ, lasting=self.storage)

    def overwrite(self) -> Array:
        """For an op that sets every element, so that the old ones need not be transferred."""
        return Array(self, self.shape, Access.WRITE)

    def modify(self) -> Array:
        return Array(self, self.shape, Access.READ | Access.WRITE)
