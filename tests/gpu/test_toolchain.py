"""Our kernels and bindings against NVIDIA's real compiler, headers and library."""

import ctypes
import subprocess
from importlib import resources
from pathlib import Path

import pytest

from caffe_facade.backends.cuda import compiler, cublas, cudnn, driver, nccl, program
from caffe_facade.errors import DeviceError
from caffe_facade.solvers.rules import RULES
from tests import gpusim
from tests.gpu.support import output_of
from tests.gpusim.locations import find_cudnn, find_toolkit
from tests.layers.test_gradients import CASES
from tests.support import inputs, layer, lenet_solver, make_net

pytestmark = pytest.mark.gpu
ARCHITECTURES = [75, 90, 120]

SOLVERS = ["", 'clip_gradients: 1 regularization_type: "L1" iter_size: 2 average_loss: 2']
SOLVERS += [f"type: '{name}' momentum: 0" for name in RULES]


def file_sources():
    for file in (resources.files("caffe_facade.backends.cuda") / "kernels").iterdir():
        name = file.name.removesuffix(".cu")
        for macros in [{"RANK": n} for n in (1, 2, 3, 5)] if name == "convolution" else [{}]:
            if name != "prelude":
                yield compiler.kernel_source(name, **macros)


@pytest.fixture
def generated_sources(gpu_mode, monkeypatch, random):
    """Of every layer type and the solver. The launches are only noted, as none need run."""
    sources = set()
    monkeypatch.setenv("CAFFE_FACADE_CUDNN", "0")
    monkeypatch.setattr(program.ProgramBuilder, "launch", lambda _, text, *rest: sources.add(text))
    for case in CASES:  # Those of the gradient harness, which has every type with a gradient.
        net, values = case.build(random)
        net.forward(**values)
        net.backward()
    accuracy = layer("Accuracy", "x label", "accuracy per_class", "accuracy_param { top_k: 2 }")
    make_net(inputs(x=[2, 3, 6, 6], label=[2, 6, 6]) + accuracy).forward()
    for options in SOLVERS:
        solver = lenet_solver(options)
        solver.step(1)
        solver.compute_update_value()
        solver.update()
    return sources - set(file_sources())


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_kernel_file_compiles(architecture):
    cubins = [compiler.compile_source(source, architecture) for source in file_sources()]
    assert {cubin[:4] for cubin in cubins} == {b"\x7fELF"}


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_generated_kernel_compiles(generated_sources, architecture):
    cubins = [compiler.compile_source(source, architecture) for source in generated_sources]
    assert {cubin[:4] for cubin in cubins} == {b"\x7fELF"}


def test_a_kernel_that_does_not_compile_gives_the_compilers_log():
    with pytest.raises(DeviceError, match=r'(?s)sm_90.*"FLT_MAX" is undefined'):
        compiler.compile_source("__global__ void k(float* x) { *x = FLT_MAX; }", 90)


def test_a_card_too_old_for_nvrtc_is_named():
    with pytest.raises(DeviceError, match=r"sm_61.*sm_75.*\[cuda12\]"):
        compiler.compile_source("", 61)


def test_a_driver_too_old_for_the_packages_names_the_extra():
    driver.check_driver_version(12020, 12090)
    with pytest.raises(DeviceError, match=r"CUDA 12\.4.*CUDA 13.*\[cuda12\]"):
        driver.check_driver_version(12040, 13000)


SAME_KINDS = """
#include <type_traits>
template <class T> using Kind = std::conditional_t<
    std::is_pointer_v<T>, void*, std::conditional_t<std::is_enum_v<T>, int, T>>;
template <class R, class... A> auto kinds(R (*)(A...)) -> Kind<R> (*)(Kind<A>...);
"""
KINDS = {ctypes.c_void_p: "void*", ctypes.c_char_p: "void*", ctypes.c_int: "int"}
KINDS |= {ctypes.c_longlong: "long long", ctypes.c_size_t: "size_t", nccl._UniqueId: "ncclUniqueId"}


def check_against(header, signatures, constants):
    claims = [f"{name} == {value}" for name, value in constants.items()]
    for name, (result, *arguments) in signatures.items():
        pointer = f"{KINDS[result]} (*)({', '.join(map(KINDS.get, arguments))})"
        claims.append(f"std::is_same_v<decltype(kinds({name})), {pointer}>")
    Path("claims.cpp").write_text(SAME_KINDS + "".join(f"static_assert({c});\n" for c in claims))
    toolkit = find_toolkit(str(header))
    command = ["g++", "-std=c++17", "-fsyntax-only", "-include", toolkit / header]
    command += [f"-I{toolkit}/include", f"-I{toolkit}/include/cccl"]
    result = subprocess.run([*command, "claims.cpp"], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.simulator  # For the headers and the g++ that come with it.
def test_the_cublas_signatures_and_constants_are_those_of_nvidias_header():
    signatures = {name: (ctypes.c_int, *types) for name, types in cublas.SIGNATURES.items()}
    constants = {f"CUBLAS_STATUS_{name}": code for code, name in cublas._STATUS_NAMES.items()}
    constants |= {"CUBLAS_OP_N": 0, "CUBLAS_OP_T": 1, "MAJOR_VERSION": 0, "MINOR_VERSION": 1}
    constants["CUBLAS_DEFAULT_MATH"] = cublas._DEFAULT_MATH
    constants["CUBLAS_TF32_TENSOR_OP_MATH"] = cublas._TF32_TENSOR_OP_MATH
    check_against("include/cublas_v2.h", signatures, constants)


@pytest.mark.simulator
def test_the_nccl_signatures_and_constants_are_those_of_nvidias_header():
    constants = {"ncclSum": nccl._SUM, "ncclFloat16": nccl._FLOAT16, "ncclFloat32": nccl._FLOAT32}
    constants |= {"ncclSuccess": 0, "sizeof(ncclUniqueId)": ctypes.sizeof(nccl._UniqueId)}
    check_against("../nccl/include/nccl.h", nccl.SIGNATURES, constants)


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


@pytest.mark.nccl
def test_the_real_nccl_has_every_function_and_explains_a_refusal():
    script = """
        from caffe_facade.backends.cuda import nccl
        print(nccl.available(), nccl._library()._name)
        try:
            nccl._call("ncclCommGetAsyncError", None, None)
        except caffe.CaffeError as error:
            print(error)
    """
    loaded, refusal = output_of(script, LD_PRELOAD="", NCCL_DEBUG="").splitlines()
    assert loaded.startswith("True")
    assert Path(loaded.removeprefix("True ")).stat().st_size > 10**7
    assert "invalid argument" in refusal
    assert "comm argument is NULL" in refusal


def test_scikit_cuda_imports_against_the_real_cublas():
    script = """
        import skcuda.cublas, scikits.cuda.cublas
        print(skcuda.cublas._cublas_version // 1000, scikits.cuda.cublas._libcublas._name)
    """
    major, library = output_of(script, LD_PRELOAD="").split(maxsplit=1)
    assert major == "13"
    assert Path(library).stat().st_size > 10**7  # The stand-in is tiny.
