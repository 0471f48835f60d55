"""The next batch goes to the GPU while the present one is in use."""

import time

import numpy as np
import pytest

import caffe_facade as caffe
from caffe_facade.backends.cuda.device import open_device
from tests.gpu.support import cost_of
from tests.support import data_layer, layer, make_net, write_lmdb

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("gpu_mode")]
COUNT = 2**16


def counting_net():
    """Each batch is one image, whose pixels are its number. The net adds them all up."""
    write_lmdb("db", [np.full((1, 256, 256), n, np.uint8) for n in range(9)], range(9))
    return make_net(data_layer(batch=1) + layer("Reduction", "data", "sum"), caffe.TEST)


def test_batches_come_in_order_whether_or_not_the_next_was_ready():
    net, sums = counting_net(), []
    for number in range(12):
        time.sleep(0.02 * (number % 3))
        sums.append(float(net.forward()["sum"]) / COUNT)
        assert (net.blobs["data"].data == number % 9).all()
    assert sums == [number % 9 for number in range(12)]


@pytest.mark.simulator
def test_a_steady_pass_finds_its_batch_on_the_device():
    net = counting_net()
    costs = [time.sleep(0.05) or cost_of(net.forward) for _ in range(20)]
    assert (4 * COUNT, 4 * COUNT + 4) in [(c.bytes_on_device, c.bytes_to_device) for c in costs]


def test_staging_changes_nothing_until_that_very_array_is_fed():
    memory, found = open_device(0).allocate(COUNT), np.empty(COUNT, np.float32)
    ones, twos, threes = (np.full(COUNT, n, np.float32) for n in (1, 2, 3))
    for staged, fed, expected in [(ones, None, 0), (None, twos, 2), (threes, threes, 3)]:
        if staged is not None:
            memory.stage(staged)
        if fed is not None:
            memory.feed(fed)
        memory.stage(ones)  # This must wait for the copy of what it replaces.
        memory.download(found)
        assert (found == expected).all()
