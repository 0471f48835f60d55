"""A solver's paths are tried from the working folder, and then from its own."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import caffe_facade as caffe
from caffe_facade.errors import FileError
from tests.support import layer, lenet_solver, weights_of, write


@pytest.fixture
def trained(monkeypatch, tmp_path):
    """Sets a project up in a folder, and leaves that folder. Returns the project's weights."""
    (project := tmp_path / "my projéct").mkdir()
    with monkeypatch.context() as inside:
        inside.chdir(project)
        Path("snapshots").mkdir()
        (solver := lenet_solver("snapshot: 2")).step(2)
    return weights_of(solver.net)


def solver_with(options):
    text = f'net: "net.prototxt" base_lr: 0.1 lr_policy: "fixed" {options}'
    return caffe.get_solver(Path(write(text, "my projéct/other.prototxt")))


def test_the_net_its_data_the_weights_and_the_snapshots_are_found(trained):
    solver = solver_with('weights: "small_iter_2.caffemodel" snapshot_prefix: "snapshots/a"')
    np.testing.assert_equal(solver.net.params_data, trained)
    solver.step(1)
    solver.snapshot()
    assert Path("my projéct/snapshots/a_iter_1.solverstate").exists()


def test_the_working_folder_comes_first(trained):
    write('layer { name: "own" type: "Input" top: "x" }', "net.prototxt")
    Path("snapshots").mkdir()
    solver = solver_with('snapshot_prefix: "snapshots/a"')
    assert list(solver.net.layer_dict) == ["own"]
    solver.snapshot()
    assert Path("snapshots/a_iter_0.solverstate").exists()


@pytest.mark.parametrize("root", ["", "./"])
@pytest.mark.parametrize(("folders", "shade"), [(["project"], 7), (["project", "."], 1)])
def test_images_are_found_where_the_first_one_is(root, folders, shade):
    for folder in folders:
        Path(folder).mkdir(exist_ok=True)
        Image.new("L", (1, 1), len(folder)).save(f"{folder}/a b.png")
    write("a b.png 0", "project/list")
    options = f'image_data_param {{ source: "list" root_folder: "{root}" batch_size: 1 }}'
    text = f"net_param {{ {layer('ImageData', '', 'x label', options)} }}"
    assert (caffe.get_solver(write(text, "project/solver")).net.forward()["x"] == shade).all()


def test_latest_finds_what_a_run_in_the_solvers_folder_wrote(trained, capsys):
    (solver := solver_with('snapshot_prefix: "small"')).restore("latest")
    assert "The working folder has no snapshot" in capsys.readouterr().err
    np.testing.assert_equal(solver.net.params_data, trained)


def test_a_path_in_neither_folder_is_named_as_written(trained):
    with pytest.raises(FileError, match=r"Cannot read absent\.caffemodel"):
        solver_with('weights: "absent.caffemodel"')
