"""`pycuda_util.axpy`, `scal`, `copy` and `average`."""

import ctypes

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import caffe_facade as caffe
from caffe_facade.backends.cuda import driver
from caffe_facade.errors import ShapeError, UsageError
from caffe_facade.pycuda_util import average, axpy, copy, scal
from tests.gpu.support import blob_of
from tests.support import assert_close

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("in_context")]


def to_gpu(values, dtype=np.float32):
    from pycuda import gpuarray

    return gpuarray.to_gpu(np.array(values, dtype))


def read(array):
    return array.data if isinstance(array, caffe.Blob) else array.get()


@pytest.fixture(params=[blob_of, to_gpu], ids=["blobs", "gpuarrays"])
def make(request):
    return request.param


def test_axpy_scal_and_copy_work_in_place(make):
    x, y, z = make([[1, 2, 3]]), make([10, 20, 30]), make([0, 0, 0])
    axpy(2, x, y)
    copy(y, z)
    scal(-0.5, y)
    assert_array_equal(read(x), [[1, 2, 3]])
    assert_array_equal(read(y), [-6, -12, -18])
    assert_array_equal(read(z), [12, 24, 36])


@pytest.mark.parametrize(
    ("terms", "out"), [([0, 1, 2], None), ([0, 1, 2], 2), ([0, 1], 2), ([1, 0, 1], 1), ([0], None)]
)
def test_average_writes_the_mean_and_leaves_the_other_arrays(make, random, terms, out):
    values = random.standard_normal((3, 17), np.float32)
    arrays = [make(row) for row in values]
    average((arrays[n] for n in terms), None if out is None else arrays[out])
    values[out or 0] = values[terms].mean(axis=0)
    assert_close([read(array) for array in arrays], values)


def test_a_contiguous_slice_changes_only_its_own_elements():
    blob = blob_of(np.ones((3, 2)))
    scal(5, blob.data_as_pycuda_gpuarray()[1])
    assert_array_equal(blob.data, [[1, 1], [5, 5], [1, 1]])


@pytest.mark.parametrize(
    "operation",
    [lambda x, y: axpy(1, x, y), copy, lambda x, y: average([y, y, x])],
    ids=["axpy", "copy", "average"],
)
@pytest.mark.parametrize(
    ("make_input", "error", "message"),
    [
        (lambda: caffe.Blob((5,)), ShapeError, "one size"),
        (lambda: to_gpu(np.ones(4), np.float64), UsageError, "not float64"),
        (lambda: to_gpu(np.ones(4), np.int32), UsageError, "not int32"),
        (lambda: to_gpu(np.ones(8))[::2], UsageError, "contiguous"),
        (lambda: to_gpu(np.ones((2, 2))).T, UsageError, "contiguous"),
        (lambda: np.ones(4, np.float32), UsageError, "not ndarray"),
        (lambda: caffe.Blob((4,)).data_as_pycuda_gpuarray().gpudata, UsageError, "and gpuarrays"),
    ],
    ids=["size", "float64", "int32", "strided", "transposed", "host", "pointer"],
)
def test_an_unfit_array_is_refused_before_any_write(operation, make_input, error, message):
    target = blob_of([1, 2, 3, 4])
    with pytest.raises(error, match=message):
        operation(make_input(), target)
    assert_array_equal(target.data, [1, 2, 3, 4])


def test_partly_overlapping_arrays_are_refused():
    array = to_gpu(np.ones(4))
    with pytest.raises(UsageError, match="overlaps"):
        copy(array[:3], array[1:])


def test_the_average_of_nothing_is_refused():
    with pytest.raises(UsageError, match="at least one"):
        average([])


def test_arithmetic_is_refused_in_cpu_mode():
    caffe.set_mode_cpu()
    with pytest.raises(ValueError, match="set_mode_gpu"):
        scal(2, blob_of([1]))


def test_a_users_pointer_mode_does_not_reach_the_arithmetic():
    set_mode = driver.load_library("cublas").cublasSetPointerMode_v2
    handle, blob = ctypes.c_void_p(caffe.cublas_handle()), blob_of([1, 2])
    assert set_mode(handle, 1) == 0
    try:
        scal(2, blob)
    finally:
        set_mode(handle, 0)
    assert_array_equal(blob.data, [2, 4])
