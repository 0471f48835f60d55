import gc

import numpy as np
import pytest

import caffe_facade as caffe
from caffe_facade.errors import ShapeError, UsageError
from tests.gpu.producer import IS_COPIED, managed_tensor_in
from tests.support import inputs, layer, make_net

KEYS = [
    np.s_[...],
    np.s_[1],
    np.s_[:, 1:, ::2],
    np.s_[::-1, ..., -2],
    np.s_[1, 2, 3],
    np.s_[None, :, 2:2],
]
VALUES = np.arange(-10, 14, dtype=np.float32).reshape(2, 3, 4)


@pytest.fixture
def net():
    net = make_net(inputs(x=VALUES.shape) + layer("ReLU"))
    net.blobs["x"].data[...] = VALUES
    return net


@pytest.mark.parametrize("key", KEYS, ids=str)
def test_a_view_slices_as_numpy_does(device, net, key):
    whole = net.blobs["x"].data_view
    view, expected = whole[key], VALUES[key] if np.ndim(VALUES[key]) else VALUES[*key, ...]
    np.testing.assert_array_equal(view.to_numpy(), expected, strict=True)
    assert view.device == caffe.current_device()
    assert view.is_contiguous == expected.flags.c_contiguous
    assert hasattr(view, "__cuda_array_interface__") == (device == "gpu")
    if expected.size:
        assert view.strides == expected.strides
        assert view.address - whole.address == expected.ctypes.data - VALUES.ctypes.data


@pytest.mark.parametrize("key", [2, (0, 0, 0, 0), (..., ...)])
def test_an_index_outside_a_view_is_refused(net, key):
    with pytest.raises(IndexError):
        net.blobs["x"].data_view[key]


def test_a_view_outlives_its_blob_and_net(device):
    net = make_net(inputs(x=(3,)) + layer("ReLU"))
    net.forward(x=[-1, 2, 3])
    view = net.blobs["y"].data_view[::-1]
    del net
    gc.collect()
    assert view.to_numpy().tolist() == [3, 2, 0]


@pytest.mark.parametrize("share", [np.asarray, np.from_dlpack])
def test_numpy_shares_the_memory(net, share):
    array = share(net.blobs["x"].diff_view[:, ::-2])
    net.blobs["x"].diff[...] = VALUES
    np.testing.assert_array_equal(array, VALUES[:, ::-2])


def test_a_copy_through_dlpack_is_writable_where_numpy_can_tell(device, net):
    view, versioned = net.blobs["x"].data_view, np.lib.NumpyVersion(np.__version__) >= "2.1.0"
    capsule = view.__dlpack__(max_version=(1, 0), dl_device=(1, 0), copy=True)
    assert ("dltensor_versioned" in repr(capsule)) == versioned
    if versioned:
        assert managed_tensor_in(capsule).flags == IS_COPIED
        copy = np.from_dlpack(view, device="cpu", copy=True)
        copy += 1
        np.testing.assert_array_equal([copy - 1, net.blobs["x"].data], [VALUES, VALUES])


@pytest.mark.torch
def test_pytorch_shares_the_memory_and_feeds_the_net(net):
    import torch

    tensor = torch.from_dlpack(net.blobs["x"].data_view[:, 1])
    tensor += 100
    assert net.forward()["y"][:, 1].tolist() == (VALUES[:, 1] + 100).tolist()
    source = torch.tensor(VALUES.T.copy(), dtype=torch.float64).permute(2, 1, 0)
    np.testing.assert_array_equal(net.forward(x=source)["y"], np.maximum(VALUES, 0))


def test_a_blob_takes_a_reversed_view_of_itself(device, net):
    blob = net.blobs["x"]
    blob.copy_from(blob.data_view[::-1, ::-1, ::-1])
    np.testing.assert_array_equal(blob.data, VALUES[::-1, ::-1, ::-1])


def test_copy_from_broadcasts_blobs_and_refuses_what_does_not_fit(device, net):
    blob, row = net.blobs["x"], caffe.Blob([4])
    row.copy_from([1, 2, 3, 4])
    blob.copy_from(row)
    with pytest.raises(ShapeError, match=r"\(2, 3, 4\).*\(3,\)"):
        blob.copy_from(row.data_view[1:])
    with pytest.raises(UsageError, match="str is not an array"):
        blob.copy_from("weights")
    np.testing.assert_array_equal(blob.data, np.broadcast_to([1, 2, 3, 4], (2, 3, 4)))
