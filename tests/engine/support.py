"""Runs lists of ops as they are, and looks at what a net runs."""

import tracemalloc
from unittest import mock

import numpy as np

from caffe_facade import runtime
from caffe_facade.engine.liveness import find_temporaries
from caffe_facade.engine.plan import Plan, lower
from caffe_facade.engine.recorder import LayerName, Recorder
from caffe_facade.ops.protocol import Access
from tests.support import assert_close


def recorded(record):
    recorder = Recorder()
    with recorder.in_layers(LayerName("test", "Test")):
        record(recorder)
    return recorder.ops


def run_as_it_is(ops):
    device = runtime.active_device()
    program = lower(ops, device, device.new_engine())
    for op in ops:
        for use in op.uses:
            use.array.storage.acquire(device, Access.READ | Access.WRITE)
    program()


def rewritten(rewrite, record, observed, others=()):
    """The list after `rewrite`, once that has been seen to leave `observed` as the first list does.

    Both lists start from the same random values in `observed` and in the `others`.
    """
    tensors, random = [*observed, *others], np.random.default_rng(0)
    starts = [random.uniform(-1, 1, tensor.shape) for tensor in tensors]
    ops = recorded(record)
    new_ops = rewrite(ops, find_temporaries(ops, {tensor.storage for tensor in observed}))
    results = []
    for each in ops, new_ops:
        for tensor, start in zip(tensors, starts, strict=True):
            tensor.host()[...] = start
        run_as_it_is(each)
        results.append([tensor.peek().copy() for tensor in observed])
    for expected, actual in zip(*results, strict=True):
        assert_close(actual, expected)
    return new_ops


def kinds(ops):
    return [op.kind for op in ops]


def ops_of(call):
    """All that the plans of a call run."""
    with mock.patch.object(Plan, "run", autospec=True, side_effect=Plan.run) as run:
        call()
    return [op for arguments in run.call_args_list for op in arguments[0][0].ops]


def recordings_in(call):
    with mock.patch.object(Plan, "__init__", autospec=True, side_effect=Plan.__init__) as record:
        call()
    return record.call_count


def peak_bytes(call):
    """The most host memory that a call holds at once, beyond what was held before it."""
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
