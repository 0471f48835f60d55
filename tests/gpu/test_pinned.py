"""Staging through pinned memory."""

import gc
from concurrent.futures import ThreadPoolExecutor

import pytest

from caffe_facade import runtime
from caffe_facade.backends.cuda.memory import PinnedArray
from caffe_facade.errors import DeviceError
from tests import gpusim
from tests.gpu.ranks import holding, read

pytestmark = pytest.mark.gpu


@pytest.fixture
def context():
    return runtime.chosen_gpu().context


def test_a_download_follows_queued_work_and_any_thread_can_wait_for_it(context):
    memory, pinned = holding(context, [1] * 4), PinnedArray(context, 4)
    memory.fill(7)
    with ThreadPoolExecutor() as pool:
        pool.submit(pinned.start_download(memory.address, 1, 3)).result()
    assert pinned.array.tolist() == [0, 7, 7, 0]


def test_a_host_write_does_not_reach_an_earlier_upload(context):
    memory, pinned = holding(context, [0] * 4), PinnedArray(context, 4)
    pinned.array[:] = [1, 2, 3, 4]
    pinned.upload(memory.address, 1, 3)
    pinned.array[:] = 9
    assert read(memory).tolist() == [0, 2, 3, 0]


def test_a_download_does_not_overtake_an_upload(context):
    target, source, pinned = holding(context, [0]), holding(context, [5]), PinnedArray(context, 1)
    pinned.array[:] = 1
    pinned.upload(target.address, 0, 1)
    pinned.start_download(source.address, 0, 1)()
    assert (read(target), pinned.array) == (1, 5)


def test_a_view_keeps_the_memory_alive(context):
    view = PinnedArray(context, 2**16).array[5:]
    gc.collect()
    view[:] = 1
    assert view.sum() == 2**16 - 5


def test_ranges_may_be_empty_but_not_outside(context):
    memory, pinned = holding(context, []), PinnedArray(context, 0)
    pinned.start_download(memory.address, 0, 0)()
    pinned.upload(memory.address, 0, 0)
    assert pinned.array.size == 0
    for copy in (pinned.upload, pinned.start_download):
        with pytest.raises(DeviceError, match="0:1"):
            copy(memory.address, 0, 1)


@pytest.mark.simulator
def test_starting_copies_and_dropping_their_waits_leaves_the_host_free(context):
    memory, pinned = holding(context, [1, 2]), PinnedArray(context, 2)
    gc.collect()
    before = gpusim.counters()
    pinned.start_download(memory.address, 0, 1)
    pinned.upload(memory.address, 1, 2)
    assert (gpusim.counters() - before).syncs == 0
