"""One GPU, as the rest of the package sees it."""

import threading
from typing import ClassVar

from caffe_facade.backends.cuda import cublas, cudnn, driver, options
from caffe_facade.backends.cuda.context import Context
from caffe_facade.backends.cuda.cublas import Cublas
from caffe_facade.backends.cuda.memory import CudaMemory
from caffe_facade.backends.cuda.ops import CudaEngine
from caffe_facade.ops.array import DType
from caffe_facade.ops.protocol import Preferences
from caffe_facade.util import glog
from caffe_facade.util.fork_safety import cached_property


class CudaDevice:
    is_host: ClassVar[bool] = False

    def __init__(self, index: int) -> None:
        self.context = Context(index)
        self._handles: dict[str, Cublas] = {}

    def preferences(self) -> Preferences:
        return preferences_for(self.context.has_tf32, self._has_cudnn)

    @cached_property
    def _has_cudnn(self) -> bool:
        return cudnn.available()

    def allocate(self, count: int) -> CudaMemory:
        return CudaMemory(self.context, count)

    def new_engine(self) -> CudaEngine:
        return CudaEngine(self.context)

    def synchronize(self) -> None:
        self.context.synchronize()

    @property
    def user_blas(self) -> Cublas:
        """The handle that is lent out. Users may change its stream and modes."""
        return self._handle("user")

    @property
    def bridge_blas(self) -> Cublas:
        """The handle of the bridge's own arithmetic, which such changes must not reach."""
        return self._handle("bridge")

    def _handle(self, role: str) -> Cublas:
        if role not in self._handles:
            # Of two threads that both make one, neither may be given the one that is destroyed.
            self._handles.setdefault(role, Cublas(self.context))
        return self._handles[role]

    def bind_thread(self) -> None:
        """Make this the GPU of the thread's own cuBLAS calls, unless it is in a foreign context."""
        ours = any(device.context.is_current() for device in list(_devices.values()))
        if ours or not int(driver.call("cuCtxGetCurrent")):
            self.context.make_current()

    @property
    def name(self) -> str:
        padded = driver.call("cuDeviceGetName", 256, self.context.device)
        return str(padded.partition(b"\0")[0].decode())

    def properties(self) -> dict[str, object]:
        """What `device_query` reports, under Caffe's headings."""
        value = self.context.attribute

        def per_axis(name: str) -> str:
            return ", ".join(str(value(f"{name}_{axis}")) for axis in "XYZ")

        return {
            "Device id": self.context.index,
            "Major revision number": value("COMPUTE_CAPABILITY_MAJOR"),
            "Minor revision number": value("COMPUTE_CAPABILITY_MINOR"),
            "Name": self.name,
            "Total global memory": driver.call("cuDeviceTotalMem", self.context.device),
            "Total shared memory per block": value("MAX_SHARED_MEMORY_PER_BLOCK"),
            "Total registers per block": value("MAX_REGISTERS_PER_BLOCK"),
            "Warp size": value("WARP_SIZE"),
            "Maximum memory pitch": value("MAX_PITCH"),
            "Maximum threads per block": value("MAX_THREADS_PER_BLOCK"),
            "Maximum dimension of block": per_axis("MAX_BLOCK_DIM"),
            "Maximum dimension of grid": per_axis("MAX_GRID_DIM"),
            "Clock rate": value("CLOCK_RATE"),
            "Total constant memory": value("TOTAL_CONSTANT_MEMORY"),
            "Texture alignment": value("TEXTURE_ALIGNMENT"),
            "Concurrent copy and execution": "Yes" if value("ASYNC_ENGINE_COUNT") else "No",
            "Number of multiprocessors": value("MULTIPROCESSOR_COUNT"),
            "Kernel execution timeout": "Yes" if value("KERNEL_EXEC_TIMEOUT") else "No",
        }


def preferences_for(has_tf32: bool, has_cudnn: bool) -> Preferences:
    """cuDNN's engines for the tensor cores want the channels last, and its others do not."""
    precision = cublas.precision()
    if precision == "bf16" and not has_tf32:
        glog.warn_once("bf16", "GPUs before Ampere have no bf16, so this one uses float32.")
    uses_tensor_cores = precision != "float32" and has_tf32
    is_wanted = options.is_on(options.CHANNELS_LAST, default=uses_tensor_cores)
    if not (is_wanted and has_cudnn and options.is_on(options.CUDNN)):
        return Preferences(channels_last=None)
    is_narrow = uses_tensor_cores and precision == "bf16"
    return Preferences(DType.BFLOAT16 if is_narrow else DType.FLOAT32)


_devices: dict[int, CudaDevice] = {}
_opening = threading.Lock()


def require_device(index: int) -> None:
    """Check that a GPU exists, without the cost in memory of opening it."""
    count = driver.device_count()
    if not 0 <= index < count:
        present = ", ".join(map(str, range(count))) or "none"
        raise driver.no_gpu(f"there is no GPU {index} (this machine's are: {present}).")


def open_device(index: int) -> CudaDevice:
    driver.refuse_forked_child()
    if index not in _devices:
        require_device(index)
        with _opening:
            if index not in _devices:
                _devices[index] = CudaDevice(index)
    return _devices[index]
