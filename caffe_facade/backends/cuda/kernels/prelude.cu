// Put before every kernel source. NVRTC has no standard headers, so nothing is included.

#define WARP 32
#define LOWEST_FLOAT (-3.402823466e+38f)

// Shares `count` items among groups of `lanes` threads. Counts are below 2^31, so an unsigned
// index cannot wrap. A whole group enters or leaves together, as shuffles require.
#define FOR_EACH_GROUP(index, count, lanes)                                           \
  for (unsigned index = (blockIdx.x * blockDim.x + threadIdx.x) / (lanes); index < (count); \
       index += gridDim.x * blockDim.x / (lanes))
#define FOR_EACH(index, count) FOR_EACH_GROUP(index, count, 1)

__device__ __forceinline__ float warp_sum(float value) {
  for (int distance = WARP / 2; distance > 0; distance /= 2)
    value += __shfl_xor_sync(0xffffffffu, value, distance);
  return value;
}

// A sum goes to its output, unless it is one of several parts that a second launch adds up.
__device__ __forceinline__ void store_sum(float sum, float* out, int accumulate, float* parts,
                                          unsigned part) {
  if (parts)
    parts[part] = sum;
  else
    *out = accumulate ? *out + sum : sum;
}

// Notes a fault in the net's fault log, unless that already holds one.
__device__ __forceinline__ void report_fault(float* status, float code, float index, float limit) {
  if (atomicCAS((int*)status, 0, __float_as_int(code)) == 0) {
    status[1] = index;
    status[2] = limit;
  }
}
