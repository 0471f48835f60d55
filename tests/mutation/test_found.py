"""Faults that only a long search meets."""

import h5py
import numpy as np
import pytest

from caffe_facade.errors import FileError, ShapeError, WeightsError
from tests.mutation import seeds
from tests.support import data_layer, lenet_solver, make_net


@pytest.mark.parametrize(
    ("source", "message"),
    [(r"a\000b", "zero byte"), ("x" * 5000, "too long")],
    ids=["zero", "long"],
)
def test_a_name_that_no_file_can_have_is_a_file_error(source, message):
    with pytest.raises(FileError, match=message):
        make_net(data_layer(source))


def test_windows_too_large_for_a_blob_are_refused():
    seeds.write_data()
    with pytest.raises(ShapeError, match="too large"):
        make_net(seeds.SOURCES["WindowData"].replace("crop_size: 4", f"crop_size: {2**31}"))


@pytest.mark.parametrize("name", ["history/0", "extras", "iter", "learned_net"])
@pytest.mark.parametrize("stand_in", ["a type", "8 GB"])
def test_a_states_dataset_is_checked_before_it_is_read(name, stand_in):
    solver = lenet_solver("snapshot_format: HDF5")
    solver.snapshot()
    with h5py.File("small_iter_0.solverstate.h5", "r+") as file:
        del file[name]
        if stand_in == "a type":
            file[name] = np.dtype("f4")
        else:
            file.create_dataset(name, (2**31 - 1,), "f4", chunks=(1,))
    with pytest.raises(WeightsError, match=r"shape|dataset"):
        solver.restore("small_iter_0.solverstate.h5")
