"""The real PyCUDA and scikit-cuda, each test in a process of its own: they keep global state."""

import re
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.gpusim.client import Blas

pytestmark = pytest.mark.simulator


@pytest.fixture
def run_pycuda(run_python):
    if not find_spec("pycuda"):
        pytest.skip("PyCUDA is not installed")

    def run(script):
        result = run_python(script)
        assert (result.returncode, result.stderr) == (0, ""), result.stderr
        return result.stdout.splitlines()

    return run


def test_gpuarray_copies_slices_and_computes(run_pycuda):
    assert run_pycuda("""
        import pycuda.autoinit
        from pycuda import gpuarray
        x = gpuarray.to_gpu(np.arange(6, dtype=np.float32))
        y = x.copy()
        y[:2].fill(9)
        x[4:].set(np.float32([-1, -2]))
        print((x + y).get().tolist())
        print(x.reshape(2, 3)[:, 1:].get().tolist())
        cube = gpuarray.to_gpu(np.arange(18).reshape(2, 3, 3))
        print(cube[:, 1:, :2].get().ravel().tolist())
    """) == [
        "[9.0, 10.0, 4.0, 6.0, 3.0, 3.0]",
        "[[1.0, 2.0], [-1.0, -2.0]]",
        "[3, 4, 6, 7, 12, 13, 15, 16]",
    ]


def test_sum_which_counts_on_lock_step_is_right(run_pycuda):
    assert run_pycuda("""
        import pycuda.autoprimaryctx
        from pycuda import gpuarray
        print(gpuarray.sum(gpuarray.to_gpu(np.arange(5000, dtype=np.float32))).get().item())
    """) == [str(float(sum(range(5000))))]


def test_source_module_finds_its_header_and_elementwise_kernel_runs(run_pycuda, tmp_path):
    (tmp_path / "loop.hpp").write_text(
        "#include <float.h>\n"
        "#define EACH(i, n) for (int i = threadIdx.x; i < (n); i += blockDim.x)\n"
    )
    assert run_pycuda(f"""
        from pycuda import compiler, driver, elementwise, gpuarray
        driver.init()
        context = driver.Device(1).retain_primary_context()
        context.push()
        source = '''
            #include <loop.hpp>
            __global__ void cube(int n, float* x) {{
                EACH(i, n) x[i] = min(pow(x[i], 3), FLT_MAX);
            }}
        '''
        module = compiler.SourceModule(source, include_dirs=[{str(tmp_path)!r}], cache_dir=False)
        x = gpuarray.to_gpu(np.float32([1, 2, 3]))
        module.get_function("cube")(np.int32(3), x, block=(2, 1, 1))
        elementwise.ElementwiseKernel("float a, float* x", "x[i] += a")(0.5, x)
        context.synchronize()
        print(x.get().tolist())
        context.pop()
    """) == ["[1.5, 8.5, 27.5]"]


def test_cublas_has_every_symbol_that_scikit_cuda_binds(context):
    if not (package := find_spec("skcuda")):
        pytest.skip("scikit-cuda is not installed")
    source = Path(package.origin).with_name("cublas.py").read_text()
    symbols = set(re.findall(r"_libcublas\.(cublas\w+)\.restype", source))
    library = Blas().library
    missing = {symbol for symbol in symbols if not hasattr(library, symbol)}
    assert len(symbols) > 180
    assert missing == {"cublasGetCurrentCtx"}  # Absent from the real library too, and optional.
