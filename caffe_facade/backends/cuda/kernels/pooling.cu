// Forward, a thread makes one output. Backward, it gathers one input's terms, with no atomics.

struct Pooling {
  int planes, height, width, out_height, out_width;
  int kernel_height, kernel_width, stride_height, stride_width, pad_height, pad_width;
};

struct Range {
  int start, end;
};

struct Window : Range {
  int span;  // The length counting the padding, but not what overhangs the padding.
};

struct Point {
  unsigned plane;
  int row, column;
};

__device__ __forceinline__ Point locate(unsigned index, unsigned height, unsigned width) {
  return {index / width / height, int(index / width % height), int(index % width)};
}

__device__ __forceinline__ Window window(int index, int size, int kernel, int stride, int pad) {
  const int start = index * stride - pad, end = min(start + kernel, size + pad);
  return {{max(start, 0), min(end, size)}, end - start};
}

__device__ __forceinline__ Window rows_of(const Pooling& p, int row) {
  return window(row, p.height, p.kernel_height, p.stride_height, p.pad_height);
}

__device__ __forceinline__ Window columns_of(const Pooling& p, int column) {
  return window(column, p.width, p.kernel_width, p.stride_width, p.pad_width);
}

// Calls visit(pixel) for each input of an output's window, row by row.
template <typename Visit>
__device__ __forceinline__ void over_window(const Pooling& p, Point out, Visit visit) {
  const Window rows = rows_of(p, out.row), columns = columns_of(p, out.column);
  for (int row = rows.start; row < rows.end; ++row)
    for (int column = columns.start; column < columns.end; ++column) visit(row * p.width + column);
}

// The outputs along one axis whose windows hold an input.
__device__ __forceinline__ Range covering(int input, int outputs, int kernel, int stride, int pad) {
  const int padded = input + pad;
  return {padded < kernel ? 0 : (padded - kernel) / stride + 1, min(padded / stride + 1, outputs)};
}

// Sums term(row, column, index) over the outputs whose windows hold an input.
template <typename Term>
__device__ __forceinline__ float sum_over_covering(const Pooling& p, Point in, Term term) {
  const Range rows = covering(in.row, p.out_height, p.kernel_height, p.stride_height, p.pad_height);
  const Range columns = covering(in.column, p.out_width, p.kernel_width, p.stride_width, p.pad_width);
  float sum = 0;
  for (int row = rows.start; row < rows.end; ++row)
    for (int column = columns.start; column < columns.end; ++column)
      sum += term(row, column, (in.plane * p.out_height + row) * p.out_width + column);
  return sum;
}

extern "C" __global__ void max_pool(const Pooling p, const float* __restrict__ x,
                                    float* __restrict__ y, int* __restrict__ argmax) {
  FOR_EACH(i, p.planes * p.out_height * p.out_width) {
    const Point out = locate(i, p.out_height, p.out_width);
    const float* image = x + out.plane * p.height * p.width;
    float best = LOWEST_FLOAT;
    int place = -1;
    over_window(p, out, [&](int pixel) {
      if (image[pixel] > best) {
        best = image[pixel];
        place = pixel;
      }
    });
    y[i] = best;
    if (argmax) argmax[i] = place;
  }
}

extern "C" __global__ void max_pool_grad(const Pooling p, const float* __restrict__ dy,
                                         const int* __restrict__ argmax, float* __restrict__ dx) {
  FOR_EACH(i, p.planes * p.height * p.width) {
    const Point in = locate(i, p.height, p.width);
    const int pixel = in.row * p.width + in.column;
    dx[i] = sum_over_covering(p, in, [&](int, int, unsigned output) {
      return argmax[output] == pixel ? dy[output] : 0.0f;
    });
  }
}

extern "C" __global__ void average_pool(const Pooling p, const float* __restrict__ x,
                                        float* __restrict__ y) {
  FOR_EACH(i, p.planes * p.out_height * p.out_width) {
    const Point out = locate(i, p.out_height, p.out_width);
    const float* image = x + out.plane * p.height * p.width;
    float sum = 0;
    over_window(p, out, [&](int pixel) { sum += image[pixel]; });
    y[i] = sum / (rows_of(p, out.row).span * columns_of(p, out.column).span);
  }
}

extern "C" __global__ void average_pool_grad(const Pooling p, const float* __restrict__ dy,
                                             float* __restrict__ dx) {
  FOR_EACH(i, p.planes * p.height * p.width) {
    const Point in = locate(i, p.height, p.width);
    dx[i] = sum_over_covering(p, in, [&](int row, int column, unsigned output) {
      return dy[output] / (rows_of(p, row).span * columns_of(p, column).span);
    });
  }
}

extern "C" __global__ void sample_pool(const Pooling p, const float* __restrict__ x,
                                       const float* __restrict__ chances, float* __restrict__ y,
                                       int* __restrict__ argmax) {
  FOR_EACH(i, p.planes * p.out_height * p.out_width) {
    const Point out = locate(i, p.out_height, p.out_width);
    const float* image = x + out.plane * p.height * p.width;
    float total = 0, running = 0;
    int place = -1;
    over_window(p, out, [&](int pixel) { total += image[pixel]; });
    over_window(p, out, [&](int pixel) {
      running += image[pixel];
      if (place < 0 && running >= chances[i] * total) place = pixel;
    });
    y[i] = place < 0 ? 0.0f : image[place];
    argmax[i] = place;
  }
}
