"""The stand-in cuBLAS, against SciPy's BLAS and with planted faults."""

import numpy as np
import pytest
from scipy.linalg import blas as reference

from tests.gpusim.client import Blas, CudaError, allocate, cu, download, own_context, upload

pytestmark = pytest.mark.simulator

DEVICE_POINTERS, TF32 = 1, 3


@pytest.fixture
def blas(context):
    return Blas()


def random(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def upload_padded(matrix, padding):
    """Column-major, with NaN between the columns. Returns the address and leading dimension."""
    stored = np.pad(matrix, [(0, padding), (0, 0)], constant_values=np.nan)
    return upload(stored.T), len(stored)


@pytest.mark.parametrize("trans_b", [0, 1])
@pytest.mark.parametrize("trans_a", [0, 1])
@pytest.mark.parametrize(("m", "n", "k"), [(1, 1, 1), (16, 6, 4), (37, 13, 300), (5, 50, 7)])
def test_gemm_matches_column_major_blas(blas, m, n, k, trans_a, trans_b):
    a = random(k, m) if trans_a else random(m, k)
    b = random(n, k) if trans_b else random(k, n)
    c = random(m, n)
    out, ldc = upload_padded(c, 3)
    factors = (*upload_padded(a, 1), *upload_padded(b, 2))
    blas("Sgemm_v2", trans_a, trans_b, m, n, k, 0.5, *factors, -2.0, out, ldc)
    stored = download(out, ldc * n).reshape(n, ldc).T
    expected = reference.sgemm(0.5, a, b, -2.0, c, trans_a, trans_b)
    np.testing.assert_allclose(stored[:m], expected, atol=1e-4)
    assert np.isnan(stored[m:]).all()


def test_batched_gemm_may_share_a_factor_and_does_not_read_c_when_beta_is_zero(blas):
    a, b, c = random(3, 4, 5), random(2, 4), allocate(30)
    factors = (upload(a), 5, 20, upload(b), 4, 0)
    blas("SgemmStridedBatched", 0, 0, 5, 2, 4, 1.0, *factors, 0.0, c, 5, 10, 3)
    np.testing.assert_allclose(download(c, 30).reshape(3, 2, 5), b @ a, atol=1e-5)


def test_batch_may_interleave_its_results_but_not_overlap_them(blas):
    one, c = upload([1, 1]), allocate(8)
    product = (0, 0, 2, 2, 1, 1.0, one, 2, 0, one, 1, 0, 0.0, c, 4)
    blas("SgemmStridedBatched", *product, 2, 2)
    assert (download(c, 8) == 1).all()
    for stride in (0, 1, 3):
        with pytest.raises(CudaError, match="INVALID_VALUE"):
            blas("SgemmStridedBatched", *product, stride, 2)


@pytest.mark.parametrize(("mode", "expected"), [(0, 1 + 2**-12), (TF32, 1)])
def test_tf32_mode_rounds_the_factors(blas, mode, expected):
    c = allocate(1)
    blas("SetMathMode", mode)
    blas("Sgemm_v2", 0, 0, 1, 1, 1, 1.0, upload([1 + 2**-12]), 1, upload([1]), 1, 0.0, c, 1)
    blas("SetMathMode", TF32 - mode)  # Too late for the queued product.
    assert download(c, 1) == expected


@pytest.mark.parametrize(
    ("trans", "lda", "ldb", "ldc", "name"),
    [
        (0, 2, 5, 3, "lda"),
        (0, 3, 4, 3, "ldb"),
        (0, 3, 5, 2, "ldc"),
        (1, 4, 4, 3, "lda"),
        (1, 5, 3, 3, "ldb"),
    ],
)
def test_bad_leading_dimension_is_refused(blas, capfd, trans, lda, ldb, ldc, name):
    x = allocate(100)
    with pytest.raises(CudaError, match="INVALID_VALUE"):
        blas("Sgemm_v2", trans, trans, 3, 4, 5, 1.0, x, lda, x, ldb, 0.0, x, ldc)
    assert name in capfd.readouterr().err


def test_gemm_past_the_end_of_its_result_faults(blas, capfd):
    x = allocate(4)
    blas("Sgemm_v2", 0, 0, 2, 2, 2, 1.0, x, 2, x, 2, 0.0, allocate(3), 2)
    with pytest.raises(CudaError, match="ILLEGAL_ADDRESS"):
        cu.CtxSynchronize()
    assert "cublasSgemm" in capfd.readouterr().err


def test_freed_workspace_faults_until_a_new_stream_resets_it(blas):
    x, c, workspace = upload([1]), allocate(1), allocate(64)
    product = ("Sgemm_v2", 0, 0, 1, 1, 1, 1.0, x, 1, x, 1, 0.0, c, 1)
    cu.MemFree(workspace)
    blas("SetWorkspace_v2", workspace, 256)
    blas("SetStream_v2", 0)
    blas(*product)
    assert download(c, 1) == 1
    blas("SetWorkspace_v2", workspace, 256)
    blas(*product)
    with pytest.raises(CudaError, match="ILLEGAL_ADDRESS"):
        cu.CtxSynchronize()


@pytest.mark.parametrize(("incx", "incy"), [(1, 1), (2, 3), (-2, 1)])
def test_vector_routines_match_blas(blas, incx, incy):
    x, y, dot = random(20), random(21), np.zeros(1, np.float32)
    device_x, device_y = upload(x), upload(y)
    steps = {"n": 7, "incx": incx, "incy": incy}
    blas("Sdot_v2", 7, device_x, incx, device_y, incy, dot.ctypes.data)
    np.testing.assert_allclose(dot, reference.sdot(x, y, **steps), atol=1e-5)
    blas("Saxpy_v2", 7, 3.0, device_x, incx, device_y, incy)
    blas("Sscal_v2", 7, 0.5, device_y, incy)
    y = reference.sscal(0.5, reference.saxpy(x, y, a=3.0, **steps), n=7, incx=incy)
    np.testing.assert_allclose(download(device_y, 21), y, atol=1e-5)
    blas("Scopy_v2", 7, device_x, incx, device_y, incy)
    np.testing.assert_allclose(download(device_y, 21), reference.scopy(x, y, **steps), atol=1e-5)


def test_norms_match_blas(blas):
    x, result = random(20), np.zeros(1, np.float32)
    for name, expected in [("Snrm2_v2", reference.snrm2(x)), ("Sasum_v2", reference.sasum(x))]:
        blas(name, 20, upload(x), 1, result.ctypes.data)
        np.testing.assert_allclose(result, expected, rtol=1e-5)


def test_scalar_on_the_wrong_side_of_the_pointer_mode_is_caught(blas):
    with pytest.raises(CudaError, match="INVALID_VALUE"):
        blas("Sscal_v2", 1, upload([2]), upload([1]), 1)
    blas("SetPointerMode_v2", DEVICE_POINTERS)
    blas("Sscal_v2", 1, 2.0, upload([1]), 1)
    with pytest.raises(CudaError, match="ILLEGAL_ADDRESS"):
        cu.CtxSynchronize()


def test_handle_works_only_in_its_own_context_and_on_its_own_memory(blas, capfd):
    with own_context(device=1) as other:
        foreign = upload([1])
        with pytest.raises(CudaError, match="EXECUTION_FAILED"):
            blas("Sscal_v2", 1, 2.0, foreign, 1)
        cu.CtxPopCurrent()
        blas("Sscal_v2", 1, 2.0, foreign, 1)
        with pytest.raises(CudaError, match="ILLEGAL_ADDRESS"):
            cu.CtxSynchronize()
        cu.CtxPushCurrent(other)
    assert "device 1's allocation" in capfd.readouterr().err


def test_unimplemented_routine_prints_its_name_and_fails(blas, capfd):
    with pytest.raises(CudaError):
        blas("Zgemm_v2")
    assert capfd.readouterr().err == "gpusim: cublasZgemm_v2 is not implemented\n"
