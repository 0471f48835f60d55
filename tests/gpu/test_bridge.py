"""Blobs in the hands of the real PyCUDA and scikit-cuda."""

import copy
import gc

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import caffe_facade as caffe
from caffe_facade import pycuda_util
from tests.gpu.support import blob_of, parameters_of, scale
from tests.support import assert_all_close, assert_close, lenet_solver, weights_of

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("in_context")]


def test_saxpy_into_every_diff_is_seen_in_params_diff(either_blas):
    solver = lenet_solver()
    solver.forward_backward()
    net = solver.net
    data, diffs = copy.deepcopy(net.params_data), copy.deepcopy(net.params_diff)
    for blob in parameters_of(net):
        x, y = blob.data_as_pycuda_gpuarray(), blob.diff_as_pycuda_gpuarray()
        either_blas.cublasSaxpy(caffe.cublas_handle(), x.size, 0.5, x.gpudata, 1, y.gpudata, 1)
    assert net.params_diff[3].shape == (11, 1, 1, 1)
    assert_all_close(net.params_diff, [dw + 0.5 * w for w, dw in zip(data, diffs, strict=True)])


def test_scopy_saxpy_and_sscal_average_ten_arrays(either_blas, random):
    values = random.standard_normal((10, 3, 7), np.float32)
    first, *others = (blob_of(row).data_as_pycuda_gpuarray() for row in values)
    mean, handle = caffe.Blob((3, 7)), caffe.cublas_handle()
    total = mean.data_as_pycuda_gpuarray()
    either_blas.cublasScopy(handle, total.size, first.gpudata, 1, total.gpudata, 1)
    for array in others:
        either_blas.cublasSaxpy(handle, total.size, 1.0, array.gpudata, 1, total.gpudata, 1)
    either_blas.cublasSscal(handle, total.size, 0.1, total.gpudata, 1)
    assert_close(mean.data, values.mean(axis=0))


def test_sgemm_multiplies_blobs_by_their_bare_addresses(either_blas, random):
    left, right = random.standard_normal((3, 5)), random.standard_normal((5, 4))
    a, b, c = blob_of(left), blob_of(right), caffe.Blob((3, 4))
    factors = b.gpu_data_ptr, 4, a.gpu_data_ptr, 5
    handle = caffe.cublas_handle()
    either_blas.cublasSgemm(handle, "n", "n", 4, 3, 5, 1.0, *factors, 0.0, c.gpu_diff_ptr, 4)
    assert type(handle) is type(c.gpu_diff_ptr) is int
    assert_close(c.diff, left @ right)


def test_gpuarrays_taken_once_stay_right_across_steps_and_host_access():
    caffe.set_mode_cpu()
    reference, expected = lenet_solver(), []
    for turn in range(4):
        reference.step(2)
        for weights in reference.net.params_data:
            weights *= 0.9
            weights.flat[turn % weights.size] = 0.25
            weights *= 1.05
        expected.append(weights_of(reference.net))

    caffe.set_mode_gpu()
    solver = lenet_solver()
    blobs = parameters_of(solver.net)
    arrays = [blob.data_as_pycuda_gpuarray() for blob in blobs]
    for turn in range(4):
        solver.step(2)
        for blob, array in zip(blobs, arrays, strict=True):
            scale(0.9, array)
            blob.data.flat[turn % blob.count] = 0.25
            scale(1.05, array)
        for array, weights in zip(arrays, expected[turn], strict=True):
            assert_close(array.get().ravel(), weights.ravel(), 1e-4)
        assert_all_close(solver.net.params_data, expected[turn], 1e-4)


def test_assigning_params_data_reaches_gpuarrays_on_loan():
    net = lenet_solver().net
    arrays = [blob.data_as_pycuda_gpuarray() for blob in parameters_of(net)]
    net.params_data = [np.full_like(view, n) for n, view in enumerate(net.params_data)]
    assert [np.unique(array.get()).tolist() for array in arrays] == [[n] for n in range(6)]


def test_a_gpuarray_is_a_real_one_over_the_blobs_own_memory():
    from pycuda.gpuarray import GPUArray

    blob = caffe.Blob((2, 3))
    data, diff = blob.data_as_pycuda_gpuarray(), blob.diff_as_pycuda_gpuarray()
    assert (type(data), data.shape, data.dtype) == (GPUArray, (2, 3), np.float32)
    assert data.ptr == blob.gpu_data_ptr != blob.gpu_diff_ptr == diff.ptr


@pytest.mark.parametrize("ending", ["dropped", "regrown"])
def test_a_slice_of_a_gpuarray_outlives_its_blobs_memory(ending):
    blob = blob_of([1, 2, 3, 4])
    tail = blob.data_as_pycuda_gpuarray()[2:]
    if ending == "regrown":
        blob.reshape(100)
    else:
        del blob
    gc.collect()
    successors = [blob_of([9] * 4).data_as_pycuda_gpuarray() for _ in range(4)]
    scale(2, tail)
    assert_array_equal(tail.get(), [6, 8])
    assert_array_equal([array.get() for array in successors], 9)


def test_gpudata_kept_without_its_array_is_still_a_loan(blas):
    blob = blob_of([1, 2])
    pointer = blob.data_as_pycuda_gpuarray().gpudata
    assert_array_equal(blob.data, [1, 2])
    blas.cublasSscal(caffe.cublas_handle(), 2, 3.0, pointer, 1)
    assert_array_equal(blob.data, [3, 6])


def test_a_source_module_kernel_edits_a_blob():
    from pycuda.compiler import SourceModule

    source = """
    #include <caffe/util/device_alternate.hpp>
    __global__ void add_index(int n, const float* x, float* y) {
      CUDA_KERNEL_LOOP(i, n) { y[i] = x[i] + i; }
    }
    """
    module = SourceModule(source, include_dirs=pycuda_util.caffe_include_dirs)
    blob = blob_of(np.full(1300, 5))
    x, y = blob.data_as_pycuda_gpuarray(), blob.diff_as_pycuda_gpuarray()
    launch = pycuda_util.block_and_grid(blob.count)
    module.get_function("add_index")(np.int32(blob.count), x, y.gpudata, **launch)
    assert_array_equal(blob.diff, np.arange(1300) + 5)


def test_a_blob_with_no_axes_lends_its_one_element():
    blob = blob_of(3)
    array = blob.data_as_pycuda_gpuarray()
    scale(2, array)
    assert (array.shape, array.get(), blob.data) == ((), 6, 6)


@pytest.mark.parametrize("shape", [(0,), (2, 0, 3)])
def test_an_empty_blob_lends_an_empty_array(shape):
    blob = caffe.Blob(shape)
    array = blob.data_as_pycuda_gpuarray()
    pycuda_util.average([array, blob])
    assert array.get().shape == blob.data.shape == shape
    assert array.__cuda_array_interface__["data"][0] == 0


@pytest.mark.parametrize(("count", "blocks"), [(0, 0), (1, 1), (512, 1), (513, 2)])
def test_launch_sizes_cover_the_elements_and_never_make_an_empty_grid(count, blocks):
    assert (caffe.get_cuda_num_threads(), caffe.get_blocks(count)) == (512, blocks)
    assert pycuda_util.block_and_grid(count) == {"block": (512, 1, 1), "grid": (blocks or 1, 1, 1)}
