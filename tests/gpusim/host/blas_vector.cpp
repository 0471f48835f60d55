// cuBLAS routines on vectors.
#include <cmath>

#include "blas.hpp"

namespace gpusim {
namespace {

// As in BLAS, a negative step walks the same elements from the far end.
class Strided {
 public:
  Strided(const BlasState& state, const float* address, long count, long step) : step_(step) {
    if (count <= 0) return;
    const long span = (count - 1) * std::abs(step);
    first_ = state.floats(address, span + 1) + (step < 0 ? span : 0);
  }
  float& operator[](long index) const { return first_[index * step_]; }

 private:
  float* first_ = nullptr;
  long step_;
};

// A result in host memory makes the call wait; one in device memory does not.
cublasStatus_t reduce(cublasHandle_t handle, const char* routine, float* result,
                      std::function<float(const BlasState&)> compute) {
  return blas_call(handle, [&](const BlasState& state) {
    if (state.pointer_mode == CUBLAS_POINTER_MODE_DEVICE) {
      state.enqueue(routine, [=](const BlasState& s) { *s.floats(result, 1) = compute(s); });
      return;
    }
    state.require_host_pointer(result);
    counters.bytes_to_host += sizeof(float);
    state.enqueue(routine, [=](const BlasState& s) { *result = compute(s); }).synchronise();
  });
}

double dot(const Strided& x, const Strided& y, int n) {
  double sum = 0;
  for (int i = 0; i < n; ++i) sum += double(x[i]) * y[i];
  return sum;
}

}  // namespace
}  // namespace gpusim

using namespace gpusim;

cublasStatus_t cublasSaxpy_v2(cublasHandle_t handle, int n, const float* alpha, const float* x,
                              int incx, float* y, int incy) {
  return blas_call(handle, [&](const BlasState& state) {
    state.enqueue("cublasSaxpy", [=, alpha = state.scalar(alpha)](const BlasState& s) {
      const Strided from(s, x, n, incx), to(s, y, n, incy);
      const float factor = s.read(alpha);
      for (int i = 0; i < n; ++i) to[i] += factor * from[i];
    });
  });
}

cublasStatus_t cublasSscal_v2(cublasHandle_t handle, int n, const float* alpha, float* x,
                              int incx) {
  return blas_call(handle, [&](const BlasState& state) {
    state.enqueue("cublasSscal", [=, alpha = state.scalar(alpha)](const BlasState& s) {
      if (incx <= 0) return;
      const Strided values(s, x, n, incx);
      const float factor = s.read(alpha);
      for (int i = 0; i < n; ++i) values[i] *= factor;  // So scaling by 0 does not clear a NaN.
    });
  });
}

cublasStatus_t cublasScopy_v2(cublasHandle_t handle, int n, const float* x, int incx, float* y,
                              int incy) {
  return blas_call(handle, [&](const BlasState& state) {
    state.enqueue("cublasScopy", [=](const BlasState& s) {
      const Strided from(s, x, n, incx), to(s, y, n, incy);
      for (int i = 0; i < n; ++i) to[i] = from[i];
    });
  });
}

cublasStatus_t cublasSdot_v2(cublasHandle_t handle, int n, const float* x, int incx, const float* y,
                             int incy, float* result) {
  return reduce(handle, "cublasSdot", result,
                [=](const BlasState& s) { return dot({s, x, n, incx}, {s, y, n, incy}, n); });
}

cublasStatus_t cublasSnrm2_v2(cublasHandle_t handle, int n, const float* x, int incx,
                              float* result) {
  return reduce(handle, "cublasSnrm2", result, [=](const BlasState& s) {
    return incx > 0 ? std::sqrt(dot({s, x, n, incx}, {s, x, n, incx}, n)) : 0;
  });
}

cublasStatus_t cublasSasum_v2(cublasHandle_t handle, int n, const float* x, int incx,
                              float* result) {
  return reduce(handle, "cublasSasum", result, [=](const BlasState& s) {
    double sum = 0;
    if (incx <= 0) return sum;
    const Strided values(s, x, n, incx);
    for (int i = 0; i < n; ++i) sum += std::abs(values[i]);
    return sum;
  });
}
