import os
from pathlib import Path

import h5py
import numpy as np
import pytest

import caffe_facade as caffe
from caffe_facade.errors import FileError, WeightsError
from tests.support import inputs, layer, lenet_solver, make_net, weights_of, write


def product(name, top, options=""):
    sizes = 'inner_product_param { num_output: 2 weight_filler { type: "gaussian" } }'
    return layer("InnerProduct", "x", top, f"{sizes} {options}", name)


def write_weights(datasets, **options):
    with h5py.File("weights", "w", **options) as file:
        file.update(datasets)


def test_weights_are_recognised_by_content_and_may_be_doubles():
    saved = {"data/fc/0": np.eye(2), "data/fc/1": [5, 6], "data/other/0": [1]}
    write_weights(saved, userblock_size=1024)
    net = make_net(inputs(x=(1, 2)) + product("fc", "y"), weights="weights")
    assert net.forward(x=np.array([[1, 2]]))["y"].tolist() == [[6, 8]]


@pytest.mark.parametrize(
    ("datasets", "message"),
    [
        ({"data/fc/0": np.eye(2), "data/fc/1": [1, 2, 3]}, r"blob 1 of layer 'fc'.*\(3,\).*\(2,\)"),
        ({"data/fc/0": np.eye(2)}, "layer 'fc' has 1 blobs, but this net needs 2"),
        ({f"data/fc/{n}": np.eye(2) for n in range(3)}, "layer 'fc' has 3 blobs"),
        ({"data/fc/0": "text", "data/fc/1": [1, 2]}, "numbers are needed"),
        ({"data": np.eye(2)}, "does not hold weights"),
    ],
)
def test_weights_that_do_not_fit_change_nothing(datasets, message):
    write_weights(datasets)
    net = make_net(inputs(x=(1, 2)) + product("fc", "y"))
    before = weights_of(net)
    with pytest.raises(WeightsError, match=f"weights: .*{message}"):
        net.copy_from("weights")
    np.testing.assert_equal(net.params_data, before)


def test_a_truncated_file_is_named():
    write_weights({"data/fc/0": np.eye(50)})
    os.truncate("weights", 3000)
    with pytest.raises(FileError, match="Cannot read weights as an HDF5 file"):
        make_net(inputs(x=(1, 2)), weights="weights")


def test_a_snapshot_has_caffes_layout_with_shared_data_stored_once(device):
    shared = 'param { name: "w" }'
    text = inputs(x=(1, 2)) + product("a", "y", shared) + product("a/b", "z", shared)
    options = 'snapshot_format: HDF5 snapshot_diff: true snapshot_prefix: "s" lr_policy: "fixed"'
    solver = caffe.get_solver(write(f'net: "{write(text)}" {options}'))
    solver.net.params["a"][0].diff[...] = 7
    solver.snapshot()
    with h5py.File("s_iter_0.caffemodel.h5") as file:
        assert list(file["data/a"]) == ["0", "1", "b"] and list(file["data/a/b"]) == ["1"]
        assert file["diff/a/b/0"][()].tolist() == [[7, 7], [7, 7]]
    with h5py.File("s_iter_0.solverstate.h5") as file:
        assert file["iter"][()].tolist() == file["current_step"][()].tolist() == [0]
        assert file["learned_net"][()] == b"s_iter_0.caffemodel.h5"
        assert file["learned_net"].dtype == "S23"  # With the terminator.
        assert [blob.shape for blob in file["history"].values()] == [(2, 2), (2,), (2,)]
    loaded = make_net(text, weights="s_iter_0.caffemodel.h5")
    np.testing.assert_equal(loaded.params_data, solver.net.params_data)


def test_a_run_resumes_from_an_hdf5_snapshot(device):
    first = lenet_solver("snapshot_format: HDF5", batch=48)
    first.step(2)
    first.snapshot()
    first.step(2)
    second = lenet_solver(batch=48)
    second.restore(Path("small_iter_2.solverstate.h5"))
    second.step(2)
    assert second.iter == 4
    np.testing.assert_equal(second.net.params_data, first.net.params_data)
    with pytest.raises(WeightsError, match="not a solver state"):
        second.restore("small_iter_2.caffemodel.h5")
