"""How cuDNN's engines are tried, dropped and given memory, and what the log says of that."""

import gc
import json
from dataclasses import replace

import numpy as np
import pytest

import caffe_facade as caffe
from caffe_facade import runtime
from caffe_facade.backends.cuda import cudnn, cudnn_convolution, cudnn_trial, driver
from caffe_facade.errors import DeviceError, UsageError
from caffe_facade.ops.geometry import Convolution
from tests import reference
from tests.gpu.support import cost_of, warnings_in
from tests.gpu.test_convolution_paths import DEPTHWISE, PLAIN, SHAPES, check
from tests.support import assert_close, inputs, layer, make_net

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.cudnn,
    pytest.mark.usefixtures("gpu_mode"),
]
MIB = 2**20
LIMIT = "CAFFE_FACADE_CUDNN_WORKSPACE"
TF32_TOLERANCE = 3e-3
# Its input and output take 3.25 MiB each, which tensor cores want to copy to another layout.
WIDE = Convolution(13, 64, 64, 1, (32, 32), (3, 3), (1, 1), (1, 1), (1, 1))


@pytest.fixture(autouse=True)
def nothing_chosen_yet(monkeypatch):
    monkeypatch.setattr(cudnn_trial, "_mismatches", {})
    monkeypatch.setattr(cudnn_convolution, "_outcomes", {})


@pytest.fixture
def in_caffes_order(monkeypatch):
    """Only then do the tensor cores need a large workspace."""
    monkeypatch.setenv("CAFFE_FACADE_CHANNELS_LAST", "0")


def outcomes():
    return [line.partition(": ")[2] for line in cudnn_convolution.describe_choices()]


def wide_net(random):
    """With the result that it should give."""
    options = "convolution_param { num_output: 64 kernel_size: 3 pad: 1 }"
    text = inputs(x=[13, 64, 32, 32]) + layer("Convolution", options=options)
    net = make_net(f"force_backward: true {text}")
    x, weights = net.blobs["x"].data, net.params["convolution"][0].data
    x[...], weights[...] = random.standard_normal(x.shape), random.standard_normal(weights.shape)
    return net, reference.convolution(x, weights, x, (1, 1), (1, 1), (1, 1), 1)[0]


@pytest.fixture
def leave_free(monkeypatch):
    """Has the GPU run out after so many more bytes, or None for as usual. Filling it is slow."""
    api, reserved = driver.api(), 0
    allocate, measure = api.cuMemAlloc, api.cuMemGetInfo

    def measure_less():
        status, free, total = measure()
        return status, free - reserved, total

    def allocate_less(size):
        fits = size <= measure_less()[1]
        return allocate(size) if fits else (api.CUresult.CUDA_ERROR_OUT_OF_MEMORY, None)

    def leave(size):
        nonlocal reserved
        gc.collect()
        with runtime.chosen_gpu().context.entered():
            reserved = 0 if size is None else measure()[1] - size

    monkeypatch.setattr(api, "cuMemGetInfo", measure_less)
    monkeypatch.setattr(api, "cuMemAlloc", allocate_less)
    return leave


def test_cudnn_describes_the_card():
    gpu = runtime.chosen_gpu()
    card = json.loads(cudnn.describe_device(gpu.context))
    assert card["deviceVer"] // 100 == gpu.properties()["Major revision number"]


def test_each_pass_is_listed_with_its_engine(random):
    check(SHAPES["grouped"], random)
    name = "of 6 3x2 filters (stride 2x3, pad 1x0, dilation 2x1, group 2) on 3x4x12x11, in float32"
    kinds = "forward pass", "input gradient", "weight gradient"
    for kind, line in zip(kinds, cudnn_convolution.describe_choices(), strict=True):
        assert line.startswith(f"{kind} {name}: engine ")
        assert "off the tensor cores" in line


@pytest.mark.simulator
@pytest.mark.parametrize("name", SHAPES)
def test_cudnn_is_tried_once_and_then_needs_one_kernel_to_finish(name, random):
    first, second = (cost_of(check, SHAPES[name], random) for _ in range(2))
    assert first.cudnn_calls == 6
    assert (second.cudnn_calls, second.launches, second.blas_calls) == (3, 1, 0)


@pytest.mark.simulator
@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("cudnn-wrong", "it differs"),
        ("cudnn-nan", "it differs"),
        ("cudnn-tf32", "it differs"),
        ("cudnn-rough", "it differs"),  # By 5e-5, which is more than tests allow of a result.
        ("cudnn-fails", "CUDNN_STATUS_EXECUTION_FAILED"),
        ("cudnn-no-plan", "CUDNN_STATUS_NOT_SUPPORTED"),
    ],
)
def test_a_faulty_cudnn_is_dropped_with_a_warning_for_each_pass(
    fault, reason, monkeypatch, capfd, random
):
    monkeypatch.setenv("GPUSIM_FAULT", fault)
    for shape in PLAIN, DEPTHWISE:
        check(shape, random)
    warnings = warnings_in(capfd, "cuDNN is dropped")
    assert [reason in warning for warning in warnings] == [True] * 3
    assert [o.startswith("the built-in kernels") and reason in o for o in outcomes()] == [True] * 6
    assert cost_of(check, PLAIN, random).cudnn_calls == 0


@pytest.mark.simulator
def test_a_net_of_zeros_does_not_hide_a_wrong_result(monkeypatch, capfd):
    monkeypatch.setenv("GPUSIM_FAULT", "cudnn-wrong")
    options = "convolution_param { num_output: 2 kernel_size: 2 }"
    make_net(inputs(x=[1, 1, 4, 4]) + layer("Convolution", options=options)).forward()
    assert len(warnings_in(capfd, "cuDNN is dropped for the forward pass")) == 1


@pytest.mark.simulator
def test_a_wrong_engine_gives_way_to_the_next(monkeypatch, capfd, random):
    check(PLAIN, random)
    favourite = outcomes()[0].partition(",")[0]
    cudnn_trial._mismatches.clear()
    monkeypatch.setenv("GPUSIM_FAULT", favourite.replace("engine ", "cudnn-wrong-"))
    check(PLAIN, random)
    assert all(o.startswith("engine") and not o.startswith(f"{favourite},") for o in outcomes())
    assert warnings_in(capfd, "cuDNN") == []


@pytest.mark.simulator
def test_a_heuristic_that_does_not_answer_gives_way_to_the_next(monkeypatch, capfd, random):
    monkeypatch.setenv("GPUSIM_FAULT", "cudnn-no-heuristic")
    assert cost_of(check, PLAIN, random).cudnn_calls == 6
    assert warnings_in(capfd, "cuDNN") == []


def test_a_missing_cudnn_is_one_warning_that_names_the_extra(monkeypatch, capfd, random):
    load = driver.load_library
    monkeypatch.setattr(cudnn, "_library", lambda: load("no_such_cudnn", cudnn.INSTALL_HINT))
    for shape in PLAIN, DEPTHWISE:
        check(shape, random)
    (warning,) = warnings_in(capfd, "cuDNN")
    assert "[cudnn]" in warning


@pytest.mark.simulator
def test_a_cudnn_that_cannot_start_is_one_warning(monkeypatch, capfd, random):
    monkeypatch.setenv("GPUSIM_FAULT", "cudnn-create")
    for shape in PLAIN, DEPTHWISE:
        check(shape, random)
    (warning,) = warnings_in(capfd, "cuDNN")
    assert "CUDNN_STATUS_NOT_INITIALIZED" in warning


@pytest.mark.simulator
def test_tf32_puts_a_dense_convolution_on_the_tensor_cores_in_silence(capfd, random):
    caffe.set_precision("tf32")
    check(WIDE, random, tolerance=TF32_TOLERANCE)
    assert ["on the tensor cores" in o and "at a time" not in o for o in outcomes()] == [True] * 3
    assert warnings_in(capfd, "") == []


@pytest.mark.parametrize("accumulate", [False, True])
@pytest.mark.parametrize("limit", [0, 4])
def test_any_workspace_limit_gives_the_right_result(limit, accumulate, monkeypatch, random):
    caffe.set_precision("tf32")
    monkeypatch.setenv(LIMIT, str(limit))
    check(WIDE, random, accumulate=accumulate, tolerance=TF32_TOLERANCE)


@pytest.mark.simulator
@pytest.mark.usefixtures("in_caffes_order")
def test_a_batch_that_is_split_says_so_once_for_each_pass(monkeypatch, capfd, random):
    caffe.set_precision("tf32")
    monkeypatch.setenv(LIMIT, "2")
    for images in 13, 14:
        check(replace(WIDE, images=images), random, tolerance=TF32_TOLERANCE)
    assert ["on the tensor cores" in o and "at a time" in o for o in outcomes()] == [True] * 6
    assert len(warnings_in(capfd, "parts, for lack of memory")) == 3


@pytest.mark.simulator
@pytest.mark.usefixtures("in_caffes_order")
@pytest.mark.parametrize(
    ("variable", "setting", "reason"),
    [(LIMIT, "0", "MiB of workspace"), ("GPUSIM_FAULT", "cudnn-wrong-tf32", "it differs")],
)
def test_a_pass_that_misses_the_tensor_cores_says_why(
    variable, setting, reason, monkeypatch, capfd, random
):
    caffe.set_precision("tf32")
    monkeypatch.setenv(variable, setting)
    net, expected = wide_net(random)
    assert_close(net.forward()["y"], expected)
    (warning,) = warnings_in(capfd, "misses the tensor cores")
    assert "forward pass of 64 3x3 filters (pad 1x1) on 13x64x32x32" in warning
    assert reason in warning


@pytest.mark.parametrize("setting", ["1.5", "-1", "2GB"])
def test_a_workspace_limit_that_is_no_whole_number_is_refused(setting, monkeypatch, random):
    monkeypatch.setenv(LIMIT, setting)
    with pytest.raises(UsageError, match=f"{LIMIT} is '{setting}'"):
        check(PLAIN, random)


@pytest.mark.simulator
def test_running_out_of_memory_in_cudnn_is_not_held_against_it(monkeypatch, capfd, random):
    monkeypatch.setenv("GPUSIM_FAULT", "cudnn-no-memory")
    assert cost_of(check, PLAIN, random).cudnn_calls == 0
    assert len(warnings_in(capfd, "ALLOCATION_FAILED")) == 1
    monkeypatch.delenv("GPUSIM_FAULT")
    assert cost_of(check, PLAIN, random).cudnn_calls == 6


@pytest.mark.simulator
def test_a_cudnn_that_could_not_start_is_tried_again_for_the_next_net(monkeypatch, random):
    monkeypatch.setenv("GPUSIM_FAULT", "cudnn-create")
    assert cost_of(check, PLAIN, random).cudnn_calls == 0
    monkeypatch.delenv("GPUSIM_FAULT")
    assert cost_of(check, PLAIN, random).cudnn_calls == 6


@pytest.mark.simulator
def test_a_trial_that_lacks_room_takes_fewer_images_and_changes_no_choice(leave_free, random):
    net, expected = wide_net(random)
    leave_free(45 * MIB)  # cuBLAS takes 32, the net nearly 7, and the whole batch's trial 10.
    assert_close(net.forward()["y"], expected)
    (when_short,) = outcomes()
    leave_free(None)
    cudnn_trial._mismatches.clear()
    wide_net(random)[0].forward()
    assert when_short.startswith("engine")
    assert outcomes() == [when_short]


@pytest.mark.simulator
@pytest.mark.usefixtures("in_caffes_order")
def test_a_limit_for_which_there_is_no_room_is_lowered(leave_free, monkeypatch, random):
    caffe.set_precision("tf32")
    monkeypatch.setenv(LIMIT, "512")
    net, expected = wide_net(random)
    leave_free(42 * MIB)  # cuBLAS takes 32, and the net nearly 7.
    assert_close(net.forward()["y"], expected, TF32_TOLERANCE)
    assert "on the tensor cores" in outcomes()[0]
    assert "at a time" in outcomes()[0]


@pytest.mark.simulator
@pytest.mark.usefixtures("in_caffes_order")
def test_passes_that_are_short_of_memory_settle_into_graphs(leave_free, random):
    caffe.set_precision("tf32")
    net, expected = wide_net(random)
    leave_free(53 * MIB)  # cuBLAS takes 32, and the blobs and their diffs over 13.

    def both_passes():
        assert_close(net.forward()["y"], expected, TF32_TOLERANCE)
        net.backward()

    costs = [cost_of(both_passes) for _ in range(5)]
    assert (costs[-1].graph_launches, costs[-1].captures, costs[-1].allocations) == (2, 0, 0)
    assert ["on the tensor cores" in outcome for outcome in outcomes()] == [True] * 3
    assert any("at a time" in outcome for outcome in outcomes())


@pytest.mark.simulator
@pytest.mark.usefixtures("in_caffes_order")
def test_the_workspace_is_given_up_to_a_blob_and_the_net_goes_on_with_less(leave_free, random):
    caffe.set_precision("tf32")
    net, expected = wide_net(random)
    for _ in range(3):  # By now it is a graph, which holds the workspace's address.
        assert_close(net.forward()["y"], expected, TF32_TOLERANCE)
    assert "at a time" not in outcomes()[0]
    leave_free(MIB)
    other = runtime.chosen_gpu().allocate(MIB // 2)  # 2 MiB.
    for _ in range(3):
        assert_close(net.forward()["y"], expected, TF32_TOLERANCE)
    assert "on the tensor cores" in outcomes()[0]
    assert "at a time" in outcomes()[0]
    with pytest.raises(DeviceError, match="out of memory"):
        runtime.chosen_gpu().allocate(100 * other.count)


@pytest.mark.simulator
def test_a_pass_with_no_room_for_another_layout_runs_in_caffes_order(leave_free, capfd, random):
    caffe.set_precision("tf32")
    net, expected = wide_net(random)
    leave_free(42 * MIB)  # cuBLAS takes 32, the net nearly 7, and its copies as much again.
    assert_close(net.forward()["y"], expected, TF32_TOLERANCE)
    assert len(warnings_in(capfd, "no room to put the channels last")) == 1


def test_a_graph_survives_a_larger_workspace_for_another_pass(random):
    caffe.set_precision("tf32")
    options = "convolution_param { num_output: 64 kernel_size: 3 pad: 1 }"
    small, large = (layer("Convolution", x, f"{x}_out", options, name=x * 2) for x in "ab")
    net = make_net(inputs(a=[1, 64, 8, 8], b=[8, 64, 16, 16]) + small + large)
    x, weights = net.blobs["a"].data, net.params["aa"][0].data
    x[...], weights[...] = random.standard_normal(x.shape), random.standard_normal(weights.shape)
    expected = reference.convolution(x, weights, x, (1, 1), (1, 1), (1, 1), 1)[0]
    for end in "aa", "aa", "aa", "bb", "aa", "aa", "aa":
        net.blobs["a_out"].data[...] = np.nan
        net.forward(end=end)
        assert_close(net.blobs["a_out"].data, expected, TF32_TOLERANCE)
