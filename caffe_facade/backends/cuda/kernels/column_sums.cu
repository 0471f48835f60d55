// Adds up the columns of a matrix across a launch, in an order that depends only on its shape.

#define BLOCK 256

struct Sum {
  using Running = Sum;  // The type in which one thread adds its terms.
  float total;

  __device__ __forceinline__ void add(float term, bool) { total += term; }
  __device__ __forceinline__ Sum finished(float) const { return *this; }
  __device__ __forceinline__ void merge(Sum other) { total += other.total; }
  __device__ __forceinline__ float sum() const { return total; }
};

// `spread` is the sum of the squared deviations from `mean`. Parts merge as in Chan, Golub and
// LeVeque's formula, so no digits are lost to a large mean.
struct Moments {
  using Running = struct Deviations;
  float count, mean, spread;

  __device__ __forceinline__ void merge(Moments other) {
    if (other.count == 0) return;
    const float gap = other.mean - mean, share = other.count / (count + other.count);
    spread += other.spread + (count ? gap * gap * count * share : 0.0f);
    mean += gap * share;
    count += other.count;
  }

  __device__ __forceinline__ float sum() const { return count * mean; }

  __device__ __forceinline__ float squared_distance_from(float centre) const {
    return spread + count * (mean - centre) * (mean - centre);
  }
};

// One thread's part of some moments. It is measured from its first term, and needs no division.
struct Deviations {
  float origin, sum, squares;

  __device__ __forceinline__ void add(float term, bool is_first) {
    if (is_first) origin = term;
    sum += term - origin;
    squares += (term - origin) * (term - origin);
  }

  __device__ __forceinline__ Moments finished(float count) const {
    if (count == 0) return {};
    const float spread = squares - sum * (sum / count);
    return {count, origin + sum / count, spread < 0 ? 0.0f : spread};
  }
};

// A block has a tile of 2^`tile_bits` columns, and one of `splits` shares of its rows. `shared`
// holds `lines` sets of totals for that tile. The last of a tile's blocks to get here merges them
// all, in the order of the splits. True in each thread of that block that has a column's `result`.
template <typename Totals>
__device__ __forceinline__ bool merge_tile(Totals* shared, unsigned lines, unsigned tile_bits,
                                           unsigned split, unsigned splits, Totals* parts,
                                           unsigned* arrivals, Totals& result) {
  const unsigned column = threadIdx.x & ((1u << tile_bits) - 1), line = threadIdx.x >> tile_bits;
  const auto merge_lines = [&](unsigned count) {
    __syncthreads();
    result = {};
    if (line == 0)
      for (unsigned n = 0; n < count; ++n) result.merge(shared[(n << tile_bits) + column]);
  };
  merge_lines(lines);
  if (splits == 1) return line == 0;

  if (line == 0) {
    parts[(split << tile_bits) + column] = result;
    __threadfence();
  }
  __syncthreads();
  // The count wraps to zero, ready for the next launch.
  if (!__syncthreads_or(threadIdx.x == 0 && atomicInc(arrivals, splits - 1) == splits - 1))
    return false;
  __threadfence();

  Totals gathered = {};
#pragma unroll 4
  for (unsigned n = line; n < splits; n += BLOCK >> tile_bits) {
    Totals part;  // Read past this processor's cache, which has not seen the others' writes.
    const float* source = (const float*)&parts[(n << tile_bits) + column];
    FOR_LANES(k, sizeof(Totals) / sizeof(float)) ((float*)&part)[k] = __ldcg(source + k);
    gathered.merge(part);
  }
  shared[threadIdx.x] = gathered;
  merge_lines(BLOCK >> tile_bits);
  return line == 0;
}
