"""Paths may be `Path` objects, with spaces and accents, in every call and in every file."""

from pathlib import Path

import h5py
import numpy as np
import pytest
from PIL import Image

import caffe_facade as caffe
from caffe_facade.formats.definitions import read_net
from tests.support import inputs, layer, lenet_files

NET = inputs(x=(1, 3, 2, 2)) + layer(
    "InnerProduct", options="inner_product_param { num_output: 1 bias_filler { value: 7 } }"
)


@pytest.fixture
def folder():
    folder = Path("mes données")
    folder.mkdir()
    (folder / "net").write_text(NET)
    Image.new("RGB", (2, 2), (255, 0, 0)).save(folder / "é 1.png")
    return folder


@pytest.mark.parametrize("save", ["save", "save_hdf5"])
def test_nets_take_paths(folder, save):
    model, weights, image = folder / "net", folder / "poids é", folder / "é 1.png"
    net = caffe.Net(model, caffe.TEST)
    net.params["innerproduct"][1].data[...] = 9
    getattr(net, save)(weights)
    nets = [caffe.Net(model, weights, caffe.TEST), caffe.Net(model, caffe.TEST, weights=weights)]
    for load in "copy_from", "load_hdf5":
        nets.append(caffe.Net(model, caffe.TEST))
        getattr(nets[-1], load)(weights)
    assert [net.forward()["y"].item() for net in nets] == [9] * 4
    pixels = caffe.io.load_image(image)
    assert caffe.Classifier(model, weights).predict([pixels], oversample=False).item() == 9
    (found,) = caffe.Detector(model, weights).detect_windows([(image, [[0, 0, 2, 2]])])
    assert found["prediction"].item() == 9


def test_solvers_take_paths():
    path = Path(lenet_files("max_iter: 2 snapshot: 1")).rename("solveur é")
    caffe.get_solver(path).solve()
    state = Path("small_iter_1.solverstate").rename("état 1")
    solver = caffe.SGDSolver(path)
    solver.restore(state)
    assert solver.iter == 1
    solver.solve(state)
    assert solver.iter == 2


def test_drawings_and_exports_take_paths(folder):
    pytest.importorskip("pydot")
    onnx = pytest.importorskip("onnx")
    caffe.draw.draw_net_to_file(read_net(folder / "net"), folder / "é.dot")
    assert "innerproduct" in (folder / "é.dot").read_text()
    caffe.Net(folder / "net", caffe.TEST).save(folder / "poids")
    caffe.export_onnx(folder / "net", folder / "poids", folder / "é.onnx")
    assert onnx.load(folder / "é.onnx").graph.output[0].name == "y"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_prototxt_and_its_lists_name_files_with_spaces_and_accents(folder, encoding):
    with h5py.File(folder / "é 1.h5", "w") as file:
        file["rows"] = [[5.0]]
    lists = {
        "images": f"{folder}/é 1.png\t3 \n\n",
        "rows": f"\n{folder}/é 1.h5 \n",
        "windows": f"# 0\n{folder}/é 1.png\n3\n2\n2\n\n1\n4\t0.9 0 0 1 1 \n",
    }
    for name, text in lists.items():
        (folder / name).write_text(text, encoding, newline="\r\n")
    options = f'{{ source: "{folder}/%s" batch_size: 1 %s }}'
    windows = options % ("windows", "fg_fraction: 1") + "transform_param { crop_size: 2 }"
    text = (
        layer("ImageData", "", "a label", "image_data_param" + options % ("images", ""))
        + layer("HDF5Data", "", "rows", "hdf5_data_param" + options % ("rows", ""))
        + layer("WindowData", "", "b class", "window_data_param" + windows)
    )
    Path("net").write_text(text, encoding, newline="\r\n")
    found = caffe.Net("net", caffe.TEST).forward()
    assert [found[name].item() for name in ("label", "rows", "class")] == [3, 5, 4]
    np.testing.assert_array_equal([found["a"][0, 2], found["b"][0, 2]], 255)
