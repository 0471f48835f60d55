"""A tiny run whose files each release keeps, and what resuming from them gives."""

import contextlib
import io
import re
from pathlib import Path

import numpy as np
from PIL import Image

import caffe_facade as caffe
from caffe_facade.cli import main
from tests.support import data_layer, layer, write

RELEASES = Path(__file__).with_name("releases")
# Each solver's own settings, and the ending of its snapshots' names.
RUNS = {
    "sgd": ('type: "SGD"', ""),
    "adam": ('type: "Adam" snapshot_format: HDF5', ".h5"),
}
# The first snapshot falls after a step of the schedule and a whole number of epochs, so that
# a state gives the same result with and without the data's position.
_SETTINGS = """net: "net.prototxt" base_lr: 0.05 momentum: 0.9 weight_decay: 0.01 random_seed: 1
lr_policy: "multistep" gamma: 0.5 stepvalue: 2 stepvalue: 6 snapshot: 4 max_iter: 8 display: 2
test_iter: 2 test_interval: 4"""
_PARSED = re.compile(
    r"^I\d{4} \d\d:\d\d:\d\d\.\d{6} +\d+ [\w.]+:\d+\] +"
    r"((?:Solving |Iteration \d|(?:Train|Test) net output|Snapshotting|Optimization Done).*)",
    re.MULTILINE,
)
_NUMBER = re.compile(r"(?<!HDF)(?<!\.h)-?\d+(\.\d+)?(e[-+]\d+)?")


def pictures():
    """Six images of (channels, height, width), and their labels."""
    return (np.arange(6 * 3 * 4 * 4).reshape(6, 3, 4, 4) ** 2 % 251).astype(np.uint8), [0, 1, 2] * 2


def write_files():
    """Fill the working folder through the commands, as a user would."""
    images, labels = pictures()
    for number, image in enumerate(images):
        Image.fromarray(image[::-1].transpose(1, 2, 0)).save(f"{number}.png")
    write("".join(f"{number}.png {label}\n" for number, label in enumerate(labels)), "list.txt")
    _command("convert_imageset ./ list.txt db")
    _command("compute_image_mean db mean.binaryproto")
    filled = 'weight_filler { type: "xavier" }'
    convolution = f"convolution_param {{ num_output: 2 kernel_size: 3 {filled} }}"
    write(
        'name: "Kept"\n'
        + data_layer("db", 3, 'transform_param { scale: 0.01 mean_file: "mean.binaryproto" }')
        + layer("Convolution", "data", "conv", convolution, name="block/conv")
        + layer("TanH", "conv", "conv")
        + layer("InnerProduct", "conv", "ip", f"inner_product_param {{ num_output: 3 {filled} }}")
        + layer("SoftmaxWithLoss", "ip label", "loss"),
        "net.prototxt",
    )
    for run, (settings, _) in RUNS.items():
        write(f'{_SETTINGS} {settings} snapshot_prefix: "{run}"\n', f"{run}.prototxt")
        _command(f"train -solver {run}.prototxt")
    for pattern in "*.png", "list.txt", "*_iter_8.*", "db/lock.mdb":
        for path in Path().glob(pattern):
            path.unlink()


def results(run):
    """The weights as saved and after resuming, and the parsed lines of the log with no numbers."""
    suffix = RUNS[run][1]
    log = _command(f"train -solver {run}.prototxt -snapshot {run}_iter_4.solverstate{suffix}")
    return {
        "saved": _weights(f"{run}_iter_4.caffemodel{suffix}"),
        "resumed": _weights(f"{run}_iter_8.caffemodel{suffix}"),
        "log": [_NUMBER.sub("N", line) for line in _PARSED.findall(log)],
    }


def _weights(path):
    net = caffe.Net("net.prototxt", caffe.TEST, weights=path)
    return [float(f"{value:.7g}") for array in net.params_data for value in array.flat]


def _command(line):
    with contextlib.redirect_stderr(io.StringIO()) as log:
        status = main(line.split())
    assert status == 0, log.getvalue()
    return log.getvalue()
