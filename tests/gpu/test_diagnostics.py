"""The profiler, and the setting that suits compute-sanitizer."""

from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import caffe_facade as caffe
from caffe_facade import runtime
from caffe_facade.backends.cuda import compiler, profiler
from tests.gpu.support import cost_of
from tests.support import assert_all_close, inputs, layer, lenet_solver, make_net, weights_of

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("gpu_mode")]
DEBUG = "CAFFE_FACADE_CUDA_DEBUG"


def trained(steps):
    solver = lenet_solver()
    solver.step(steps)
    return solver


def test_the_profiler_names_and_times_each_kernel_and_changes_no_result():
    solver = trained(3)
    with profiler.kernel_times() as times:
        solver.step(1)
    count = len(times)
    solver.step(1)
    names = [name for name, _ in times]
    assert len(times) == count
    assert names.index("max_pool") < names.index("softmax_by_warp") < names.index("max_pool_grad")
    assert "cuBLAS GEMM 8x11x64" in names
    assert min(milliseconds for _, milliseconds in times) > 0
    assert_all_close(weights_of(solver.net), weights_of(trained(5).net), tolerance=0)


@pytest.mark.simulator
def test_the_profiler_misses_nothing_of_a_steps_graph():
    solver = trained(3)
    with profiler.kernel_times() as times:
        solver.step(1)
    assert len(times) == cost_of(solver.step, 1).graph_nodes


@pytest.mark.simulator  # Its unwritten memory is NaN.
def test_debugging_leaves_allocations_unzeroed(monkeypatch):
    monkeypatch.setenv(DEBUG, "1")
    runtime.chosen_gpu().allocate(3).download(values := np.empty(3, np.float32))
    assert np.isnan(values).all()


def test_debugging_changes_no_result_and_unwritten_blobs_still_read_as_zeros(monkeypatch):
    expected = weights_of(trained(3).net)
    monkeypatch.setenv(DEBUG, "1")
    assert_all_close(weights_of(trained(3).net), expected, tolerance=0)
    assert_array_equal(make_net(inputs(x=[3]) + layer("Exp")).forward()["y"], [1, 1, 1])
    with caffe.pycuda_util.caffe_cuda_context():
        assert_array_equal(caffe.Blob([2]).diff_as_pycuda_gpuarray().get(), [0, 0])


def test_debugging_gives_a_cubin_the_line_numbers_of_a_file_on_disk(monkeypatch):
    monkeypatch.setattr(compiler, "cache_folder", lambda *_: Path("cache").absolute())
    source = compiler.kernel_source("trial", T="float")
    assert b".debug_line" not in compiler.cubin(source, 90)
    monkeypatch.setenv(DEBUG, "1")
    cubin, (listing,) = compiler.cubin(source, 90), Path("cache").glob("*.cu")
    assert listing.read_text() == source
    assert b".debug_line" in cubin
    assert listing.name.encode() in cubin
