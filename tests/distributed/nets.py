"""Nets on which several ranks can be compared with one, as no rounding flips a choice in them."""

from pathlib import Path

import numpy as np

import caffe_facade as caffe
from tests.support import data_layer, layer, write, write_lmdb

_FILLER = 'weight_filler { type: "xavier" }'
_LOSS = layer("SoftmaxWithLoss", "scores label", "loss")
_FROZEN = "param { lr_mult: 0 } "
_PER_STEP = f"inner_product_param {{ num_output: 5 axis: 2 {_FILLER} }}"
_RNN = f"{_FROZEN * 5} recurrent_param {{ num_output: 4 {_FILLER} }}"
_AVERAGED = "batch_norm_param { moving_average_fraction: 0.5 }"
RECORDS = 200


def convolution(bottom, top, outputs, kernel):
    options = f"convolution_param {{ num_output: {outputs} kernel_size: {kernel} {_FILLER} }}"
    return layer("Convolution", bottom, top, f"param {{}} param {{ lr_mult: 2 }} {options}", top)


def pooling(bottom, top):
    return layer(
        "Pooling", bottom, top, "pooling_param { pool: AVE kernel_size: 2 stride: 2 }", top
    )


def dense(bottom, top, outputs, options=""):
    options += f" inner_product_param {{ num_output: {outputs} {_FILLER} }}"
    return layer("InnerProduct", bottom, top, options, top)


def tanh(blob):
    return layer("TanH", blob, blob, name=f"tanh_{blob}")


# For each, the side of its images and its layers.
NETS = {
    "lenet": (
        28,
        convolution("data", "conv1", 20, 5) + pooling("conv1", "pool1")
        + convolution("pool1", "conv2", 50, 5) + pooling("conv2", "pool2")
        + dense("pool2", "ip1", 500) + tanh("ip1") + dense("ip1", "scores", 10),
    ),
    "small": (
        6,
        convolution("data", "conv1", 3, 3) + pooling("conv1", "pool1")
        + dense("pool1", "ip1", 7) + tanh("ip1") + dense("ip1", "scores", 10),
    ),
    "normalized": (
        6,
        convolution("data", "conv1", 3, 3) + layer("BatchNorm", "conv1", "conv1", name="norm")
        + tanh("conv1") + dense("conv1", "scores", 10),
    ),
    # Caffe's with its Scale, NVCaffe's, SegNet's and PSPNet's.
    "norms": (
        6,
        convolution("data", "a", 8, 3) + layer("BatchNorm", "a", "a", _AVERAGED, "na")
        + layer("Scale", "a", "a", "scale_param { bias_term: true }") + tanh("a")
        + convolution("a", "b", 16, 2)
        + layer("BatchNorm", "b", "nb", "batch_norm_param { scale_bias: true }", "nb") + tanh("nb")
        + layer("BN", "nb", "nc", "bn_param { scale_filler { value: 1 } }", "nc") + tanh("nc")
        + layer("BN", "nc", "nd", "bn_param { slope_filler { value: 1 } }", "nd")
        + dense("nd", "scores", 10),
    ),
    # A batch is one stream, so a test's batches depend on each other. The RNN is frozen.
    "recurrent": (
        6,
        layer("Reshape", "data", "steps", "reshape_param { shape { dim: [0, 1, -1] } }", "steps")
        + layer("Power", "label", "ones", "power_param { scale: 0 shift: 1 }", "ones")
        + layer("Reshape", "ones", "cont", "reshape_param { shape { dim: [0, 1] } }", "cont")
        + layer("InnerProduct", "steps", "x", _PER_STEP, "x")
        + layer("RNN", "x cont", "h", _RNN)
        + dense("h", "scores", 10),
    ),
    "frozen": (6, dense("data", "scores", 10, _FROZEN * 2)),
    # Large enough for two buckets, and with a parameter in both halves of the backward pass.
    "shared": (
        6,
        dense("data", "a", 36, 'param { name: "tied" }') + tanh("a") + dense("a", "b", 1100)
        + tanh("b") + dense("b", "c", 1000) + dense("c", "d", 36)
        + dense("d", "e", 36, 'param { name: "tied" }') + dense("e", "scores", 10),
    ),
}  # fmt: skip
NETS["unshared"] = 6, NETS["shared"][1].replace('param { name: "tied" }', "")


def write_data(net):
    """An image's class is which of ten patterns lies under its noise."""
    side, random = NETS[net][0], np.random.default_rng(1)
    if not Path(f"db{side}").exists():
        labels, patterns = random.integers(10, size=RECORDS), random.random((10, 1, side, side))
        images = patterns[labels] * 200 + random.random((RECORDS, 1, side, side)) * 55
        write_lmdb(f"db{side}", images.astype(np.uint8), labels)


def solver_file(net, batch, options="", name="solver", layers=""):
    """The test net's batch is always 10."""
    side, body = NETS[net]
    transform = "transform_param { scale: 0.0078125 mean_value: 128 }"
    sources = [
        data_layer(f"db{side}", size, f"{transform} include {{ phase: {phase} }}")
        for size, phase in [(batch, "TRAIN"), (10, "TEST")]
    ]
    accuracy = layer("Accuracy", "scores label", "accuracy", "include { phase: TEST }")
    model = write("".join([*sources, body, layers, _LOSS, accuracy]), f"{name}_net.prototxt")
    defaults = {"base_lr": 0.02, "momentum": 0.9, "weight_decay": 0.001, "random_seed": 1}
    defaults |= {"lr_policy": '"inv" gamma: 0.01 power: 0.75', "snapshot_prefix": '"run"'}
    kept = " ".join(f"{key}: {value}" for key, value in defaults.items() if key not in options)
    return write(f'net: "{model}" {kept} {options}', f"{name}.prototxt")


def make_solver(*arguments, **options):
    return caffe.get_solver(solver_file(*arguments, **options))


def lone_ranks(count, *arguments):
    """Solvers that read as `count` workers do, but know nothing of each other."""
    solvers = []
    caffe.set_solver_count(count)
    for rank in range(count):
        caffe.set_solver_rank(rank)
        solvers.append(make_solver(*arguments))
    caffe.set_solver_count(1)
    caffe.set_solver_rank(0)
    return solvers
