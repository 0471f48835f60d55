// Moves data between images and the matrices that cuBLAS multiplies. RANK is the number of
// spatial axes. A column is one output position of one image; a matrix holds `count` of them,
// from number `first` on, and has a row for each (channel, tap) or each output channel.

struct Geometry {
  int channels, taps, in_plane, out_plane;
  int in_size[RANK], out_size[RANK], kernel[RANK], stride[RANK], dilation[RANK], pad[RANK];
};

// Steps through a kernel's taps in C order, which spares a division for each axis of each.
__device__ __forceinline__ void next_tap(const Geometry& g, int (&tap)[RANK]) {
  bool carry = true;
#pragma unroll
  for (int axis = RANK - 1; axis >= 0; --axis) {
    tap[axis] += carry;
    carry = tap[axis] == g.kernel[axis];
    if (carry) tap[axis] = 0;
  }
}

extern "C" __global__ void unfold(const Geometry g, const float* __restrict__ x, unsigned first,
                                  unsigned count, float* __restrict__ windows) {
  FOR_EACH(i, g.channels * count) {
    const unsigned channel = i / count, column = i % count;
    const unsigned image = (first + column) / g.out_plane;
    unsigned position = (first + column) % g.out_plane;
    int corner[RANK], tap[RANK];
#pragma unroll
    for (int axis = RANK - 1; axis >= 0; --axis) {
      corner[axis] = int(position % g.out_size[axis]) * g.stride[axis] - g.pad[axis];
      position /= g.out_size[axis];
      tap[axis] = 0;
    }
    const float* plane = x + (image * g.channels + channel) * g.in_plane;
    float* target = windows + (long long)channel * g.taps * count + column;
    for (int number = 0; number < g.taps; ++number, target += count) {
      bool inside = true;
      unsigned offset = 0;
#pragma unroll
      for (int axis = 0; axis < RANK; ++axis) {
        const int at = corner[axis] + tap[axis] * g.dilation[axis];
        inside &= at >= 0 && at < g.in_size[axis];
        offset = offset * g.in_size[axis] + at;
      }
      *target = inside ? plane[offset] : 0.0f;
      next_tap(g, tap);
    }
  }
}

// The gradient of unfold. Each input gathers its own terms, so no atomics are needed.
extern "C" __global__ void fold(const Geometry g, const float* __restrict__ windows,
                                unsigned first, unsigned count, unsigned inputs,
                                float* __restrict__ dx) {
  const unsigned skipped = first / g.out_plane * g.channels * g.in_plane;
  FOR_EACH(i, inputs) {
    const unsigned index = skipped + i, plane = index / g.in_plane;
    const unsigned channel = plane % g.channels, image_start = plane / g.channels * g.out_plane;
    unsigned position = index % g.in_plane;
    int padded[RANK], tap[RANK];
#pragma unroll
    for (int axis = RANK - 1; axis >= 0; --axis) {
      padded[axis] = int(position % g.in_size[axis]) + g.pad[axis];
      position /= g.in_size[axis];
      tap[axis] = 0;
    }
    // An image whose columns began in an earlier matrix already holds part of its sum.
    float sum = image_start < first ? dx[index] : 0.0f;
    const float* row = windows + (long long)channel * g.taps * count;
    for (int number = 0; number < g.taps; ++number, row += count) {
      bool covered = true;
      unsigned output = 0;
#pragma unroll
      for (int axis = 0; axis < RANK; ++axis) {
        const int corner = padded[axis] - tap[axis] * g.dilation[axis];
        const int at = g.stride[axis] == 1 ? corner : corner / g.stride[axis];
        covered &= corner >= 0 && at * g.stride[axis] == corner && at < g.out_size[axis];
        output = output * g.out_size[axis] + at;
      }
      const unsigned column = image_start + output - first;  // Wraps if before the matrix.
      if (covered && column < count) sum += row[column];
      next_tap(g, tap);
    }
    dx[index] = sum;
  }
}

// Where element i of a (channels, count) matrix lies in an (images, channels, plane) array.
__device__ __forceinline__ unsigned place_in_images(unsigned i, unsigned channels, unsigned plane,
                                                    unsigned first, unsigned count) {
  const unsigned column = first + i % count;
  return (column / plane * channels + i / count) * plane + column % plane;
}

extern "C" __global__ void scatter_outputs(unsigned channels, unsigned plane, unsigned first,
                                           unsigned count, const float* __restrict__ matrix,
                                           float* __restrict__ y, const float* __restrict__ bias) {
  FOR_EACH(i, channels * count) {
    y[place_in_images(i, channels, plane, first, count)] =
        bias ? matrix[i] + bias[i / count] : matrix[i];
  }
}

extern "C" __global__ void gather_outputs(unsigned channels, unsigned plane, unsigned first,
                                          unsigned count, float* __restrict__ matrix,
                                          const float* __restrict__ dy) {
  FOR_EACH(i, channels * count) {
    matrix[i] = dy[place_in_images(i, channels, plane, first, count)];
  }
}
