"""pycaffe's attributes, as `surface.py` recorded them from BVLC Caffe 1.0."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

from tests.pycaffe.surface import subjects
from tests.support import ROOT, inputs, layer, make_net

RECORDED = json.loads(Path(__file__).with_name("surface.json").read_text())


@pytest.mark.parametrize("owner", RECORDED)
def test_each_attribute_exists_or_is_named_among_the_differences(owner):
    table = (ROOT / "docs/differences.md").read_text().partition("### Missing attributes")[2]
    rows = [row.split("|") for row in table.splitlines() if row.startswith("|")]
    named = {n for row in rows if f"`{owner}`" in row[1] for n in re.findall(r"`(\w+)`", row[2])}
    subject = subjects()[owner]
    assert {name for name in RECORDED[owner].split() if not hasattr(subject, name)} <= named


def branching_net():
    return make_net(
        inputs(x=(2, 3))
        + layer("ReLU", "x", "y")
        + layer("EuclideanLoss", "x y", "loss", "loss_weight: 2")
    )


def test_the_graph_by_number_has_the_splits():
    net = branching_net()
    layers = range(len(net.layers))
    assert [net._bottom_ids(i) for i in layers] == [[], [0], [1], [2, 3]]
    assert [net._top_ids(i) for i in layers] == [[0], [1, 2], [3], [4]]
    assert (net._inputs, net._outputs, net._blob_loss_weights) == ([0], [4], [0, 0, 0, 0, 2])
    assert net._blobs == list(net.blobs.values())


def test_batch_pads_the_last_with_zeros():
    batches = [batch["x"].tolist() for batch in branching_net()._batch({"x": np.ones((3, 3))})]
    assert batches == [[[1] * 3] * 2, [[1] * 3, [0] * 3]]
