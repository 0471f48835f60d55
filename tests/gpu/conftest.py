import importlib
import warnings

import pytest

import caffe_facade as caffe


@pytest.fixture
def gpu_mode(clean_slate):
    caffe.set_mode_gpu()


@pytest.fixture
def in_context(gpu_mode):
    with caffe.pycuda_util.caffe_cuda_context():
        yield


@pytest.fixture
def blas():
    return importlib.import_module("skcuda.cublas")


@pytest.fixture(params=["skcuda", "scikits.cuda"])
def either_blas(request):
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        return importlib.import_module(f"{request.param}.cublas")
