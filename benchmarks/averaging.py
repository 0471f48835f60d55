"""The accuracy that `models/lenet` reaches on 4 workers, and the bytes that they send for it.

Each job runs over TCP in a network namespace of its own, whose loopback device counts all that its
ranks send, with the headers. That needs Linux, iproute2, and Open MPI.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from nets import MODELS

SETTINGS = [
    "allreduce",
    "average -sync_every 50",
    "average -sync_every 50 -outer_lr 0.7 -outer_momentum 0.9",
    "average -sync_every 50 -outer_lr 1 -outer_momentum 0.5",
    "async",
    "async -staleness 2",
]
OVER_TCP = {"pml": "ob1", "btl": "tcp,self", "btl_tcp_if_include": "lo"}
COUNTING = 'ip link set lo up && "$@" && grep lo: /proc/net/dev'


def train(folder: Path, setting: str, iterations: int, seed: int) -> tuple[float, int]:
    """The last accuracy, and the bytes."""
    changes = {"max_iter": iterations, "test_interval": iterations, "random_seed": seed}
    text = (MODELS / "lenet/solver.prototxt").read_text() + "snapshot_after_train: false\n"
    for name, value in changes.items():
        text = re.sub(f"{name}: .*", f"{name}: {value}", text)
    (folder / "solver.prototxt").write_text(text)
    command = [sys.executable, "-m", "caffe_facade", "train", "-solver=solver.prototxt"]
    command += ["-workers=4", "-strategy", *setting.split()]
    environment = os.environ | {f"OMPI_MCA_{name}": value for name, value in OVER_TCP.items()}
    job = subprocess.run(
        ["unshare", "--map-root-user", "--net", "sh", "-c", COUNTING, "sh", *command],
        cwd=folder,
        env=environment | {"GLOG_minloglevel": "0"},
        capture_output=True,
        text=True,
    )
    if job.returncode:
        sys.exit(job.stderr[-2000:])
    accuracy = re.findall(r"Test net output.*accuracy = (\S+)", job.stderr)[-1]
    return float(accuracy), int(job.stdout.partition("lo:")[2].split()[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with train_lmdb and test_lmdb")
    parser.add_argument("settings", nargs="*", default=SETTINGS, help="what follows -strategy")
    parser.add_argument("--iterations", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=1, help="each with another seed")
    options = parser.parse_args()
    print("| `-strategy` | Accuracy | Sent by all ranks, MB |\n| --- | ---: | ---: |")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "train_val.prototxt").symlink_to(MODELS.absolute() / "lenet/train_val.prototxt")
        for database in "train_lmdb", "test_lmdb":
            (folder / database).symlink_to(options.data.absolute() / database)
        for setting in options.settings:
            runs = [
                train(folder, setting, options.iterations, 1 + n) for n in range(options.rounds)
            ]
            accuracies = ", ".join(f"{accuracy:.3f}" for accuracy, _ in runs)
            print(f"| `{setting}` | {accuracies} | {runs[0][1] / 1e6:,.0f} |", flush=True)


if __name__ == "__main__":
    main()
