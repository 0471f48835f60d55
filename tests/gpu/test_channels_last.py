"""Nets whose activations lie channels last, against the CPU, which has only Caffe's order."""

import numpy as np
import pytest

import caffe_facade as caffe
from caffe_facade.backends.cuda import compiler, cudnn_trial, trials
from caffe_facade.ops.array import DType
from tests.engine.support import kinds, ops_of, recordings_in
from tests.gpu.nets import INCEPTION, NETS, RESIDUAL, conv, pool, solver_for
from tests.gpu.support import parameters_of, scale, warnings_in
from tests.support import assert_all_close, assert_close, inputs, layer, make_net, weights_of

pytestmark = [pytest.mark.gpu, pytest.mark.cudnn]


@pytest.fixture(autouse=True)
def channels_last(monkeypatch):
    """In float32 too, where results can be compared closely."""
    monkeypatch.setenv("CAFFE_FACADE_CHANNELS_LAST", "1")


def on_both(layers, **options):
    return solver_for(layers, **options).cpu(), solver_for(layers, **options).cuda()


def contents(net):
    blobs = [*net.blobs.values(), *parameters_of(net)]
    return [array.copy() for blob in blobs for array in (blob.data, blob.diff)]


@pytest.mark.parametrize("name", NETS)
def test_training_in_reused_memory_gives_the_cpus_weights(name, capfd):
    expected, solver = on_both(NETS[name], options="iter_size: 2" * (name == "odd"))
    expected.step(3)
    assert "convert" in kinds(ops_of(lambda: solver.reuse_memory().step(3)))
    assert_all_close(weights_of(solver.net), weights_of(expected.net), 1e-4)
    assert warnings_in(capfd, "") == []


@pytest.mark.parametrize("name", NETS)
def test_a_script_sees_every_blob_in_caffes_order(name):
    expected, solver = on_both(NETS[name], net_options="force_backward: true")
    for _ in range(2):  # Being looked at changes how they are kept.
        for each in expected, solver:
            each.net.forward()
            each.net.backward()
        assert_all_close(contents(solver.net), contents(expected.net), 1e-4)


def test_blobs_that_nobody_looks_at_are_not_converted_and_one_look_costs_one_recording():
    expected, solver = on_both(INCEPTION)
    expected.step(3)
    conversions = kinds(ops_of(lambda: solver.step(1))).count("convert")
    assert conversions == 2  # To and from the inner product.
    assert solver.net.blobs["a"].data.any()
    assert recordings_in(lambda: solver.step(1)) == 1
    assert solver.net.blobs["a"].data.any()
    assert recordings_in(lambda: solver.step(1)) == 0
    assert_all_close(contents(solver.net), contents(expected.net), 1e-4)


def test_a_write_between_the_passes_reaches_the_gradient():
    results = []
    for solver in on_both(INCEPTION):
        for factor in 1, 2:
            solver.net.forward()
            if factor > 1:
                solver.net.blobs["lrn"].data[:, 1] *= factor
            solver.net.backward()
        results.append(contents(solver.net))
    assert_all_close(results[1], results[0], 1e-4)


def test_a_lent_activation_is_in_caffes_order_after_every_pass(in_context):
    expected, solver = on_both(INCEPTION)
    for each in expected, solver:
        each.step(1)
    lent = solver.net.blobs["lrn"].data_as_pycuda_gpuarray()
    for _ in range(2):
        assert_close(lent.get(), expected.net.blobs["lrn"].data, 1e-4)
        for each in expected, solver:
            each.step(1)


@pytest.mark.parametrize("precision", ["tf32", "bf16"])
def test_the_bridge_updates_filters_in_caffes_order_at_a_steady_address(precision, in_context):
    caffe.set_precision(precision)
    solver = solver_for(RESIDUAL).reuse_memory()
    filters = solver.net.params["onea"][0]
    lent, address = filters.data_as_pycuda_gpuarray(), filters.gpu_data_ptr
    solver.step(2)
    before = filters.data.copy()
    scale(-1, lent)
    np.testing.assert_array_equal(lent.get(), -before)
    expected = solver_for(RESIDUAL).cpu()
    expected.net.params_data = solver.net.params_data
    assert_close(solver.net.forward()["loss"], expected.net.forward()["loss"], 2e-2)
    assert filters.gpu_data_ptr == address


def test_a_change_of_shape_and_back():
    expected, solver = on_both(RESIDUAL)
    for width in 15, 9, 15, 21:
        images = np.random.default_rng(width).standard_normal((4, 3, 18, width))
        for each in expected, solver:
            each.net.blobs["data"].reshape(*images.shape)
            each.net.blobs["data"].data[...] = images
            each.step(1)
    assert_all_close(contents(solver.net), contents(expected.net), 1e-3)


def test_in_testing_batch_norm_is_folded_in_a_few_launches_for_all_layers():
    expected, solver = on_both(RESIDUAL, options="test_iter: 1 test_interval: 99")
    for each in expected, solver:
        each.step(2)
        each.test_nets[0].blobs["data"].data[...] = each.net.blobs["data"].data
    net = solver.test_nets[0].reuse_memory()
    ops = ops_of(net.forward)
    assert_close(net.blobs["loss"].data, expected.test_nets[0].forward()["loss"], 1e-4)
    first = kinds(ops).index("convolve")
    assert kinds(ops[:first]).count("map_each") <= 3
    assert not [op for op in ops[first:] if op.stage and "BatchNorm" in str(op.layers)]


def test_a_residual_net_in_bf16_follows_its_float32_losses():
    def losses(solver):
        return [solver.step(1) or float(solver.net.blobs["loss"].data) for _ in range(12)]

    expected = losses(solver_for(RESIDUAL, (16, 3, 18, 15)).cpu())
    caffe.set_precision("bf16")
    solver = solver_for(RESIDUAL, (16, 3, 18, 15)).cuda().reuse_memory()
    found = losses(solver)
    assert expected[-1] < 0.5 * expected[0]
    np.testing.assert_allclose(found, expected, atol=0.05)
    assert found != expected
    convolutions = [op for op in ops_of(lambda: solver.step(1)) if op.kind.startswith("convolve")]
    assert {use.array.dtype for op in convolutions for use in op.uses} == {DType.BFLOAT16}


@pytest.mark.parametrize("name", NETS)
def test_in_bf16_only_activations_are_narrow(name, capfd):
    def is_narrow(array):
        return not (array.view(np.uint32) & 0xFFFF).any()

    caffe.set_precision("bf16")
    expected, solver = on_both(NETS[name])
    for each in expected, solver:
        each.step(1)
    stem = solver.net.blobs["stem"].data
    assert is_narrow(stem)
    assert_close(stem, expected.net.blobs["stem"].data, 2e-2)
    assert_close(*(np.concatenate(weights_of(s.net), axis=None) for s in (solver, expected)), 1e-2)
    assert not any(map(is_narrow, [solver.net.blobs["loss"].data, solver.net.params_data[0]]))
    assert warnings_in(capfd, "dropped") == []


@pytest.mark.parametrize(("engine", "reach"), [("DEFAULT", [2, 3]), ("CAFFE", [3])])
def test_a_nan_in_a_thin_image_reaches_one_window_further_unless_sums_are_direct(engine, reach):
    net = make_net(inputs(x=(1, 3, 12, 12)) + conv("x", "y", 8, 3, f"stride: 2 engine: {engine}"))
    net.blobs["x"].data[0, 0, 6, 6] = np.nan  # Only the window of output (3, 3) holds it.
    reached = np.argwhere(np.isnan(net.cuda().forward()["y"][0, 0])).tolist()
    assert reached == [[row, column] for row in reach for column in reach]


@pytest.mark.parametrize("channels", [1, 8])
def test_labels_that_travel_beside_an_activation_are_not_rounded(channels):
    caffe.set_precision("bf16")
    net = make_net(
        inputs(x=(1, 8, 2, 2), label=(1, channels, 2, 2))
        + conv("x", "a", 8)
        + layer("Concat", "a label", "joined")
        + layer("Slice", "joined", "b again", "slice_param { slice_point: 8 }")
    ).cuda()
    net.blobs["label"].data[...] = 301
    assert (net.forward()["again"] == 301).all()


def test_a_change_of_precision_keeps_the_channels_last():
    solver, conversions = solver_for(INCEPTION).cuda(), []
    for precision in "tf32", "bf16", "tf32":
        caffe.set_precision(precision)
        solver.step(2)
        conversions.append(kinds(ops_of(lambda: solver.step(1))).count("convert"))
    assert conversions[2] == conversions[0]
    expected = solver_for(INCEPTION).cpu()
    expected.step(9)
    assert_all_close(weights_of(solver.net), weights_of(expected.net), 5e-2)


def test_a_pooling_is_tried_once_for_all_sizes_and_a_large_window_is_left_plain(monkeypatch):
    monkeypatch.setattr(trials, "_verdicts", {})
    small = pool("a", "b", "pool: MAX kernel_size: 3 stride: 2")
    large = pool("a", "c", "pool: MAX global_pooling: true")
    net = make_net(inputs(x=(2, 8, 9, 9)) + conv("x", "a", 8) + small + large).cuda()
    for size in 9, 12, 14:
        net.blobs["x"].reshape(2, 8, size, size)
        found = net.forward(x=np.random.default_rng(size).standard_normal((2, 8, size, size)))
        assert_close(found["c"], net.blobs["a"].data.max((2, 3), keepdims=True))
    assert sum("max_pool" in what for _, what, _ in trials._verdicts) == 1


PLANTED = {
    "maps and sums": ("column_sums", "total += other.total", "total += 1.01f * other.total"),
    "a change of layout": ("layouts", "run[k] = source[k]", "run[k] = source[0]"),
    "cutting an image": ("layouts", "- p.pad_width;\n    const int top", ";\n    const int top"),
    "max_pool": ("pooling_channels_last", "values.at[k] > best[k]", "values.at[k] >= best[k]"),
    "average_pool": ("pooling_channels_last", "sums[k] *= share", "sums[k] *= 2 * share"),
    "lrn": ("lrn_channels_last", "2 * weight * beta", "this does not compile"),
}


@pytest.fixture
def fresh_trials(monkeypatch):
    monkeypatch.setattr(trials, "_verdicts", {})
    monkeypatch.setattr(cudnn_trial, "_mismatches", {})
    compiler.kernel_source.cache_clear()
    yield
    compiler.kernel_source.cache_clear()


@pytest.mark.usefixtures("fresh_trials")
def test_each_kernel_that_differs_is_dropped_with_a_warning(monkeypatch, capfd):
    def spoiled(name, read=compiler._read):
        text = read(name)
        for file, right, wrong in PLANTED.values():
            assert file != name or right in text
            text = text.replace(right, wrong) if file == name else text
        return text

    monkeypatch.setattr(compiler, "_read", spoiled)
    expected, solver = on_both(INCEPTION, net_options="force_backward: true")
    for each in expected, solver:
        each.step(2)
    assert_all_close(contents(solver.net), contents(expected.net), 1e-4)
    warnings = warnings_in(capfd, "is dropped for plain ones")
    assert [sum(what in line for line in warnings) for what in PLANTED] == [1] * len(PLANTED)


@pytest.mark.simulator
@pytest.mark.usefixtures("fresh_trials")
@pytest.mark.parametrize(
    ("fault", "precision", "warning"),
    [
        ("cudnn-relu-drops-nan", "float32", "dropped for the bias"),
        ("cudnn-wrong", "float32", "cuDNN is dropped for the forward pass"),
        ("cudnn-wrong", "bf16", "cuDNN is dropped for the weight gradient"),
        ("cublas-no-bf16", "bf16", "products in bf16 is dropped"),
    ],
)
def test_a_library_that_differs_is_dropped_with_a_warning(
    fault, precision, warning, monkeypatch, capfd
):
    monkeypatch.setenv("GPUSIM_FAULT", fault)
    caffe.set_precision(precision)
    expected, solver = on_both(INCEPTION)
    for each in expected, solver:
        each.step(1)
    tolerance = 5e-2 if precision == "bf16" else 1e-4
    assert_all_close(weights_of(solver.net), weights_of(expected.net), tolerance)
    assert len(warnings_in(capfd, warning)) == 1
