import tracemalloc

import h5py
import numpy as np
import pytest

from caffe_facade.formats import blobs
from tests.support import inputs, layer, make_net


def product(name, size=2, options=""):
    sizes = f'inner_product_param {{ num_output: {size} weight_filler {{ type: "gaussian" }} }}'
    return layer("InnerProduct", "x", name, f"{sizes} {options}", name)


def test_weights_over_the_limit_become_hdf5_under_the_same_name(monkeypatch, capfd, tmp_path):
    text = inputs(x=(1, 100)) + product("a", 100)
    net = make_net(text)
    net.save("small")
    size = (tmp_path / "small").stat().st_size
    monkeypatch.setattr(blobs, "_LARGEST_MESSAGE", size + 1000)
    net.save("small")
    assert not h5py.is_hdf5("small") and "HDF5" not in capfd.readouterr().err
    monkeypatch.setattr(blobs, "_LARGEST_MESSAGE", size - 1)
    net.save("large")
    assert h5py.is_hdf5("large") and "large is written in the HDF5" in capfd.readouterr().err
    np.testing.assert_equal(make_net(text, weights="large").params_data, net.params_data)


@pytest.mark.parametrize("name", ["b", "scope/b", "/b/Conv"])
def test_they_serve_a_net_that_has_only_the_second_user_of_a_shared_blob(name, monkeypatch):
    monkeypatch.setattr(blobs, "_LARGEST_MESSAGE", 0)
    first, second = (product(each, options='param { name: "w" }') for each in ("a", name))
    net = make_net(inputs(x=(1, 3)) + first + second)
    net.save("large")
    deploy = make_net(inputs(x=(1, 3)) + product(name), weights="large")
    np.testing.assert_equal(deploy.params[name][0].data, net.params["a"][0].data)


def test_hdf5_weights_are_not_copied_in_memory():
    net = make_net(inputs(x=(1, 2000)) + product("a", 1000))
    tracemalloc.start()
    net.save_hdf5("weights")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < net.params["a"][0].data.nbytes / 4
