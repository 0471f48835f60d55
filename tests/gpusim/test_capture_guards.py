"""Each test breaks a rule of stream capture, or leans on what a graph does not keep."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.gpusim import counters
from tests.gpusim.client import (
    LEGACY,
    NON_BLOCKING,
    Blas,
    CudaError,
    allocate,
    begin_capture,
    cu,
    download,
    end_capture,
    pinned,
    upload,
)

pytestmark = [pytest.mark.simulator, pytest.mark.usefixtures("context")]
UNSAFE = {
    "allocation": lambda address, stream: allocate(1),
    "pinned allocation": lambda address, stream: pinned([0]),
    "free": lambda address, stream: cu.MemFree(address),
    "download": lambda address, stream: download(address, 1),
    "stream wait": lambda address, stream: cu.StreamSynchronize(stream),
    "stream query": lambda address, stream: cu.StreamQuery(stream),
    "context wait": lambda address, stream: cu.CtxSynchronize(),
}


def assert_spoilt(stream, address):
    with pytest.raises(CudaError, match="CAPTURE_INVALIDATED"):
        cu.MemsetD32Async(address, 0, 1, stream)
    with pytest.raises(CudaError, match="CAPTURE_INVALIDATED"):
        cu.StreamEndCapture(stream)
    cu.StreamSynchronize(stream)  # It can be used again.


@pytest.mark.parametrize("name", UNSAFE)
def test_an_unsafe_call_fails_and_spoils_the_capture(name):
    address, stream = upload([1]), cu.StreamCreate(NON_BLOCKING)
    begin_capture(stream)
    with pytest.raises(CudaError, match="CAPTURE_UNSUPPORTED"):
        UNSAFE[name](address, stream)
    assert_spoilt(stream, address)


@pytest.mark.parametrize(("mode", "name"), [("GLOBAL", "free"), ("THREAD_LOCAL", "context wait")])
def test_another_thread_can_spoil_it(context, mode, name):
    address, stream = upload([1]), cu.StreamCreate(NON_BLOCKING)
    begin_capture(stream, mode)
    with ThreadPoolExecutor(1, initializer=cu.CtxSetCurrent, initargs=[context]) as other:
        with pytest.raises(CudaError, match="CAPTURE_UNSUPPORTED"):
            other.submit(UNSAFE[name], address, stream).result()
        with pytest.raises(CudaError, match="WRONG_THREAD"):
            other.submit(cu.StreamEndCapture, stream).result()
    assert_spoilt(stream, address)


def test_the_legacy_stream_is_barred_while_a_blocking_stream_captures():
    address, stream = upload([1]), cu.StreamCreate(0)
    begin_capture(stream)
    with pytest.raises(CudaError, match="CAPTURE_IMPLICIT"):
        cu.MemsetD32Async(address, 0, 1, LEGACY)
    assert_spoilt(stream, address)


def test_cublas_that_lost_its_workspace_with_its_stream_is_refused(capfd):
    address, stream, blas = upload([1]), cu.StreamCreate(NON_BLOCKING), Blas()
    blas("SetWorkspace_v2", allocate(1024), 4096)
    blas("SetStream_v2", stream)
    begin_capture(stream)
    with pytest.raises(CudaError):
        blas("Sscal_v2", 1, 2.0, address, 1)
    assert "no workspace" in capfd.readouterr().err
    assert_spoilt(stream, address)


def test_a_graph_that_outlives_its_memory_faults():
    address, stream = upload([1]), cu.StreamCreate(NON_BLOCKING)
    begin_capture(stream)
    cu.MemsetD32Async(address, 0, 1, stream)
    graph = end_capture(stream)
    cu.MemFree(address)
    cu.GraphLaunch(graph, stream)
    with pytest.raises(CudaError, match="ILLEGAL_ADDRESS"):
        cu.StreamSynchronize(stream)


def test_a_graph_is_unordered_with_other_streams_and_counts_as_one_launch(deferred):
    address, stream, before = upload([1]), cu.StreamCreate(NON_BLOCKING), counters()
    begin_capture(stream)
    for value in (5, 7):
        cu.MemsetD32Async(address, value, 1, stream)
    cu.GraphLaunch(end_capture(stream), stream)
    assert download(address, 1) == 1
    cu.StreamSynchronize(stream)
    assert download(address, 1, np.int32) == 7
    cost = counters() - before
    assert (cost.captures, cost.graph_launches, cost.graph_nodes, cost.memsets) == (1, 1, 2, 0)
