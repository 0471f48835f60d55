// Pools over the bins of regions of interest. Ops.roi_bins describes the table of bins.
// Each pixel gathers its own gradient, in the order of the boxes, so nothing is added atomically.

struct Regions {
  int images, channels, height, width, rois, rows, columns;
};

struct Span {
  int start, stop;
  __device__ bool holds(int place) const { return start <= place && place < stop; }
  __device__ int length() const { return stop - start; }
};

// One box's row of the table.
struct Bins {
  const float *own, *across;
  __device__ Bins(const Regions& g, const float* table, unsigned roi)
      : own(table + roi * (1 + 2 * (g.rows + g.columns))), across(own + 1 + 2 * g.rows) {}
  __device__ unsigned image() const { return unsigned(own[0]); }
  __device__ Span row(int i) const { return {int(own[1 + 2 * i]), int(own[2 + 2 * i])}; }
  __device__ Span column(int i) const { return {int(across[2 * i]), int(across[2 * i + 1])}; }
};

// Each rounding is spelled out, since a last bit can move an edge by a pixel.
__device__ void cut_axis(float low, float high, float scale, int rounds_first, int parts, int size,
                         float* out) {
  const float start = rounds_first ? __fmul_rn(roundf(low), scale) : 0.0f;
  const float shift = rounds_first ? 0.0f : roundf(low * scale);
  const float length = rounds_first ? fmaxf(__fmul_rn(roundf(high) + 1, scale) - start, 0.1f)
                                    : fmaxf(roundf(high * scale) - shift + 1, 1.0f);
  for (int i = 0; i < 2 * parts; ++i) {
    const float edge = fmaf(float((i + 1) / 2), length / parts, start);
    const float whole = (i % 2 ? ceilf(edge) : floorf(edge)) + shift;
    out[i] = whole > 0 && edge - edge == 0 ? fminf(whole, size) : 0.0f;
  }
}

extern "C" __global__ void cut(Regions g, const float* __restrict__ rois, float* __restrict__ bins,
                               float scale, int rounds_first, float* status, float code) {
  const int length = 1 + 2 * (g.rows + g.columns);
  FOR_EACH(roi, g.rois) {
    const float* box = rois + 5 * roi;
    float* own = bins + roi * length;
    for (int i = 0; i < length; ++i) own[i] = 0;
    const float corners = box[1] + box[2] + box[3] + box[4];
    if (!(box[0] > -1 && box[0] < g.images)) {
      report_fault(status, code, box[0], g.images);
    } else if (corners - corners == 0) {  // They are finite.
      own[0] = int(box[0]);
      cut_axis(box[2], box[4], scale, rounds_first, g.rows, g.height, own + 1);
      cut_axis(box[1], box[3], scale, rounds_first, g.columns, g.width, own + 1 + 2 * g.rows);
    }
  }
}

extern "C" __global__ void maxima(Regions g, const float* __restrict__ x,
                                  const float* __restrict__ table, float* __restrict__ out,
                                  float* __restrict__ argmax) {
  const unsigned cells = g.rows * g.columns;
  FOR_EACH(i, g.rois * g.channels * cells) {
    const Bins bins(g, table, i / cells / g.channels);
    const Span down = bins.row(i % cells / g.columns), across = bins.column(i % g.columns);
    const float* plane = x + (bins.image() * g.channels + i / cells % g.channels) * g.height * g.width;
    float best = down.length() > 0 && across.length() > 0 ? LOWEST_FLOAT : 0.0f;
    int place = -1;
    for (int line = down.start; line < down.stop; ++line)
      for (int pixel = line * g.width + across.start; pixel < line * g.width + across.stop; ++pixel)
        if (plane[pixel] > best) {
          best = plane[pixel];
          place = pixel;
        }
    out[i] = best;
    if (argmax) argmax[i] = place;
  }
}

extern "C" __global__ void maxima_grad(Regions g, const float* __restrict__ dy,
                                       const float* __restrict__ table,
                                       const float* __restrict__ argmax, float* __restrict__ dx) {
  const unsigned pixels = g.height * g.width;
  FOR_EACH(i, g.images * g.channels * pixels) {
    const unsigned pixel = i % pixels, channel = i / pixels % g.channels;
    const int line = pixel / g.width, offset = pixel % g.width;
    float total = 0;
    for (int roi = 0; roi < g.rois; ++roi) {
      const Bins bins(g, table, roi);
      const Span down{bins.row(0).start, bins.row(g.rows - 1).stop};
      const Span across{bins.column(0).start, bins.column(g.columns - 1).stop};
      if (bins.image() != i / pixels / g.channels || !down.holds(line) || !across.holds(offset))
        continue;
      for (int row = 0; row < g.rows; ++row) {
        if (!bins.row(row).holds(line)) continue;
        const unsigned first = ((roi * g.channels + channel) * g.rows + row) * g.columns;
        for (unsigned cell = first; cell < first + g.columns; ++cell)
          if (argmax[cell] == pixel) total += dy[cell];
      }
    }
    dx[i] = total;
  }
}

extern "C" __global__ void means(Regions g, const float* __restrict__ x,
                                 const float* __restrict__ table, float* __restrict__ out) {
  FOR_EACH(i, g.rois * g.channels) {
    const Bins bins(g, table, i / g.channels);
    const Span down = bins.row(i / g.columns % g.rows), across = bins.column(i % g.columns);
    const float* plane = x + (bins.image() * g.channels + i % g.channels) * g.height * g.width;
    float total = 0;
    for (int line = down.start; line < down.stop; ++line)
      for (int offset = across.start; offset < across.stop; ++offset)
        total += plane[line * g.width + offset];
    out[i] = total / max(1, down.length() * across.length());
  }
}

extern "C" __global__ void means_grad(Regions g, const float* __restrict__ dy,
                                      const float* __restrict__ table, float* __restrict__ dx) {
  const unsigned pixels = g.height * g.width;
  FOR_EACH(i, g.images * g.channels * pixels) {
    const unsigned pixel = i % pixels, channel = i / pixels % g.channels;
    float total = 0;
    for (int roi = 0; roi < g.rois; ++roi) {
      const Bins bins(g, table, roi);
      const Span down = bins.row(channel / g.columns % g.rows);
      const Span across = bins.column(channel % g.columns);
      if (bins.image() == i / pixels / g.channels && down.holds(pixel / g.width) &&
          across.holds(pixel % g.width))
        total += dy[roi * g.channels + channel] / (down.length() * across.length());
    }
    dx[i] = total;
  }
}
