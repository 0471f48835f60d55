"""Builds the small nets, solvers and databases that tests run on, in the working folder."""

import itertools
import subprocess
import sys
from pathlib import Path

import lmdb
import numpy as np

import caffe_facade as caffe
from caffe_facade.proto.caffe_pb2 import Datum

ROOT = Path(__file__).parent.parent
_numbers = itertools.count()

# A LeNet small enough for the simulator. It takes the blobs `data` and `label`.
SMALL_LENET = """
layer { name: "conv1" type: "Convolution" bottom: "data" top: "conv1"
  param { lr_mult: 1 } param { lr_mult: 2 decay_mult: 0 }
  convolution_param { num_output: 4 kernel_size: 3 weight_filler { type: "xavier" }
    bias_filler { value: 0.1 } } }
layer { name: "pool1" type: "Pooling" bottom: "conv1" top: "pool1"
  pooling_param { pool: MAX kernel_size: 2 stride: 2 } }
layer { name: "ip1" type: "InnerProduct" bottom: "pool1" top: "ip1"
  inner_product_param { num_output: 11 weight_filler { type: "xavier" } } }
layer { name: "relu1" type: "ReLU" bottom: "ip1" top: "ip1" }
layer { name: "ip2" type: "InnerProduct" bottom: "ip1" top: "ip2"
  inner_product_param { num_output: 3 weight_filler { type: "xavier" } } }
layer { name: "accuracy" type: "Accuracy" bottom: "ip2" bottom: "label" top: "accuracy" }
layer { name: "loss" type: "SoftmaxWithLoss" bottom: "ip2" bottom: "label" top: "loss" }
"""


def write(text, name=None):
    path = Path(name or f"file{next(_numbers)}.prototxt")
    path.write_text(text)
    return str(path)


def inputs(**shapes):
    """An Input layer with a top for each keyword."""
    tops = " ".join(f'top: "{name}"' for name in shapes)
    dims = " ".join(f"shape {{ dim: {list(shape)} }}" for shape in shapes.values())
    return f'layer {{ name: "input" type: "Input" {tops} input_param {{ {dims} }} }}\n'


def layer(kind, bottoms="x", tops="y", options="", name=None):
    """`bottoms` and `tops` are names between spaces."""
    wires = [f'bottom: "{b}"' for b in bottoms.split()] + [f'top: "{t}"' for t in tops.split()]
    name = name or kind.lower()
    return f'layer {{ name: "{name}" type: "{kind}" {" ".join(wires)} {options} }}\n'


def make_net(text, phase=caffe.TRAIN, **options):
    return caffe.Net(write(text), phase, **options)


def with_weights(text, random):
    """A prototxt and a caffemodel. Weights are positive where they may be variances."""
    path = write(text)
    net = caffe.Net(path, caffe.TEST)
    for name, blobs in net.params.items():
        least = 0.5 if net.layer_dict[name].type in ("BatchNorm", "BN") else -1
        for blob in blobs:
            blob.data[...] = random.uniform(least, 1, blob.shape)
    net.save("net.caffemodel")
    return path, "net.caffemodel"


def write_lmdb(path, images, labels):
    """Images of bytes are stored as such, and any others as floats."""
    with lmdb.open(str(path)) as environment, environment.begin(write=True) as transaction:
        for number, (image, label) in enumerate(zip(images, labels, strict=True)):
            channels, height, width = image.shape
            datum = Datum(channels=channels, height=height, width=width, label=int(label))
            if image.dtype == np.uint8:
                datum.data = image.tobytes()
            else:
                datum.float_data.extend(image.ravel().tolist())
            transaction.put(b"%08d" % number, datum.SerializeToString())


def data_layer(source="db", batch=8, options=""):
    source = f'data_param {{ source: "{source}" backend: LMDB batch_size: {batch} }}'
    return layer("Data", "", "data label", f"{source} {options}")


def lenet_files(options="", batch=8):
    """Write db, net.prototxt and solver.prototxt. An image's class is which third is bright."""
    if not Path("db").exists():
        random = np.random.default_rng(1)
        labels = random.integers(3, size=48)
        images = random.integers(100, size=(48, 1, 9, 9), dtype=np.uint8)
        for image, label in zip(images, labels, strict=True):
            image[:, 3 * label : 3 * label + 3] += 150
        write_lmdb("db", images, labels)
    source = data_layer("db", batch, "transform_param { scale: 0.00390625 }")
    write(f'name: "Small"\n{source}{SMALL_LENET}', "net.prototxt")
    defaults = {"base_lr": 0.05, "lr_policy": '"fixed"', "momentum": 0.9, "random_seed": 1}
    defaults |= {"weight_decay": 0.001, "snapshot_prefix": '"small"'}
    kept = " ".join(
        f"{key}: {value}" for key, value in defaults.items() if f"{key}:" not in options
    )
    return write(f'net: "net.prototxt" {kept} {options}', "solver.prototxt")


def lenet_solver(options="", batch=8):
    return caffe.get_solver(lenet_files(options, batch))


def weights_of(net):
    return [array.copy() for array in net.params_data]


def assert_close(actual, expected, tolerance=2e-5):
    """Within a share of the largest expected magnitude, which suits float32 sums."""
    expected = np.asarray(expected)
    assert np.shape(actual) == expected.shape
    scale = np.abs(expected).max(initial=0)
    np.testing.assert_allclose(
        actual, expected, rtol=0, atol=tolerance * scale + 1e-7, equal_nan=False
    )


def assert_all_close(actual, expected, tolerance=2e-5):
    for pair in zip(actual, expected, strict=True):
        assert_close(*pair, tolerance)


def run_python(*arguments, **options):
    """Run a fresh interpreter, such as `run_python("-m", "caffe_facade", "demo")`."""
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=600, **options)
