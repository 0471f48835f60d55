"""What crosses the bus and what is allocated, by the simulator's counters."""

import gc

import pytest

import caffe_facade as caffe
from tests.gpu.support import cost_of, output_of, parameters_of
from tests.gpusim import counters
from tests.support import lenet_solver

pytestmark = [pytest.mark.gpu, pytest.mark.simulator, pytest.mark.usefixtures("gpu_mode")]
BATCH_BYTES = 4 * 8 * (9 * 9 + 1)


def warm_solver(options=""):
    solver = lenet_solver(options)
    solver.step(3)
    return solver


def test_importing_and_training_on_the_cpu_never_initialise_cuda():
    script = """
        import sys
        from tests import gpusim, support
        caffe.set_precision("tf32")
        support.lenet_solver("solver_mode: GPU").step(1)
        print(gpusim.counters().inits, {"cuda.bindings", "pycuda", "skcuda"} & set(sys.modules))
    """
    assert output_of(script) == "0 set()"


@pytest.mark.parametrize("options", ["", "clip_gradients: 0.1", "average_loss: 3"])
def test_a_steady_step_uploads_the_batch_and_does_nothing_else_on_the_bus(options):
    cost = cost_of(warm_solver(options).step, 5)
    assert (cost.bytes_to_device, cost.bytes_to_host) == (5 * BATCH_BYTES, 0)
    assert (cost.allocations, cost.frees, cost.nvrtc_compiles) == (0, 0, 0)


@pytest.mark.parametrize("options", ["", "clip_gradients: 0.1", "average_loss: 3"])
def test_a_steady_step_is_one_graph_and_waits_only_for_a_free_staging_buffer(options):
    cost = cost_of(warm_solver(options).step, 5)
    assert (cost.graph_launches, cost.captures) == (5, 0)
    assert (cost.launches, cost.blas_calls, cost.cudnn_calls) == (0, 0, 0)
    assert cost.graph_nodes <= 5 * (39 if "clip" in options else 33)  # Three fewer with cuDNN.
    assert cost.memsets == 5 * ("average_loss" in options)
    assert cost.syncs <= 5 * 2  # For data and labels: the upload of two steps ago.


def test_a_changing_rate_costs_no_transfer():
    cost = cost_of(warm_solver('lr_policy: "exp" gamma: 0.9').step, 5)
    assert (cost.bytes_to_device, cost.bytes_to_host, cost.allocations) == (5 * BATCH_BYTES, 0, 0)


def test_a_display_downloads_only_a_few_numbers():
    cost = cost_of(warm_solver("display: 1").step, 1)
    assert 0 < cost.bytes_to_host <= 64
    assert (cost.bytes_to_device, cost.allocations) == (BATCH_BYTES, 0)


def test_gpuarrays_on_loan_add_no_transfer_to_a_step():
    solver = warm_solver()
    arrays = [blob.data_as_pycuda_gpuarray() for blob in parameters_of(solver.net)]

    def work():
        solver.step(1)
        for array in arrays:
            caffe.pycuda_util.scal(0.99, array)

    cost = cost_of(work)
    assert (cost.bytes_to_device, cost.bytes_to_host) == (BATCH_BYTES, 0)


def test_a_view_that_is_kept_but_not_written_is_uploaded_only_once():
    solver = warm_solver()
    views = solver.net.params_data
    first, second = cost_of(solver.step, 1), cost_of(solver.step, 1)
    assert first.bytes_to_device == BATCH_BYTES + sum(view.nbytes for view in views)
    assert (second.bytes_to_device, second.bytes_to_host) == (BATCH_BYTES, 0)


def test_a_dropped_solver_frees_its_device_memory_except_what_is_on_loan():
    gc.collect()
    before = counters()
    solver = warm_solver()
    blob = solver.net.params["ip1"][0]
    array, view = blob.data_as_pycuda_gpuarray(), blob.data
    del solver, blob, view
    gc.collect()
    assert array.nbytes <= (counters() - before).live_bytes < array.nbytes + 1024
    del array
    gc.collect()
    assert (counters() - before).live_bytes == 0
