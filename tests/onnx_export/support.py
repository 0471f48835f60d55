"""Exports a net without the exporter's own check, and runs the file beside a fresh net."""

import numpy as np
import onnx
import onnxruntime

import caffe_facade as caffe
from tests.support import with_weights


def run_onnx(path, arrays):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    results = session.run(None, {name: np.asarray(a, np.float32) for name, a in arrays.items()})
    return dict(zip((output.name for output in session.get_outputs()), results, strict=True))


def run_caffe(files, arrays):
    net = caffe.Net(*files, caffe.TEST)
    for name, array in arrays.items():
        net.blobs[name].reshape(*array.shape)
        net.blobs[name].data[...] = array
    return net.forward()


def assert_same_results(files, arrays, report, path="net.onnx"):
    ours, theirs = run_caffe(files, arrays), run_onnx(path, arrays)
    assert list(theirs) == list(ours)
    for name, expected in ours.items():
        assert theirs[name].shape == expected.shape
        for declared, size in zip(report.outputs[name], expected.shape, strict=True):
            assert isinstance(declared, str) or declared == size
        scale = np.abs(expected[np.abs(expected) < 1e30]).max(initial=0)
        np.testing.assert_allclose(theirs[name], expected, rtol=0, atol=2e-5 * scale + 2e-6)


def assert_exports(text, random, *trials):
    files = with_weights(text, random)
    report = caffe.export_onnx(*files, "net.onnx", check=False)
    onnx.checker.check_model("net.onnx", full_check=True)
    for arrays in trials:
        assert_same_results(files, arrays, report)
    return report
