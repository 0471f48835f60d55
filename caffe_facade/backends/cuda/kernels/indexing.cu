// Moves rows by their indices, and finds the indices of the greatest values.

// An index truncated towards zero, or -1 if it is out of range or NaN.
__device__ __forceinline__ int row_of(float index, unsigned rows) {
  return index > -1 && index < rows && rows > 0 ? int(index) : -1;
}

extern "C" __global__ void check_indices(const float* __restrict__ indices, unsigned count,
                                         unsigned rows, float* status, float code) {
  FOR_EACH(i, count) {
    if (row_of(indices[i], rows) < 0) report_fault(status, code, indices[i], rows);
  }
}

extern "C" __global__ void gather(const float* __restrict__ table,
                                     const float* __restrict__ indices, float* __restrict__ out,
                                     unsigned rows, unsigned width, unsigned count) {
  FOR_EACH(i, count * width) {
    const int row = row_of(indices[i / width], rows);
    out[i] = row < 0 ? 0.0f : table[row * width + i % width];
  }
}

// Each element of the table belongs to one thread, which adds its terms in their order. The rows
// are dealt out to `owners` sets of threads, a power of two.
extern "C" __global__ void scatter_add(const float* __restrict__ terms,
                                    const float* __restrict__ indices, float* __restrict__ table,
                                    unsigned rows, unsigned width, unsigned count,
                                    unsigned owners) {
  FOR_EACH(thread, owners * width) {
    const unsigned owner = thread / width, column = thread % width;
    for (unsigned i = 0; i < count; ++i) {
      const int row = row_of(indices[i], rows);
      if (row >= 0 && (row & (owners - 1)) == owner)
        table[row * width + column] += terms[i * width + column];
    }
  }
}

// Each round finds the greatest (value, place) below that of the round before.
extern "C" __global__ void top_k(const float* __restrict__ x, float* __restrict__ out,
                                 float* __restrict__ argmax, unsigned outer, unsigned length,
                                 unsigned inner, unsigned k) {
  const float infinity = __int_as_float(0x7f800000);
  FOR_EACH(position, outer * inner) {
    const float* values = x + position / inner * length * inner + position % inner;
    float limit = infinity;
    unsigned limit_place = length;
    for (unsigned rank = 0; rank < k; ++rank) {
      float best = -infinity;
      unsigned place = 0;
      for (unsigned i = 0; i < length; ++i) {
        const float value = fminf(values[i * inner], infinity);  // NaN becomes infinity.
        if (value >= best && (value < limit || (value == limit && i < limit_place))) {
          best = value;
          place = i;
        }
      }
      const unsigned slot = (position / inner * k + rank) * inner + position % inner;
      out[slot] = values[place * inner];
      argmax[slot] = place;
      limit = best;
      limit_place = place;
    }
  }
}
