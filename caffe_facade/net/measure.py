"""Scores and times a net, with the log lines of Caffe's `test` and `time` commands."""

from collections.abc import Callable
from time import perf_counter

from caffe_facade import runtime
from caffe_facade.net.executor import Executor
from caffe_facade.net.scores import Scores
from caffe_facade.util import glog


def score_net(net: Executor, iterations: int, ap_version: str) -> None:
    glog.info(f"Running for {iterations} iterations.")
    scores, loss = Scores(net.graph, ap_version), 0.0
    for iteration in range(iterations):
        net.forward()
        loss += net.read_loss()
        scores.add_batch()
        for name, value in Scores.of_last_batch(net.graph, ap_version).elements():
            glog.info(f"Batch {iteration}, {name} = {value:g}")
    glog.info(f"Loss: {loss / iterations:g}")
    for line in scores.lines():
        glog.info(line)


def time_net(net: Executor, iterations: int) -> None:
    """Layers run one at a time, with a wait after each, so a whole pass is faster than the sum."""
    names = [node.name for node in net.graph.nodes]
    layers = range(len(names))
    glog.info("Performing Forward")
    _time_each(net.forward, layers)  # These first runs compile and record the kernels.
    net.forward()
    net.graph.faults.check()
    glog.info(f"Initial loss: {net.read_loss():g}")
    glog.info("Performing Backward")
    _time_each(net.backward, layers[::-1])
    if not runtime.active_device().is_host:
        for _ in range(2):  # cuDNN's workspace has its size now. These record and capture for it.
            _time_each(net.forward, layers)
            _time_each(net.backward, layers[::-1])
    glog.info("*** Benchmark begins ***")
    glog.info(f"Testing for {iterations} iterations.")
    forwards, backwards, start = [], [], perf_counter()
    for iteration in range(1, iterations + 1):
        forwards.append(_time_each(net.forward, layers))
        backwards.append(_time_each(net.backward, layers[::-1])[::-1])
        both = sum(forwards[-1]) + sum(backwards[-1])
        glog.info(f"Iteration: {iteration} forward-backward time: {both:g} ms.")
    total = 1000 * (perf_counter() - start)
    forward, backward = (
        [sum(times) / iterations for times in zip(*runs, strict=True)]
        for runs in (forwards, backwards)
    )
    glog.info("Average time per layer: ")
    for index, name in enumerate(names):
        glog.info(f"{name:>10}\tforward: {forward[index]:g} ms.")
        glog.info(f"{name:>10}\tbackward: {backward[index]:g} ms.")
    glog.info(f"Average Forward pass: {sum(forward):g} ms.")
    glog.info(f"Average Backward pass: {sum(backward):g} ms.")
    glog.info(f"Average Forward-Backward: {total / iterations:g} ms.")
    glog.info(f"Total Time: {total:g} ms.")
    glog.info("*** Benchmark ends ***")


def _time_each(run: Callable[[int, int], None], layers: range) -> list[float]:
    device, milliseconds = runtime.active_device(), []
    for index in layers:
        start = perf_counter()
        run(index, index + 1)
        device.synchronize()
        milliseconds.append(1000 * (perf_counter() - start))
    return milliseconds
