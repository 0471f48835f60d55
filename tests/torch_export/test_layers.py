import ast
import importlib
import os
import pkgutil
import re

import numpy as np
import pytest

import caffe_facade as caffe
from caffe_facade.torch_export import library
from caffe_facade.torch_export.registry import CONVERTERS, REFUSED
from tests import onnx_export
from tests.onnx_export.cases import CASES, Dice, block, draw_arrays
from tests.support import ROOT, inputs, layer, write
from tests.torch_export.support import (
    assert_exports,
    assert_same_results,
    exported,
    fed,
    load,
    source,
    tensors,
)

ROUNDS = int(os.environ.get("TORCH_TEST_ROUNDS", "1"))  # Raise it for a longer search.

for found in pkgutil.iter_modules(onnx_export.__path__):
    if found.name.endswith("_cases"):  # It adds to CASES.
        importlib.import_module(f"{onnx_export.__name__}.{found.name}")


def test_each_type_is_either_exported_or_refused():
    assert sorted([*CONVERTERS, *REFUSED]) == caffe.layer_type_list()


def test_each_exported_type_has_cases():
    assert set(CONVERTERS) - set(CASES) == {"MemoryData"}


def test_the_manual_names_each_type_on_the_right_side():
    page = (ROOT / "docs/pytorch.md").read_text("utf-8")
    for heading, types in ("Layers that export", CONVERTERS), ("Layers that do not", REFUSED):
        section = page.split(f"## {heading}\n")[1].split("\n## ")[0]
        assert set(types) <= set(re.findall(r"`(\w+)`", section))


def test_helpers_have_distinct_names_and_only_the_known_imports():
    files = (ROOT / "caffe_facade/torch_export/helpers").glob("*.py")
    nodes = [node for file in files for node in ast.parse(file.read_text("utf-8")).body[1:]]
    imports = [node for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)]
    assert {a.asname or a.name for node in imports for a in node.names} <= set(library.IMPORTS)
    assert len(nodes) - len(imports) == len(library.helpers())


def at_another_size(drawn, files, random):
    """Inputs with another batch, and with larger images if the net takes those."""
    arrays = draw_arrays(drawn, random, 4, 5)
    larger = {
        name: np.pad(a, [(0, 0)] * (a.ndim - 2) + [(0, 3), (0, 2)], "wrap")
        for name, a in arrays.items()
        if a.ndim >= 4 and a.shape[-2:] != (1, 1)
    }
    try:
        fed(caffe.Net(*files, caffe.TEST), arrays | larger).forward()
    except caffe.CaffeError:
        return arrays
    return arrays | larger


@pytest.mark.torch
@pytest.mark.parametrize("kind", sorted(CASES.keys() & CONVERTERS.keys()))
def test_a_layer_gives_our_results_at_other_sizes_too(kind):
    random = np.random.default_rng(list(kind.encode()))
    dice = Dice(random)
    for _ in range(ROUNDS * CASES[kind](dice, kind).repeats):
        drawn = CASES[kind](dice, kind)
        stated = draw_arrays(drawn, random, *dice.ints(2, 1, 3))
        text = inputs(**{name: array.shape for name, array in stated.items()})
        text += drawn.text or layer(kind, " ".join(stated), drawn.tops, drawn.options)
        print(text)
        files, _ = exported(text, random)
        for arrays in stated, at_another_size(drawn, files, random):
            assert_same_results(load(), caffe.Net(*files, caffe.TEST), arrays)


@pytest.mark.torch
@pytest.mark.parametrize(
    ("method", "kernel", "stride", "pad", "module"),
    [
        ("MAX", 3, 2, 0, "MaxPool2d"),
        ("AVE", 3, 2, 1, "AvgPool2d"),
        ("AVE", 2, 3, 1, "AvgPool2d"),
        ("MAX", 1, 2, 0, "MaxPool"),
        ("AVE", 3, 2, 2, "AvgPool"),
    ],
)
def test_pooling_is_pytorchs_own_only_where_all_sizes_agree(
    method, kernel, stride, pad, module, random
):
    options = block("pooling", pool=method, kernel_size=kernel, stride=stride, pad=pad)
    files, net = exported(inputs(x=(1, 2, 7, 7)) + layer("Pooling", options=options), random)
    assert type(net.pooling).__name__ == module
    ours = caffe.Net(*files, caffe.TEST)
    for size in (2, 3), (4, 5), (7, 6):
        assert_same_results(net, ours, {"x": random.normal(size=(1, 2, *size))})


@pytest.mark.torch
def test_a_mean_over_a_window_that_overhangs_the_padding_has_caffes_divisor():
    options = block("pooling", pool="AVE", kernel_size=3, stride=2, pad=1)
    text = inputs(x=(1, 1, 9, 9)) + layer("Pooling", options=options)
    caffe.export_torch(write(text), None, "out", check=False)
    y = load()(*tensors(np.ones((1, 1, 4, 4))))["y"]
    np.testing.assert_allclose(y[0, 0], np.outer(*[[2 / 3, 1, 1 / 2]] * 2), rtol=1e-6)


IMAGE = {"x": (2, 4, 3, 5)}
WINDOWS = 'fork: "windows"'
PRIORS = {"map": (1, 1, 2, 3), "image": (1, 1, 64, 96)}


def priors(extra="", **options):
    return layer("PriorBox", "map image", "y", block("prior_box", **options) + extra)


VARIANTS = {
    "normalized rows": (
        IMAGE,
        layer("InnerProduct", options=block("inner_product", num_output=3, normalize=True)),
    ),
    "weights as a bottom": (
        {"x": (2, 4), "w": (3, 2, 2)},
        layer("InnerProduct", "x w", options=block("inner_product", num_output=3)),
    ),
    "and a bias too": (
        {"x": (2, 4), "w": (3, 4), "b": (1, 3)},
        layer("InnerProduct", "x w b", options=block("inner_product", num_output=3)),
    ),
    "unit length": ({"x": (2, 4)}, layer("Normalize", options=WINDOWS)),
    "norms in place": (
        {"x": (2, 4)},
        layer("Normalize", "x", "x norms", block("normalize", normalize_type='"L1"')),
    ),
    "faceboxes": (PRIORS, priors('fork: "faceboxes"', min_size=[32, 64, 128], step=32)),
    "textboxes": (PRIORS, priors('fork: "textboxes"', min_size=30.5, aspect_ratio=[3])),
    "stated geometry": (
        PRIORS,
        priors(min_size=9, max_size=20, img_h=50, img_w=70, step_h=8, step_w=12, offset=0.25),
    ),
    "variances": (PRIORS, priors(min_size=9, variance=[0.1, 0.1, 0.2, 0.3], img_size=40)),
    "flat Lstm": ({"x": (6, 2)}, layer("Lstm", options=block("lstm", num_output=3, batch_size=2))),
    "shared Lstm": (
        {"x": (3, 2, 2)},
        "".join(
            layer("Lstm", a, b, 'param { name: "w" } lstm_param { num_output: 2 }', b)
            for a, b in ("xh", "hy")
        ),
    ),
    "unpooling by a scale": (
        {"x": (1, 2, 5, 6)},
        layer("Pooling", "x", "p mask", block("pooling", kernel_size=2, stride=2))
        + layer("Upsample", "p mask", "y", block("upsample", scale=2, pad_out_h=True)),
    ),
    "a large scale": ({"x": (1, 1, 3, 3)}, layer("Upsample", options=block("upsample", scale=41))),
    "an overhanging kernel": (
        IMAGE,
        layer("Convolution", options=block("convolution", num_output=2, kernel_size=4, stride=2)),
    ),
    "no batch axis": (
        {"x": (2, 4, 4)},
        layer("Convolution", options=block("convolution", num_output=2, kernel_size=3, axis=0)),
    ),
    "bounds that are infinite": (IMAGE, layer("Clip", options=block("clip", min="-inf", max=0.5))),
    "a flatten in place": (
        IMAGE,
        layer("Flatten", "x", "f") + layer("ReLU", "f", "f") + layer("Power", "x", "y"),
    ),
    "a split in place": (IMAGE, layer("Split", "x", "a b") + layer("ReLU", "a", "a")),
    "a sum in place": (IMAGE | {"z": IMAGE["x"]}, layer("Eltwise", "x z", "x")),
    "statistics that another layer reads": (
        IMAGE,
        layer("Split", "x", "a b")
        + layer("BatchNorm", "a", "a")
        + layer("Scale", "a", "y", block("scale", bias_term=True)),
    ),
}


@pytest.mark.torch
@pytest.mark.parametrize("variant", VARIANTS)
def test_rare_options_and_wirings_give_our_results(variant, random):
    shapes, layers = VARIANTS[variant]
    arrays = {name: random.normal(size=shape) for name, shape in shapes.items()}
    assert_exports(inputs(**shapes) + layers, random, arrays)


@pytest.mark.torch
def test_a_pruning_filter_keeps_the_channels_of_its_mask():
    path = write(inputs(x=(1, 4)) + layer("Filter", options=block("filter", num_output=2)))
    net = caffe.Net(path, caffe.TEST)
    net.params["filter"][0].data[...] = [0, 1, 0, 1]
    net.save("net.caffemodel")
    caffe.export_torch(path, "net.caffemodel", "out")
    assert load()(*tensors([[5, 6, 7, 8]]))["y"].tolist() == [[6, 8]]


@pytest.mark.torch
def test_memory_data_becomes_an_argument():
    options = block("memory_data", batch_size=1, channels=1, height=1, width=2)
    text = layer("MemoryData", "", "data label", options) + layer("AbsVal", "data")
    caffe.export_torch(write(text), None, "out", check=False)
    assert "def forward(self, data: Tensor)" in source()
    assert load()(*tensors([[[[-1, 2]]]]))["y"].tolist() == [[[[1, 2]]]]


@pytest.mark.torch
def test_a_recurrent_layer_carries_its_state_over_until_it_forgets(random):
    text = inputs(x=(2, 1, 3), cont=(2, 1))
    files, module = exported(
        text + layer("LSTM", "x cont", options=block("recurrent", num_output=2)), random
    )
    net, arrays = caffe.Net(*files, caffe.TEST), {"x": random.normal(size=(2, 1, 3))}
    arrays["cont"] = np.ones((2, 1))
    results = [assert_same_results(module, net, arrays)["y"].tolist() for _ in range(2)]
    module.lstm.forget()
    assert module(*tensors(*arrays.values()))["y"].tolist() == results[0] != results[1]


@pytest.mark.torch
def test_stochastic_pooling_in_training_draws_in_proportion(random):
    import torch

    options = block("pooling", pool="STOCHASTIC", kernel_size=2, stride=2)
    _, module = exported(inputs(x=(1, 1, 2, 2)) + layer("Pooling", options=options), random)
    torch.manual_seed(0)
    drawn = module.train()(*tensors(np.tile([[0, 1], [3, 6]], (4000, 1, 1, 1))))["y"]
    shares = np.bincount(drawn.flatten().long(), minlength=7) / 4000
    np.testing.assert_allclose(shares, [0, 0.1, 0, 0.3, 0, 0, 0.6], atol=0.03)


@pytest.mark.torch
def test_insanity_in_training_divides_by_numbers_between_its_bounds(random):
    text = inputs(x=(1, 2)) + layer("Insanity", options=block("insanity", lb=2, ub=4))
    y = exported(text, random)[1].train()(*tensors([[-1, 1]] * 500))["y"]
    divisors = -1 / y[:, 0]
    assert 2 <= divisors.min() < 2.2 and 3.8 < divisors.max() <= 4 and (y[:, 1] == 1).all()
