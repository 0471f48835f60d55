"""Checks the manual's int8 example on a small ResNet, with ONNX Runtime's own quantiser."""

import numpy as np
import onnx
import onnxruntime

import caffe_facade as caffe
from tests.onnx_export.folding_nets import conv, norm
from tests.onnx_export.support import run_caffe, run_onnx
from tests.support import assert_close, inputs, layer, with_weights


def resnet():
    def unit(bottom, top, **options):
        return conv(bottom, top, **{"kernel_size": 3, "pad": 1} | options, bias_term=False) + norm(
            top
        )

    text = inputs(data=(1, 3, 8, 8)) + unit("data", "a") + layer("ReLU", "a", "a")
    text += unit("a", "b", stride=2) + layer("ReLU", "b", "b") + unit("b", "c")
    text += unit("a", "shortcut", kernel_size=1, pad=0, stride=2)
    text += layer("Eltwise", "c shortcut", "sum") + layer("ReLU", "sum", "sum")
    text += layer("Pooling", "sum", "mean", "pooling_param { pool: AVE global_pooling: true }")
    return text + layer("InnerProduct", "mean", "y", "inner_product_param { num_output: 5 }")


def assert_all_convolutions_are_quantised(quantise, random):
    files, images = with_weights(resnet(), random), random.normal(size=(16, 3, 8, 8))
    caffe.export_onnx(*files, "net.onnx", dynamic_size=True, check=False)
    np.save("samples.npy", images)
    quantise()
    # The graph as ONNX Runtime runs it shows which convolutions really compute in integers.
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = "run.onnx"
    onnxruntime.InferenceSession("net.int8.onnx", options, ["CPUExecutionProvider"])
    kinds = [node.op_type for node in onnx.load("run.onnx").graph.node]
    assert [kind for kind in kinds if "Conv" in kind] == ["QLinearConv"] * 4
    arrays = {"data": images}
    assert_close(run_onnx("net.int8.onnx", arrays)["y"], run_caffe(files, arrays)["y"], 0.05)
