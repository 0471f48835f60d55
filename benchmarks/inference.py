"""Each deploy net of models/ on the CPU: here, and in ONNX Runtime, OpenVINO and OpenCV 4's `dnn`.

Needs `pip install onnx onnxruntime openvino "opencv-python-headless<5"`. The first two peers run
what `export_onnx` writes. All take turns, so that noise slows them alike, and must agree on the
output. The speed is against the fastest peer on each net.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from nets import BATCHES, MODELS

import caffe_facade as caffe

# Left alone, ONNX Runtime and OpenVINO report to their makers.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules["openvino_telemetry"] = None

TURN_SECONDS = 0.4
Run = Callable[[], np.ndarray]


class Case(NamedTuple):
    model: str
    weights: str
    onnx: str
    images: np.ndarray
    precision: str


def in_onnx_runtime(case: Case) -> Run:
    import onnxruntime

    session = onnxruntime.InferenceSession(case.onnx, providers=["CPUExecutionProvider"])
    return lambda: session.run(None, {"data": case.images})[0]


def in_openvino(case: Case) -> Run:
    import openvino

    core = openvino.Core()
    model = core.read_model(case.onnx)
    model.reshape(case.images.shape)  # A batch that is free to vary would slow it.
    settings = {"INFERENCE_PRECISION_HINT": "bf16" if case.precision == "bf16" else "f32"}
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return lambda: request.infer([case.images], share_inputs=True, share_outputs=True)[0]


def in_opencv(case: Case) -> Run:
    import cv2

    net = cv2.dnn.readNetFromCaffe(case.model, case.weights)

    def run() -> np.ndarray:
        net.setInput(case.images)
        return net.forward()

    return run


PEERS = {"onnxruntime": in_onnx_runtime, "openvino": in_openvino, "opencv": in_opencv}


def random_weights(net: caffe.Net, random: np.random.Generator) -> None:
    """Such that activations stay near 1, as in a trained net."""
    for name, blobs in net.params.items():
        if net.layer_dict[name].type == "BatchNorm":
            blobs[1].data[...] = blobs[2].data[...] = 1
        elif len(blobs[0].shape) > 1:
            bound = np.sqrt(4 * blobs[0].shape[0] / blobs[0].count)
            blobs[0].data[...] = random.uniform(-bound, bound, blobs[0].shape)


def contenders(name: str, folder: Path, options: argparse.Namespace) -> list[Run]:
    files = MODELS / name / "deploy.prototxt", folder / "net.caffemodel", folder / "net.onnx"
    model, weights, onnx = map(str, files)
    ours, random = caffe.Net(model, caffe.TEST).reuse_memory(), np.random.default_rng(0)
    random_weights(ours, random)
    ours.save(weights)
    images = random.standard_normal((options.batch, *ours.blobs["data"].shape[1:]), np.float32)
    ours.blobs["data"].reshape(*images.shape)
    caffe.export_onnx(model, weights, onnx, images.shape, check=False)
    case = Case(model, weights, onnx, images, options.precision)
    peers = (PEERS[peer](case) for peer in options.peers)
    return [lambda: ours.forward(data=images)[ours.outputs[0]], *peers]


def take_turn(run: Run) -> float:
    time.sleep(0.25)  # The others' threads spin for a while.
    times, end = [], time.perf_counter() + TURN_SECONDS
    while (start := time.perf_counter()) < end or len(times) < 3:
        run()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nets", nargs="*", default=list(BATCHES), help=" ".join(BATCHES))
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--precision", choices=["float32", "bf16"], default="float32")
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    if unknown := set(options.nets) - set(BATCHES):
        parser.error(f"there is no net {unknown.pop()}")
    caffe.init_log(1)
    caffe.set_precision(options.precision)
    print("| Net |", *(f"{name}, ms |" for name in ("caffe_facade", *options.peers)), "Speed |")
    print("| --- |" + " ---: |" * (len(options.peers) + 2))
    speeds, tolerance = [], 0.1 if options.precision == "bf16" else 1e-3
    for name in options.nets:
        with tempfile.TemporaryDirectory() as folder:
            runs = contenders(name, Path(folder), options)
        expected, *others = (run().ravel() for run in runs)
        for output in others:
            np.testing.assert_allclose(output, expected, atol=tolerance * expected.max())
        turns = [[take_turn(run) for run in runs] for _ in range(options.rounds)]
        ours, *theirs = times = list(map(statistics.median, zip(*turns, strict=True)))
        speeds.append(min(theirs) / ours)
        cells = (f"{seconds * 1e3:.{3 if seconds < 1 else 4}g} |" for seconds in times)
        print(f"| {name} |", *cells, f"{speeds[-1]:.2f} |", flush=True)
    print("| Geometric mean |" + " |" * len(runs), f"{statistics.geometric_mean(speeds):.2f} |")


if __name__ == "__main__":
    main()
