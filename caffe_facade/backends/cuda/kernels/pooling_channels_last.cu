// A thread takes LANES channels of type T at one pixel. The window's size, stride and padding are
// macros, so its loops unroll and their loads overlap. Sums are in the order of pooling.cu's.

struct Sizes {
  Divisor packs, height, width, out_height, out_width;
};

struct Place {
  unsigned image, channel, channels;
  int row, column;

  __device__ __forceinline__ Place(unsigned i, Divisor packs, Divisor height, Divisor width) {
    channel = packs.split(i) * LANES, channels = packs.value * LANES;
    column = width.split(i), row = height.split(i), image = i;
  }

  // Of the same image and channels, at a pixel of another size of image.
  __device__ __forceinline__ unsigned index(int y, int x, Divisor height, Divisor width) const {
    return ((image * height.value + y) * width.value + x) * channels + channel;
  }
};

// It counts the padding, but not what overhangs the padding.
__device__ __forceinline__ float area(const Sizes& s, int row, int column) {
  return min(KERNEL_HEIGHT, int(s.height.value) + 2 * PAD_HEIGHT - row * STRIDE_HEIGHT) *
         min(KERNEL_WIDTH, int(s.width.value) + 2 * PAD_WIDTH - column * STRIDE_WIDTH);
}

// Calls visit(values, pixel) for each input of an output's window, row by row.
template <typename Visit>
__device__ __forceinline__ void over_window(const Sizes& s, Place out, const T* x, Visit visit) {
#pragma unroll 3
  for (int down = 0; down < KERNEL_HEIGHT; ++down) {
#pragma unroll 3
    for (int across = 0; across < KERNEL_WIDTH; ++across) {
      const unsigned row = out.row * STRIDE_HEIGHT - PAD_HEIGHT + down;
      const unsigned column = out.column * STRIDE_WIDTH - PAD_WIDTH + across;
      if (row >= s.height.value || column >= s.width.value) continue;  // Or below 0, and wrapped.
      Pack<T, LANES> values;
      values.load(x + out.index(row, column, s.height, s.width));
      visit(values, int(row * s.width.value + column));
    }
  }
}

// Calls visit(index, row, column) for each output whose window holds an input, row by row.
template <typename Visit>
__device__ __forceinline__ void over_covering(const Sizes& s, Place in, Visit visit) {
  const unsigned y = in.row + PAD_HEIGHT, x = in.column + PAD_WIDTH;
#pragma unroll 3
  for (int up = (KERNEL_HEIGHT - 1) / STRIDE_HEIGHT; up >= 0; --up) {
#pragma unroll 3
    for (int back = (KERNEL_WIDTH - 1) / STRIDE_WIDTH; back >= 0; --back) {
      const unsigned row = y / STRIDE_HEIGHT - up, column = x / STRIDE_WIDTH - back;
      if (row < s.out_height.value && y - row * STRIDE_HEIGHT < KERNEL_HEIGHT &&
          column < s.out_width.value && x - column * STRIDE_WIDTH < KERNEL_WIDTH)
        visit(in.index(row, column, s.out_height, s.out_width), row, column);
    }
  }
}

__device__ __forceinline__ void store(const float (&values)[LANES], T* target) {
  Pack<T, LANES> pack;
  FOR_LANES(k, LANES) pack.at[k] = values[k];
  pack.store(target);
}

extern "C" __global__ void max_pool(const Sizes s, unsigned count, const T* __restrict__ x,
                                    T* __restrict__ y, int* __restrict__ argmax) {
  FOR_EACH(i, count) {
    float best[LANES];
    Pack<int, LANES> places;
    FOR_LANES(k, LANES) best[k] = LOWEST_FLOAT, places.at[k] = -1;
    const Place out(i, s.packs, s.out_height, s.out_width);
    over_window(s, out, x, [&](const Pack<T, LANES>& values, int pixel) {
      FOR_LANES(k, LANES) if (values.at[k] > best[k]) best[k] = values.at[k], places.at[k] = pixel;
    });
    store(best, y + i * LANES);
    if (argmax) places.store(argmax + i * LANES);
  }
}

extern "C" __global__ void max_pool_grad(const Sizes s, unsigned count, const T* __restrict__ dy,
                                         const int* __restrict__ argmax, T* __restrict__ dx) {
  FOR_EACH(i, count) {
    const Place in(i, s.packs, s.height, s.width);
    const int pixel = in.row * s.width.value + in.column;
    float sums[LANES] = {};
    over_covering(s, in, [&](unsigned output, int, int) {
      Pack<T, LANES> terms;
      Pack<int, LANES> places;
      terms.load(dy + output), places.load(argmax + output);
      FOR_LANES(k, LANES) sums[k] += places.at[k] == pixel ? float(terms.at[k]) : 0.0f;
    });
    store(sums, dx + i * LANES);
  }
}

extern "C" __global__ void average_pool(const Sizes s, unsigned count, const T* __restrict__ x,
                                        T* __restrict__ y) {
  FOR_EACH(i, count) {
    const Place out(i, s.packs, s.out_height, s.out_width);
    float sums[LANES] = {};
    over_window(s, out, x, [&](const Pack<T, LANES>& values, int) {
      FOR_LANES(k, LANES) sums[k] += values.at[k];
    });
    const float share = 1 / area(s, out.row, out.column);
    FOR_LANES(k, LANES) sums[k] *= share;
    store(sums, y + i * LANES);
  }
}

extern "C" __global__ void average_pool_grad(const Sizes s, unsigned count,
                                             const T* __restrict__ dy, T* __restrict__ dx) {
  FOR_EACH(i, count) {
    float sums[LANES] = {};
    over_covering(s, Place(i, s.packs, s.height, s.width), [&](unsigned output, int row, int column) {
      Pack<T, LANES> terms;
      terms.load(dy + output);
      const float share = 1 / area(s, row, column);
      FOR_LANES(k, LANES) sums[k] += terms.at[k] * share;
    });
    store(sums, dx + i * LANES);
  }
}
