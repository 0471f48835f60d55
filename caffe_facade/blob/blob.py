"""The array that layers exchange, as Python sees it."""

from collections.abc import Iterable
from typing import Any, Self, SupportsInt

from caffe_facade.backends.cuda.device import open_device
from caffe_facade.backends.cuda.pycuda_interop import as_gpuarray
from caffe_facade.blob.borrowers import publish_host_writes
from caffe_facade.blob.tensor import Tensor
from caffe_facade.blob.transfer import copy_into
from caffe_facade.blob.view import ArrayView, view_of
from caffe_facade.errors import ShapeError, UsageError, located
from caffe_facade.ops.geometry import Shape
from caffe_facade.ops.protocol import HostArray


class Blob:
    """Two float32 arrays of one shape, `data` and `diff`, which start as zeros.

    `values` and `grads` are the runtime's own handles on them, and not part of the public API.
    """

    def __init__(self, shape: Iterable[SupportsInt] = ()) -> None:
        sizes = _whole_numbers(shape)
        self.values, self.grads = Tensor(sizes), Tensor(sizes)

    def __repr__(self) -> str:
        return f"Blob({self.shape})"

    def __getstate__(self) -> dict[str, Any]:
        """For `pickle` and `copy.deepcopy`, which give a blob of its own, in no net."""
        tensors = {"values": self._open(self.values), "grads": self.grads}
        arrays = {k: None if t.storage.is_blank else t.peek().copy() for k, t in tensors.items()}
        return {**vars(self), **arrays, "shape": self.shape}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        Blob.__init__(self, vars(self).pop("shape"))
        for tensor, array in (self.values, state["values"]), (self.grads, state["grads"]):
            if array is not None:
                tensor.host()[...] = array

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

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
        with self.values.segments:
            self.values.reshape(shape)
            self.grads.reshape(shape)

    @property
    def data(self) -> HostArray:
        """A writable NumPy view of the values, fetched from the GPU if they are newer there."""
        return self._open(self.values).host()

    @property
    def diff(self) -> HostArray:
        """As `data`, for the gradient."""
        return self._open(self.grads).host()

    @property
    def device(self) -> str:
        """Where the blob's net runs, or else where the mode points: "cpu" or "cuda:N"."""
        return str(self.values.choice.mode)

    @property
    def data_view(self) -> ArrayView:
        """`data` on `device`, with no copy, for NumPy, PyTorch, CuPy and JAX."""
        return view_of(self._open(self.values), self.values.choice.mode)

    @property
    def diff_view(self) -> ArrayView:
        """As `data_view`, for the gradient."""
        return view_of(self._open(self.grads), self.values.choice.mode)

    def copy_from(self, source: Any) -> None:
        """Set `data` from a blob or any library's array, with NumPy's broadcasting.

        An array on the blob's own GPU is copied there, without passing through the host.
        """
        array = source.data_view if isinstance(source, Blob) else source
        with located("Copying into a blob"):
            copy_into(self._open(self.values), self.values.choice.device, array)

    @property
    def gpu_data_ptr(self) -> int:
        """The device address of `data`, valid until the blob grows, is rebound or is dropped."""
        return self._device_address(self.values)

    @property
    def gpu_diff_ptr(self) -> int:
        """As `gpu_data_ptr`, for the gradient."""
        return self._device_address(self.grads)

    _gpu_data_ptr, _gpu_diff_ptr = gpu_data_ptr, gpu_diff_ptr  # Their names in Caffe's master.

    def data_as_pycuda_gpuarray(self) -> Any:
        """A `pycuda.gpuarray.GPUArray` over `data`'s own device memory, which it keeps alive."""
        return self._lend(self.values)

    def diff_as_pycuda_gpuarray(self) -> Any:
        """As `data_as_pycuda_gpuarray`, for the gradient."""
        return self._lend(self.grads)

    def _open(self, tensor: Tensor) -> Tensor:
        if tensor.refusal:
            raise UsageError(tensor.refusal)
        return tensor

    def _legacy_size(self, axis: int) -> int:
        if len(self.shape) > 4:
            raise ShapeError(
                f"num, channels, height and width need at most 4 axes, but the shape is "
                f"{self.shape}. Use blob.shape."
            )
        return self.shape[axis] if axis < len(self.shape) else 1

    def _device_address(self, tensor: Tensor) -> int:
        publish_host_writes()
        return self._open(tensor).storage.lend_for_good(open_device(self.values.choice.mode.gpu))

    def _lend(self, tensor: Tensor) -> Any:
        publish_host_writes()
        gpu = open_device(self.values.choice.mode.gpu)
        loan = self._open(tensor).storage.lend(gpu)
        return as_gpuarray(gpu.context, loan.address, tensor.shape, owner=loan)


def name_blob(blob: Blob, name: str) -> None:
    """For the error that says that there is no memory for it."""
    blob.values.storage.purpose, blob.grads.storage.purpose = name, f"the diff of {name}"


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
