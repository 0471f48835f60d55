"""Images a second in training cifar10_quick from an LMDB: several ranks against one.

Each rank has one thread and a batch of 100. Rank 0 alone and all together take short turns, so that
noise slows both alike.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from databases import write_lmdb
from nets import MODELS

import caffe_facade as caffe
from caffe_facade import distributed
from caffe_facade.distributed.launcher import mpiexec

NET = MODELS / "cifar10_quick/train_val.prototxt"
BATCH, STEPS = 100, 10
SOLVER = 'net: "{net}" base_lr: 0.00001 momentum: 0.9 lr_policy: "fixed"'
SETTINGS = {
    "allreduce": {},
    "allreduce -fp16": {"fp16": True},
    "average -sync_every 10": {"sync_every": 10},
    "server": {"servers": 1},
    "server -staleness 2": {"servers": 1, "staleness": 2},
    "elastic -sync_every 10": {"servers": 1, "sync_every": 10},
}


def write_files(folder: Path) -> None:
    images = np.random.default_rng(0).integers(256, size=(1000, 3, 32, 32), dtype=np.uint8)
    datums = (caffe.io.array_to_datum(image, n % 10) for n, image in enumerate(images))
    write_lmdb(folder / "cifar10_train_lmdb", datums)
    mean = caffe.io.array_to_blobproto(images.mean(0, keepdims=True))
    (folder / "mean.binaryproto").write_bytes(mean.SerializeToString())
    (folder / "solver.prototxt").write_text(SOLVER.format(net=NET.as_posix()))


def run_rank(setting: str, rounds: int) -> None:
    comm, options = distributed.create_communicator(), SETTINGS[setting]
    alone, solver = caffe.get_solver("solver.prototxt"), caffe.get_solver("solver.prototxt")
    if not distributed.multi_node_solver(solver, comm, setting.split()[0], **options):
        return
    workers, turns = comm.size - options.get("servers", 0), []
    for _ in range(1 + rounds):
        start = time.perf_counter()
        solver.step(STEPS)
        with distributed.synchronized(solver):  # Entering it waits for the slowest worker.
            middle = time.perf_counter()
            if comm.rank == 0:
                alone.step(STEPS)
            seconds = time.perf_counter() - middle
        turns.append((workers * BATCH * STEPS / (middle - start), BATCH * STEPS / seconds))
    if comm.rank == 0:
        together, single = map(statistics.median, zip(*turns[1:], strict=True))
        print(f"| `{setting}` | {single:.0f} | {together:.0f} | {together / single:.2f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", nargs="*", default=list(SETTINGS), help=", ".join(SETTINGS))
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=25)
    parser.add_argument("--as-rank", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.as_rank:
        run_rank(options.settings[0], options.rounds)
        return
    environment = os.environ | {"CAFFE_FACADE_THREADS": "1", "GLOG_minloglevel": "2"}
    rank = [sys.executable, os.path.abspath(__file__), "--as-rank", f"--rounds={options.rounds}"]
    print(f"| Setting | One process | {options.workers} workers | Speed |")
    print("| --- | ---: | ---: | ---: |", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        write_files(Path(folder))
        for setting in options.settings:
            ranks = mpiexec(options.workers + SETTINGS[setting].get("servers", 0))
            subprocess.run([*ranks, *rank, setting], cwd=folder, env=environment, check=True)


if __name__ == "__main__":
    main()
