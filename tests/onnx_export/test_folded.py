import numpy as np
import onnx
import pytest

from tests.onnx_export.folding_nets import IMAGES, NETS, conv, norm
from tests.onnx_export.support import assert_exports
from tests.support import layer


@pytest.mark.parametrize("name", NETS)
def test_a_model_is_folded_where_that_changes_no_result(name, random):
    text, _, operators = NETS[name]
    assert_exports(IMAGES + text, random, {"x": random.normal(size=(3, 4, 3, 3))})
    found = [node.op_type for node in onnx.load("net.onnx").graph.node]
    assert operators in (None, " ".join(found))


def test_a_folded_convolution_has_the_name_of_the_last_blob(random):
    text = conv(top="a") + norm("a", "b", "c") + layer("ReLU", "c", "y")
    assert_exports(IMAGES + text, random, {"x": np.ones((1, 4, 3, 3))})
    assert [node.output for node in onnx.load("net.onnx").graph.node] == [["c"], ["y"]]
