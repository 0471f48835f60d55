"""How a layer holds on to values that working in place would overwrite."""

from caffe_facade.blob.storage import Storage
from caffe_facade.blob.tensor import Tensor
from caffe_facade.ops.formula import identity
from caffe_facade.ops.protocol import Array, HostArray, Ops


class SavedTensor:
    """A private copy of a tensor if `copies`, and otherwise the tensor itself.

    The copy seldom costs a pass of its own. The engine has the op before it write the values here
    directly, or else fuses it with the map that follows.
    """

    def __init__(self, source: Tensor, copies: bool) -> None:
        self._source = source
        self._saved = Tensor() if copies else source

    def save(self, ops: Ops) -> Array:
        """Returns the saved values, for an op that cannot write where it reads."""
        if self._saved is not self._source:
            self._saved.reshape(self._source.shape)
            ops.map(identity, self._source.read(), out=self._saved.overwrite())
        return self._saved.read()

    def read(self) -> Array:
        """The source as the latest `save` found it."""
        self._saved.reshape(self._source.shape)
        return self._saved.read()

    @property
    def storage(self) -> Storage:
        return self._saved.storage

    @property
    def has_shape_of_source(self) -> bool:
        return self._saved.shape == self._source.shape

    def peek(self) -> HostArray:
        """As `read`, for the host."""
        return self._saved.peek()

    def outdate(self) -> None:
        """Have the plans that use it recorded again."""
        self._saved.outdate()
