"""Threads take turns with one net or solver, and separate nets run side by side."""

import copy
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest

import caffe_facade as caffe
from tests.support import assert_close, inputs, layer, make_net, write

PATIENCE = 60
HOOK = layer("Python", "x", "x", f'python_param {{ module: "{__name__}" layer: "Hook" }}')
DOUBLE = layer("Power", options="power_param { scale: 2 }")
FILTERS = 'num_output: 16 kernel_size: 3 bias_term: false weight_filler { type: "msra" }'
CONVOLUTION = layer("Convolution", options=f"convolution_param {{ {FILTERS} }}")


class Hook(caffe.Layer):
    def action(self):
        os.sched_yield()

    def forward(self, bottom, top):
        self.action()


def solver_for(net, options=""):
    return caffe.get_solver(write(f'net: "{write(net)}" base_lr: 1 lr_policy: "fixed" {options}'))


@pytest.mark.parametrize("hook", ["", HOOK], ids=["plain", "python-layer"])
def test_each_thread_gets_the_result_for_its_own_input(device, hook):
    net = make_net(inputs(x=(2000,)) + hook + DOUBLE, caffe.TEST)
    net.forward()
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda n: net.forward(x=np.full(2000, n))["y"], range(200)))
    assert [{*result.tolist()} for result in results] == [{2 * n} for n in range(200)]
    assert np.shares_memory(net.forward()["y"], net.blobs["y"].data)


def test_a_lone_thread_gets_views():
    net = make_net(inputs(x=(2,)) + DOUBLE)
    with ThreadPoolExecutor(1) as pool:
        assert np.shares_memory(pool.submit(net.forward).result()["y"], net.blobs["y"].data)


def test_no_step_is_lost_when_threads_share_a_solver():
    bias = layer("Bias", options="loss_weight: 1 bias_param { axis: 0 }")
    solver = solver_for(inputs(x=(3,)) + HOOK + bias)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(solver.step, [5] * 40))
    assert solver.iter == 200
    assert solver.net.params["bias"][0].data.tolist() == [-200] * 3


def test_a_callback_may_call_its_own_solvers_nets():
    solver, seen = solver_for(inputs(x=(1,)) + DOUBLE), []
    solver.add_callback(lambda: seen.append(solver.net.forward(x=[4])["y"].item()), lambda: None)
    solver.step(2)
    assert seen == [8, 8]


def test_separate_nets_run_side_by_side():
    nets, meeting = [make_net(inputs(x=(1,)) + HOOK) for _ in range(2)], threading.Barrier(2)
    arrivals = []
    for net in nets:
        net.layers[1].action = lambda: arrivals.append(meeting.wait(PATIENCE))
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda net: net.forward(), nets))
    assert sorted(arrivals) == [0, 1]


def test_a_thread_that_waits_goes_before_one_that_calls_in_a_loop():
    net, callers, done = make_net(inputs(x=(1,)) + HOOK), [], threading.Event()
    net.layers[1].action = lambda: (callers.append(threading.get_ident()), done.wait(0.02))

    def loop():
        while not done.is_set():
            net.forward()

    with ThreadPoolExecutor(1) as pool:
        pool.submit(loop)
        for _ in range(10):
            net.forward()
        done.set()
    assert len(callers) < 40


def test_a_deep_copy_has_the_weights_of_one_iteration():
    options = "loss_weight: 1 bias_param { axis: 0 }"
    biases = [layer("Bias", "x", f"y{n}", options, f"bias{n}") for n in range(30)]
    solver, done = solver_for(inputs(x=(1,)) + "".join(biases)), threading.Event()
    solver.step(1)

    def loop():
        while not done.is_set():
            solver.step(1)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(loop)
        try:
            twins = [copy.deepcopy(solver.net) for _ in range(10)]
        finally:
            done.set()
    assert [len({p[0].data.item() for p in twin.params.values()}) for twin in twins] == [1] * 10


def test_other_threads_get_their_turn_after_a_ctrl_c(random):
    net, earlier = make_net(inputs(x=(1,)) + DOUBLE), signal.getsignal(signal.SIGALRM)
    net.forward()
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for delay in random.uniform(1e-5, 3e-4, 1000):
            with suppress(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, delay)
                while True:
                    net.forward()
            (other := threading.Thread(target=net.forward, daemon=True)).start()
            other.join(PATIENCE)
            assert not other.is_alive()
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, earlier)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_signal_handler_may_call_the_net_that_its_thread_is_waiting_for():
    net = make_net(inputs(x=(1,)) + HOOK)
    is_running, is_called = threading.Event(), threading.Event()
    net.layers[1].action = lambda: (is_running.set(), is_called.wait(PATIENCE))

    def waits_and_is_signalled():
        signal.signal(signal.SIGUSR1, lambda *_: (is_called.set(), net.save("saved")))
        threading.Thread(target=net.forward).start()
        is_running.wait()
        threading.Timer(0.2, signal.pthread_kill, [threading.get_ident(), signal.SIGUSR1]).start()
        net.forward()
        return os.path.exists("saved")

    assert exit_status_of_child(waits_and_is_signalled) == 0


def exit_status_of_child(work):
    if not (child := os.fork()):
        signal.alarm(PATIENCE)
        try:
            os._exit(int(not work()))
        finally:
            os._exit(2)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("hook", ["", HOOK], ids=["plain", "python-layer"])
def test_a_forked_child_can_use_a_net_that_another_thread_was_running(random, hook):
    net, done = make_net(inputs(x=(8, 16, 32, 32)) + hook + CONVOLUTION), threading.Event()
    x = random.standard_normal((8, 16, 32, 32))
    expected = net.forward(x=x)["y"].copy()

    def loop():
        while not done.is_set():
            net.forward(x=-x)

    def agrees():
        return (net.forward(x=x)["y"] == expected).all()

    with ThreadPoolExecutor(1) as pool:
        pool.submit(loop)
        statuses = [exit_status_of_child(agrees) for _ in range(5)]
        done.set()
    assert statuses == [0] * 5


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_can_write_a_blob_that_another_thread_was_writing():
    net, inside, done = make_net(inputs(x=(1,)) + DOUBLE), threading.Event(), threading.Event()

    def stall():
        with net.blobs["x"].values.storage._lock:
            inside.set()
            done.wait(PATIENCE)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(stall)
        inside.wait(PATIENCE)
        status = exit_status_of_child(lambda: net.forward(x=[2])["y"] == 4)
        done.set()
    assert status == 0


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_python_layer_may_wait_for_a_thread_that_forks():
    net, statuses = make_net(inputs(x=(1,)) + HOOK), []
    with ThreadPoolExecutor(1) as pool:
        net.layers[1].action = lambda: statuses.append(
            pool.submit(exit_status_of_child, lambda: True).result(PATIENCE)
        )
        net.forward()
    assert statuses == [0]


def test_a_net_that_ran_beside_its_solver_then_uses_the_latest_weights(random):
    squares = "loss_weight: 4e-5 reduction_param { operation: SUMSQ }"
    loss = layer("Reduction", "y", "loss", squares)
    solver = solver_for(inputs(x=(128, 16, 32, 32)) + CONVOLUTION + loss)
    solver.net.blobs["x"].data[...] = random.standard_normal((128, 16, 32, 32))
    net = make_net(inputs(x=(1, 16, 3, 3)) + CONVOLUTION, caffe.TEST)
    net.share_with(solver.net)
    x = random.standard_normal((1, 16, 3, 3))
    with ThreadPoolExecutor(1) as pool:
        for _ in range(4):
            step = pool.submit(solver.step, 1)
            while not step.done():
                net.forward(x=x)
            y = net.forward(x=x)["y"].ravel()
            assert_close(y, (net.params["convolution"][0].data * x).sum((1, 2, 3)))
