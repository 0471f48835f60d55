import re
from pathlib import Path

import numpy as np
import pytest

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


def texts_in(root, folder):
    return {p.relative_to(root): p.read_text() for p in (root / folder).glob("*/*.prototxt")}


def test_the_files_are_what_the_programs_write():
    assert run_python(MODELS / "generate.py", "fresh").returncode == 0
    for folder in "models", "caffe_facade/demo":
        assert texts_in(Path("fresh"), folder) == texts_in(ROOT, folder)
    assert {path.parent.name for path in texts_in(ROOT, "models")} == set(FACTS)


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
