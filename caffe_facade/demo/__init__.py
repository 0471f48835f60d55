"""A first run that needs nothing but the package: LeNet on a sample of Fashion-MNIST."""

import contextlib
import itertools
import re
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from shutil import which

from caffe_facade import runtime
from caffe_facade.errors import FileError
from caffe_facade.formats.files import file_errors, write_bytes
from caffe_facade.solvers.run import Overrides, train
from caffe_facade.solvers.signals import Effect
from caffe_facade.tools.mnist import convert_mnist
from caffe_facade.util import glog

_HERE = Path(__file__).parent
_SUMMARY = """
{outcome}

Written to {folder}:
  train_lmdb, test_lmdb       6,000 and 1,000 images of Fashion-MNIST (Zalando SE, MIT licence)
  train_val.prototxt          the net, and deploy.prototxt, the same for use from Python
  solver.prototxt             how it was trained
  {weights:27} the trained weights, and a .solverstate to resume from

Try next:
  cd {quoted_folder}
  {command} test -model train_val.prototxt -weights {weights} -iterations 10{gpu}
  {command} time -model train_val.prototxt{gpu}
  {command} train -solver solver.prototxt{gpu}    # after editing it or the net"""


def run_demo(folder: Path | None, iterations: int | None, gpus: Sequence[int] | None) -> str:
    """Returns what to tell the user."""
    if gpus is None:
        reason = runtime.why_no_gpu()
        gpus = [] if reason else [0]
        if reason:
            glog.info(reason)
    elif gpus:
        runtime.use_gpu(gpus[0])  # A missing GPU is reported before anything is written.
    folder = _new_folder(folder)
    _write_files(folder, iterations)
    with contextlib.chdir(folder):
        solver = train("solver.prototxt", Overrides(gpus, signals={"SIGINT": Effect.STOP}))
    outcome = f"Stopped after {solver.iter} iterations."
    if solver.iter == solver.max_iter:
        if solver.iter % solver.test_interval:
            solver.run_test()
        device = f"GPU {gpus[0]}" if gpus else "the CPU"
        outcome = f"Test accuracy: {solver.val_accuracy:.3f} ({solver.iter} iterations on {device})"
    return _SUMMARY.format(
        outcome=outcome,
        folder=folder,
        quoted_folder=shlex.quote(str(folder)),
        weights=f"lenet_iter_{solver.iter}.caffemodel",
        command=_command(),
        gpu=f" -gpu {gpus[0]}" if gpus else "",
    )


def _new_folder(folder: Path | None) -> Path:
    """Never one that holds an earlier run, which the user may have edited."""
    if folder is None:
        names = (f"caffe-demo-{n}" if n > 1 else "caffe-demo" for n in itertools.count(1))
        folder = next(path for path in map(Path, names) if not path.exists())
    with file_errors("create the folder", folder):
        folder.mkdir(parents=True, exist_ok=True)
        if any(folder.iterdir()):
            raise FileError(f"{folder} is not empty. Give -output a new or empty folder.")
    return folder


def _write_files(folder: Path, iterations: int | None) -> None:
    sample = _HERE / "fashion_mnist"
    for part in ("train", "test"):
        images, labels = sample / f"{part}-images.idx.gz", sample / f"{part}-labels.idx.gz"
        convert_mnist(images, labels, folder / f"{part}_lmdb")
    for path in (_HERE / "lenet").glob("*.prototxt"):
        text = path.read_text("utf-8")
        if iterations:
            text = re.sub(r"max_iter: \d+", f"max_iter: {iterations}", text)
        write_bytes(folder / path.name, text.encode())


def _command() -> str:
    """How to run this same installation from another folder, even if it is not on PATH."""
    found, folder = which("caffe-facade"), Path(sys.executable).parent
    if found and Path(found).parent == folder:
        return "caffe-facade"
    script = which("caffe-facade", path=folder)
    return shlex.quote(script) if script else f"{shlex.quote(sys.executable)} -m caffe_facade"
