import re
import runpy
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import caffe_facade as caffe
from caffe_facade import io
from tests.support import ROOT, run_python, write, write_lmdb

MODELS = ROOT / "models"
# Each deployed net's parameters, as BVLC Caffe counts them, and an image side that is cheap.
FACTS = {
    "lenet": (431_080, 28),
    "siamese": (431_102, 28),
    "autoencoder": (2_837_314, 28),
    "cifar10_quick": (145_578, 32),
    "cifar10_full": (89_578, 32),
    "alexnet": (60_965_224, 67),
    "nin": (7_595_176, 67),
    "googlenet": (6_998_552, 80),
    "vgg16": (138_357_544, 32),
    "resnet50": (25_610_269, 64),
    "mobilenet": (4_253_891, 64),
}
SCENE_MODELS = {"small_segmenter", "small_ssd"}  # They read what scenes.py composes.


def texts_in(root, folder):
    return {p.relative_to(root): p.read_text() for p in (root / folder).glob("*/*.prototxt")}


def test_the_files_are_what_the_programs_write():
    assert run_python(MODELS / "generate.py", "fresh").returncode == 0
    for folder in "models", "caffe_facade/demo":
        assert texts_in(Path("fresh"), folder) == texts_in(ROOT, folder)
    assert {path.parent.name for path in texts_in(ROOT, "models")} == {*FACTS, *SCENE_MODELS}


@pytest.mark.parametrize("name", FACTS)
def test_a_deployed_net_has_the_published_number_of_parameters(name):
    text = (MODELS / name / "deploy.prototxt").read_text()
    unfilled = re.sub(r"weight_filler {.*?}", "", text)
    net = caffe.Net(write(unfilled), caffe.TEST)
    assert sum(blob.count for blobs in net.params.values() for blob in blobs) == FACTS[name][0]


def write_small_copy(name, random):
    """The model's files with tiny batches and images, beside the data that they name."""
    side = FACTS[name][1]
    edits = {
        r"(batch_size|iter_size): \d+": r"\1: 2",
        r"crop_size: \d+": f"crop_size: {side}",
        r"dim: 22\d": f"dim: {side}",
        r"test_iter: \d+": "test_iter: 1",
        "LEVELDB": "LMDB",
    }
    for path in (MODELS / name).glob("*.prototxt"):
        text = path.read_text()
        for pattern, replacement in edits.items():
            text = re.sub(pattern, replacement, text)
        write(text, path.name)
    shape = (2 if name == "siamese" else 1 if side == 28 else 3, side, side)
    for source in re.findall(r'source: "(.*?)"', Path("train_val.prototxt").read_text()):
        write_lmdb(source, random.integers(256, size=(4, *shape), dtype=np.uint8), [0, 1, 1, 1])
    mean = io.array_to_blobproto(np.full((1, *shape), 128))
    Path("mean.binaryproto").write_bytes(mean.SerializeToString())


@pytest.mark.parametrize("name", FACTS)
def test_a_model_trains_and_its_weights_deploy(name, random):
    write_small_copy(name, random)
    solver = caffe.get_solver("solver.prototxt")
    solver.net.forward()
    solver.net.backward()
    before = {layer: blobs[0].data.copy() for layer, blobs in solver.net.params.items()}
    for layer, owner in solver.net.layer_dict.items():
        if owner.blobs and owner.type != "BatchNorm":
            assert owner.blobs[0].diff.any(), layer
    solver.step(2)
    solver.run_test()
    assert np.isfinite(solver.train_loss)
    deployed = caffe.Net("deploy.prototxt", caffe.TEST)
    deployed.share_with(solver.net)
    for layer, blobs in deployed.params.items():
        assert (blobs[0].data != before[layer]).any(), layer
    (output,) = deployed.forward().values()
    assert np.isfinite(output).all()


@pytest.fixture
def compose_scenes(monkeypatch):
    def compose(*arguments):
        monkeypatch.setattr(sys, "argv", ["scenes.py", *map(str, arguments)])
        runpy.run_path(str(MODELS / "scenes.py"), run_name="__main__")

    return compose


def test_the_boxes_of_a_scene_enclose_the_pixels_of_their_labels(compose_scenes):
    compose_scenes(".", "--train", 0, "--test", 12)
    lists = (Path(f"test_{kind}.txt").read_text().splitlines() for kind in ("boxes", "labels"))
    pairs = [(a.split(), b.split()) for a, b in zip(*lists, strict=True)]
    assert len(pairs) == 12
    for (image, annotation), (same_image, label_map) in pairs:
        labels, boxes = np.array(Image.open(label_map)), np.loadtxt(annotation, int, ndmin=2)
        assert image == same_image and Image.open(image).size == labels.shape == (80, 80)
        assert set(labels.flat) == {0, *boxes[:, 0]} and 1 <= len(boxes) <= 3
        for label, xmin, ymin, xmax, ymax in boxes:
            window = labels[ymin:ymax, xmin:xmax]
            assert all(edge.any() for edge in (window[0], window[-1], window.T[0], window.T[-1]))
            assert (window == label).any()
        for label, xmin, ymin, xmax, ymax in boxes:
            window = labels[ymin:ymax, xmin:xmax]
            window[window == label] = 0
        assert not labels.any()


def test_the_seed_alone_decides_the_test_scenes(compose_scenes):
    for folder, train, seed in ("a", 1, 0), ("b", 2, 0), ("c", 1, 1):
        compose_scenes(folder, "--train", train, "--test", 1, "--seed", seed)
    a, b, c = (Path(folder, "images/test_00000.png").read_bytes() for folder in "abc")
    assert a == b != c


def test_the_segmenter_learns_from_scenes_and_its_weights_deploy(compose_scenes):
    shutil.copytree(MODELS / "small_segmenter", "model")
    compose_scenes("model/scenes", "--train", 2, "--test", 2)
    path = Path("model/train_val.prototxt")
    path.write_text(re.sub(r"batch_size: \d+", "batch_size: 2", path.read_text()))
    solver = caffe.get_solver("model/solver.prototxt")
    first = float(solver.net.forward()["loss"])
    solver.step(20)
    assert solver.net.forward()["loss"] < first / 2
    deployed = caffe.Net("model/deploy.prototxt", caffe.TEST)
    deployed.share_with(solver.net)
    probabilities = deployed.forward()["prob"]
    assert probabilities.shape == (1, 11, 80, 80)
    np.testing.assert_allclose(probabilities.sum(axis=1), 1, rtol=1e-5)
