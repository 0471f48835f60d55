"""Our use of cuDNN against NVIDIA's real header and library."""

import ctypes

import pytest

from caffe_facade.backends.cuda import cudnn
from tests import gpusim
from tests.gpu.headers import check_against
from tests.gpu.support import output_of
from tests.gpusim.locations import find_cudnn

pytestmark = pytest.mark.gpu


@pytest.mark.cudnn
@pytest.mark.simulator
def test_the_cudnn_signatures_and_constants_are_those_of_nvidias_header():
    names = ["CROSS_CORRELATION", "DETERMINISTIC", "DEFAULT_MATH", "FMA_MATH"]
    constants = {f"CUDNN_{name}": getattr(cudnn, f"_{name}") for name in names}
    constants |= {"CUDNN_DATA_FLOAT": cudnn._FLOAT, "CUDNN_TENSOR_NCHW": cudnn._NCHW}
    for kind in "Fwd", "BwdData", "BwdFilter":
        advice = f"cudnnConvolution{kind}AlgoPerf_t"
        constants[f"sizeof({advice})"] = ctypes.sizeof(cudnn._Advice)
        for field, _ in cudnn._Advice._fields_:
            constants[f"offsetof({advice}, {field})"] = getattr(cudnn._Advice, field).offset
    atomic = [n for routine in cudnn._ROUTINES.values() for n in routine.atomic_algorithms]
    names = [
        f"CUDNN_CONVOLUTION_BWD_{n}" for n in ("DATA_ALGO_0", "FILTER_ALGO_0", "FILTER_ALGO_3")
    ]
    constants |= dict(zip(names, atomic, strict=True))
    check_against(find_cudnn() / "include/cudnn.h", cudnn.SIGNATURES, constants)


@pytest.mark.cudnn
def test_the_real_cudnn_has_every_function_and_explains_a_refusal():
    script = """
        from caffe_facade.backends.cuda import cudnn
        from caffe_facade.backends.cuda.passes import Pass, Task
        from caffe_facade.backends.geometry import Convolution
        print(cudnn.version()[0], "libgpusim" in open("/proc/self/maps").read())
        for stride in (1, 0):
            try:
                shape = Convolution(2, 4, 6, 2, (9,), (3,), (stride,), (1,), (1,))
                cudnn.Problem(Task(shape, Pass.FORWARD), False)
            except caffe.CaffeError as error:
                print(stride, error)
    """
    real = {"LD_PRELOAD": "", "LD_LIBRARY_PATH": ""} if gpusim.active() else {}
    loaded, refusal = output_of(script, **real).splitlines()
    assert loaded == "9 False"
    assert refusal.startswith(
        "0 cudnnSetConvolutionNdDescriptor failed with CUDNN_STATUS_BAD_PARAM"
    )
