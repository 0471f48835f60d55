// The part of cuDNN's legacy convolution that takes a handle, and so needs a GPU.
#include "../host/capture.hpp"
#include "../host/context.hpp"
#include "descriptors.hpp"

namespace gpusim {
namespace {

struct DnnState {
  std::shared_ptr<Context> context;
  CUstream stream = nullptr;
};

auto& dnn_handles = immortal<Registry<cudnnHandle_t, DnnState, CUDA_ERROR_INVALID_VALUE>>();

enum class Trait { kUnsupported, kGreedy, kUnrepeatable, kSound };

struct Algorithm {
  int number;
  Trait trait;
};

// The advice, best first. Those that a careful caller must pass over come before the sound ones.
std::vector<Algorithm> algorithms_of(Pass pass) {
  using enum Trait;
  switch (pass) {
    case Pass::kForward: return {{3, kUnsupported}, {4, kGreedy}, {1, kSound}, {0, kSound}};
    case Pass::kBackwardData: return {{2, kGreedy}, {0, kUnrepeatable}, {4, kSound}, {1, kSound}};
    default: return {{4, kUnsupported}, {3, kUnrepeatable}, {2, kGreedy}, {5, kSound}, {1, kSound}};
  }
}

Trait trait_of(Pass pass, int number) {
  for (const Algorithm& algorithm : algorithms_of(pass)) {
    if (algorithm.number == number && algorithm.trait != Trait::kUnsupported) {
      return algorithm.trait;
    }
  }
  throw Refusal{CUDA_ERROR_NOT_SUPPORTED};
}

size_t bytes_needed(Trait trait, const Convolution& c) {
  return trait == Trait::kGreedy ? size_t(1) << 31 : 4 * c.w_count() + 2;
}

cudnnStatus_t dnn_status(CUresult status) {
  switch (status) {
    case CUDA_SUCCESS: return CUDNN_STATUS_SUCCESS;
    case CUDA_ERROR_NO_DEVICE:
    case CUDA_ERROR_NOT_INITIALIZED: return CUDNN_STATUS_NOT_INITIALIZED;
    case CUDA_ERROR_INVALID_VALUE: return CUDNN_STATUS_BAD_PARAM;
    case CUDA_ERROR_NOT_SUPPORTED: return CUDNN_STATUS_NOT_SUPPORTED;
    default: return CUDNN_STATUS_EXECUTION_FAILED;
  }
}

template <class Body>
cudnnStatus_t convolution_call(cudnnHandle_t handle, const Descriptors& descriptors, Body body) {
  try {
    const Convolution convolution = described(descriptors);
    return dnn_status(driver_call([&] { body(*dnn_handles.at(handle), convolution); }));
  } catch (const Refusal& refusal) {
    return dnn_status(refusal.status);
  }
}

template <class Advice>
cudnnStatus_t advise(Pass pass, cudnnHandle_t handle, const Descriptors& descriptors, int room,
                     int* count, Advice* advice) {
  return convolution_call(handle, descriptors, [&](const DnnState&, const Convolution& c) {
    require(room > 0 && advice);
    store(count, 0);
    for (const auto [number, trait] : algorithms_of(pass)) {
      if (*count == room) break;
      advice[(*count)++] = {
          decltype(advice->algo)(number),
          trait == Trait::kUnsupported ? CUDNN_STATUS_NOT_SUPPORTED : CUDNN_STATUS_SUCCESS,
          -1,
          bytes_needed(trait, c),
          trait == Trait::kUnrepeatable ? CUDNN_NON_DETERMINISTIC : CUDNN_DETERMINISTIC,
          CUDNN_DEFAULT_MATH};
    }
  });
}

cudnnStatus_t measure(Pass pass, cudnnHandle_t handle, const Descriptors& descriptors,
                      int algorithm, size_t* bytes) {
  return convolution_call(handle, descriptors, [&](const DnnState&, const Convolution& c) {
    store(bytes, bytes_needed(trait_of(pass, algorithm), c));
  });
}

struct Operands {
  const void *x, *w, *y, *alpha, *beta, *workspace;
  size_t workspace_bytes;
};

float host_scalar(const void* address) {
  require(address && !in_arena(reinterpret_cast<CUdeviceptr>(address)));
  return *static_cast<const float*>(address);
}

cudnnStatus_t convolve(Pass pass, cudnnHandle_t handle, const Descriptors& descriptors,
                       int algorithm, Operands operands) {
  return convolution_call(handle, descriptors, [&](const DnnState& state, Convolution c) {
    const auto stream = find_stream(state.stream);
    require(&runtime_context() == state.context.get() && stream->context == state.context,
            CUDA_ERROR_INVALID_CONTEXT);
    const Trait trait = trait_of(pass, algorithm);
    const size_t needed = bytes_needed(trait, c);
    require(operands.x && operands.w && operands.y);
    require(operands.workspace && operands.workspace_bytes >= needed);
    require(!is_planted("cudnn-fails"), CUDA_ERROR_UNKNOWN);
    const float alpha = host_scalar(operands.alpha), beta = host_scalar(operands.beta);
    c.tf32 |= is_planted("cudnn-tf32") || (is_planted("cudnn-favourite") && algorithm > 1);
    const bool wrong = is_planted("cudnn-wrong"), nan = is_planted("cudnn-nan");
    stream->count(counters.cudnn_calls);
    const auto run = [=, user = state.context.get()] {
      const auto floats = [&](const void* address, size_t count) {
        return reinterpret_cast<float*>(access(CUdeviceptr(address), 4 * count, user));
      };
      access(CUdeviceptr(operands.workspace), operands.workspace_bytes, user);
      fill_words(floats(operands.workspace, needed / 4), needed / 4 * 4, kPoison);
      float *x = floats(operands.x, c.x_count()), *w = floats(operands.w, c.w_count());
      float* y = floats(operands.y, c.y_count());
      const auto [result, count] = pass == Pass::kForward        ? std::pair(y, c.y_count())
                                   : pass == Pass::kBackwardData ? std::pair(x, c.x_count())
                                                                 : std::pair(w, c.w_count());
      for (long i = 0; i < count; ++i) result[i] = beta == 0 ? 0 : beta * result[i];
      c.add(pass, alpha, x, w, y);
      static unsigned runs = 0;
      if (trait == Trait::kUnrepeatable) result[0] *= 1 + 0x1p-22f * (++runs % 8);
      if (wrong) result[count - 1] *= 2;  // Zeros would hide it.
      if (nan) result[0] = __builtin_nanf("");
    };
    stream->enqueue({"cuDNN convolution", run});
  });
}

}  // namespace
}  // namespace gpusim

using namespace gpusim;

cudnnStatus_t cudnnCreate(cudnnHandle_t* handle) {
  return dnn_status(locked_call([&] {
    require(!is_planted("cudnn-create"), CUDA_ERROR_NOT_INITIALIZED);
    forbid_unsafe_call("cudnnCreate");
    const auto state = std::make_shared<DnnState>(runtime_context().shared_from_this());
    store(handle, dnn_handles.add(state));
  }));
}

cudnnStatus_t cudnnDestroy(cudnnHandle_t handle) {
  return dnn_status(driver_call([&] {
    forbid_context_wait(*dnn_handles.at(handle)->context);
    dnn_handles.remove(handle);
  }));
}

cudnnStatus_t cudnnSetStream(cudnnHandle_t handle, cudaStream_t stream) {
  return dnn_status(driver_call([&] {
    require(find_stream(stream)->context == dnn_handles.at(handle)->context);
    dnn_handles.at(handle)->stream = stream;
  }));
}

cudnnStatus_t cudnnGetConvolutionForwardAlgorithm_v7(cudnnHandle_t handle,
                                                     cudnnTensorDescriptor_t x,
                                                     cudnnFilterDescriptor_t w,
                                                     cudnnConvolutionDescriptor_t c,
                                                     cudnnTensorDescriptor_t y, int room,
                                                     int* count,
                                                     cudnnConvolutionFwdAlgoPerf_t* advice) {
  return advise(Pass::kForward, handle, {x, w, c, y}, room, count, advice);
}

cudnnStatus_t cudnnGetConvolutionBackwardDataAlgorithm_v7(
    cudnnHandle_t handle, cudnnFilterDescriptor_t w, cudnnTensorDescriptor_t dy,
    cudnnConvolutionDescriptor_t c, cudnnTensorDescriptor_t dx, int room, int* count,
    cudnnConvolutionBwdDataAlgoPerf_t* advice) {
  return advise(Pass::kBackwardData, handle, {dx, w, c, dy}, room, count, advice);
}

cudnnStatus_t cudnnGetConvolutionBackwardFilterAlgorithm_v7(
    cudnnHandle_t handle, cudnnTensorDescriptor_t x, cudnnTensorDescriptor_t dy,
    cudnnConvolutionDescriptor_t c, cudnnFilterDescriptor_t dw, int room, int* count,
    cudnnConvolutionBwdFilterAlgoPerf_t* advice) {
  return advise(Pass::kBackwardFilter, handle, {x, dw, c, dy}, room, count, advice);
}

cudnnStatus_t cudnnGetConvolutionForwardWorkspaceSize(
    cudnnHandle_t handle, cudnnTensorDescriptor_t x, cudnnFilterDescriptor_t w,
    cudnnConvolutionDescriptor_t c, cudnnTensorDescriptor_t y, cudnnConvolutionFwdAlgo_t algorithm,
    size_t* bytes) {
  return measure(Pass::kForward, handle, {x, w, c, y}, algorithm, bytes);
}

cudnnStatus_t cudnnGetConvolutionBackwardDataWorkspaceSize(
    cudnnHandle_t handle, cudnnFilterDescriptor_t w, cudnnTensorDescriptor_t dy,
    cudnnConvolutionDescriptor_t c, cudnnTensorDescriptor_t dx,
    cudnnConvolutionBwdDataAlgo_t algorithm, size_t* bytes) {
  return measure(Pass::kBackwardData, handle, {dx, w, c, dy}, algorithm, bytes);
}

cudnnStatus_t cudnnGetConvolutionBackwardFilterWorkspaceSize(
    cudnnHandle_t handle, cudnnTensorDescriptor_t x, cudnnTensorDescriptor_t dy,
    cudnnConvolutionDescriptor_t c, cudnnFilterDescriptor_t dw,
    cudnnConvolutionBwdFilterAlgo_t algorithm, size_t* bytes) {
  return measure(Pass::kBackwardFilter, handle, {x, dw, c, dy}, algorithm, bytes);
}

cudnnStatus_t cudnnConvolutionForward(cudnnHandle_t handle, const void* alpha,
                                      cudnnTensorDescriptor_t x_shape, const void* x,
                                      cudnnFilterDescriptor_t w_shape, const void* w,
                                      cudnnConvolutionDescriptor_t c,
                                      cudnnConvolutionFwdAlgo_t algorithm, void* workspace,
                                      size_t bytes, const void* beta,
                                      cudnnTensorDescriptor_t y_shape, void* y) {
  return convolve(Pass::kForward, handle, {x_shape, w_shape, c, y_shape}, algorithm,
                  {x, w, y, alpha, beta, workspace, bytes});
}

cudnnStatus_t cudnnConvolutionBackwardData(cudnnHandle_t handle, const void* alpha,
                                           cudnnFilterDescriptor_t w_shape, const void* w,
                                           cudnnTensorDescriptor_t y_shape, const void* dy,
                                           cudnnConvolutionDescriptor_t c,
                                           cudnnConvolutionBwdDataAlgo_t algorithm, void* workspace,
                                           size_t bytes, const void* beta,
                                           cudnnTensorDescriptor_t x_shape, void* dx) {
  return convolve(Pass::kBackwardData, handle, {x_shape, w_shape, c, y_shape}, algorithm,
                  {dx, w, dy, alpha, beta, workspace, bytes});
}

cudnnStatus_t cudnnConvolutionBackwardFilter(cudnnHandle_t handle, const void* alpha,
                                             cudnnTensorDescriptor_t x_shape, const void* x,
                                             cudnnTensorDescriptor_t y_shape, const void* dy,
                                             cudnnConvolutionDescriptor_t c,
                                             cudnnConvolutionBwdFilterAlgo_t algorithm,
                                             void* workspace, size_t bytes, const void* beta,
                                             cudnnFilterDescriptor_t w_shape, void* dw) {
  return convolve(Pass::kBackwardFilter, handle, {x_shape, w_shape, c, y_shape}, algorithm,
                  {x, dw, dy, alpha, beta, workspace, bytes});
}
