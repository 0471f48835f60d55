// What the cuBLAS routines share: handles, scalars, and queueing on the handle's stream.
#pragma once

#include <cublas_v2.h>

#include "context.hpp"

namespace gpusim {

// An alpha or beta: copied at the call in host pointer mode, read late in device pointer mode.
struct Scalar {
  float value;
  const float* on_device;
};

// A copy of this goes with each piece of work, since the handle may change before that runs.
struct BlasState {
  std::shared_ptr<Context> context;
  CUstream stream = nullptr;
  cublasPointerMode_t pointer_mode = CUBLAS_POINTER_MODE_HOST;
  cublasMath_t math_mode = CUBLAS_DEFAULT_MATH;
  CUdeviceptr workspace = 0;
  size_t workspace_bytes = 0;

  void require_host_pointer(const float* address) const;
  Scalar scalar(const float* address) const;
  Marker enqueue(const char* routine, std::function<void(const BlasState&)> run) const;

  // For queued work. Each throws a Fault unless the memory is there, and this context's.
  float* floats(const float* address, size_t count) const;
  float read(Scalar scalar) const;
};

inline auto& blas_handles =
    immortal<Registry<cublasHandle_t, BlasState, CUDA_ERROR_NOT_INITIALIZED>>();

cublasStatus_t blas_status(CUresult status);

template <class Body>
cublasStatus_t blas_call(cublasHandle_t handle, Body body) {
  return blas_status(driver_call([&] { body(*blas_handles.at(handle)); }));
}

}  // namespace gpusim
