"""NCCL, with a rank for each GPU that there is, up to four."""

import json

import numpy as np
import pytest

from caffe_facade import runtime
from caffe_facade.backends.cuda import driver, nccl
from caffe_facade.errors import DeviceError
from tests import gpusim
from tests.gpu.ranks import holding, outputs_of, read, wait_until
from tests.gpu.support import output_of

pytestmark = [pytest.mark.gpu, pytest.mark.nccl]


@pytest.fixture
def context():
    return runtime.chosen_gpu().context


@pytest.fixture
def alone(context):
    return nccl.Nccl(context, nccl.unique_id(), 0, 1)


def through_half(comm, context, values):
    memory = holding(context, values)
    comm.start_sum(memory.address, memory.count, half=True)
    comm.join()
    return read(memory)


@pytest.mark.parametrize("schedule", ["deferred", "eager"] if gpusim.active() else [""])
def test_ranks_sum_and_broadcast_in_order_with_the_runtimes_work(schedule):
    size = 4 if gpusim.active() else min(4, driver.device_count())
    script = """
        import json
        whole, halves = holding(context, [0] * 5), holding(context, [0] * 3)
        sent = holding(context, [rank, -rank])
        for step in range(1, 4):
            whole.feed(np.float32([1, 2, 3, 4, 5]) * step * (rank + 1))
            comm.start_sum(whole.address + 4, 3)
            halves.fill(step * (rank + 1) + 2**-12)
            comm.start_sum(halves.address, 3, half=True)
            comm.start_sum(whole.address, 0)
            comm.start_broadcast(sent.address, 2, size - 1)
            comm.join()
        print(json.dumps([read(memory).tolist() for memory in (whole, halves, sent)]))
        tell(f"done{rank}")
        for peer in range(size):
            hear(f"done{peer}")
    """
    outputs = outputs_of(script, range(size), GPUSIM_DEVICES="4", GPUSIM_SCHEDULE=schedule)
    total = 3 * sum(range(1, size + 1))
    for rank, output in enumerate(outputs):
        whole = [3 * (rank + 1), 2 * total, 3 * total, 4 * total, 15 * (rank + 1)]
        assert json.loads(output) == [whole, [total] * 3, [size - 1, 1 - size]]


def test_half_precision_rounds_as_numpy_does(alone, context):
    halves = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
    ties = (halves + np.append(halves[1:], np.float32(65536))) / 2
    near = [np.nextafter(ties, np.float32(side)) for side in (0, np.inf)]
    sizes = np.concatenate([halves, ties, *near, np.float32([1e-40, 1e38, np.inf, np.nan])])
    values = np.concatenate([sizes, -sizes])
    with np.errstate(over="ignore"):
        expected = values.astype(np.float16).astype(np.float32)
    result = through_half(alone, context, values)
    np.testing.assert_array_equal(result, expected)
    np.testing.assert_array_equal(np.signbit(result[:-1]), np.signbit(expected[:-1]))


def test_more_halves_than_the_scratch_buffer_holds_go_in_parts(alone, context, monkeypatch, random):
    monkeypatch.setattr(nccl, "_HALVES_AT_ONCE", 64)
    values = random.standard_normal(201, np.float32)
    np.testing.assert_array_equal(through_half(alone, context, values), values.astype(np.float16))


def test_polling_alone_finishes_the_work(alone, context):
    memory = holding(context, [1 + 2**-12])
    assert alone.is_idle()
    alone.start_sum(memory.address, 1, half=True)
    wait_until(alone.is_idle)
    assert read(memory) == 1


@pytest.mark.simulator
def test_a_steady_step_neither_waits_nor_allocates(alone, context):
    memory = holding(context, [1, 2])
    alone.start_sum(memory.address, 1, half=True)
    before = gpusim.counters()
    alone.start_sum(memory.address, 2, half=True)
    alone.start_broadcast(memory.address, 2, 0)
    alone.join()
    alone.is_idle()
    spent = gpusim.counters() - before
    assert (spent.syncs, spent.allocations, spent.nvrtc_compiles) == (0, 0, 0)


def test_bad_arguments_are_refused(alone, context):
    memory = holding(context, [1])
    with pytest.raises(DeviceError, match="128 bytes, but this has 2"):
        nccl.Nccl(context, b"id", 0, 1)
    with pytest.raises(DeviceError, match=r"ncclCommInitRank.*invalid argument"):
        nccl.Nccl(context, nccl.unique_id(), 1, 1)
    with pytest.raises(DeviceError, match=r"ncclBroadcast.*invalid argument.*root 3"):
        alone.start_broadcast(memory.address, 1, 3)
    with pytest.raises(DeviceError, match="-1 values"):
        alone.start_sum(memory.address, -1)


def test_an_aborted_communicator_refuses_work(alone):
    alone.abort()
    alone.abort()
    with pytest.raises(DeviceError, match="aborted"):
        alone.join()


def test_a_missing_library_names_the_extra():
    script = """
        import sys
        from caffe_facade.backends.cuda import nccl
        sys.modules["cuda"] = None
        print(nccl.available())
        try:
            nccl.unique_id()
        except caffe.CaffeError as error:
            print(error)
    """
    answer, error = output_of(script).splitlines()
    assert answer == "False"
    assert "[nccl]" in error


@pytest.mark.simulator
def test_asking_for_the_library_does_not_start_cuda():
    script = """
        from caffe_facade.backends.cuda import nccl
        from tests import gpusim
        print(nccl.available(), gpusim.counters().inits)
    """
    assert output_of(script) == "True 0"
