// cuBLAS handles and their settings.
#include "blas.hpp"

#include "capture.hpp"

namespace gpusim {

cublasStatus_t blas_status(CUresult status) {
  switch (status) {
    case CUDA_SUCCESS: return CUBLAS_STATUS_SUCCESS;
    case CUDA_ERROR_NO_DEVICE:
    case CUDA_ERROR_NOT_INITIALIZED: return CUBLAS_STATUS_NOT_INITIALIZED;
    case CUDA_ERROR_INVALID_VALUE: return CUBLAS_STATUS_INVALID_VALUE;
    case CUDA_ERROR_NOT_SUPPORTED: return CUBLAS_STATUS_NOT_SUPPORTED;
    default: return CUBLAS_STATUS_EXECUTION_FAILED;
  }
}

void BlasState::require_host_pointer(const float* address) const {
  require(address);
  const Allocation* allocation = find_allocation(reinterpret_cast<CUdeviceptr>(address));
  if (allocation && !allocation->pinned) {
    report("cuBLAS was given device memory for a scalar in host pointer mode");
    throw Refusal{CUDA_ERROR_INVALID_VALUE};
  }
}

Scalar BlasState::scalar(const float* address) const {
  require(address);
  if (pointer_mode == CUBLAS_POINTER_MODE_DEVICE) return {0, address};
  require_host_pointer(address);
  return {*address, nullptr};
}

Marker BlasState::enqueue(const char* routine, std::function<void(const BlasState&)> run) const {
  if (&runtime_context() != context.get() || find_stream(stream)->context != context) {
    report(std::string(routine) + ": the handle, its stream and the current context do not match");
    throw Refusal{CUDA_ERROR_INVALID_CONTEXT};
  }
  // The real one would add nodes that allocate.
  if (!workspace_bytes) forbid_unmodelled_capture(*find_stream(stream), "cuBLAS with no workspace");
  find_stream(stream)->count(counters.blas_calls);
  return find_stream(stream)->enqueue({routine, [state = *this, run] { run(state); }});
}

float* BlasState::floats(const float* address, size_t count) const {
  const auto start = reinterpret_cast<CUdeviceptr>(address);
  if (start % sizeof(float)) throw Fault{CUDA_ERROR_MISALIGNED_ADDRESS, "misaligned address"};
  return reinterpret_cast<float*>(access(start, count * sizeof(float), context.get()));
}

float BlasState::read(Scalar scalar) const {
  return scalar.on_device ? *floats(scalar.on_device, 1) : scalar.value;
}

}  // namespace gpusim

using namespace gpusim;

cublasStatus_t cublasCreate_v2(cublasHandle_t* handle) {
  return blas_status(locked_call([&] {
    forbid_unsafe_call("cublasCreate");
    const auto state = std::make_shared<BlasState>();
    state->context = runtime_context().shared_from_this();
    store(handle, blas_handles.add(state));
  }));
}

cublasStatus_t cublasDestroy_v2(cublasHandle_t handle) {
  return blas_call(handle, [&](BlasState& state) {
    forbid_context_wait(*state.context);
    if (state.context->status == CUDA_SUCCESS) state.context->drain();
    blas_handles.remove(handle);
  });
}

cublasStatus_t cublasGetProperty(libraryPropertyType property, int* value) {
  return blas_status(locked_call([&] {
    const int parts[] = {CUBLAS_VER_MAJOR, CUBLAS_VER_MINOR, CUBLAS_VER_PATCH};
    require(unsigned(property) <= PATCH_LEVEL);
    store(value, parts[property]);
  }));
}

cublasStatus_t cublasGetVersion_v2(cublasHandle_t, int* version) {
  return blas_status(locked_call([&] { store(version, CUBLAS_VERSION); }));
}

cublasStatus_t cublasSetStream_v2(cublasHandle_t handle, cudaStream_t stream) {
  return blas_call(handle, [&](BlasState& state) {
    state.stream = stream;
    state.workspace_bytes = 0;  // As documented, the handle goes back to its own workspace.
  });
}

cublasStatus_t cublasGetStream_v2(cublasHandle_t handle, cudaStream_t* stream) {
  return blas_call(handle, [&](BlasState& state) { store(stream, state.stream); });
}

cublasStatus_t cublasSetWorkspace_v2(cublasHandle_t handle, void* workspace, size_t bytes) {
  return blas_call(handle, [&](BlasState& state) {
    require(reinterpret_cast<CUdeviceptr>(workspace) % 256 == 0);
    state.workspace = reinterpret_cast<CUdeviceptr>(workspace);
    state.workspace_bytes = workspace ? bytes : 0;
  });
}

cublasStatus_t cublasSetMathMode(cublasHandle_t handle, cublasMath_t mode) {
  return blas_call(handle, [&](BlasState& state) {
    const unsigned base = mode & ~CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION;
    if (base == CUBLAS_TENSOR_OP_MATH || base == CUBLAS_FP32_EMULATED_BF16X9_MATH) {
      refuse_unmodelled("math mode " + std::to_string(base));
    }
    require(base <= CUBLAS_TF32_TENSOR_OP_MATH);
    state.math_mode = mode;
  });
}

cublasStatus_t cublasGetMathMode(cublasHandle_t handle, cublasMath_t* mode) {
  return blas_call(handle, [&](BlasState& state) { store(mode, state.math_mode); });
}

cublasStatus_t cublasSetPointerMode_v2(cublasHandle_t handle, cublasPointerMode_t mode) {
  return blas_call(handle, [&](BlasState& state) {
    require(unsigned(mode) <= CUBLAS_POINTER_MODE_DEVICE);
    state.pointer_mode = mode;
  });
}

cublasStatus_t cublasGetPointerMode_v2(cublasHandle_t handle, cublasPointerMode_t* mode) {
  return blas_call(handle, [&](BlasState& state) { store(mode, state.pointer_mode); });
}
