import re
from pathlib import Path

import numpy as np
import pytest

import caffe_facade as caffe
from caffe_facade.cli import main
from caffe_facade.errors import DivergenceError
from caffe_facade.proto.caffe_pb2 import SolverState
from tests.support import data_layer, layer, weights_of, write, write_lmdb

RECORDS = 150
ONES = "num_output: 2 weight_filler { value: 0.25 }"
TAIL = (
    layer("InnerProduct", "x", "y", f"inner_product_param {{ {ONES} }}", "ip")
    + layer("BatchNorm", "y", "y")
    + layer("ReLU", "y", "y")
    + layer("SoftmaxWithLoss", "y label", "loss")
)


def solver_file(layers, options="", bad=None, value=-1.0):
    """Batches are two positive records, but for record number `bad`."""
    images = np.random.default_rng(0).uniform(1, 2, (RECORDS, 1, 1, 3))
    if bad is not None:
        images[bad, ..., 1] = value
    if not Path("db").exists():
        write_lmdb("db", images, np.arange(RECORDS) % 2)
    net = write(data_layer("db", 2) + layers)
    rate = "" if "base_lr" in options else "base_lr: 0.01"
    policy = 'lr_policy: "multistep" stepvalue: [5, 72] gamma: 0.5 momentum: 0.9'
    return write(f'net: "{net}" {rate} {policy} max_iter: 74 snapshot_prefix: "run" {options}')


def snapshots():
    return sorted(int(re.findall(r"\d+", p.name)[0]) for p in Path().glob("run_*.caffemodel"))


@pytest.mark.parametrize(("iter_size", "iteration"), [(1, 70), (3, 23)])
def test_the_iteration_and_the_layer_are_named(iter_size, iteration, device):
    layers = layer("Dropout", "data", "data", "dropout_param { dropout_ratio: 0 }")
    layers += layer("Log", "data", "x", name="logarithm") + layer("TanH", "x", "x") + TAIL
    path = solver_file(layers, f"snapshot: 4 iter_size: {iter_size}", bad=141)
    solver = caffe.get_solver(path)
    message = rf"loss is nan at iteration {iteration}\. .* 'logarithm' \(Log\): 1 of the 6 values"
    with pytest.raises(DivergenceError, match=message) as caught:
        solver.solve()
    assert (caught.value.iteration, caught.value.layer) == (iteration, "logarithm")
    assert snapshots() == list(range(4, iteration + 1, 4))
    # It stands before the bad iteration, as one that was stopped there does.
    (twin := caffe.get_solver(path)).step(iteration)
    assert (solver.iter, solver.lr) == (twin.iter, twin.lr)
    np.testing.assert_equal(solver.net.params_data[:2], twin.net.params_data[:2])
    assert all(np.isfinite(array).all() for array in solver.net.params_data)
    solver.net.forward(end="logarithm"), twin.net.forward(end="logarithm")
    np.testing.assert_equal(solver.net.blobs["x"].data, twin.net.blobs["x"].data)


def test_a_fault_between_two_looks_of_the_host_is_placed_exactly(device):
    solver = caffe.get_solver(solver_file(layer("TanH", "data", "x") + TAIL, "", 21, np.nan))
    with pytest.raises(DivergenceError, match=r"iteration 10\. .*\(Data\).* Check the data"):
        solver.solve()
    assert (solver.iter, snapshots()) == (10, [])


def test_the_rerun_drops_what_the_bad_pass_dropped(device):
    layers = layer("Dropout", "data", "kept", "dropout_param { dropout_ratio: 0.01 }")
    path = solver_file(layers + layer("Log", "kept", "x") + TAIL, "random_seed: 3")
    twin = caffe.get_solver(path)
    first_zero = next(n for n in range(74) if not twin.net.forward(end="dropout")["kept"].all())
    with pytest.raises(DivergenceError) as caught:
        caffe.get_solver(path).solve()
    assert first_zero > 0
    assert (caught.value.iteration, caught.value.layer) == (first_zero, "log")


def test_a_rate_that_is_too_high_leaves_only_finite_snapshots(device):
    layers = layer("InnerProduct", "data", "y", f"inner_product_param {{ {ONES} }}", "ip")
    layers += layer("Reduction", "y", "loss", "reduction_param { operation: SUMSQ } loss_weight: 1")
    path = solver_file(layers, "base_lr: 1000 snapshot: 1")
    with pytest.raises(DivergenceError, match=r"loss is inf .*\(Reduction\).*lower base_lr"):
        (solver := caffe.get_solver(path)).solve()
    assert snapshots() == list(range(1, solver.iter + 1))
    solver.restore("latest")
    assert all(np.isfinite(array).all() for array in solver.net.params_data)


@pytest.mark.parametrize("options", ["snapshot: 1", ""])
def test_a_bad_gradient_under_a_finite_loss_reaches_no_snapshot(options, device):
    layers = layer("InnerProduct", "data", "y", "inner_product_param { num_output: 2 }", "ip")
    layers += layer("Power", "y", "root", "power_param { power: 0.5 }")  # Infinitely steep at 0.
    layers += layer("Reduction", "root", "loss", "loss_weight: 1")
    solver = caffe.get_solver(solver_file(layers, options))
    for call in solver.solve, solver.snapshot:
        with pytest.raises(DivergenceError, match=r"iteration 1\. .*'ip'.* weights are not finite"):
            call()
    assert snapshots() == []


def test_weights_that_max_pooling_hides_are_found_long_before_the_end():
    layers = layer("Convolution", "data", "c", f"convolution_param {{ {ONES} kernel_size: 1 }}")
    layers += layer("Pooling", "c", "p", "pooling_param { pool: MAX global_pooling: true }")
    layers += layer("ReLU", "p", "p") + layer("SoftmaxWithLoss", "p label", "loss")
    solver = caffe.get_solver(solver_file(layers, "", 21, np.nan))
    solver.param.max_iter = 100_000
    with pytest.raises(DivergenceError, match=r"by iteration 1000\. .*'convolution'.* bad data"):
        solver.solve()


def test_an_infinity_that_does_no_harm_is_not_blamed(device):
    layers = layer("Power", "data", "zero", "power_param { scale: 0 }")
    layers += layer("Log", "zero", "mask", name="masking") + layer("Exp", "mask", "nothing")
    layers += layer("Log", "data", "x", name="logarithm") + TAIL
    with pytest.raises(DivergenceError) as caught:
        caffe.get_solver(solver_file(layers, bad=7)).solve()
    assert (caught.value.iteration, caught.value.layer) == (3, "logarithm")


def test_a_snapshot_after_the_error_smooths_no_bad_loss(device):
    path = solver_file(layer("Log", "data", "x") + TAIL, "average_loss: 9", bad=7)
    with pytest.raises(DivergenceError):
        (solver := caffe.get_solver(path)).solve()
    solver.snapshot()
    state = SolverState.FromString(Path("run_iter_3.solverstate").read_bytes())
    assert np.isfinite(state.extras.rank[0].loss).all()


def test_the_batch_of_a_python_layer_is_not_read_again(device):
    @caffe.register_layer("Countdown")
    class Countdown(caffe.Layer):
        left = 6

        def reshape(self, bottom, top):
            top[0].reshape(2, 3)

        def forward(self, bottom, top):
            self.left -= 1
            top[0].data[...] = abs(self.left) * np.arange(1, 7).reshape(2, 3)

    layers = layer("Countdown", "", "left") + layer("Log", "left", "x") + TAIL
    with pytest.raises(DivergenceError) as caught:
        caffe.get_solver(solver_file(layers)).solve()
    assert (caught.value.iteration, caught.value.layer) == (5, "log")


def test_there_is_a_switch_to_go_on(capfd):
    path = solver_file(layer("Log", "data", "x") + TAIL, bad=7)
    assert main(["train", "-solver", path]) == 1
    assert re.search(r"error: .*iteration 3\. .*'log'.*-allow_nan", capfd.readouterr().err)
    assert snapshots() == []
    assert main(["train", "-solver", path, "-allow_nan"]) == 0
    assert snapshots() == [74]


def test_step_goes_on_as_in_pycaffe_even_after_a_failed_solve():
    solver = caffe.get_solver(solver_file(layer("Log", "data", "x") + TAIL, bad=7))
    with pytest.raises(FloatingPointError):
        solver.solve()
    solver.step(2)
    assert solver.iter == 5 and np.isnan(solver.train_loss)


def test_watching_changes_no_result(device):
    path = solver_file(layer("Dropout", "data", "x") + TAIL, "random_seed: 1")
    (watched := caffe.get_solver(path)).solve()
    (free := caffe.get_solver(path)).solve(allow_nan=True)
    np.testing.assert_equal(weights_of(watched.net), weights_of(free.net))
