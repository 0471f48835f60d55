"""`solver.reuse_memory` changes what can be read and how much memory is needed, and no result."""

import numpy as np
import pytest

import caffe_facade as caffe
from caffe_facade.errors import DivergenceError, UsageError
from tests.engine.support import peak_bytes
from tests.support import (
    assert_all_close,
    assert_close,
    inputs,
    layer,
    lenet_solver,
    weights_of,
    write,
)

FILLED = 'weight_filler { type: "xavier" }'
WINDOW = f"convolution_param {{ num_output: 4 kernel_size: 3 pad: 1 {FILLED} }}"
TESTED = "test_iter: 2 test_interval: 2 display: 3"


class Halving(caffe.Layer):
    def reshape(self, bottom, top):
        top[0].reshape(*bottom[0].shape)

    def forward(self, bottom, top):
        top[0].data[...] = bottom[0].data / 2

    def backward(self, top, propagate_down, bottom):
        bottom[0].diff[...] = top[0].diff / 2


def residual_solver(blocks=3, shape=(3, 4, 6, 6), options="", middle="Dropout"):
    text = inputs(b0=shape, label=shape[:1])
    python = f'python_param {{ module: "{__name__}" layer: "Halving" }}' * (middle == "Python")
    for n in range(blocks):
        inner, top = f"c{n}", f"b{n + 1}"
        steps = [
            ("Convolution", f"b{n}", inner, WINDOW),
            ("BatchNorm", inner, inner, ""),
            ("Scale", inner, inner, "scale_param { bias_term: true }"),
            (middle if n == 1 else "TanH", inner, f"d{n}", python * (n == 1)),
            ("Eltwise", f"b{n} d{n}", top, ""),
            ("ReLU", top, top, ""),
        ]
        text += "".join(layer(*step, name=f"{step[0].lower()}{n}") for step in steps)
    text += layer(
        "InnerProduct", top, "scores", f"inner_product_param {{ num_output: 3 {FILLED} }}"
    )
    text += layer("SoftmaxWithLoss", "scores label", "loss")
    recipe = 'base_lr: 0.01 lr_policy: "fixed" momentum: 0.9 random_seed: 1'
    solver = caffe.get_solver(write(f"{recipe} {options} net_param {{ {text} }}"))
    solver.net.blobs["b0"].data[...] = np.random.default_rng(0).standard_normal(shape)
    return solver


def with_callback(solver):
    solver.net.after_backward(lambda index: None)
    solver.step(3)


def by_hand(solver):
    for _ in range(3):
        solver.net.clear_param_diffs()
        solver.net.forward()
        solver.net.backward()
        solver.apply_update()


@pytest.mark.parametrize(
    ("train", "settings"),
    [
        (lambda solver: solver.step(3), {}),
        (lambda solver: solver.step(3), {"options": "iter_size: 2 clip_gradients: 0.5 display: 2"}),
        (lambda solver: solver.step(3), {"options": "debug_info: true display: 2"}),
        (lambda solver: solver.step(3), {"middle": "Python"}),
        (with_callback, {}),
        (by_hand, {}),
    ],
    ids=["step", "iter_size", "debug_info", "python", "callback", "by hand"],
)
def test_every_way_of_training_gives_the_same_weights_and_kept_blobs(device, train, settings):
    results = []
    for reuses in False, True:
        solver = residual_solver(**settings)
        train(solver.reuse_memory("c0") if reuses else solver)
        loss, kept = solver.net.blobs["loss"], solver.net.blobs["c0"]
        results.append([*weights_of(solver.net), loss.data, kept.data, kept.diff])
    assert_all_close(*results)


def test_the_test_nets_share_their_memory_too_and_score_the_same(device):
    results = []
    for reuses in False, True:
        solver = lenet_solver(TESTED).reuse_memory() if reuses else lenet_solver(TESTED)
        solver.step(5)
        results.append([solver.val_loss, solver.val_accuracy, solver.train_loss])
    assert_close(*results)
    with pytest.raises(UsageError, match="blob 'conv1' cannot be used"):
        solver.test_nets[0].blobs["conv1"].data  # noqa: B018


def test_training_needs_about_half_of_the_memory():
    def peak(solver):
        return peak_bytes(lambda: solver.step(1))

    for reuses in False, True:  # Compiling takes memory too.
        small = residual_solver(8, (2, 4, 64, 64))
        (small.reuse_memory() if reuses else small).step(1)
    plain, reusing = (residual_solver(8, (8, 4, 64, 64)) for _ in range(2))
    assert peak(reusing.reuse_memory()) < 0.55 * peak(plain)


def test_a_backward_pass_is_refused_unless_its_inputs_were_kept():
    solver = residual_solver().reuse_memory("scores")
    solver.step(1)
    with pytest.raises(UsageError, match="Run all of forward first"):
        solver.net.backward()
    solver.net.forward()
    solver.net.backward()
    solver.net.backward(start="innerproduct")
    with pytest.raises(UsageError, match="from layer 'relu2' needs blob 'b3'"):
        solver.net.backward(start="relu2")


def test_misuse_is_refused_and_changes_nothing():
    solver = residual_solver()
    with pytest.raises(UsageError, match=r"no net has a blob 'score'.*scores"):
        solver.reuse_memory(["c0", "score"])
    assert solver.net.blobs["c1"].data.shape == (3, 4, 6, 6)
    assert solver.reuse_memory() is solver
    with pytest.raises(UsageError, match="called already"):
        solver.reuse_memory()


def test_the_first_bad_layer_is_still_found(device):
    solver = residual_solver(options="max_iter: 5 snapshot_after_train: false").reuse_memory()
    solver.net.params["innerproduct"][0].data[...] = 3e38
    with pytest.raises(DivergenceError) as error:
        solver.solve()
    assert (error.value.iteration, error.value.layer) == (0, "innerproduct")
