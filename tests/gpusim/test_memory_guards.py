"""Each test plants a misuse of memory, which the simulator must expose."""

import signal

import numpy as np
import pytest

from tests.gpusim.client import (
    CudaError,
    allocate,
    cu,
    download,
    launch,
    load,
    own_context,
    pinned,
    upload,
)

pytestmark = [pytest.mark.simulator, pytest.mark.usefixtures("context")]

KERNELS = """
extern "C" __global__ void set_one(float* x, int i) { x[i] = 1; }
extern "C" __global__ void double_one(float* x, int i) { x[i] *= 2; }
extern "C" __global__ void copy_one(float* to, const float* from, int i) { to[i] = from[i]; }
extern "C" __global__ void set_through(float** table) { *table[0] = 1; }
extern "C" __global__ void set_four(float4* x) { *x = make_float4(1, 2, 3, 4); }
"""


@pytest.fixture
def fault_of(capfd):
    """Launches a kernel that must fault at the next wait, and returns what was printed."""

    def run(name, *arguments, status="ILLEGAL_ADDRESS"):
        launch(load(KERNELS), name, *arguments)
        with pytest.raises(CudaError, match=status):
            cu.CtxSynchronize()
        (line,) = capfd.readouterr().err.splitlines()
        assert f"kernel {name}" in line
        return line

    return run


def test_host_read_of_device_memory_is_a_segmentation_fault(run_python):
    result = run_python("""
        import resource
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with own_context():
            address = upload([1])
            print("uploaded", flush=True)
            print(ctypes.c_float.from_address(address).value)
    """)
    assert (result.returncode, result.stdout) == (-signal.SIGSEGV, "uploaded\n")


def test_missing_upload_reads_nan():
    result = upload([0])
    launch(load(KERNELS), "copy_one", result, allocate(1), np.int32(0))
    assert np.isnan(download(result, 1)).all()


@pytest.mark.parametrize(
    ("count", "index", "message"),
    [
        (10, 10, "past the end of device 0's allocation of 40 bytes"),
        (10, 63, "past the end"),
        (10, -1, "before the start"),
        (64, 64, "byte 256 of device 0's allocation of 256 bytes"),
        (1024, -1, "byte -4 of"),
        (10, 5000, "byte 20000 of"),
    ],
)
def test_write_out_of_bounds_faults(fault_of, count, index, message):
    assert message in fault_of("set_one", allocate(count), np.int32(index))


def test_update_in_place_past_the_end_faults(fault_of):
    assert "past the end" in fault_of("double_one", allocate(10), np.int32(10))


def test_copy_from_one_slack_to_another_faults(fault_of):
    assert "past the end" in fault_of("copy_one", allocate(10), allocate(10), np.int32(10))


def test_read_in_the_slack_gives_nan():
    result = upload([0, 0])
    launch(load(KERNELS), "copy_one", result, upload([5]), np.int32(1))
    assert np.isnan(download(result, 2)[1])


def test_host_pointer_in_a_kernel_faults_and_leaves_the_host_alone(fault_of):
    host = np.zeros(1, np.float32)
    assert "not device memory" in fault_of("set_one", host.ctypes.data, np.int32(0))
    assert host[0] == 0


def test_host_pointer_in_a_table_on_the_device_faults(fault_of):
    host = np.zeros(1, np.float32)
    assert "not device memory" in fault_of("set_through", upload([host.ctypes.data], np.uint64))


def test_kernel_may_use_pinned_memory():
    host = pinned([0])
    launch(load(KERNELS), "set_one", host.ctypes.data, np.int32(0))
    cu.CtxSynchronize()
    assert host[0] == 1


def test_use_after_free_faults_even_after_a_new_allocation(fault_of):
    address = allocate(10)
    cu.MemFree(address)
    allocate(10)
    assert "freed" in fault_of("set_one", address, np.int32(0))


def test_another_devices_memory_faults(fault_of):
    with own_context(device=1) as other:
        address = allocate(10)
        cu.CtxPopCurrent()
        assert "device 1's allocation" in fault_of("set_one", address, np.int32(0))
        cu.CtxPushCurrent(other)
        cu.CtxSynchronize()


def test_misaligned_vector_faults(fault_of):
    assert "misaligned" in fault_of("set_four", allocate(8) + 4, status="MISALIGNED_ADDRESS")


def test_fault_is_sticky(fault_of):
    fault_of("set_one", 0, np.int32(0))
    with pytest.raises(CudaError, match="ILLEGAL_ADDRESS"):
        allocate(1)


def test_double_free_is_refused():
    address = allocate(1)
    cu.MemFree(address)
    with pytest.raises(CudaError, match="INVALID_VALUE"):
        cu.MemFree(address)


def test_copy_or_fill_past_the_end_is_refused():
    with pytest.raises(CudaError, match="INVALID_VALUE"):
        download(allocate(10), 11)
    with pytest.raises(CudaError, match="INVALID_VALUE"):
        cu.MemsetD32Async(allocate(10), 0, 11, 0)


def test_memory_cap_is_per_device_and_freeing_makes_room(run_python):
    result = run_python(
        """
        import pytest
        with own_context():
            first = cu.MemAlloc(3 << 20)
            with pytest.raises(CudaError, match="OUT_OF_MEMORY"):
                cu.MemAlloc(2 << 20)
            with own_context(device=1):
                cu.MemAlloc(4 << 20)
            cu.MemFree(first)
            cu.MemAlloc(2 << 20)
            print(cu.MemGetInfo())
        """,
        GPUSIM_MEMORY_MB="4",
    )
    assert result.stdout == f"{(2 << 20, 4 << 20)}\n", result.stderr
