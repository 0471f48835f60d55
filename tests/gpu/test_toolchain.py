"""Our kernels and bindings against NVIDIA's real compiler, headers and library."""

import ctypes
from importlib import resources
from pathlib import Path

import pytest

import caffe_facade as caffe
from caffe_facade.backends.cuda import compiler, cublas, driver, nccl, program, trials
from caffe_facade.errors import DeviceError
from caffe_facade.solvers.rules import RULES
from tests.gpu import nvrtc12
from tests.gpu.headers import check_against
from tests.gpu.support import output_of
from tests.layers.test_gradients import CASES, FORWARD_CASES, ON_THE_HOST
from tests.net.test_fusion import CHAINS, filled_net
from tests.support import inputs, layer, lenet_solver, make_net

pytestmark = pytest.mark.gpu
ARCHITECTURES = [75, 90, 120]

SOLVERS = ["", 'clip_gradients: 1 regularization_type: "L1" iter_size: 2 average_loss: 2']
SOLVERS += [f"type: '{name}' momentum: 0" for name in RULES]
PACKS = [{"T": "float", "LANES": 1}, {"T": "bf16", "LANES": 8}]
WINDOW = {
    f"{size}_{axis}": 2 for size in ("KERNEL", "STRIDE", "PAD") for axis in ("HEIGHT", "WIDTH")
}
MACROS = {
    "prelude": [],
    "packs": [],
    "convolution": [{"RANK": n} for n in (1, 2, 3, 5)],
    "layouts": [{"T": "float"}, {"T": "bf16"}],
    "trial": [{"T": "float"}, {"T": "bf16"}],
    "lrn_channels_last": [pack | {"RADIUS": 2} for pack in PACKS],
    "pooling_channels_last": [pack | WINDOW for pack in PACKS],
}


def file_sources():
    for file in (resources.files("caffe_facade.backends.cuda") / "kernels").iterdir():
        name = file.name.removesuffix(".cu")
        for macros in MACROS.get(name, [{}]):
            yield compiler.kernel_source(name, "packs", **macros)


@pytest.fixture
def generated_sources(gpu_mode, monkeypatch, random):
    """Of every layer type, fused layers and the solver. Launches are noted, and never run."""
    sources = set()
    monkeypatch.setenv("CAFFE_FACADE_CUDNN", "0")
    monkeypatch.setattr(trials, "agree", lambda *arguments: True)
    monkeypatch.setattr(
        program.ProgramBuilder, "launch", lambda _, text, *a, **k: sources.add(text)
    )
    for case in CASES:  # Those of the gradient harness, which has every type with a gradient.
        net, values = case.build(random)
        net.forward(**values)
        net.backward()
    for case in FORWARD_CASES:
        if case.type not in ON_THE_HOST:
            net, values = case.build(random)
            net.forward(**values)
    for chain in CHAINS.values():
        net = filled_net(chain, (3, 2, 4, 4), 1)
        net.forward()
        net.backward()
        filled_net(chain, (3, 2, 4, 4), 1, caffe.TEST).forward()
    # A large batch of vectors is summed as channels-last images are.
    vectors = make_net("force_backward: true " + inputs(x=[2**13, 8]) + layer("BatchNorm"))
    vectors.forward()
    vectors.backward()
    accuracy = layer("Accuracy", "x label", "accuracy per_class", "accuracy_param { top_k: 2 }")
    make_net(inputs(x=[2, 3, 6, 6], label=[2, 6, 6]) + accuracy).forward()
    for options in SOLVERS:
        solver = lenet_solver(options)
        solver.step(1)
        solver.compute_update_value()
        solver.update()
    return sources


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_kernel_file_compiles(architecture):
    cubins = [compiler.compile_source(source, architecture) for source in file_sources()]
    assert {cubin[:4] for cubin in cubins} == {b"\x7fELF"}


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_generated_kernel_compiles(generated_sources, architecture):
    cubins = [compiler.compile_source(source, architecture) for source in generated_sources]
    assert {cubin[:4] for cubin in cubins} == {b"\x7fELF"}


@pytest.mark.simulator  # This fetches packages, which a GPU host may be unable to do.
def test_cuda_12_compiles_every_kernel_for_pascal_and_volta(generated_sources):
    sources = [*file_sources(), *generated_sources]
    version, cubins = nvrtc12.compile_all(sources, [60, 70])
    assert version == (12, 9)
    for architecture in (60, 70):
        # In a cubin of CUDA 12, the lowest byte of the ELF header's flags is the architecture.
        found = [(cubin[:4], cubin[48]) for cubin in cubins[architecture]]
        assert found == [(b"\x7fELF", architecture)] * len(sources)


def test_a_kernel_that_does_not_compile_gives_the_compilers_log():
    with pytest.raises(DeviceError, match=r'(?s)sm_90.*"FLT_MAX" is undefined'):
        compiler.compile_source("__global__ void k(float* x) { *x = FLT_MAX; }", 90)


def test_a_card_too_old_for_nvrtc_is_named():
    refusals = {12: (37, r"sm_37.*sm_50.*oldest.*sm_60"), 13: (61, r"sm_61.*sm_75.*\[cuda12\]")}
    architecture, message = refusals[compiler.version()[0]]
    with pytest.raises(DeviceError, match=message):
        compiler.compile_source("", architecture)


def test_a_driver_too_old_for_the_packages_names_the_extra():
    driver.check_driver_version(12020, 12090)
    with pytest.raises(DeviceError, match=r"CUDA 12\.4.*CUDA 13.*\[cuda12\]"):
        driver.check_driver_version(12040, 13000)


@pytest.mark.simulator  # For the headers and the g++ that come with it.
def test_the_cublas_signatures_and_constants_are_those_of_nvidias_header():
    signatures = {name: (ctypes.c_int, *types) for name, types in cublas.SIGNATURES.items()}
    constants = {f"CUBLAS_STATUS_{name}": code for code, name in cublas._STATUS_NAMES.items()}
    constants |= {"CUBLAS_OP_N": 0, "CUBLAS_OP_T": 1, "MAJOR_VERSION": 0, "MINOR_VERSION": 1}
    constants["CUBLAS_DEFAULT_MATH"] = cublas._DEFAULT_MATH
    constants["CUBLAS_TF32_TENSOR_OP_MATH"] = cublas._TF32_TENSOR_OP_MATH
    constants["CUBLAS_COMPUTE_32F_FAST_16BF"] = cublas._COMPUTE_32F_FAST_16BF
    constants |= {"CUDA_R_32F": cublas._R_32F, "CUBLAS_GEMM_DEFAULT": cublas._GEMM_DEFAULT}
    overloaded = {"cublasGemmStridedBatchedEx": (21, "cublasComputeType_t")}
    check_against("include/cublas_v2.h", signatures, constants, overloaded)


@pytest.mark.simulator
def test_the_nccl_signatures_and_constants_are_those_of_nvidias_header():
    constants = {"ncclSum": nccl._SUM, "ncclFloat16": nccl._FLOAT16, "ncclFloat32": nccl._FLOAT32}
    constants |= {"ncclSuccess": 0, "sizeof(ncclUniqueId)": ctypes.sizeof(nccl._UniqueId)}
    check_against("../nccl/include/nccl.h", nccl.SIGNATURES, constants)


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
    assert int(major) == driver.api().CUDA_VERSION // 1000
    assert Path(library).stat().st_size > 10**7  # The stand-in is tiny.
