"""A pass that is repeated becomes a CUDA graph, and nobody can tell but by the counters."""

import gc
import threading

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import caffe_facade as caffe
from caffe_facade import runtime
from caffe_facade.backends.cuda import driver
from caffe_facade.backends.cuda.program import Libraries, ProgramBuilder, Resources
from caffe_facade.errors import UsageError
from tests.gpu.support import cost_of, scale, warnings_in
from tests.gpusim import counters
from tests.support import assert_close, inputs, layer, lenet_solver, make_net, weights_of

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("gpu_mode")]
SWITCH = "CAFFE_FACADE_CUDA_GRAPHS"
DENSE = "inner_product_param { num_output: 64 bias_term: false weight_filler { type: 'xavier' } }"


@pytest.fixture
def net():
    """y = tanh(x w'), after enough passes to be a graph."""
    layers = layer("InnerProduct", "x", "h", DENSE, "ip") + layer("TanH", "h", "y")
    net = make_net(inputs(x=[64, 64]) + layers)
    for _ in range(3):
        net.forward()
    return net


def expected(net, x):
    return np.tanh(x @ net.params["ip"][0].data.astype(float).T)


def trained(steps=6):
    solver = lenet_solver('lr_policy: "exp" gamma: 0.9')
    solver.step(steps)
    return weights_of(solver.net)


def program_of(*steps):
    builder = ProgramBuilder(Resources(Libraries(runtime.chosen_gpu().context)))
    for step in steps:
        builder.add(step, "planted")
    return builder.finish()


def clearing(memory):
    return lambda stream: driver.call("cuMemsetD32Async", memory.address, 0, 1, stream)


def test_graphs_train_to_the_same_bits_as_plain_launches(monkeypatch, capfd):
    with_graphs = trained()
    assert warnings_in(capfd, "graph") == []
    monkeypatch.setenv(SWITCH, "0")
    for pair in zip(with_graphs, trained(), strict=True):
        assert_array_equal(*pair)


def test_each_replay_draws_a_new_dropout_mask(monkeypatch):
    def masks():
        caffe.set_random_seed(1)
        net = make_net(inputs(x=[4, 50]) + layer("Dropout"))
        return [net.forward(x=np.ones((4, 50)))["y"].tobytes() for _ in range(5)]

    replayed = masks()
    monkeypatch.setenv(SWITCH, "0")
    assert replayed == masks()
    assert len(set(replayed)) == 5


def test_writes_between_replays_are_used_and_reads_are_current(net, random):
    x, weights = net.blobs["x"], net.params["ip"][0]
    kept, lent = x.data, weights.data_as_pycuda_gpuarray()
    values, factors = random.standard_normal((2, 64, 64)) / 4
    x.data[...] = values
    assert_close(net.forward()["y"], expected(net, values))
    weights.data[...] = factors
    assert_close(net.forward()["y"], np.tanh(values @ factors.T))
    kept *= -1
    scale(0.5, lent)
    net.forward()
    assert_close(net.blobs["h"].data, -0.5 * values @ factors.T)


def test_a_reshape_is_followed(net, random):
    for rows in (3, 3, 3, 100, 100, 100):
        net.blobs["x"].reshape(rows, 64)
        net.blobs["x"].data[...] = x = random.standard_normal((rows, 64))
        assert_close(net.forward()["y"], expected(net, x))


@pytest.mark.simulator  # The real cuBLAS need not use TF32 for so small a product.
def test_a_change_of_precision_reaches_a_graph(net, random):
    x, rounded = random.standard_normal((64, 64), np.float32), []
    for precision in ("tf32", "float32"):
        caffe.set_precision(precision)
        rounded += [np.abs(net.forward(x=x)["y"] - expected(net, x)).max() > 2e-5 for _ in range(3)]
    assert rounded == [True] * 3 + [False] * 3


def test_a_setting_that_means_nothing_is_refused(monkeypatch):
    monkeypatch.setenv(SWITCH, "never")
    with pytest.raises(UsageError, match=f"{SWITCH} is 'never'"):
        trained(1)


@pytest.mark.simulator
def test_a_pass_is_plain_once_and_then_one_launch(net):
    net.blobs["x"].reshape(5, 64)
    first, second, third = (cost_of(net.forward) for _ in range(3))
    assert (first.launches, first.blas_calls, first.captures, first.graph_launches) == (1, 1, 0, 0)
    for cost, captures in (second, 1), (third, 0):
        assert (cost.launches, cost.blas_calls, cost.captures) == (0, 0, captures)
        assert (cost.graph_launches, cost.graph_nodes) == (1, 2)


@pytest.mark.simulator
def test_the_switch_turns_graphs_off(monkeypatch):
    monkeypatch.setenv(SWITCH, "0")
    cost = cost_of(trained)
    assert (cost.captures, cost.graph_launches) == (0, 0)


@pytest.mark.simulator
@pytest.mark.parametrize("fault", ["capture", "instantiate"])
def test_a_failed_capture_gives_plain_launches_and_one_warning(fault, monkeypatch, capfd):
    sound = trained()
    gc.collect()
    monkeypatch.setenv("GPUSIM_FAULT", fault)
    before, weights = counters(), trained()
    cost = counters() - before
    for pair in zip(weights, sound, strict=True):
        assert_array_equal(*pair)
    assert len(warnings_in(capfd, "could not become a CUDA graph")) == 1
    assert (cost.graph_launches, cost.live_graphs) == (0, 0)
    assert cost_of(trained, 12).captures == cost.captures  # No program tries twice.


@pytest.mark.simulator
def test_a_capture_is_ended_whatever_interrupts_it():
    memory, errors = runtime.chosen_gpu().allocate(1), [None, KeyboardInterrupt()]

    def interrupted(stream):
        if errors and (error := errors.pop(0)):
            raise error

    program, before = program_of(clearing(memory), interrupted), counters()
    program()
    with pytest.raises(KeyboardInterrupt):
        program()
    runtime.chosen_gpu().synchronize()  # Refused during a capture.
    program()
    assert gc.isenabled()
    assert (counters() - before).memsets == 2


@pytest.mark.simulator
def test_garbage_and_other_threads_wait_until_a_capture_ends():
    gpu = runtime.chosen_gpu()
    memory, garbage = gpu.allocate(1), [[gpu.allocate(1)]]
    garbage[0].append(garbage[0])
    waiter = threading.Thread(target=gpu.synchronize)

    def disturb(stream):
        if stream is gpu.context.capture_stream:
            garbage.clear()
            gc.set_threshold(1, 1, 1)
            waiter.start()
            waiter.join(0.2)
            assert waiter.is_alive()

    program, thresholds = program_of(disturb, clearing(memory)), gc.get_threshold()
    program()
    before = counters()
    try:
        program()
    finally:
        gc.set_threshold(*thresholds)
    waiter.join()
    gc.collect()
    cost = counters() - before
    assert cost.graph_launches == 1
    assert cost.frees >= 1


@pytest.mark.simulator
def test_graphs_go_with_their_net():
    gc.collect()
    before = counters()
    trained()
    gc.collect()
    cost = counters() - before
    assert cost.captures > 0
    assert cost.live_graphs == 0
