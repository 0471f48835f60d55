"""Exports a net without the exporter's own check, and runs the file beside a fresh net."""

import runpy
from pathlib import Path

import numpy as np

import caffe_facade as caffe
from tests.support import with_weights


def load(folder="out"):
    return runpy.run_path(f"{folder}/model.py")["load"]()


def source(folder="out"):
    return Path(folder, "model.py").read_text("utf-8")


def exported(text, random, **options):
    """The files of the net, and the module."""
    files = with_weights(text, random)
    caffe.export_torch(*files, "out", check=False, **options)
    return files, load()


def tensors(*arrays):
    import torch

    return [torch.tensor(np.asarray(array, np.float32)) for array in arrays]


def fed(net, arrays):
    for name, array in arrays.items():
        net.blobs[name].reshape(*np.shape(array))
        net.blobs[name].data[...] = array
    return net


def assert_same_results(module, net, arrays):
    """Returns the module's."""
    ours, theirs = fed(net, arrays).forward(), module(*tensors(*arrays.values()))
    assert list(theirs) == list(ours)
    for name, expected in ours.items():
        actual = theirs[name].detach().numpy()
        assert (actual.shape, actual.dtype) == (expected.shape, np.float32)
        scale = np.abs(expected[np.abs(expected) < 1e30]).max(initial=0)
        np.testing.assert_allclose(actual, expected, rtol=0, atol=5e-5 * scale + 5e-6)
    return theirs


def assert_exports(text, random, *trials):
    files, module = exported(text, random)
    for arrays in trials:
        assert_same_results(load(), caffe.Net(*files, caffe.TEST), arrays)
    return module
