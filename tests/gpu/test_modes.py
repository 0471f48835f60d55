"""Choosing the mode, the GPU and the precision."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import permutations

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import caffe_facade as caffe
from caffe_facade import runtime
from caffe_facade.backends.cuda import cublas
from caffe_facade.cli import main
from caffe_facade.errors import DeviceError, UsageError
from tests import gpusim
from tests.gpu.support import blob_of, scale
from tests.support import (
    assert_all_close,
    assert_close,
    inputs,
    layer,
    lenet_files,
    lenet_solver,
    make_net,
)

pytestmark = pytest.mark.gpu


def product_net(size):
    options = f"inner_product_param {{ num_output: {size} bias_term: false }}"
    return make_net(inputs(x=[size, size]) + layer("InnerProduct", options=options, name="ip"))


@pytest.fixture
def back_to_gpu_0():
    yield
    caffe.set_device(0)


@pytest.mark.parametrize("order", list(permutations(["mode", "device", "net"])), ids="-".join)
def test_the_setters_and_the_net_come_in_any_order(order, random):
    steps = {"mode": caffe.set_mode_gpu, "device": partial(caffe.set_device, 0)}
    steps["net"] = partial(product_net, 4)
    net = {name: steps[name]() for name in order}["net"]
    x, weights = random.standard_normal((2, 4, 4))
    net.params["ip"][0].data[...] = weights
    assert_close(net.forward(x=x)["y"], x @ weights.T)
    assert caffe.check_mode_gpu() is True
    assert caffe.check_mode_cpu() is False


@pytest.mark.simulator
def test_a_net_follows_the_mode_at_each_pass():
    net, products = product_net(4), []
    for set_mode in (caffe.set_mode_gpu, caffe.set_mode_cpu, caffe.set_mode_gpu):
        set_mode()
        before = gpusim.counters()
        net.forward()
        products.append((gpusim.counters() - before).blas_calls > 0)
    assert products == [True, False, True]


@pytest.mark.parametrize("index", [-1, 99])
def test_a_gpu_that_is_not_there_is_refused(index):
    with pytest.raises(DeviceError, match=f"there is no GPU {index} .*-gpu none"):
        caffe.set_device(index)


@pytest.mark.parametrize("before", ["CPU", "GPU"])
@pytest.mark.parametrize("stated", ["CPU", "GPU", None])
def test_only_init_solve_applies_solver_mode_and_only_if_it_is_stated(before, stated):
    runtime.use_gpu(0 if before == "GPU" else None)
    solver = lenet_solver(f"solver_mode: {stated}" if stated else "")
    assert caffe.check_mode_gpu() == (before == "GPU")
    solver.init_solve("")
    assert caffe.check_mode_gpu() == ((stated or before) == "GPU")


def test_init_solve_names_the_file_whose_device_id_is_missing():
    with pytest.raises(DeviceError, match=r"solver\.prototxt: .*no GPU 99"):
        lenet_solver("solver_mode: GPU device_id: 99").init_solve("")


@pytest.mark.simulator
@pytest.mark.parametrize(("before", "options", "after"), [(0, "device_id: 1", 1), (1, "", 1)])
def test_init_solve_applies_device_id_only_if_it_is_stated(back_to_gpu_0, before, options, after):
    caffe.set_device(before)
    lenet_solver(f"solver_mode: GPU {options}").init_solve("")
    assert runtime.chosen_gpu().context.index == after


@pytest.mark.simulator
def test_training_carries_on_across_gpus(back_to_gpu_0):
    reference = lenet_solver()
    reference.step(4)
    solver = lenet_solver()
    for index in (0, 1, None, 0):
        runtime.use_gpu(index)
        solver.step(1)
    assert_all_close(solver.net.params_data, reference.net.params_data, 1e-4)


@pytest.mark.simulator
def test_a_loan_stays_behind_when_its_blob_moves_to_another_gpu(gpu_mode, back_to_gpu_0):
    blob = blob_of([1, 2])
    array = blob.data_as_pycuda_gpuarray()
    scale(2, array)
    caffe.set_device(1)
    caffe.pycuda_util.scal(10, blob)
    assert_array_equal(blob.data, [20, 40])
    with pytest.raises(UsageError, match="GPU 1, but an array is on 0"):
        caffe.pycuda_util.scal(10, array)
    caffe.set_device(0)
    assert_array_equal(array.get(), [2, 4])


@pytest.mark.simulator
def test_the_handle_follows_a_change_of_gpu_made_in_another_thread(gpu_mode, back_to_gpu_0):
    blob = blob_of([1, 2])
    with ThreadPoolExecutor(1) as worker:
        for index in (0, 1):
            caffe.set_device(index)
            worker.submit(scale, 2, blob.data_as_pycuda_gpuarray()).result()
    assert_array_equal(blob.data, [4, 8])


def test_precision_is_true_float32_unless_tf32_is_asked_for(gpu_mode, random):
    # The real cuBLAS takes TF32 as a permission, and uses it only where it expects a gain.
    size = 256 if gpusim.active() else 2048
    net = product_net(size)
    x, weights = random.standard_normal((2, size, size), np.float32)
    net.params["ip"][0].data[...] = weights
    exact = x.astype(float) @ weights.T

    def errors_in(precision):
        """Of a plain pass, of one that is captured as a graph, and of a replay."""
        caffe.set_precision(precision)
        errors = [np.abs(net.forward(x=x)["y"] - exact).max() for _ in range(3)]
        return np.array(errors) / np.abs(exact).max()

    before, rounded, after = map(errors_in, ["float32", "tf32", "float32"])
    assert max(*before, *after) < 1e-5
    assert max(rounded) < 5e-3
    has_tf32 = runtime.chosen_gpu().context.attribute("COMPUTE_CAPABILITY_MAJOR") >= 8
    assert list(rounded > 1e-5) == [has_tf32] * 3


def test_an_unknown_precision_is_refused():
    with pytest.raises(UsageError, match="float16"):
        caffe.set_precision("float16")


@pytest.mark.simulator
@pytest.mark.parametrize("command", ["train", "test", "time"])
def test_the_precision_flag_reaches_the_products(command):
    lenet_files("max_iter: 1")
    caffe.Net("net.prototxt", caffe.TEST).save("weights")
    flags = "-solver solver.prototxt -model net.prototxt -weights weights -iterations 1 -gpu 0"
    for precision, tf32 in (["-precision", "tf32"], True), ([], False):
        assert main([command, *flags.split(), *precision]) == 0
        assert cublas.allows_tf32() == tf32
