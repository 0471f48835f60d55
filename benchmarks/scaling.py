"""Images a second in training cifar10_quick on several ranks, here and in PyTorch.

Each worker has one thread and a batch of 100. The efficiency is against the same processes training
apart, with no exchange. Beside allreduce runs DistributedDataParallel on gloo, which needs
`pip install torch`. It trains on one batch in memory, and we from an LMDB. All take short turns, so
that noise slows them alike.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from databases import write_lmdb
from google.protobuf.json_format import MessageToDict
from nets import MODELS, training_net

import caffe_facade as caffe
from caffe_facade import distributed
from caffe_facade.distributed.launcher import mpiexec

NET = MODELS / "cifar10_quick/train_val.prototxt"
BATCH = 100
SOLVER = 'net: "{net}" base_lr: 0.00001 momentum: 0.9 lr_policy: "fixed"'
SETTINGS = {
    "allreduce": {},
    "allreduce -fp16": {"fp16": True},
    "average -sync_every 10": {"sync_every": 10},
    "server": {"servers": 1},
    "server -staleness 2": {"servers": 1, "staleness": 2},
    "async": {"servers": 1},
    "elastic -sync_every 10": {"servers": 1, "sync_every": 10},
}
Step = Callable[[int], object]


def write_files(folder: Path) -> None:
    images = np.random.default_rng(0).integers(256, size=(1000, 3, 32, 32), dtype=np.uint8)
    datums = (caffe.io.array_to_datum(image, n % 10) for n, image in enumerate(images))
    write_lmdb(folder / "cifar10_train_lmdb", datums)
    mean = caffe.io.array_to_blobproto(images.mean(0, keepdims=True))
    (folder / "mean.binaryproto").write_bytes(mean.SerializeToString())
    (folder / "solver.prototxt").write_text(SOLVER.format(net=NET.as_posix()))


def pytorch_trainers(rank: int, size: int) -> dict[str, tuple[Step, Step]]:
    """For each memory layout, together and apart."""
    import torch
    from train_pytorch import trainer

    torch.set_num_threads(1)
    store = Path("store").absolute().as_uri()
    torch.distributed.init_process_group("gloo", store, rank=rank, world_size=size)
    net = MessageToDict(training_net("cifar10_quick", BATCH), preserving_proto_field_name=True)
    return {
        f"PyTorch's DDP, {layout}": (
            trainer(net["layer"], False, channels_last, data_parallel=True),
            trainer(net["layer"], False, channels_last),
        )
        for layout, channels_last in [("NCHW", False), ("channels last", True)]
    }


def images_a_second(
    step: Step, steps: int, workers: distributed.Communicator, together: bool
) -> float:
    workers.barrier()
    start = time.perf_counter()
    step(steps)
    rates = workers.allgather_obj(BATCH * steps / (time.perf_counter() - start))
    return min(rates) * len(rates) if together else sum(rates)


def run_rank(setting: str, rounds: int, steps: int) -> None:
    comm, options = distributed.create_communicator(), SETTINGS[setting]
    workers = comm.split(comm.rank < comm.size - options.get("servers", 0))
    alone, solver = (caffe.get_solver("solver.prototxt").reuse_memory() for _ in range(2))
    if not distributed.multi_node_solver(solver, comm, setting.split()[0], **options):
        return
    field = {f"`{setting}`": (solver.step, alone.step)}
    if setting == "allreduce":
        field |= pytorch_trainers(comm.rank, comm.size)
    turns: dict[str, list[tuple[float, float]]] = {name: [] for name in field}
    for _ in range(1 + rounds):
        for name, (together, apart) in field.items():
            rates = (
                images_a_second(together, steps, workers, True),
                images_a_second(apart, steps, workers, False),
            )
            turns[name].append(rates)
    for name, (_, *rates) in turns.items() if comm.rank == 0 else ():
        together, apart = map(statistics.median, zip(*rates, strict=True))
        efficiency = statistics.median(joint / separate for joint, separate in rates)
        print(f"| {name} | {together:.0f} | {apart:.0f} | {efficiency:.1%} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", nargs="*", default=list(SETTINGS), help=", ".join(SETTINGS))
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=25)
    parser.add_argument("--steps", type=int, default=10, help="in each turn")
    parser.add_argument("--as-rank", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.as_rank:
        run_rank(options.settings[0], options.rounds, options.steps)
        return
    environment = os.environ | {"CAFFE_FACADE_THREADS": "1", "GLOG_minloglevel": "2"}
    rank = [sys.executable, os.path.abspath(__file__), "--as-rank", f"--rounds={options.rounds}"]
    rank.append(f"--steps={options.steps}")
    print(f"| Setting | {options.workers} workers together | Apart | Efficiency |")
    print("| --- | ---: | ---: | ---: |", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        write_files(Path(folder))
        for setting in options.settings:
            ranks = mpiexec(options.workers + SETTINGS[setting].get("servers", 0))
            subprocess.run([*ranks, *rank, setting], cwd=folder, env=environment, check=True)


if __name__ == "__main__":
    main()
