"""Each test leaves out a wait, and must see the wrong answer that a GPU is allowed to give."""

import numpy as np
import pytest

from tests.gpusim.client import (
    LEGACY,
    NON_BLOCKING,
    CudaError,
    allocate,
    cu,
    download,
    pinned,
    upload,
)

pytestmark = [pytest.mark.simulator, pytest.mark.usefixtures("context", "deferred")]


@pytest.mark.parametrize("make_host", [pinned, np.float32], ids=["pinned", "pageable"])
def test_download_is_stale_until_the_wait(make_host):
    host, stream = make_host([0]), cu.StreamCreate(0)
    cu.MemcpyDtoHAsync(host.ctypes.data, upload([7]), 4, stream)
    before = host[0]
    cu.StreamSynchronize(stream)
    assert (before, host[0]) == (0, 7)


def test_pinned_buffer_reused_early_uploads_the_new_value():
    host, address = pinned([1]), allocate(1)
    cu.MemcpyHtoDAsync(address, host.ctypes.data, 4, cu.StreamCreate(0))
    host[0] = 2
    assert download(address, 1) == 2


def test_legacy_stream_does_not_wait_for_a_non_blocking_one():
    address, stream = upload([1]), cu.StreamCreate(NON_BLOCKING)
    cu.MemsetD32Async(address, 0, 1, stream)
    assert download(address, 1) == 1
    cu.StreamSynchronize(stream)
    assert download(address, 1) == 0


def test_blocking_streams_do_not_wait_for_each_other():
    address, host = upload([1]), pinned([5])
    writer, reader = cu.StreamCreate(0), cu.StreamCreate(0)
    cu.MemsetD32Async(address, 0, 1, writer)
    cu.MemcpyDtoHAsync(host.ctypes.data, address, 4, reader)
    cu.StreamSynchronize(reader)
    assert host[0] == 1


def test_synchronous_pageable_upload_may_not_have_landed():
    address, host, stream = upload([1]), pinned([0]), cu.StreamCreate(NON_BLOCKING)
    cu.MemcpyHtoD(address, np.float32([2]), 4)
    cu.MemcpyDtoHAsync(host.ctypes.data, address, 4, stream)
    cu.StreamSynchronize(stream)
    assert host[0] == 1


def test_wait_for_an_event_runs_nothing_recorded_after_it():
    address, host, event = upload([7]), pinned([0, 0]), cu.EventCreate(0)
    cu.MemcpyDtoHAsync(host.ctypes.data, address, 4, LEGACY)
    cu.EventRecord(event, LEGACY)
    cu.MemcpyDtoHAsync(host[1:].ctypes.data, address, 4, LEGACY)
    cu.EventSynchronize(event)
    assert host.tolist() == [7, 0]


def test_event_is_not_ready_without_a_wait():
    start, end = cu.EventCreate(0), cu.EventCreate(0)
    cu.EventRecord(start, LEGACY)
    cu.EventRecord(end, LEGACY)
    with pytest.raises(CudaError, match="NOT_READY"):
        cu.EventElapsedTime(start, end)
    with pytest.raises(CudaError, match="NOT_READY"):
        cu.EventQuery(end)


def test_eager_schedule_exposes_a_write_that_comes_too_early(run_python):
    script = """
        with own_context():
            address = upload([1])
            cu.MemsetD32Async(address, 0, 1, cu.StreamCreate(NON_BLOCKING))
            print(download(address, 1))
    """
    assert run_python(script, GPUSIM_SCHEDULE="eager").stdout == "[0.]\n"
