// Changes the size of images: by weighted taps, or by a pooling's mask.

extern "C" __global__ void resample(const float* __restrict__ x, float* __restrict__ out,
                                    const long long* __restrict__ starts,
                                    const long long* __restrict__ sources,
                                    const long long* __restrict__ weights, unsigned count,
                                    unsigned in_size, unsigned out_size, unsigned inner) {
  FOR_EACH(i, count) {
    const unsigned place = i / inner % out_size;
    const float* line = x + i / inner / out_size * in_size * inner + i % inner;
    float total = 0;
    for (long long tap = starts[place]; tap < starts[place + 1]; ++tap)
      total += __int_as_float(int(weights[tap])) * line[unsigned(sources[tap]) * inner];
    out[i] = total;
  }
}

__device__ __forceinline__ bool is_place(float place, unsigned size) {
  return place > -1 && place < size;
}

// Unpooling takes three steps, so that the last value wins a place whichever thread comes first.
// Until the third, the output holds the index of each place's value.
extern "C" __global__ void clear_claims(int* claims, unsigned count) {
  FOR_EACH(i, count) claims[i] = -1;
}

extern "C" __global__ void claim_places(const float* __restrict__ mask, int* claims,
                                        unsigned planes, unsigned count, unsigned size) {
  FOR_EACH(i, planes * count) {
    if (is_place(mask[i], size)) atomicMax(claims + i / count * size + int(mask[i]), int(i));
  }
}

extern "C" __global__ void fill_places(const float* __restrict__ x, int* claims, unsigned count) {
  FOR_EACH(i, count) claims[i] = claims[i] < 0 ? 0 : __float_as_int(x[claims[i]]);
}

extern "C" __global__ void unpool_grad(const float* __restrict__ dy, const float* __restrict__ mask,
                                       float* __restrict__ dx, unsigned planes, unsigned count,
                                       unsigned size) {
  FOR_EACH(i, planes * count)
    dx[i] = is_place(mask[i], size) ? dy[i / count * size + int(mask[i])] : 0.0f;
}
