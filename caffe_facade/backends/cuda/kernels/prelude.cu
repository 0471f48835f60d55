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
template <typename Out>
__device__ __forceinline__ void store_sum(float sum, Out* out, int accumulate, float* parts,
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

// A float's upper half. It rounds to the nearest, and a tie to even.
struct bf16 {
  unsigned short bits;
  bf16() = default;
  __device__ bf16(float value) {
#if __CUDA_ARCH__ >= 800
    unsigned pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %1;" : "=r"(pair) : "f"(value));
    bits = pair;
#else
    __trap();  // Older cards are never given this type.
#endif
  }
  __device__ operator float() const { return __uint_as_float(unsigned(bits) << 16); }
};
