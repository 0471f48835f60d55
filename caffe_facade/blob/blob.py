"""The array that layers exchange, as Python sees it."""

from collections.abc import Iterable
from typing import Any, SupportsInt

from caffe_facade import runtime
from caffe_facade.backends.cuda.pycuda_interop import as_gpuarray
from caffe_facade.backends.geometry import Shape
from caffe_facade.backends.protocol import HostArray
from caffe_facade.blob.storage import publish_host_writes
from caffe_facade.blob.tensor import Tensor
from caffe_facade.errors import ShapeError


class Blob:
    """Two float32 arrays of one shape, `data` and `diff`, which start as zeros.

    `values` and `grads` are the runtime's own handles on them, and not part of the public API.
    """

    def __init__(self, shape: Iterable[SupportsInt] = ()) -> None:
        sizes = _whole_numbers(shape)
        self.values, self.grads = Tensor(sizes), Tensor(sizes)

    def __repr__(self) -> str:
        return f"Blob({self.shape})"

    @property
    def shape(self) -> Shape:
        """The size of each axis."""
        return self.values.shape

    @property
    def count(self) -> int:
        """The number of elements."""
        return self.values.count

    @property
    def num(self) -> int:
        """The size of axis 0, or 1 if there is none. As the next three, for up to four axes."""
        return self._legacy_size(0)

    @property
    def channels(self) -> int:
        """The size of axis 1."""
        return self._legacy_size(1)

    @property
    def height(self) -> int:
        """The size of axis 2."""
        return self._legacy_size(2)

    @property
    def width(self) -> int:
        """The size of axis 3."""
        return self._legacy_size(3)

    def reshape(self, *sizes: SupportsInt) -> None:
        """Change the shape. The memory is replaced, by zeros, only if it is too small."""
        shape = _whole_numbers(sizes)
        self.values.reshape(shape)
        self.grads.reshape(shape)

    @property
    def data(self) -> HostArray:
        """A writable NumPy view of the values, fetched from the GPU if they are newer there."""
        return self.values.host()

    @property
    def diff(self) -> HostArray:
        """As `data`, for the gradient."""
        return self.grads.host()

    @property
    def gpu_data_ptr(self) -> int:
        """The device address of `data`, valid until the blob grows, is rebound or is dropped."""
        return _device_address(self.values)

    @property
    def gpu_diff_ptr(self) -> int:
        """As `gpu_data_ptr`, for the gradient."""
        return _device_address(self.grads)

    def data_as_pycuda_gpuarray(self) -> Any:
        """A `pycuda.gpuarray.GPUArray` over `data`'s own device memory, which it keeps alive."""
        return _lend(self.values)

    def diff_as_pycuda_gpuarray(self) -> Any:
        """As `data_as_pycuda_gpuarray`, for the gradient."""
        return _lend(self.grads)

    def _legacy_size(self, axis: int) -> int:
        if len(self.shape) > 4:
            raise ShapeError(
                f"num, channels, height and width need at most 4 axes, but the shape is "
                f"{self.shape}. Use blob.shape."
            )
        return self.shape[axis] if axis < len(self.shape) else 1


def _device_address(tensor: Tensor) -> int:
    publish_host_writes()
    return tensor.storage.lend_for_good(runtime.chosen_gpu())


def _lend(tensor: Tensor) -> Any:
    publish_host_writes()
    gpu = runtime.chosen_gpu()
    loan = tensor.storage.lend(gpu)
    return as_gpuarray(gpu.context, loan.address, tensor.shape, owner=loan)


def _whole_numbers(sizes: Iterable[SupportsInt]) -> Shape:
    """Python 2 scripts compute sizes with `/`, so whole-valued floats are taken too."""
    try:
        given = tuple(sizes)
        shape = tuple(map(int, given))
        if shape == given:
            return shape
    except (TypeError, ValueError, OverflowError):
        given = sizes  # type: ignore[assignment]
    raise ShapeError(f"A shape is made of whole numbers, not {given!r}.")
