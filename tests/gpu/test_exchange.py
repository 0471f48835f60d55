"""Views and copies between blobs and other libraries' GPU arrays."""

import numpy as np
import pytest

import caffe_facade as caffe
from caffe_facade.errors import UsageError
from tests import gpusim
from tests.support import inputs, layer, make_net

pytestmark = pytest.mark.gpu
VALUES = np.arange(-10, 14, dtype=np.float32).reshape(2, 3, 4)


@pytest.fixture
def net(gpu_mode):
    return make_net(inputs(x=VALUES.shape) + layer("ReLU"))


@pytest.fixture
def gpuarray(in_context):
    from pycuda import gpuarray

    return gpuarray


def test_pycuda_writes_through_a_views_interface(net, gpuarray):
    net.blobs["x"].data[...] = VALUES
    view = net.blobs["x"].data_view[1]
    interface = view.__cuda_array_interface__
    array = gpuarray.GPUArray(
        interface["shape"], interface["typestr"], gpudata=interface["data"][0]
    )
    array.set(2 * array.get())
    np.testing.assert_array_equal(net.forward()["y"], np.maximum([VALUES[0], 2 * VALUES[1]], 0))
    assert view[:0].__cuda_array_interface__["data"][0] == 0
    with pytest.raises(TypeError, match="to_numpy"):
        np.asarray(view)


def test_a_strided_gpuarray_feeds_the_net(net, gpuarray):
    wide = np.repeat(VALUES, 2, axis=2)[::-1].copy()
    outputs = net.forward(x=gpuarray.to_gpu(wide)[::-1, :, 1::2])
    np.testing.assert_array_equal(outputs["y"], np.maximum(VALUES, 0))
    with pytest.raises(UsageError, match="float32, not float64"):
        net.forward(x=gpuarray.to_gpu(VALUES.astype(np.float64)))


@pytest.mark.simulator
def test_copying_on_one_gpu_spares_the_host(net, gpuarray):
    source, other = gpuarray.to_gpu(VALUES), caffe.Blob(VALUES.shape)
    before = gpusim.counters()
    other.copy_from(source)
    net.blobs["x"].copy_from(other.data_view[::-1])
    used = gpusim.counters() - before
    assert (used.bytes_to_host, used.bytes_to_device) == (0, 0)
    np.testing.assert_array_equal(net.blobs["x"].data, VALUES[::-1])


def test_a_net_on_the_cpu_takes_a_gpu_array(net, gpuarray):
    outputs = net.cpu().forward(x=gpuarray.to_gpu(VALUES))
    np.testing.assert_array_equal(outputs["y"], np.maximum(VALUES, 0))


@pytest.mark.hardware
@pytest.mark.torch
@pytest.mark.parametrize("way", ["from_dlpack", "as_tensor"])
def test_pytorch_shares_gpu_memory_both_ways(net, way):
    import torch

    with torch.cuda.stream(torch.cuda.Stream()):
        net.forward(x=torch.tensor(VALUES.T.copy(), device="cuda").permute(2, 1, 0))
    view = net.blobs["y"].data_view[:, 1:]
    tensor = (
        torch.from_dlpack(view) if way == "from_dlpack" else torch.as_tensor(view, device="cuda")
    )
    assert tensor.data_ptr() == view.address
    tensor += 1
    np.testing.assert_array_equal(net.blobs["y"].data[:, 1:], np.maximum(VALUES, 0)[:, 1:] + 1)


@pytest.mark.hardware
@pytest.mark.cupy
@pytest.mark.parametrize("way", ["from_dlpack", "asarray"])
def test_cupy_shares_gpu_memory_both_ways(net, way):
    import cupy

    net.forward(x=cupy.asarray(VALUES[::-1].copy())[::-1])
    view = net.blobs["y"].data_view[:, 1:]
    array = getattr(cupy, way)(view)
    assert array.data.ptr == view.address
    array += 1
    np.testing.assert_array_equal(net.blobs["y"].data[:, 1:], np.maximum(VALUES, 0)[:, 1:] + 1)
