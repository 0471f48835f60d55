// Softmax and label look-up, over arrays shaped (outer, classes, inner).

__device__ __forceinline__ float warp_max(float value) {
  for (int distance = WARP / 2; distance > 0; distance /= 2)
    value = fmaxf(value, __shfl_xor_sync(0xffffffffu, value, distance));
  return value;
}

// LANES threads share a position. Each writes only elements that it alone reads, so y may be x.
template <int LANES>
__device__ __forceinline__ void softmax(const float* x, float* y, unsigned outer, unsigned classes,
                                        unsigned inner) {
  const unsigned lane = threadIdx.x % LANES;
  FOR_EACH_GROUP(position, outer * inner, LANES) {
    const unsigned start = position / inner * classes * inner + position % inner;
    float peak = LOWEST_FLOAT, total = 0;
    for (unsigned c = lane; c < classes; c += LANES) peak = fmaxf(peak, x[start + c * inner]);
    if (LANES > 1) peak = warp_max(peak);
    for (unsigned c = lane; c < classes; c += LANES) total += expf(x[start + c * inner] - peak);
    if (LANES > 1) total = warp_sum(total);
    for (unsigned c = lane; c < classes; c += LANES)
      y[start + c * inner] = expf(x[start + c * inner] - peak) / total;
  }
}

extern "C" __global__ void softmax_by_warp(const float* x, float* y, unsigned outer,
                                           unsigned classes, unsigned inner) {
  softmax<WARP>(x, y, outer, classes, inner);
}

extern "C" __global__ void softmax_by_thread(const float* x, float* y, unsigned outer,
                                             unsigned classes, unsigned inner) {
  softmax<1>(x, y, outer, classes, inner);
}

extern "C" __global__ void gather_labels(const float* x, const float* labels, float* out,
                                float* picked_classes, unsigned outer, unsigned classes,
                                unsigned inner, int ignores, int ignored, float* status,
                                float code) {
  FOR_EACH(position, outer * inner) {
    const float label = labels[position];
    out[position] = 0;
    picked_classes[position] = -1;
    // Caffe truncates a label towards zero. NaN fails every comparison.
    if (ignores && fabsf(label) < 2147483648.0f && int(label) == ignored) continue;
    if (label > -1 && label < classes && classes > 0) {
      out[position] = x[(position / inner * classes + int(label)) * inner + position % inner];
      picked_classes[position] = int(label);
    } else {
      report_fault(status, code, label, classes);
    }
  }
}
