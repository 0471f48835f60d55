// A thread makes LANES channels of type T at one pixel, from the packs on either side of its own.
// RADIUS is a macro, so those stay in registers.

// A thread's channels, and at least REACH more on each side. Those that do not exist are zeros.
template <int REACH>
struct Neighbours {
  static constexpr int SIDE = (REACH + LANES - 1) / LANES;
  float values[(2 * SIDE + 1) * LANES];

  __device__ __forceinline__ Neighbours(const T* x, unsigned i, unsigned pack, unsigned packs) {
    FOR_LANES(n, 2 * SIDE + 1) {
      Pack<T, LANES> loaded = {};
      if (pack + n - SIDE < packs) loaded.load(x + (i + n - SIDE) * LANES);  // Below 0 has wrapped.
      FOR_LANES(k, LANES) values[n * LANES + k] = loaded.at[k];
    }
  }

  __device__ __forceinline__ float operator[](int k) const { return values[SIDE * LANES + k]; }

  __device__ __forceinline__ float squares_around(int k) const {
    float sum = 0;
    FOR_LANES(n, 2 * RADIUS + 1) sum += (*this)[k + n - RADIUS] * (*this)[k + n - RADIUS];
    return sum;
  }
};

// scale ** -beta
__device__ __forceinline__ float damping(float scale, float beta) {
  if (beta != 0.75f) return powf(scale, -beta);
  const float root = rsqrtf(scale);
  return root * sqrtf(root);
}

extern "C" __global__ void lrn(const Divisor packs, unsigned count, float offset, float weight,
                               float beta, const T* __restrict__ x, T* __restrict__ y) {
  FOR_EACH(i, count) {
    unsigned pixel = i;
    const Neighbours<RADIUS> xs(x, i, packs.split(pixel), packs.value);
    Pack<T, LANES> out;
    FOR_LANES(k, LANES) out.at[k] = xs[k] * damping(offset + weight * xs.squares_around(k), beta);
    out.store(y + i * LANES);
  }
}

extern "C" __global__ void lrn_grad(const Divisor packs, unsigned count, float offset, float weight,
                                    float beta, const T* __restrict__ x, const T* __restrict__ y,
                                    const T* __restrict__ dy, T* __restrict__ dx) {
  FOR_EACH(i, count) {
    unsigned pixel = i;
    const unsigned pack = packs.split(pixel);
    const Neighbours<2 * RADIUS> xs(x, i, pack, packs.value);
    const Neighbours<RADIUS> ys(y, i, pack, packs.value), dys(dy, i, pack, packs.value);
    float scales[LANES + 2 * RADIUS], ratios[LANES + 2 * RADIUS];
    FOR_LANES(n, LANES + 2 * RADIUS) {
      const int k = n - RADIUS;
      const bool exists = pack * LANES + k < packs.value * LANES;
      scales[n] = offset + weight * xs.squares_around(k);
      ratios[n] = exists ? __fdividef(dys[k] * ys[k], scales[n]) : 0.0f;
    }
    Pack<T, LANES> out;
    FOR_LANES(k, LANES) {
      float sum = 0;
      FOR_LANES(n, 2 * RADIUS + 1) sum += ratios[k + n];
      out.at[k] = dys[k] * damping(scales[k + RADIUS], beta) - 2 * weight * beta * xs[k] * sum;
    }
    out.store(dx + i * LANES);
  }
}
