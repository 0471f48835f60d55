"""Times a training step of one net, here or in PyTorch, as benchmarks/training.py sets it up."""

import argparse
import gc
import json
import statistics
import time
from collections.abc import Callable

import train_ours
from google.protobuf.json_format import MessageToDict
from nets import BATCHES, training_net
from recipe import CLASSES
from training import require_agreement

from caffe_facade.backends.cuda import cudnn_convolution, profiler
from caffe_facade.proto.caffe_pb2 import NetParameter
from tests.gpu.check.records import emit

Step = Callable[[int], float]  # Takes so many steps, waits for the GPU, and gives the last loss.
ROUNDS, ROUND_SECONDS = 5, 0.3
NARROWING = 16


def narrowed(net: NetParameter) -> NetParameter:
    """The same layers with a fraction of the channels, which the simulator can afford."""
    for layer in net.layer:
        if layer.type in ("Convolution", "InnerProduct"):
            is_dense = layer.type == "InnerProduct"
            options = layer.inner_product_param if is_dense else layer.convolution_param
            width = max(CLASSES, 2 * (options.num_output // (2 * NARROWING)))
            if not is_dense and options.group == options.num_output:
                options.group = width
            options.num_output = width
    return net


def milliseconds_a_step(step: Step, is_tiny: bool) -> float:
    def timed(count: int) -> float:
        start = time.perf_counter()
        step(count)
        return (time.perf_counter() - start) / count

    if is_tiny:
        return 1e3 * timed(1)
    step(2)  # By now graphs are captured, and PyTorch has tried cuDNN's engines.
    count = max(3, round(ROUND_SECONDS / timed(3)))
    return 1e3 * statistics.median(timed(count) for _ in range(ROUNDS))


def time_ours(net: NetParameter, options: argparse.Namespace) -> None:
    step = train_ours.trainer(str(net), gpu=True)
    try:
        emit(losses=[step(1), step(1)])
    finally:
        emit(engines=cudnn_convolution.describe_choices())
    emit(milliseconds=milliseconds_a_step(step, options.tiny))
    for _ in range(1 if options.tiny else 2):  # The first may pay for making the events.
        with profiler.kernel_times() as times:
            step(1)
    emit(kernels=[(kernel.name, kernel.milliseconds) for kernel in times])


def time_pytorch(net: NetParameter, options: argparse.Namespace) -> None:
    import torch
    import train_pytorch

    layers = MessageToDict(net, preserving_proto_field_name=True)["layer"]
    all_losses = []
    for layout in ("nchw", "channels_last"):
        step = train_pytorch.trainer(layers, not options.tiny, layout == "channels_last")
        all_losses.append([step(1), step(1)])
        emit(**{layout: milliseconds_a_step(step, options.tiny)})
        del step
        gc.collect()
        torch.cuda.empty_cache()
    for losses in all_losses if options.losses else ():
        require_agreement(options.net, options.losses, losses, gpu=True)


def compile_ours(net: NetParameter, _: argparse.Namespace) -> None:
    train_ours.trainer(str(net), gpu=True)(1)


def main() -> None:
    tasks = {"ours": time_ours, "pytorch": time_pytorch, "compile": compile_ours}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=tasks)
    parser.add_argument("net", choices=BATCHES)
    parser.add_argument("--tiny", action="store_true", help="a narrow net, and PyTorch on the CPU")
    parser.add_argument("--losses", type=json.loads, help="our first two, for PyTorch to match")
    options = parser.parse_args()
    batch = 2 if options.tiny or options.task == "compile" else BATCHES[options.net][1]
    emit(batch=batch)
    net = training_net(options.net, batch)
    tasks[options.task](narrowed(net) if options.tiny else net, options)


if __name__ == "__main__":
    main()
