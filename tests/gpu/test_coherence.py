"""What Python can see stays true, whichever side wrote last."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import caffe_facade as caffe
from caffe_facade.backends.cpu import CPU
from caffe_facade.backends.cuda.memory import CudaMemory
from caffe_facade.net.net import executor_of
from caffe_facade.ops.protocol import Access
from tests.gpu.support import blob_of, scale
from tests.support import inputs, layer, make_net

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("in_context")]
SIZE = 6
DRAWN_ONES = 'dummy_data_param { shape { dim: 4 } data_filler { type: "uniform" min: 1 max: 1 } }'


def relu_net():
    """x is halved in place where negative, and y is x with the negatives doubled."""
    halve = layer("ReLU", "x", "x", "relu_param { negative_slope: 0.5 }", "halve")
    double = layer("ReLU", "x", "y", "relu_param { negative_slope: 2 }", "double")
    return make_net(inputs(x=[SIZE]) + halve + double)


def test_reading_data_does_not_lose_a_later_write_through_a_gpuarray():
    blob = blob_of([1, 1])
    array = blob.data_as_pycuda_gpuarray()
    kept = blob.data
    scale(5, array)
    assert_array_equal(blob.data, [5, 5])
    assert_array_equal(kept, [5, 5])


def test_a_host_write_is_uploaded_when_its_last_view_ends():
    blob = blob_of([1, 2, 3])
    array = blob.data_as_pycuda_gpuarray()
    tail = blob.data[1:]
    tail[0] = 7
    del tail
    assert_array_equal(array.get(), [1, 7, 3])


def test_a_view_from_before_the_loan_is_uploaded_when_it_ends_too():
    blob = blob_of([1, 2])
    kept, array = blob.data, blob.data_as_pycuda_gpuarray()
    kept[0] = 7
    del kept
    assert_array_equal(array.get(), [7, 2])


def test_writing_back_the_value_that_the_host_last_saw_is_not_missed():
    blob = blob_of([1, 1])
    array, kept = blob.data_as_pycuda_gpuarray(), blob.data
    scale(5, array)
    blob.data[...] = 1
    del kept
    assert_array_equal(array.get(), [1, 1])


def test_a_kept_view_sends_only_its_changed_elements_bit_for_bit():
    blob = blob_of([1, 2, 0, np.nan])
    array, kept = blob.data_as_pycuda_gpuarray(), blob.data
    array.set(np.full(4, 9, np.float32))
    kept[1:3] = 5, -0.0
    caffe.cublas_handle()
    assert array.get().tobytes() == np.array([9, 5, -0.0, 9], np.float32).tobytes()


def test_a_view_of_a_gpu_result_is_plain_and_outlives_its_net():
    net = relu_net()
    y = net.forward(x=np.arange(SIZE))["y"]
    del net
    gc.collect()
    y += 1
    assert (type(y), y.dtype, y.flags.c_contiguous) == (np.ndarray, np.float32, True)
    assert_array_equal(y, np.arange(SIZE) + 1)


def test_a_reshape_that_fits_keeps_the_address():
    blob = blob_of(np.arange(6))
    address = blob.gpu_data_ptr
    blob.reshape(2, 2)
    assert blob.gpu_data_ptr == address
    assert_array_equal(blob.data, [[0, 1], [2, 3]])


def test_a_smaller_batch_leaves_the_rest_of_its_blob_as_it_was():
    net = make_net(layer("DummyData", "", "x", DRAWN_ONES))
    blob = net.blobs["x"]
    blob.data[...] = 7
    blob.reshape(2)
    net.forward()
    blob.reshape(4)
    assert_array_equal(blob.data, [1, 1, 7, 7])


def test_another_threads_call_in_the_middle_of_a_cpu_pass_loses_no_write():
    blob = blob_of([1, 2])
    array, storage = blob.data_as_pycuda_gpuarray(), blob.values.storage
    storage.acquire(CPU, Access.WRITE)
    with ThreadPoolExecutor(1) as other:
        other.submit(caffe.cublas_handle).result()
    storage._host_array()[...] = 3, 4
    caffe.cublas_handle()
    assert_array_equal(array.get(), [3, 4])


def test_a_host_write_made_during_an_upload_is_sent_by_the_next(monkeypatch):
    blob = blob_of([1, 2])
    array, kept, upload = blob.data_as_pycuda_gpuarray(), blob.data, CudaMemory.upload

    def upload_while_another_thread_writes(memory, values):
        upload(memory, values)
        kept[1] = 4

    monkeypatch.setattr(CudaMemory, "upload", upload_while_another_thread_writes)
    kept[0] = 3
    caffe.cublas_handle()
    caffe.cublas_handle()
    assert_array_equal(array.get(), [3, 4])


class Tracked:
    """A blob, the views and loans that a script holds, and the values that it must have."""

    def __init__(self, blob, random):
        self.blob, self.random = blob, random
        self.model = np.zeros(SIZE, np.float32)
        self.views, self.arrays = [], []

    def some(self):
        return self.random.random(SIZE) < self.random.choice([0.3, 1.0])

    def read(self):
        assert_array_equal(self.blob.data, self.model)
        for view in self.views:
            assert_array_equal(view, self.model)

    def write(self):
        where, value = self.some(), self.random.integers(-2, 3)  # So few that old values recur.
        self.blob.data[where] = self.model[where] = value
        if self.views:
            caffe.cublas_handle()

    def keep_view(self):
        self.views.append(self.blob.data[:])

    def drop_views(self):
        self.views.clear()

    def write_through_view(self):
        if self.views:
            where = self.some()
            self.views[0][where] = self.model[where] = self.random.standard_normal()

    def borrow(self):
        self.arrays.append(self.blob.data_as_pycuda_gpuarray())

    def drop_loans(self):
        self.arrays.clear()

    def write_through_loan(self):
        if self.arrays:
            scale(-2, self.arrays[0])
            self.model *= -2

    def read_through_loan(self):
        if self.arrays:
            caffe.cublas_handle()
            assert_array_equal(self.arrays[-1].get(), self.model)

    def scale_as_a_blob(self):
        if caffe.check_mode_gpu():
            caffe.pycuda_util.scal(0.5, self.blob)
            self.model *= 0.5

    ACTIONS = (
        *(read, write, keep_view, drop_views, write_through_view, borrow, drop_loans),
        *(write_through_loan, read_through_loan, scale_as_a_blob),
    )


@pytest.mark.parametrize("seed", range(8))
def test_any_mix_of_views_loans_passes_and_modes_matches_numpy(seed):
    random, net = np.random.default_rng(seed), relu_net()
    x, y = (Tracked(net.blobs[name], random) for name in "xy")
    for _ in range(600):
        chance = random.random()
        if chance < 0.06:
            random.choice([caffe.set_mode_cpu, caffe.set_mode_gpu])()
        elif chance < 0.2:
            # `net.forward` would read y, and so hide what a solver's passes leave behind.
            executor_of(net).forward()
            x.model = np.where(x.model > 0, x.model, x.model * 0.5)
            y.model = np.where(x.model > 0, x.model, x.model * 2)
        else:
            random.choice(Tracked.ACTIONS)(random.choice([x, y]))
    x.read()
    y.read()
