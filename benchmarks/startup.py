"""Seconds from starting Python to the end of the import, and of LeNet's first step from an LMDB.

`warm` finds its kernels in the cache, and `cold` has an empty one.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from databases import data_layer
from nets import read_net

IMPORT = "import caffe_facade"
STEP = f"import sys; {IMPORT}; caffe_facade.get_solver(sys.argv[1]).step(1)"
CASES = {
    "import": "`import caffe_facade`",
    "warm": "LeNet's first step, with cached kernels",
    "cold": "LeNet's first step, compiling them",
}


def write_solver(folder: Path) -> Path:
    net = read_net("lenet", "train_val.prototxt")
    net.layer[0].CopyFrom(data_layer("lenet", folder, (1000, 1, 28, 28)))
    options = 'base_lr: 0.01 momentum: 0.9 weight_decay: 0.0005 lr_policy: "fixed"'
    (folder / "solver.prototxt").write_text(f"{options} net_param {{ {net} }}")
    return folder / "solver.prototxt"


def seconds_for(script: str, solver: Path, **settings: str) -> float:
    # An installed package has its bytecode. A checkout gets it in the first run.
    environment = os.environ | settings | {"PYTHONDONTWRITEBYTECODE": ""}
    command = [sys.executable, "-c", f"{script}; import time; print(time.time())", solver]
    start = time.time()
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    if run.returncode:
        sys.exit(run.stderr)
    return float(run.stdout) - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=" ".join(CASES))
    parser.add_argument("--rounds", type=int, default=5, help="of all but cold, which runs once")
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"there is no case {unknown.pop()}")
    print("| From the start of the process to | Seconds |\n| --- | ---: |")
    with tempfile.TemporaryDirectory() as folder:
        solver = write_solver(Path(folder))
        for case in options.cases:
            if case == "cold":
                times = [seconds_for(STEP, solver, CAFFE_FACADE_CACHE_CPU=f"{folder}/cache")]
            else:
                script = IMPORT if case == "import" else STEP
                _, *times = (seconds_for(script, solver) for _ in range(1 + options.rounds))
            print(f"| {CASES[case]} | {statistics.median(times):.2f} |", flush=True)


if __name__ == "__main__":
    main()
