"""What CUDA promises, and the simulator models. On a real GPU, these tests check the simulator."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.gpusim.client import (
    LEGACY,
    NON_BLOCKING,
    Blas,
    CudaError,
    allocate,
    begin_capture,
    cu,
    download,
    end_capture,
    launch,
    load,
    own_context,
    pinned,
    upload,
)

pytestmark = pytest.mark.gpu

KERNELS = """
// Takes milliseconds, so that on hardware too a wait which is missing shows.
extern "C" __global__ void slowly_add(float* x, float amount) {
  float sum = *x;
  for (int i = 0; i < 1 << 20; ++i) sum += amount / (1 << 20);
  *x = sum;
}

extern "C" __global__ void __launch_bounds__(128) bounded() {}

extern "C" __global__ void idle() {}

struct Affine { char tag; double scale; int shift[3]; };

extern "C" __global__ void unpack(int small, long long big, float x, Affine map, double* out) {
  out[0] = small;
  out[1] = big;
  out[2] = x * map.scale + map.shift[2] + map.tag + OFFSET;
}

extern "C" __global__ void number_threads(int* out) {
  const int block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
  const int thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
  const int rank = block * blockDim.x * blockDim.y * blockDim.z + thread;
  atomicAdd(&out[rank], rank);
}

extern "C" __global__ void sum(const float* __restrict__ x, int n, float* total) {
  __shared__ float of_warp[32];
  float part = 0;
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += gridDim.x * blockDim.x) {
    part += x[i];
  }
  for (int step = 16; step; step /= 2) part += __shfl_xor_sync(~0u, part, step);
  if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = part;
  __syncthreads();
  if (threadIdx.x >= 32) return;
  part = threadIdx.x < blockDim.x / 32 ? of_warp[threadIdx.x] : 0;
  for (int step = 16; step; step /= 2) part += __shfl_down_sync(~0u, part, step);
  if (threadIdx.x == 0) atomicAdd(total, part);
}

extern "C" __global__ void shuffles(int* out) {
  const int lane = threadIdx.x;
  out[lane] = __shfl_down_sync(~0u, lane, 3, 8);
  out[32 + lane] = __shfl_up_sync(~0u, lane, 3, 16);
  out[64 + lane] = __shfl_sync(lane < 16 ? 0xffffu : 0xffff0000u, lane, 2, 16);
  out[96 + lane] = __ballot_sync(~0u, lane < 5);
}

template <class T>
__global__ void reverse(T* x) {
  extern __shared__ T cells[];
  cells[threadIdx.x] = x[threadIdx.x];
  __syncthreads();
  x[threadIdx.x] = cells[blockDim.x - 1 - threadIdx.x];
}
template __global__ void reverse<float>(float*);

extern "C" __global__ void math(float x, float nan, float* out) {
  out[0] = expf(x) + logf(x) + sqrtf(x) + powf(x, 1.5f) + tanhf(x) + fabsf(-x) + rsqrtf(x);
  out[1] = max(nan, x) + fminf(x, nan);
  out[2] = __umulhi(0x80000000u, 6u);
  out[3] = __int_as_float(__float_as_int(x) ^ 0x80000000);
}
"""
ONE = np.float32(1)


@pytest.fixture(scope="module")
def context():
    with own_context() as handle:
        cu.CtxPopCurrent()
        yield handle


@pytest.fixture(autouse=True)
def module(context):
    cu.CtxPushCurrent(context)
    yield load(KERNELS, "-DOFFSET=100")
    cu.CtxSynchronize()
    cu.CtxPopCurrent()


def read_on(stream, address):
    host = np.zeros(1, np.float32)
    cu.MemcpyDtoHAsync(host.ctypes.data, address, 4, stream)
    cu.StreamSynchronize(stream)
    return host[0]


def in_new_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def test_legacy_stream_and_blocking_streams_wait_for_each_other(module):
    x, first, second = upload([0]), cu.StreamCreate(0), cu.StreamCreate(0)
    for stream in (first, LEGACY, second, LEGACY):
        launch(module, "slowly_add", x, ONE, stream=stream)
    assert read_on(first, x) == 4


def test_event_orders_non_blocking_streams(module):
    x, event = upload([0]), cu.EventCreate(0)
    writer, reader = cu.StreamCreate(NON_BLOCKING), cu.StreamCreate(NON_BLOCKING)
    launch(module, "slowly_add", x, ONE, stream=writer)
    cu.EventRecord(event, writer)
    cu.StreamWaitEvent(reader, event, 0)
    assert read_on(reader, x) == 1


def test_context_wait_covers_a_destroyed_non_blocking_stream(module):
    x, stream = upload([0]), cu.StreamCreate(NON_BLOCKING)
    launch(module, "slowly_add", x, ONE, stream=stream)
    cu.StreamDestroy(stream)
    cu.CtxSynchronize()
    assert download(x, 1) == 1


def test_wait_for_the_legacy_stream_covers_blocking_streams(module):
    x = upload([0])
    launch(module, "slowly_add", x, ONE, stream=cu.StreamCreate(0))
    cu.StreamSynchronize(LEGACY)
    assert read_on(cu.StreamCreate(NON_BLOCKING), x) == 1


def test_polling_an_event_ends_and_events_time_the_work_between_them(module):
    from cuda.bindings.driver import CUresult, cuEventQuery

    x, start, end = upload([0]), cu.EventCreate(0), cu.EventCreate(0)
    cu.EventRecord(start, LEGACY)
    launch(module, "slowly_add", x, ONE)
    cu.EventRecord(end, LEGACY)
    while cuEventQuery(end) == (CUresult.CUDA_ERROR_NOT_READY,):
        pass
    assert cu.EventElapsedTime(start, end) > 0.1


def test_pageable_buffer_may_be_reused_as_soon_as_the_upload_returns(module):
    x, host, stream = upload([0]), np.float32([5]), cu.StreamCreate(0)
    launch(module, "slowly_add", x, ONE, stream=stream)
    cu.MemcpyHtoDAsync(x, host.ctypes.data, 4, stream)
    host[0] = 6
    assert read_on(stream, x) == 5


def test_pinned_buffer_may_be_reused_after_an_event():
    x, host, stream, event = allocate(1), pinned([5]), cu.StreamCreate(0), cu.EventCreate(0)
    cu.MemcpyHtoDAsync(x, host.ctypes.data, 4, stream)
    cu.EventRecord(event, stream)
    cu.EventSynchronize(event)
    host[0] = 6
    assert read_on(stream, x) == 5


def test_allocation_is_aligned_knows_its_owner_and_is_never_empty(context):
    from cuda.bindings.driver import CUpointer_attribute as Attribute

    x = allocate(3)
    assert x % 256 == 0
    assert cu.PointerGetAttribute(Attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, x + 4) == 0
    assert int(cu.PointerGetAttribute(Attribute.CU_POINTER_ATTRIBUTE_CONTEXT, x)) == int(context)
    with pytest.raises(CudaError, match="INVALID_VALUE"):
        allocate(0)


def test_running_out_of_memory_is_not_sticky():
    with pytest.raises(CudaError, match="OUT_OF_MEMORY"):
        cu.MemAlloc(2 * cu.MemGetInfo()[1])
    assert download(upload([3]), 1) == 3


def test_new_thread_has_no_context():
    assert int(in_new_thread(cu.CtxGetCurrent)) == 0
    for call in (lambda: allocate(1), cu.CtxSynchronize, lambda: cu.StreamCreate(0)):
        with pytest.raises(CudaError, match="INVALID_CONTEXT"):
            in_new_thread(call)


def test_primary_context_is_shared_and_retaining_it_does_not_make_it_current(context):
    primary = cu.DevicePrimaryCtxRetain(0)
    assert int(in_new_thread(lambda: cu.DevicePrimaryCtxRetain(0))) == int(primary)
    assert int(cu.CtxGetCurrent()) == int(context)


def test_set_current_replaces_only_the_top_of_the_stack(context):
    primary = cu.DevicePrimaryCtxRetain(0)
    cu.CtxPushCurrent(context)
    cu.CtxSetCurrent(primary)
    assert int(cu.CtxPopCurrent()) == int(primary)
    assert int(cu.CtxGetCurrent()) == int(context)


def test_two_threads_work_at_once(context, module):
    def count_to(total):
        cu.CtxSetCurrent(context)
        x, ones, stream = upload([0]), upload([1]), cu.StreamCreate(NON_BLOCKING)
        seen = []
        for _ in range(total):
            launch(module, "sum", ones, np.int32(1), x, block=(64,), stream=stream)
            seen.append(read_on(stream, x))
        return seen

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(count_to, [200, 200])) == [list(range(1, 201))] * 2


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_child_cannot_use_cuda_and_leaves_its_parent_unharmed(module):
    from cuda.bindings.driver import CUresult, cuMemAlloc

    x = upload([0])
    if (child := os.fork()) == 0:
        os._exit(cuMemAlloc(4)[0])
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == CUresult.CUDA_ERROR_NOT_INITIALIZED
    launch(module, "slowly_add", x, ONE)
    assert download(x, 1) == 1


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("idle", {"grid": (0,)}),
        ("idle", {"grid": (1, 65536)}),
        ("idle", {"block": (1025,)}),
        ("idle", {"block": (32, 33)}),
        ("idle", {"block": (1, 1, 65)}),
        ("idle", {"shared": 48 * 1024 + 1}),
        ("bounded", {"block": (129,)}),
    ],
    ids=str,
)
def test_launch_beyond_a_limit_is_refused_and_not_sticky(module, name, shape):
    # CUDA does not say which status a block beyond __launch_bounds__ gives.
    status = "INVALID_VALUE|OUT_OF_RESOURCES" if name == "bounded" else "INVALID_VALUE"
    with pytest.raises(CudaError, match=status):
        launch(module, name, **shape)
    launch(module, name, block=(128,), shared=48 * 1024)


def test_static_shared_memory_counts_towards_the_limit(module):
    arguments = ("sum", allocate(1), np.int32(0), allocate(1))
    launch(module, *arguments, block=(32,), shared=48 * 1024 - 128)
    with pytest.raises(CudaError, match="INVALID_VALUE"):
        launch(module, *arguments, block=(32,), shared=48 * 1024 - 64)


def test_unknown_kernel_is_not_found(module):
    with pytest.raises(CudaError, match="NOT_FOUND"):
        launch(module, "absent")


def test_arguments_of_every_width_arrive(module):
    affine = np.dtype([("tag", "i1"), ("scale", "f8"), ("shift", "i4", 3)], align=True)
    out, mapping = allocate(6), np.array((1, 4.0, [0, 0, 10]), affine)
    launch(module, "unpack", np.int32(-3), np.int64(1 << 40), np.float32(0.5), mapping, out)
    assert download(out, 3, np.float64).tolist() == [-3, 1 << 40, 113]


def test_every_thread_of_a_3d_launch_runs_once(module):
    count = 2 * 3 * 4 * 5 * 6 * 7
    out = upload(np.zeros(count), np.int32)
    launch(module, "number_threads", out, grid=(2, 3, 4), block=(5, 6, 7))
    np.testing.assert_array_equal(download(out, count, np.int32), np.arange(count))


@pytest.mark.parametrize("threads", [32, 96, 1024])
def test_reduction_by_shuffles_and_a_barrier(module, threads):
    x, total = upload(np.arange(5000)), upload([0])
    launch(module, "sum", x, np.int32(5000), total, grid=(3,), block=(threads,))
    assert download(total, 1) == sum(range(5000))


def test_shuffles_keep_to_their_width_and_mask(module):
    out, lane = allocate(128), np.arange(32)
    launch(module, "shuffles", out, block=(32,))
    down, up, picked, ballot = download(out, 128, np.int32).reshape(4, 32)
    np.testing.assert_array_equal(down, np.where(lane % 8 < 5, lane + 3, lane))
    np.testing.assert_array_equal(up, np.where(lane % 16 >= 3, lane - 3, lane))
    np.testing.assert_array_equal(picked, np.where(lane < 16, 2, 18))
    np.testing.assert_array_equal(ballot, 0b11111)


def test_template_kernel_with_dynamic_shared_memory(module):
    x = upload(np.arange(100))
    launch(module, "_Z7reverseIfEvPT_", x, block=(100,), shared=400)
    np.testing.assert_array_equal(download(x, 100), np.arange(100)[::-1])


def test_math_functions(module):
    out, x = allocate(4), 2.0
    launch(module, "math", np.float32(x), np.float32("nan"), out)
    mixed = np.exp(x) + np.log(x) + x**0.5 + x**1.5 + np.tanh(x) + x + x**-0.5
    np.testing.assert_allclose(download(out, 4), [mixed, 4, 3, -2], rtol=1e-6)


@pytest.fixture
def blas(module):
    handle = Blas()
    yield handle
    handle("Destroy_v2")


def test_cublas_follows_its_stream_and_a_host_result_waits(module, blas):
    x, result, stream = upload([2]), np.zeros(1, np.float32), cu.StreamCreate(NON_BLOCKING)
    blas("SetStream_v2", stream)
    launch(module, "slowly_add", x, ONE, stream=stream)
    blas("Sdot_v2", 1, x, 1, x, 1, result.ctypes.data)
    assert result == 9


def test_cublas_reads_a_host_scalar_at_the_call_and_a_device_scalar_in_turn(module, blas):
    x, on_host, on_device = upload([0]), np.float32([3]), upload([1])
    launch(module, "slowly_add", x, ONE)
    blas("Sscal_v2", 1, on_host.ctypes.data, x, 1)
    on_host[0] = 100
    blas("SetPointerMode_v2", 1)
    launch(module, "slowly_add", on_device, ONE)
    blas("Sscal_v2", 1, on_device, x, 1)
    assert download(x, 1) == 6


def test_gemm_is_column_major_ignores_c_when_beta_is_zero_and_checks_lda(blas):
    a, b, c = upload([1, 2, 3, 4]), upload([1, 10]), upload([np.nan, np.nan])
    blas("Sgemm_v2", 0, 0, 2, 1, 2, 1.0, a, 2, b, 2, 0.0, c, 2)
    assert download(c, 2).tolist() == [31, 42]
    with pytest.raises(CudaError, match="INVALID_VALUE"):
        blas("Sgemm_v2", 0, 0, 2, 1, 2, 1.0, a, 1, b, 2, 0.0, c, 2)


def test_a_graph_keeps_arguments_as_captured_and_reads_memory_as_launched(module, blas):
    x, factor, stream = upload([0]), np.float32([3]), cu.StreamCreate(NON_BLOCKING)
    blas("SetStream_v2", stream)
    blas("SetWorkspace_v2", allocate(2**20), 2**22)
    blas("Sscal_v2", 1, 1.0, x, 1)
    launch(module, "slowly_add", x, ONE, stream=stream)
    cu.StreamSynchronize(stream)
    begin_capture(stream)
    launch(module, "slowly_add", x, ONE, stream=stream)
    blas("Sscal_v2", 1, factor.ctypes.data, x, 1)
    graph = end_capture(stream)
    factor[0] = 100
    assert read_on(stream, x) == 1
    cu.GraphLaunch(graph, blocking := cu.StreamCreate(0))
    assert download(x, 1) == 6
    cu.MemsetD32Async(x, 0, 1, LEGACY)
    cu.GraphLaunch(graph, blocking)
    cu.GraphExecDestroy(graph)
    assert download(x, 1) == 3


def test_a_thread_local_capture_leaves_other_threads_free(module, context):
    def copy():
        cu.CtxSetCurrent(context)
        return download(upload([7]), 1)

    stream = cu.StreamCreate(NON_BLOCKING)
    launch(module, "idle", stream=stream)
    begin_capture(stream)
    launch(module, "idle", stream=stream)
    copied = in_new_thread(copy)
    cu.GraphLaunch(end_capture(stream), stream)
    assert copied == 7


@pytest.mark.parametrize("unsafe", [lambda: allocate(1), cu.CtxSynchronize], ids=["alloc", "wait"])
def test_an_allocation_or_a_wait_spoils_a_capture(unsafe):
    begin_capture(stream := cu.StreamCreate(NON_BLOCKING))
    with pytest.raises(CudaError, match="CAPTURE_UNSUPPORTED"):
        unsafe()
    with pytest.raises(CudaError, match="CAPTURE_INVALIDATED"):
        cu.StreamEndCapture(stream)
    assert read_on(stream, upload([7])) == 7
