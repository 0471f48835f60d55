import _thread
import gc
import operator

import numpy as np
import pytest

import caffe_facade as caffe
from caffe_facade.errors import ShapeError
from tests.support import inputs, layer, make_net


@pytest.mark.parametrize(
    ("given", "shape"),
    [
        ([], ()),
        ([2, 0], (2, 0)),
        (range(2, 4), (2, 3)),
        (np.array([4, 5]), (4, 5)),
        ([6 / 2], (3,)),
    ],
)
def test_a_blob_takes_any_iterable_of_whole_numbers(given, shape):
    blob = caffe.Blob(iter(given))
    assert blob.shape == shape and all(type(size) is int for size in blob.shape)
    for array in blob.data, blob.diff:
        np.testing.assert_array_equal(array, np.zeros(shape, np.float32), strict=True)
        assert array.flags.writeable and array.flags.c_contiguous


@pytest.mark.parametrize("shape", [[-1], [1.5], ["3"], [None], 7, [2**16, 2**16], [1] * 33])
def test_a_bad_shape_is_refused(shape):
    with pytest.raises(ShapeError, match="shape"):
        caffe.Blob(shape)


def test_legacy_sizes_pad_with_ones():
    blob = caffe.Blob([2, 3])
    assert (blob.num, blob.channels, blob.height, blob.width, blob.count) == (2, 3, 1, 1, 6)
    with pytest.raises(ShapeError, match="at most 4 axes"):
        _ = caffe.Blob([1] * 5).num


def test_a_reshape_keeps_the_values_unless_it_grows():
    blob = caffe.Blob([6])
    old = blob.data
    old[...] = range(6)
    blob.reshape(2, 2)
    assert blob.data.tolist() == [[0, 1], [2, 3]]
    blob.reshape(7)
    assert not blob.data.any() and old.tolist() == [0, 1, 2, 3, 4, 5]


def test_a_view_taken_long_ago_feeds_the_next_pass_and_outlives_the_net(device):
    net = make_net(inputs(x=(3,)) + layer("ReLU"))
    x = net.blobs["x"].data
    net.forward()
    x[...] = -1, 2, 3
    y = net.forward()["y"]
    del net
    gc.collect()
    assert y.tolist() == [0, 2, 3]


@pytest.mark.parametrize("view", ["data", "data_view"])
def test_ctrl_c_is_not_lost_as_a_view_ends(device, view):
    net = make_net(inputs(x=[2]) + layer("ReLU"))
    views = [getattr(net.blobs["x"], view)]
    net.forward()
    with pytest.raises(KeyboardInterrupt):
        # No bytecode runs between the two calls, so a finalizer would be first to meet the signal.
        list(map(operator.call, [_thread.interrupt_main, views.clear]))
