// cuBLAS matrix products: their argument rules, and which memory they may touch.
#include "blas.hpp"
#include "matmul.hpp"

namespace gpusim {
namespace {

// A batch of column-major matrices, as they are stored.
struct Matrices {
  const float* address;
  long rows, columns, leading, stride;

  float* at(const BlasState& state, long index) const {
    return state.floats(address + index * stride, (columns - 1) * leading + rows);
  }

  bool overlap(long count) const {
    for (long apart = 1; apart < count; ++apart) {
      const long shift = std::abs(apart * stride), down = shift % leading, across = shift / leading;
      if (down < rows && across < columns) return true;
      if (leading - down < rows && across + 1 < columns) return true;
    }
    return false;
  }
};

struct Gemm {
  bool transpose_a, transpose_b;
  long m, n, k, count;
  Scalar alpha, beta;
  Matrices a, b, c;
  bool in_bf16;

  void operator()(const BlasState& state) const {
    if (m == 0 || n == 0) return;
    if (state.workspace_bytes) {  // cuBLAS may leave anything there.
      char* workspace = access(state.workspace, state.workspace_bytes, state.context.get());
      fill_words(workspace, std::min<size_t>(state.workspace_bytes, 4096), kPoison);
    }
    const float factor = state.read(alpha), keep = state.read(beta);
    const bool tf32 = (state.math_mode & 0xf) == CUBLAS_TF32_TENSOR_OP_MATH;
    const auto rounding = in_bf16 ? Rounding::kBf16 : tf32 ? Rounding::kTf32 : Rounding::kNone;
    for (long index = 0; index < count; ++index) {
      float* result = c.at(state, index);
      if (keep != 1) scale(result, keep);
      if (factor == 0 || k == 0) continue;
      const float *left = a.at(state, index), *right = b.at(state, index);
      add_product(transpose_a ? Factor{left, a.leading, 1} : Factor{left, 1, a.leading},
                  transpose_b ? Factor{right, 1, b.leading} : Factor{right, b.leading, 1}, m, n, k,
                  factor, rounding, result, c.leading);
    }
  }

  void scale(float* result, float keep) const {
    for (long j = 0; j < n; ++j, result += c.leading) {
      if (keep == 0) {
        std::fill_n(result, m, 0.0f);  // Without reading it.
      } else {
        for (long i = 0; i < m; ++i) result[i] *= keep;
      }
    }
  }
};

void require_rule(bool kept, const char* rule) {
  if (!kept) report(std::string("cublasSgemm: ") + rule);
  require(kept);
}

cublasStatus_t multiply(cublasHandle_t handle, cublasOperation_t transa, cublasOperation_t transb,
                        int m, int n, int k, const float* alpha, const float* a, int lda,
                        long long stride_a, const float* b, int ldb, long long stride_b,
                        const float* beta, float* c, int ldc, long long stride_c, int count,
                        bool in_bf16) {
  return blas_call(handle, [&](const BlasState& state) {
    require_rule(unsigned(transa) <= CUBLAS_OP_C && unsigned(transb) <= CUBLAS_OP_C,
                 "unknown operation");
    require_rule(m >= 0 && n >= 0 && k >= 0 && count >= 0, "a size is negative");
    const bool turn_a = transa != CUBLAS_OP_N, turn_b = transb != CUBLAS_OP_N;
    const Matrices as{a, turn_a ? k : m, turn_a ? m : k, lda, stride_a};
    const Matrices bs{b, turn_b ? n : k, turn_b ? k : n, ldb, stride_b};
    const Matrices cs{c, m, n, ldc, stride_c};
    require_rule(lda >= std::max(1L, as.rows), "lda is less than the rows of A, or than 1");
    require_rule(ldb >= std::max(1L, bs.rows), "ldb is less than the rows of B, or than 1");
    require_rule(ldc >= std::max(1L, cs.rows), "ldc is less than the rows of C, or than 1");
    // Undefined on a GPU, where the batch runs at once. Here it would quietly add up.
    require_rule(!cs.overlap(count), "the results of a batch overlap");
    state.enqueue("cublasSgemm", Gemm{turn_a, turn_b, m, n, k, count, state.scalar(alpha),
                                      state.scalar(beta), as, bs, cs, in_bf16});
  });
}

}  // namespace
}  // namespace gpusim

using namespace gpusim;

cublasStatus_t cublasSgemmStridedBatched(cublasHandle_t handle, cublasOperation_t transa,
                                         cublasOperation_t transb, int m, int n, int k,
                                         const float* alpha, const float* a, int lda,
                                         long long stride_a, const float* b, int ldb,
                                         long long stride_b, const float* beta, float* c, int ldc,
                                         long long stride_c, int count) {
  return multiply(handle, transa, transb, m, n, k, alpha, a, lda, stride_a, b, ldb, stride_b, beta,
                  c, ldc, stride_c, count, false);
}

cublasStatus_t cublasGemmStridedBatchedEx(cublasHandle_t handle, cublasOperation_t transa,
                                          cublasOperation_t transb, int m, int n, int k,
                                          const void* alpha, const void* a, cudaDataType a_type,
                                          int lda, long long stride_a, const void* b,
                                          cudaDataType b_type, int ldb, long long stride_b,
                                          const void* beta, void* c, cudaDataType c_type, int ldc,
                                          long long stride_c, int count,
                                          cublasComputeType_t compute, cublasGemmAlgo_t algorithm) {
  const bool is_modelled = a_type == CUDA_R_32F && b_type == CUDA_R_32F && c_type == CUDA_R_32F &&
                           compute == CUBLAS_COMPUTE_32F_FAST_16BF &&
                           algorithm == CUBLAS_GEMM_DEFAULT;
  if (!is_modelled || is_planted("cublas-no-bf16")) return CUBLAS_STATUS_NOT_SUPPORTED;
  const auto floats = [](const void* address) { return static_cast<const float*>(address); };
  return multiply(handle, transa, transb, m, n, k, floats(alpha), floats(a), lda, stride_a,
                  floats(b), ldb, stride_b, floats(beta), static_cast<float*>(c), ldc, stride_c,
                  count, true);
}

cublasStatus_t cublasSgemm_v2(cublasHandle_t handle, cublasOperation_t transa,
                              cublasOperation_t transb, int m, int n, int k, const float* alpha,
                              const float* a, int lda, const float* b, int ldb, const float* beta,
                              float* c, int ldc) {
  return cublasSgemmStridedBatched(handle, transa, transb, m, n, k, alpha, a, lda, 0, b, ldb, 0,
                                   beta, c, ldc, 0, 1);
}
