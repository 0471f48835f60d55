// Converts between float and IEEE half precision. NVRTC has no cuda_fp16.h, and these few integer
// operations cost less than the memory traffic.

#define EXPONENT_SHIFT ((127u - 15u) << 23)  // Between the two biases, in a float's bits.
#define SUBNORMAL_STEPS 16777216.0f          // The smallest half is 2^-24.

// Rounds to the nearest, and a tie to even.
__device__ __forceinline__ unsigned half_magnitude(float size) {
  if (size != size) return 0x7e00;
  if (size >= 65520.0f) return 0x7c00;
  if (size < 1024 / SUBNORMAL_STEPS) return __float2int_rn(size * SUBNORMAL_STEPS);
  const unsigned bits = __float_as_uint(size) - EXPONENT_SHIFT;
  return (bits + 0xfff + (bits >> 13 & 1)) >> 13;
}

__device__ __forceinline__ unsigned float_magnitude(unsigned half) {
  if (half < 0x400) return __float_as_uint(half / SUBNORMAL_STEPS);
  return half < 0x7c00 ? (half << 13) + EXPONENT_SHIFT : half << 13 | 0x7f800000;
}

extern "C" __global__ void to_half(const float* __restrict__ x, unsigned short* __restrict__ out,
                                   unsigned count) {
  FOR_EACH(i, count) out[i] = (__float_as_uint(x[i]) >> 16 & 0x8000) | half_magnitude(fabsf(x[i]));
}

extern "C" __global__ void from_half(const unsigned short* __restrict__ x, float* __restrict__ out,
                                     unsigned count) {
  FOR_EACH(i, count)
    out[i] = __uint_as_float((x[i] & 0x8000u) << 16 | float_magnitude(x[i] & 0x7fff));
}
