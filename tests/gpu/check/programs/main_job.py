"""The steps of the smoke stage. Each writes the demo's files into the working folder first."""

import argparse
import re
import runpy
import sys
from pathlib import Path

import numpy as np

import caffe_facade as caffe
from caffe_facade import cli, demo, runtime
from caffe_facade.backends.cuda import cudnn, cudnn_convolution
from tests.gpu.check.packages import ROOT
from tests.gpu.check.records import emit


def set_in_solver(**fields: object) -> None:
    path = Path("solver.prototxt")
    text = path.read_text()
    for name, value in fields.items():
        text = re.sub(rf"^{name}: .*\n", "", text, flags=re.M) + f"{name}: {value}\n"
    path.write_text(text)


def parameters_of(solver: caffe.Solver) -> list[caffe.Blob]:
    return [blob for blobs in solver.net.params.values() for blob in blobs]


def train(options: argparse.Namespace) -> None:
    """The `caffe` command's own function, so that its engines can be asked for afterwards."""
    if count := options.iterations:
        set_in_solver(max_iter=count, test_interval=count, test_iter=3, test_initialization="false")
    flags = ["-solver", "solver.prototxt", "-gpu", "0", "-precision", options.precision]
    try:
        sys.exit(cli.main(["train", *flags]))
    finally:
        emit(engines=cudnn_convolution.describe_choices())


def readme(_: argparse.Namespace) -> None:
    """The example halves conv1 through cuBLAS after each step. A twin does that on the host."""
    set_in_solver(test_initialization="false")
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.S)
    (example,) = (text for text in examples if "data_as_pycuda_gpuarray" in text)
    Path("example.py").write_text(example)
    solver = runpy.run_path("example.py")["solver"]
    twin = caffe.get_solver("solver.prototxt")
    for _ in range(solver.iter):
        twin.step(1)
        twin.net.params["conv1"][0].data[...] /= 2
    found, expected = (each.net.params["conv1"][0].data for each in (solver, twin))
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-4 * abs(expected).max())
    emit(outcome=f"after {solver.iter} steps, its weights equal those halved on the host")


def average(_: argparse.Namespace) -> None:
    caffe.set_mode_gpu()
    solvers = []
    for seed in (1, 2):
        set_in_solver(random_seed=seed, test_initialization="false")
        solvers.append(caffe.get_solver("solver.prototxt"))
    pairs = list(zip(*map(parameters_of, solvers), strict=True))
    lent = [[blob.data_as_pycuda_gpuarray() for blob in pair] for pair in pairs]
    for _ in range(2):  # The second round shows that training keeps to the memory that was lent.
        for solver in solvers:
            solver.step(2)
        means = [(first.data + second.data) / 2 for first, second in pairs]
        assert not np.allclose(pairs[0][0].data, means[0]), "The solvers have the same weights."
        for first, second in lent:
            caffe.pycuda_util.average([first, second])
            caffe.pycuda_util.copy(first, second)
        for pair, arrays, mean in zip(pairs, lent, means, strict=True):
            for blob, array in zip(pair, arrays, strict=True):
                np.testing.assert_allclose(blob.data, mean, rtol=1e-6, atol=1e-9)
                assert blob.data_as_pycuda_gpuarray().ptr == array.ptr, "The blob has moved."
    emit(outcome=f"{sum(mean.size for mean in means):,} weights equal NumPy's mean, in place")


def describe_card(_: argparse.Namespace) -> None:
    if cudnn.available():
        emit(description=cudnn.describe_device(runtime.chosen_gpu().context))


def main() -> None:
    steps = {step.__name__: step for step in (train, readme, average, describe_card)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", choices=steps)
    parser.add_argument("--precision", default="float32")
    parser.add_argument("--iterations", type=int, help="in place of the demo's")
    options = parser.parse_args()
    demo._write_files(Path(), None)
    steps[options.step](options)


if __name__ == "__main__":
    main()
