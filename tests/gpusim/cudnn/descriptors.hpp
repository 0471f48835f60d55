// Descriptors are the real library's. This reads them back, and lets it judge whether they agree.
#pragma once

#include <cudnn.h>
#include <dlfcn.h>

#include "../host/core.hpp"
#include "arithmetic.hpp"

extern "C" void* gpusim_real_cudnn(const char* name) {
  static void* const library = dlopen(gpusim::kRealCudnn, RTLD_NOW | RTLD_LOCAL);
  void* function = library ? dlsym(library, name) : nullptr;
  if (!function) {
    gpusim::report(std::string("cannot load ") + name + " from " + gpusim::kRealCudnn);
    std::abort();
  }
  return function;
}

#define ASK_CUDNN(name, ...) \
  require(!reinterpret_cast<decltype(&name)>(gpusim_real_cudnn(#name))(__VA_ARGS__))

namespace gpusim {

struct Descriptors {
  cudnnTensorDescriptor_t x;
  cudnnFilterDescriptor_t w;
  cudnnConvolutionDescriptor_t convolution;
  cudnnTensorDescriptor_t y;
};

inline std::vector<int> packed_dimensions(cudnnTensorDescriptor_t tensor) {
  int rank, sizes[CUDNN_DIM_MAX], strides[CUDNN_DIM_MAX];
  cudnnDataType_t type;
  ASK_CUDNN(cudnnGetTensorNdDescriptor, tensor, CUDNN_DIM_MAX, &type, &rank, sizes, strides);
  if (type != CUDNN_DATA_FLOAT) refuse_unmodelled("a cuDNN tensor that is not float32");
  for (long axis = rank - 1, step = 1; axis >= 0; step *= sizes[axis--]) {
    if (strides[axis] != step) refuse_unmodelled("a cuDNN tensor that is not packed NCHW");
  }
  return {sizes, sizes + rank};
}

// Call it without the lock, as the real library may call the driver.
inline Convolution described(const Descriptors& d) {
  const std::vector<int> x = packed_dimensions(d.x), y = packed_dimensions(d.y);
  const int rank = x.size();
  require(rank == 4 || rank == 5, CUDA_ERROR_NOT_SUPPORTED);
  std::vector<int> expected(rank), w(CUDNN_DIM_MAX);
  ASK_CUDNN(cudnnGetConvolutionNdForwardOutputDim, d.convolution, d.x, d.w, rank, expected.data());

  int filter_rank, axes, groups, pad[3], stride[3], dilation[3];
  cudnnDataType_t filter_type, compute_type;
  cudnnTensorFormat_t format;
  cudnnConvolutionMode_t mode;
  cudnnMathType_t math;
  ASK_CUDNN(cudnnGetFilterNdDescriptor, d.w, CUDNN_DIM_MAX, &filter_type, &format, &filter_rank,
            w.data());
  ASK_CUDNN(cudnnGetConvolutionNdDescriptor, d.convolution, 3, &axes, pad, stride, dilation, &mode,
            &compute_type);
  ASK_CUDNN(cudnnGetConvolutionGroupCount, d.convolution, &groups);
  ASK_CUDNN(cudnnGetConvolutionMathType, d.convolution, &math);
  require(y == expected && filter_rank == rank && axes == rank - 2);
  require(x[1] == w[1] * groups && w[0] % groups == 0);
  if (filter_type != CUDNN_DATA_FLOAT || compute_type != CUDNN_DATA_FLOAT ||
      format != CUDNN_TENSOR_NCHW || mode != CUDNN_CROSS_CORRELATION ||
      math == CUDNN_TENSOR_OP_MATH_ALLOW_CONVERSION) {
    refuse_unmodelled("a convolution other than a float32 NCHW cross-correlation");
  }
  Convolution result{x[0], groups, w[1], w[0] / groups, {}, math != CUDNN_FMA_MATH};
  for (int a = 0; a < axes; ++a) {
    result.axes[a] = {x[2 + a], y[2 + a], w[2 + a], stride[a], pad[a], dilation[a]};
  }
  return result;
}

}  // namespace gpusim
