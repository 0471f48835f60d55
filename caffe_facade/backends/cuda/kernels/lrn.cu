// Normalisation across channels, over arrays shaped (images, channels, pixels). A thread makes one
// element, and the cache serves the overlap between neighbouring windows.

// Sums term(index) over the channels within `radius` of element i.
template <typename Term>
__device__ __forceinline__ float sum_over_window(unsigned i, unsigned radius, unsigned channels,
                                                 unsigned pixels, Term term) {
  const unsigned channel = i / pixels % channels;
  const unsigned before = min(radius, channel), after = min(radius, channels - 1 - channel);
  float sum = 0;
  for (unsigned step = 0; step <= before + after; ++step) sum += term(i + (step - before) * pixels);
  return sum;
}

__device__ __forceinline__ float sum_of_squares(const float* x, unsigned i, unsigned radius,
                                                unsigned channels, unsigned pixels) {
  return sum_over_window(i, radius, channels, pixels, [&](unsigned j) { return x[j] * x[j]; });
}

__device__ __forceinline__ float damp(float value, float scale, float beta) {
  if (beta != 0.75f) return value * powf(scale, -beta);
  const float root = sqrtf(scale);
  return value / (root * sqrtf(root));
}

extern "C" __global__ void lrn(unsigned radius, float k, float weight, float beta, unsigned count,
                               unsigned channels, unsigned pixels, const float* __restrict__ x,
                               float* __restrict__ y) {
  FOR_EACH(i, count) {
    y[i] = damp(x[i], k + weight * sum_of_squares(x, i, radius, channels, pixels), beta);
  }
}

// The gradient through the numerator, and the terms that the denominators' gradient sums.
extern "C" __global__ void begin_lrn_grad(unsigned radius, float k, float weight, float beta,
                                          unsigned count, unsigned channels, unsigned pixels,
                                          const float* __restrict__ x, float* __restrict__ dx,
                                          float* __restrict__ ratios, const float* __restrict__ y,
                                          const float* __restrict__ dy) {
  FOR_EACH(i, count) {
    const float scale = k + weight * sum_of_squares(x, i, radius, channels, pixels);
    ratios[i] = dy[i] * y[i] / scale;
    dx[i] = damp(dy[i], scale, beta);
  }
}

extern "C" __global__ void finish_lrn_grad(unsigned radius, float factor, unsigned count,
                                           unsigned channels, unsigned pixels,
                                           const float* __restrict__ x, float* __restrict__ dx,
                                           const float* __restrict__ ratios) {
  FOR_EACH(i, count) {
    dx[i] -= factor * x[i] *
             sum_over_window(i, radius, channels, pixels, [&](unsigned j) { return ratios[j]; });
  }
}
