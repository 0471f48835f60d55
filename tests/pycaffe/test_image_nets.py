import sys
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from caffe_facade.classifier import Classifier
from caffe_facade.detector import Detector
from tests.support import assert_close, inputs, layer, make_net, write


def mirror_files(side):
    """A net whose output is its input, and its (empty) weights."""
    text = inputs(data=(3, 3, side, side)) + layer("Flatten", "data", "out")
    make_net(text).save("weights.caffemodel")
    return write(text), "weights.caffemodel"


def test_a_classifier_preprocesses_the_centre_or_averages_ten_crops(device, random):
    options = {"raw_scale": 255, "channel_swap": (2, 1, 0), "input_scale": 0.5}
    net = Classifier(*mirror_files(2), np.array([5, 4]), mean=np.array([1, 2, 3]), **options)
    images = random.random((7, 5, 4, 3))
    planes = ((images[..., ::-1] * 255 - [1, 2, 3]) / 2).transpose(0, 3, 1, 2)
    assert_close(net.predict(images, oversample=False), planes[..., 1:3, 1:3].reshape(7, -1))
    corners = [(0, 0), (0, 2), (3, 0), (3, 2), (1, 1)]
    mean = np.mean([planes[..., y : y + 2, x : x + 2] for y, x in corners], axis=0)
    assert_close(net.predict(iter(images)), (mean + mean[..., ::-1]).reshape(7, -1) / 2)


def test_a_classifier_takes_images_of_any_size_and_refuses_other_things():
    net = Classifier(*mirror_files(2))
    assert_close(net.predict([np.ones((9, 7, 3)), np.ones((1, 1, 1))]), np.ones((2, 12)))
    for images, cause in ([], "no images"), ([np.ones((3, 4, 4))], r"one is \(3, 4, 4\)"):
        with pytest.raises(ValueError, match=cause):
            net.predict(images)


@pytest.fixture
def picture(random):
    pixels = random.integers(256, size=(20, 20, 3), dtype=np.uint8)
    Image.fromarray(pixels).save("a.png")
    return pixels.transpose(2, 0, 1)


def test_a_detector_scores_each_window(picture):
    windows = np.array([[0, 0, 4, 4], [7, 2, 11, 6]])
    found = Detector(*mirror_files(4), raw_scale=255).detect_windows(iter([("a.png", windows)] * 2))
    assert [(d["filename"], *d["window"]) for d in found] == [("a.png", *w) for w in windows] * 2
    assert_close(found[3]["prediction"], picture[:, 7:11, 2:6].ravel())


def test_context_beyond_the_image_reaches_the_net_as_zero():
    Image.new("RGB", (20, 20), (10, 20, 30)).save("flat.png")
    options = {"mean": np.array([1, 2, 3]), "raw_scale": 255, "channel_swap": (2, 1, 0)}
    net = Detector(*mirror_files(8), context_pad=2, **options)
    (found,) = net.detect_windows([("flat.png", [[0, 8, 3, 11]])])
    expected = np.zeros((3, 8, 8))
    expected[:, 2:] = np.reshape([29, 18, 7], (3, 1, 1))
    assert_close(found["prediction"], expected.ravel())
    with pytest.raises(ValueError, match="holds nothing"):
        net.detect_windows([("flat.png", [[50, 50, 60, 60]])])


def test_selective_search_takes_its_windows_from_that_package(picture, monkeypatch):
    package = SimpleNamespace(get_windows=lambda files, cmd: [[[1, 1, 5, 5]]] * len(files))
    monkeypatch.setitem(sys.modules, "selective_search_ijcv_with_python", package)
    (found,) = Detector(*mirror_files(4), raw_scale=255).detect_selective_search(["a.png"])
    assert_close(found["prediction"], picture[:, 1:5, 1:5].ravel())
