"""What changing a net's input shape costs, in time and in memory.

One net runs over an image pyramid again and again, as a face detector does. Its peer is a set of
nets, one for each size, whose shapes never change.
"""

import argparse
import resource
import statistics
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from time import perf_counter

import numpy as np

import caffe_facade as caffe
from caffe_facade import layers as L

LARGEST, RATIO, LEVELS = (288, 384), 0.709, 10  # MTCNN's for 640x480 and faces from 20 pixels.
SHAPES = 1000


def proposal_net() -> str:
    """Of the same sizes as the first net of MTCNN."""
    spec = caffe.NetSpec()
    top = spec.data = L.Input(shape={"dim": [1, 3, 12, 12]})
    for channels in 10, 16, 32:
        top = L.Convolution(top, num_output=channels, kernel_size=3)
        top = L.PReLU(top)
        if channels == 10:
            top = L.Pooling(top, kernel_size=2, stride=2)
    spec.scores = L.Softmax(L.Convolution(top, num_output=2, kernel_size=1))
    spec.boxes = L.Convolution(top, num_output=4, kernel_size=1)
    return str(spec.to_proto())


def seconds_for(nets: Sequence[caffe.Net], images: Sequence[np.ndarray]) -> float:
    start = perf_counter()
    for net, image in zip(nets, images, strict=True):
        net.blobs[net.inputs[0]].reshape(*image.shape)
        net.forward(**{net.inputs[0]: image})
    return perf_counter() - start


def blank_image(height: float, width: float) -> np.ndarray:
    return np.zeros((1, 3, round(height), round(width)), np.float32)


def peak_mib() -> float:
    unit = 2**20 if sys.platform == "darwin" else 2**10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / unit


def measure(model: Path, rounds: int) -> None:
    images = [blank_image(*(side * RATIO**level for side in LARGEST)) for level in range(LEVELS)]
    net, *peers = (caffe.Net(model, caffe.TEST) for _ in range(LEVELS + 1))
    turns = [
        [sum(seconds_for(nets, images) for _ in range(10)) / 10 for nets in ([net] * LEVELS, peers)]
        for _ in range(rounds + 1)
    ]
    changing, steady = map(statistics.median, zip(*turns[1:], strict=True))
    print("| Measure | Result |\n| --- | ---: |")
    print(f"| A pyramid of {LEVELS} sizes, ms | {changing * 1e3:.1f} |")
    print(f"| The same passes at steady shapes, ms | {steady * 1e3:.1f} |")
    print(f"| Ratio | {changing / steady:.2f} |")
    for count in range(1, SHAPES + 1):
        seconds_for([net], [blank_image(60 + count // 40, 60 + count % 40)])
        if count in (SHAPES // 10, SHAPES):
            print(f"| Peak memory after {count} more shapes, MiB | {peak_mib():.0f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", type=Path, help="a fully convolutional deploy net")
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    caffe.init_log(2)
    with tempfile.TemporaryDirectory() as folder:
        (default := Path(folder, "net.prototxt")).write_text(proposal_net())
        measure(options.model or default, options.rounds)


if __name__ == "__main__":
    main()
