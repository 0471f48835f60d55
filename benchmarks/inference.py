"""One image through each deploy net of models/, here and in OpenCV 4's `dnn`, on the CPU.

Needs `pip install "opencv-python-headless<5"`. The two take turns, so that noise slows both alike.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np
from nets import BATCHES, MODELS

import caffe_facade as caffe

TURN_SECONDS = 0.4
Run = Callable[[], np.ndarray]


def random_weights(net: caffe.Net, random: np.random.Generator) -> None:
    """Such that activations stay near 1, as in a trained net."""
    for name, blobs in net.params.items():
        if net.layer_dict[name].type == "BatchNorm":
            blobs[1].data[...] = blobs[2].data[...] = 1
        elif len(blobs[0].shape) > 1:
            bound = np.sqrt(4 * blobs[0].shape[0] / blobs[0].count)
            blobs[0].data[...] = random.uniform(-bound, bound, blobs[0].shape)


def contenders(name: str, folder: Path) -> dict[str, Run]:
    model, weights = str(MODELS / name / "deploy.prototxt"), str(folder / f"{name}.caffemodel")
    ours, random = caffe.Net(model, caffe.TEST), np.random.default_rng(0)
    random_weights(ours, random)
    ours.save(weights)
    image = random.standard_normal((1, *ours.blobs["data"].shape[1:]), np.float32)
    ours.blobs["data"].reshape(*image.shape)
    theirs = cv2.dnn.readNetFromCaffe(model, weights)

    def run_opencv() -> np.ndarray:
        theirs.setInput(image)
        return theirs.forward()

    return {"ours": lambda: ours.forward(data=image)[ours.outputs[0]], "opencv": run_opencv}


def take_turn(run: Run) -> float:
    time.sleep(0.25)  # The other's threads spin for a while.
    times, end = [], time.perf_counter() + TURN_SECONDS
    while (start := time.perf_counter()) < end or len(times) < 3:
        run()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nets", nargs="*", default=list(BATCHES))
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    caffe.init_log(2)
    print(f"| Net | caffe_facade, ms | OpenCV {cv2.__version__}, ms | Speed |")
    print("| --- | ---: | ---: | ---: |")
    speeds = []
    for name in options.nets:
        with tempfile.TemporaryDirectory() as folder:
            runs = contenders(name, Path(folder)).values()
        np.testing.assert_allclose(*(run().ravel() for run in runs), rtol=1e-3, atol=1e-6)
        turns = [[take_turn(run) for run in runs] for _ in range(options.rounds)]
        ours, theirs = map(statistics.median, zip(*turns, strict=True))
        speeds.append(theirs / ours)
        print(f"| {name} | {ours * 1e3:.3g} | {theirs * 1e3:.3g} | {speeds[-1]:.2f} |", flush=True)
    print(f"| Geometric mean | | | {statistics.geometric_mean(speeds):.2f} |")


if __name__ == "__main__":
    main()
