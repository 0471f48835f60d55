import importlib
import os
import pkgutil
import re

import numpy as np
import pytest

import caffe_facade as caffe
from caffe_facade.onnx_export.registry import CONVERTERS, REFUSED
from tests import onnx_export
from tests.onnx_export.cases import CASES, Dice, N, draw_arrays
from tests.onnx_export.support import assert_exports
from tests.support import ROOT, inputs, layer

ROUNDS = int(os.environ.get("ONNX_TEST_ROUNDS", "4"))  # Raise it for a longer search.

for module in pkgutil.iter_modules(onnx_export.__path__):
    if module.name.endswith("_cases"):  # It adds to CASES.
        importlib.import_module(f"{onnx_export.__name__}.{module.name}")


def test_each_type_is_either_exported_or_refused():
    assert sorted([*CONVERTERS, *REFUSED]) == caffe.layer_type_list()


def test_each_exported_type_has_cases():
    assert {*CASES, "MemoryData"} == set(CONVERTERS)


def test_the_manual_names_each_type_on_the_right_side():
    page = (ROOT / "docs/onnx.md").read_text("utf-8")
    for heading, types in ("Layers that export", CONVERTERS), ("Layers that do not", REFUSED):
        section = page.split(f"## {heading}\n")[1].split("\n## ")[0]
        assert set(types) <= set(re.findall(r"`(\w+)`", section))


@pytest.mark.parametrize("kind", CASES)
def test_a_layer_gives_our_results_at_any_batch_size(kind):
    random = np.random.default_rng(list(kind.encode()))
    dice = Dice(random)
    for _ in range(ROUNDS * CASES[kind](dice, kind).repeats):
        drawn = CASES[kind](dice, kind)
        batch, steps = dice.ints(2, 1, 3)
        stated = draw_arrays(drawn, random, batch, steps)
        text = inputs(**{name: array.shape for name, array in stated.items()})
        text += drawn.text or layer(kind, " ".join(stated), drawn.tops, drawn.options)
        print(text)
        other = draw_arrays(drawn, random, batch % 3 + dice.pick(1, 4), steps + 2)
        report = assert_exports(text, random, stated, other)
        name, shape = next(iter(drawn.shapes.items()))
        assert report.inputs[name][shape.index(N)] == "batch"
