import numpy as np
import pytest

import caffe_facade as caffe
from caffe_facade.errors import WeightsError
from tests.onnx_export.support import run_onnx
from tests.support import assert_close, inputs, layer, write


def test_the_channels_that_the_weights_keep_are_exported(random):
    path = write(inputs(x=(2, 4, 3)) + layer("Filter", options="filter_param { num_output: 2 }"))
    with pytest.raises(WeightsError, match="keeps 4 channels"):
        caffe.export_onnx(path, None, "net.onnx")
    net = caffe.Net(path, caffe.TEST)
    net.params["filter"][0].data[...] = [0, 1, 0, 1]
    net.save("weights")
    report = caffe.export_onnx(path, "weights", "net.onnx")
    assert list(report.outputs["y"]) == ["batch", 2, 3]
    x = random.standard_normal((5, 4, 3))
    assert_close(run_onnx("net.onnx", {"x": x})["y"], np.take(x, [1, 3], axis=1))
