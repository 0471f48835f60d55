"""Small helpers that the GPU tests share."""

import gc
import os
import textwrap

import numpy as np

import caffe_facade as caffe
from tests.gpusim import counters
from tests.support import ROOT, run_python


def blob_of(values):
    blob = caffe.Blob(np.shape(values))
    blob.data[...] = values
    return blob


def parameters_of(net):
    return [blob for blobs in net.params.values() for blob in blobs]


def scale(factor, array):
    """A write on the device that the runtime is not told of."""
    from skcuda import cublas

    cublas.cublasSscal(caffe.cublas_handle(), array.size, factor, array.gpudata, 1)


def cost_of(work, *arguments):
    gc.collect()
    before = counters()
    work(*arguments)
    return counters() - before


def warnings_in(capfd, about):
    lines = capfd.readouterr().err.splitlines()
    return [line for line in lines if line.startswith("W") and about in line.partition("] ")[2]]


def output_of(script, **settings):
    """What a script prints, in a new process that must end cleanly. It has `caffe` imported."""
    source = "import caffe_facade as caffe\n" + textwrap.dedent(script)
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    result = run_python("-c", source, env=os.environ | {"PYTHONPATH": path} | settings)
    assert result.returncode == 0, result.stderr
    for complaint in ("PyCUDA", "Exception", "Traceback"):
        assert complaint not in result.stderr
    return result.stdout.strip()
