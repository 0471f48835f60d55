// Copies between float32 in Caffe's order and channels last. T is the type of the latter.

#define RUN 8  // A thread reads so many neighbours, which fill a sector of the memory.

// A batch of matrices to transpose. Its blocks begin at `first_block` of the launch.
struct Transposition {
  long long source, target, first_block, threads, columns, accumulate;
  long long rows[3], runs[3];  // Each is a Divisor.
};

__device__ __forceinline__ Divisor divisor(const long long (&words)[3]) {
  return {unsigned(words[0]), unsigned(words[1]), unsigned(words[2])};
}

// Neighbouring threads take neighbouring rows, so their writes are side by side.
template <typename From, typename To>
__device__ __forceinline__ void transpose(const Transposition* table, unsigned count,
                                          unsigned blocks) {
  for (unsigned block = blockIdx.x; block < blocks; block += gridDim.x) {
    unsigned low = 0;
    for (unsigned high = count; high - low > 1;) {
      const unsigned middle = (low + high) >> 1;
      (table[middle].first_block <= block ? low : high) = middle;
    }
    const Transposition& t = table[low];
    unsigned matrix = (block - unsigned(t.first_block)) * blockDim.x + threadIdx.x;
    if (matrix >= t.threads) continue;
    const unsigned rows = t.rows[0], columns = t.columns;
    const unsigned row = divisor(t.rows).split(matrix), first = divisor(t.runs).split(matrix) * RUN;
    const From* source = (const From*)t.source + (matrix * rows + row) * columns + first;
    To* target = (To*)t.target + (matrix * columns + first) * rows + row;
    const bool accumulate = t.accumulate;
    float run[RUN];
    FOR_LANES(k, RUN) if (first + k < columns) run[k] = source[k];
    FOR_LANES(k, RUN) if (first + k < columns)
      target[k * rows] = accumulate ? float(target[k * rows]) + run[k] : run[k];
  }
}

extern "C" __global__ void to_channels_last(const Transposition* table, unsigned count,
                                            unsigned blocks) {
  transpose<float, T>(table, count, blocks);
}

extern "C" __global__ void from_channels_last(const Transposition* table, unsigned count,
                                              unsigned blocks) {
  transpose<T, float>(table, count, blocks);
}

struct Patches {
  Divisor channels, height, width, rows, columns, packs, patch_height, patch_width;
  int pad_height, pad_width;
};

#define LANES (16 / int(sizeof(T)))

extern "C" __global__ void space_to_depth(const Patches p, unsigned count,
                                          const float* __restrict__ x, T* __restrict__ out) {
  FOR_EACH(i, count) {
    unsigned image = i;
    const unsigned first = p.packs.split(image) * LANES;
    const int left = p.columns.split(image) * p.patch_width.value - p.pad_width;
    const int top = p.rows.split(image) * p.patch_height.value - p.pad_height;
    Pack<T, LANES> pack;
    FOR_LANES(k, LANES) {
      unsigned down = first + k;
      const unsigned plane = image * p.channels.value + p.channels.split(down);
      const unsigned column = left + p.patch_width.split(down), row = top + down;
      // What lies before the image has wrapped to a large number.
      const bool inside =
          down < p.patch_height.value && row < p.height.value && column < p.width.value;
      pack.at[k] = inside ? x[(plane * p.height.value + row) * p.width.value + column] : 0.0f;
    }
    pack.store(out + i * LANES);
  }
}

extern "C" __global__ void depth_to_space(const Patches p, unsigned count, const T* __restrict__ x,
                                          float* __restrict__ out, int accumulate) {
  FOR_EACH(i, count) {
    unsigned image = i;
    unsigned column = p.width.split(image) + p.pad_width, row = p.height.split(image) + p.pad_height;
    const unsigned channel = p.channels.split(image);
    const unsigned across = p.patch_width.split(column), down = p.patch_height.split(row);
    const unsigned patch = (image * p.rows.value + row) * p.columns.value + column;
    const unsigned place = (down * p.patch_width.value + across) * p.channels.value + channel;
    const bool inside = row < p.rows.value && column < p.columns.value;
    const float value = inside ? float(x[patch * p.packs.value * LANES + place]) : 0.0f;
    out[i] = accumulate ? out[i] + value : value;
  }
}
