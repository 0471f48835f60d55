"""Images a second of `caffe-facade train` on cifar10_quick: several ranks against one.

Each rank has one thread and a batch of 100. The settings take turns, so that noise slows all alike.
"""

import argparse
import os
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import lmdb
import numpy as np

import caffe_facade as caffe

NET = Path(__file__).parents[1] / "models/cifar10_quick/train_val.prototxt"
BATCH = 100
SOLVER = """net: "{net}" base_lr: 0.00001 momentum: 0.9 lr_policy: "fixed"
display: 20 max_iter: 81 snapshot_after_train: false"""
STRATEGIES = [
    "allreduce",
    "allreduce -fp16",
    "average -sync_every 10",
    "server",
    "server -staleness 2",
    "elastic -sync_every 10",
]


def write_files(folder: Path) -> None:
    images = np.random.default_rng(0).integers(256, size=(1000, 3, 32, 32), dtype=np.uint8)
    path = str(folder / "cifar10_train_lmdb")
    with lmdb.open(path) as database, database.begin(write=True) as transaction:
        for number, image in enumerate(images):
            datum = caffe.io.array_to_datum(image, number % 10)
            transaction.put(b"%05d" % number, datum.SerializeToString())
    mean = caffe.io.array_to_blobproto(images.mean(0, keepdims=True))
    (folder / "mean.binaryproto").write_bytes(mean.SerializeToString())
    (folder / "solver.prototxt").write_text(SOLVER.format(net=NET.as_posix()))


def steps_a_second(folder: Path, flags: str) -> list[float]:
    train = [sys.executable, "-m", "caffe_facade", "train", "-solver", "solver.prototxt"]
    environment = os.environ | {"CAFFE_FACADE_THREADS": "1", "GLOG_minloglevel": "0"}
    run = subprocess.run(
        train + flags.split(), cwd=folder, env=environment, capture_output=True, text=True
    )
    if run.returncode:
        sys.exit(run.stderr)
    # The first two intervals include starting up.
    return [float(rate) for rate in re.findall(r"\((\S+) iter/s", run.stderr)[2:]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    settings = {"one process": (1, "")}
    settings |= {
        s: (options.workers, f"-workers {options.workers} -strategy {s}") for s in STRATEGIES
    }
    rates: dict[str, list[float]] = {name: [] for name in settings}
    with tempfile.TemporaryDirectory() as folder:
        write_files(Path(folder))
        for _ in range(options.rounds):
            for name, (workers, flags) in settings.items():
                rates[name] += [workers * BATCH * r for r in steps_a_second(Path(folder), flags)]
    alone = statistics.median(rates["one process"])
    for name, found in rates.items():
        rate = statistics.median(found)
        print(f"{name:24} {rate:7.0f} images/s {rate / alone:5.2f}x")


if __name__ == "__main__":
    main()
