// Moves data between images and the matrices that cuBLAS multiplies, and convolves depthwise. RANK
// is the number of spatial axes. A column is one output position of one image; a matrix holds
// `count` of them, from number `first` on, and has a row for each (channel, tap) or each output
// channel.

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

__device__ __forceinline__ void unravel(unsigned flat, const int (&sizes)[RANK], int (&at)[RANK]) {
#pragma unroll
  for (int axis = RANK - 1; axis > 0; --axis) {
    at[axis] = flat % sizes[axis];
    flat /= sizes[axis];
  }
  at[0] = flat;
}

// Finds the place in its plane of the input under an output's tap. False if that is padding.
__device__ __forceinline__ bool find_input(const Geometry& g, const int (&output)[RANK],
                                           const int (&tap)[RANK], unsigned& place) {
  bool inside = true;
  place = 0;
#pragma unroll
  for (int axis = 0; axis < RANK; ++axis) {
    const int at = output[axis] * g.stride[axis] - g.pad[axis] + tap[axis] * g.dilation[axis];
    inside &= at >= 0 && at < g.in_size[axis];
    place = place * g.in_size[axis] + at;
  }
  return inside;
}

// The reverse: the output that has this tap on this input. False if there is none.
__device__ __forceinline__ bool find_output(const Geometry& g, const int (&input)[RANK],
                                            const int (&tap)[RANK], unsigned& place) {
  bool covered = true;
  place = 0;
#pragma unroll
  for (int axis = 0; axis < RANK; ++axis) {
    const int corner = input[axis] + g.pad[axis] - tap[axis] * g.dilation[axis];
    const int at = g.stride[axis] == 1 ? corner : corner / g.stride[axis];
    covered &= corner >= 0 && at * g.stride[axis] == corner && at < g.out_size[axis];
    place = place * g.out_size[axis] + at;
  }
  return covered;
}

#define EPILOGUE \
  const float *__restrict__ gain, const float *__restrict__ bias, int rectify, float slope

__device__ __forceinline__ float finished(float y, unsigned channel, EPILOGUE) {
  if (gain) y *= gain[channel];
  if (bias) y += bias[channel];
  return rectify && y < 0 ? 0.0f + slope * y : y;  // The sum turns -0 into 0, as the layer's does.
}

extern "C" __global__ void unfold(const Geometry g, const float* __restrict__ x, unsigned first,
                                  unsigned count, float* __restrict__ windows) {
  FOR_EACH(i, g.channels * count) {
    const unsigned channel = i / count, column = i % count;
    const unsigned image = (first + column) / g.out_plane;
    int output[RANK], tap[RANK] = {};
    unravel((first + column) % g.out_plane, g.out_size, output);
    const float* plane = x + (image * g.channels + channel) * g.in_plane;
    float* target = windows + (long long)channel * g.taps * count + column;
    for (int number = 0; number < g.taps; ++number, target += count, next_tap(g, tap)) {
      unsigned place;
      *target = find_input(g, output, tap, place) ? plane[place] : 0.0f;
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
    int input[RANK], tap[RANK] = {};
    unravel(index % g.in_plane, g.in_size, input);
    // An image whose columns began in an earlier matrix already holds part of its sum.
    float sum = image_start < first ? dx[index] : 0.0f;
    const float* row = windows + (long long)channel * g.taps * count;
    for (int number = 0; number < g.taps; ++number, row += count, next_tap(g, tap)) {
      unsigned place;
      const bool covered = find_output(g, input, tap, place);
      const unsigned column = image_start + place - first;  // Wraps if before the matrix.
      if (covered && column < count) sum += row[column];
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
                                           float* __restrict__ y, EPILOGUE) {
  FOR_EACH(i, channels * count) {
    y[place_in_images(i, channels, plane, first, count)] =
        finished(matrix[i], i / count, gain, bias, rectify, slope);
  }
}

extern "C" __global__ void gather_outputs(unsigned channels, unsigned plane, unsigned first,
                                          unsigned count, float* __restrict__ matrix,
                                          const float* __restrict__ dy) {
  FOR_EACH(i, channels * count) {
    matrix[i] = dy[place_in_images(i, channels, plane, first, count)];
  }
}

extern "C" __global__ void apply_epilogue(unsigned channels, unsigned plane, unsigned count,
                                          float* y, EPILOGUE) {
  FOR_EACH(i, count) y[i] = finished(y[i], i / plane % channels, gain, bias, rectify, slope);
}

// Each input channel has `copies` filters, and so as many output channels, of its own.
extern "C" __global__ void depthwise(const Geometry g, unsigned copies, unsigned count,
                                     const float* __restrict__ x, const float* __restrict__ weights,
                                     float* __restrict__ y, EPILOGUE) {
  FOR_EACH(i, count) {
    const unsigned plane = i / g.out_plane, channel = plane % (g.channels * copies);
    const float *inputs = x + plane / copies * g.in_plane, *filter = weights + channel * g.taps;
    int output[RANK], tap[RANK] = {};
    unravel(i % g.out_plane, g.out_size, output);
    float sum = 0;
    for (int number = 0; number < g.taps; ++number, next_tap(g, tap)) {
      unsigned place;
      if (find_input(g, output, tap, place)) sum += filter[number] * inputs[place];
    }
    y[i] = finished(sum, channel, gain, bias, rectify, slope);
  }
}

extern "C" __global__ void depthwise_input_grad(const Geometry g, unsigned copies, unsigned count,
                                                float* __restrict__ dx,
                                                const float* __restrict__ weights,
                                                const float* __restrict__ dy) {
  FOR_EACH(i, count) {
    const unsigned plane = i / g.in_plane;
    const float* filters = weights + plane % g.channels * copies * g.taps;
    const float* outputs = dy + plane * copies * g.out_plane;
    int input[RANK], tap[RANK] = {};
    unravel(i % g.in_plane, g.in_size, input);
    float sum = 0;
    for (int number = 0; number < g.taps; ++number, next_tap(g, tap)) {
      unsigned place;
      if (!find_output(g, input, tap, place)) continue;
      for (unsigned copy = 0; copy < copies; ++copy)
        sum += filters[copy * g.taps + number] * outputs[copy * g.out_plane + place];
    }
    dx[i] = sum;
  }
}

// A warp sums one of `splits` parts of one weight's gradient.
extern "C" __global__ void depthwise_weight_grad(const Geometry g, unsigned copies,
                                                 unsigned columns, const float* __restrict__ x,
                                                 const float* __restrict__ dy, unsigned weights,
                                                 unsigned splits, float* parts, float* out,
                                                 int accumulate) {
  const unsigned lane = threadIdx.x % WARP;
  FOR_EACH_GROUP(unit, weights * splits, WARP) {
    const unsigned weight = unit % weights, channel = weight / g.taps;
    int output[RANK], tap[RANK];
    unravel(weight % g.taps, g.kernel, tap);
    float sum = 0;
    const unsigned first = unit / weights * WARP + lane;
    for (unsigned column = first; column < columns; column += splits * WARP) {
      const unsigned plane = column / g.out_plane * g.channels * copies + channel;
      const unsigned position = column % g.out_plane;
      unsigned place;
      unravel(position, g.out_size, output);
      if (find_input(g, output, tap, place))
        sum += dy[plane * g.out_plane + position] * x[plane / copies * g.in_plane + place];
    }
    sum = warp_sum(sum);
    if (lane == 0) store_sum(sum, out + weight, accumulate, parts, unit);
  }
}

extern "C" __global__ void add_parts(unsigned weights, unsigned splits,
                                     const float* __restrict__ parts, float* __restrict__ out,
                                     int accumulate) {
  FOR_EACH(weight, weights) {
    float sum = 0;
    for (unsigned split = 0; split < splits; ++split) sum += parts[split * weights + weight];
    out[weight] = accumulate ? out[weight] + sum : sum;
  }
}
