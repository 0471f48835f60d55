import threading
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import caffe_facade as caffe
from caffe_facade.data.db.databases import write_database
from caffe_facade.data.parallel import map_images
from caffe_facade.proto.caffe_pb2 import Datum
from tests.support import layer, make_net, write

SOURCES = {
    "Data": 'data_param { source: "db" backend: LMDB batch_size: 5 }',
    "ImageData": 'image_data_param { source: "list" shuffle: true batch_size: 5 }',
    "WindowData": 'window_data_param { source: "windows" batch_size: 8 context_pad: 4 }',
}


@pytest.mark.parametrize("kind", SOURCES)
def test_batches_are_the_same_on_any_number_of_threads(monkeypatch, random, kind):
    names = [f"{number}.{'png' if number % 2 else 'jpg'}" for number in range(7)]
    for name in names:
        Image.fromarray(random.integers(256, size=(90, 100, 3), dtype=np.uint8)).save(name)
    write("".join(f"{name} {name[0]}\n" for name in names), "list")
    windows = "3\n90\n100\n2\n1 0.9 5 5 60 70\n0 0.1 30 20 99 89\n"
    write("".join(f"# {name[0]}\n{name}\n{windows}" for name in names), "windows")
    records = [
        (name.encode(), Datum(data=Path(name).read_bytes(), encoded=True).SerializeToString())
        for name in names
    ]
    write_database(Path("db"), "lmdb", records, len(records))
    options = SOURCES[kind] + "transform_param { crop_size: 80 mirror: true mean_value: 9 }"

    def batches(threads):
        monkeypatch.setenv("CAFFE_FACADE_THREADS", str(threads))
        caffe.set_random_seed(0)
        net = make_net(layer(kind, "", "data label", options))
        return [np.append(*net.forward().values()) for _ in range(4)]

    np.testing.assert_array_equal(batches(3), batches(1))


def test_images_are_worked_on_at_once_and_returned_in_order(monkeypatch):
    monkeypatch.setenv("CAFFE_FACADE_THREADS", "3")
    meeting = threading.Barrier(3, timeout=60)

    def double(number):
        meeting.wait()
        return 2 * number

    assert map_images(double, range(6)) == [0, 2, 4, 6, 8, 10]


def test_the_first_bad_image_is_reported_even_if_a_later_one_fails_sooner(monkeypatch):
    monkeypatch.setenv("CAFFE_FACADE_THREADS", "2")
    later_has_failed = threading.Event()

    def fail(number):
        if number:
            later_has_failed.set()
        assert later_has_failed.wait(60)
        raise ValueError(f"image {number}")

    with pytest.raises(ValueError, match="image 0"):
        map_images(fail, range(4))
