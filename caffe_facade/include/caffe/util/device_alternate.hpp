// What kernels written against Caffe's header of this name use from it.
#pragma once

// Visits i = 0 .. n - 1, with a grid of any size.
#define CUDA_KERNEL_LOOP(i, n) \
  for (int i = threadIdx.x + blockDim.x * blockIdx.x; i < (n); i += gridDim.x * blockDim.x)
