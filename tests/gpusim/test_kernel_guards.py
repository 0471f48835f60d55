"""Each test plants a fault in a kernel, its cubin or its launch."""

import numpy as np
import pytest

from tests.gpusim.client import (
    CudaError,
    allocate,
    compile_cubin,
    cu,
    download,
    launch,
    load,
    own_context,
)

pytestmark = [pytest.mark.simulator, pytest.mark.usefixtures("context")]

KERNELS = """
extern "C" __global__ void idle() {}

extern "C" __global__ void broadcast(float* out, int source, int barrier) {
  __shared__ float value;
  if (threadIdx.x == source) value = blockDim.x;
  if (barrier) __syncthreads();
  out[blockIdx.x * blockDim.x + threadIdx.x] = value;
}

extern "C" __global__ void set_shared(float* out, int index) {
  extern __shared__ float cells[];
  cells[index] = 1;
  *out = cells[0];
}

extern "C" __global__ void note_turn(float* turns, float* count) {
  turns[blockIdx.x] = atomicAdd(count, 1);
}

extern "C" __global__ void reuse_shared(float* out, int barrier) {
  __shared__ float cells[64];
  cells[threadIdx.x] = 1;
  __syncthreads();
  out[threadIdx.x] = cells[63 - threadIdx.x];
  if (barrier) __syncthreads();
  cells[threadIdx.x] = 2;
}

extern "C" __global__ void load_halves(float* out, int first) {
  *out = ((const uint4*)((const unsigned short*)out + first))->w;
}

extern "C" __global__ void stranded_shuffle(float* out) {
  if (threadIdx.x < 16) *out = __shfl_down_sync(~0u, 1.0f, 1);
  __syncthreads();
}
"""


def test_blocks_run_in_another_order_in_each_launch():
    module, orders = load(KERNELS), set()
    turns, count = allocate(7), allocate(1)
    for _ in range(8):
        cu.MemsetD32(count, 0, 1)
        launch(module, "note_turn", turns, count, grid=(7,))
        orders.add(tuple(download(turns, 7)))
    assert {tuple(sorted(order)) for order in orders} == {tuple(range(7))}
    assert len({order.index(6) for order in orders}) > 2


@pytest.mark.parametrize("barrier", [0, 1])
def test_shared_memory_that_is_reused_too_early_gives_the_later_value(barrier):
    out = allocate(64)
    launch(load(KERNELS), "reuse_shared", out, np.int32(barrier), block=(64,))
    assert set(download(out, 64)) == ({1} if barrier else {1, 2})


def test_eight_halves_must_start_at_a_multiple_of_16_bytes():
    module, out = load(KERNELS), allocate(16)
    cu.MemsetD32(out, 0, 16)
    launch(module, "load_halves", out, np.int32(8))
    assert download(out, 1) == 0
    with pytest.raises(CudaError, match="MISALIGNED"):
        launch(module, "load_halves", out, np.int32(4))
        download(out, 1)


@pytest.mark.parametrize("source", [0, 63])
def test_missing_barrier_reads_nan_whichever_thread_writes(source):
    module, out = load(KERNELS), allocate(128)
    launch(module, "broadcast", out, np.int32(source), np.int32(1), grid=(2,), block=(64,))
    assert (download(out, 128) == 64).all()
    launch(module, "broadcast", out, np.int32(source), np.int32(0), grid=(2,), block=(64,))
    assert np.isnan(download(out, 128)).any()


def test_too_little_dynamic_shared_memory_faults(capfd):
    launch(load(KERNELS), "set_shared", allocate(1), np.int32(8), shared=32)
    with pytest.raises(CudaError, match="ILLEGAL_ADDRESS"):
        cu.CtxSynchronize()
    assert "dynamic shared memory" in capfd.readouterr().err


def test_shuffle_that_names_absent_lanes_faults(capfd):
    launch(load(KERNELS), "stranded_shuffle", allocate(1), block=(32,))
    with pytest.raises(CudaError, match="LAUNCH_FAILED"):
        cu.CtxSynchronize()
    assert "kernel stranded_shuffle on device 0: deadlock" in capfd.readouterr().err


def test_kernel_that_counts_on_lock_step_is_refused(capfd):
    with pytest.raises(CudaError, match="NOT_SUPPORTED"):
        load("""
            extern "C" __global__ void tail(float* out) {
              __shared__ float cells[64];
              volatile float* warp = cells;
              warp[threadIdx.x] += warp[threadIdx.x + 1];
              *out = warp[0];
            }
        """)
    assert "lock step" in capfd.readouterr().err


def test_inline_assembly_is_refused(capfd):
    with pytest.raises(CudaError, match="NOT_SUPPORTED"):
        load('extern "C" __global__ void k(int* x) { asm("mov.u32 %0, %%laneid;" : "=r"(*x)); }')
    assert "gpusim:" in capfd.readouterr().err


def test_source_that_only_gxx_would_accept_is_refused():
    with pytest.raises(CudaError, match="NVRTC_ERROR_COMPILATION"):
        load('int host() { return 1; } extern "C" __global__ void k(int* x) { *x = host(); }')


@pytest.mark.parametrize("architecture", ["sm_75", "sm_120"])
def test_cubin_for_another_architecture_is_refused(architecture):
    with pytest.raises(CudaError, match="NO_BINARY_FOR_GPU"):
        cu.ModuleLoadData(compile_cubin(KERNELS, f"-arch={architecture}"))


def test_damaged_cubin_is_refused():
    cubin = compile_cubin(KERNELS, "-arch=sm_90")
    for damaged in (b"not a cubin", cubin[:100].ljust(len(cubin), b"\0")):
        with pytest.raises(CudaError, match="INVALID_IMAGE"):
            cu.ModuleLoadData(damaged)


def test_launch_in_another_devices_context_or_stream_is_refused():
    module = load(KERNELS)
    with own_context(device=1) as other:
        with pytest.raises(CudaError, match="INVALID_HANDLE"):
            launch(module, "idle")
        stream = cu.StreamCreate(0)
        cu.CtxPopCurrent()
        with pytest.raises(CudaError, match="INVALID_HANDLE"):
            launch(module, "idle", stream=stream)
        cu.CtxPushCurrent(other)


def test_destroyed_stream_is_refused():
    stream = cu.StreamCreate(0)
    cu.StreamDestroy(stream)
    with pytest.raises(CudaError, match="INVALID_HANDLE"):
        launch(load(KERNELS), "idle", stream=stream)


def test_block_that_needs_too_many_registers_is_refused():
    module = load("""
        extern "C" __global__ void hungry(float* x, int n) {
          float sums[80] = {};
          for (int i = 0; i < n; ++i) {
            #pragma unroll
            for (int j = 0; j < 80; ++j) sums[j] = sums[j] * x[i] + j;
          }
          #pragma unroll
          for (int j = 0; j < 80; ++j) x[j] = sums[j];
        }
    """)
    launch(module, "hungry", allocate(80), np.int32(0), block=(256,))
    with pytest.raises(CudaError, match="LAUNCH_OUT_OF_RESOURCES"):
        launch(module, "hungry", allocate(80), np.int32(0), block=(1024,))
