// The arithmetic of a matrix product, on host memory.
#pragma once

#include <algorithm>
#include <bit>
#include <vector>

namespace gpusim {

// A factor of the product. Its "lines" are the rows of the left one, or the columns of the right.
struct Factor {
  const float* elements;
  long line_step, depth_step;
};

// What the factors of a product are rounded to.
enum class Rounding { kNone, kTf32, kBf16 };

// Keeps 7 bits of the mantissa, rounding to nearest, and a tie to even.
inline float to_bf16(float x) {
  const unsigned bits = std::bit_cast<unsigned>(x);
  return std::bit_cast<float>(x != x ? 0x7fc00000 : (bits + 0x7fff + (bits >> 16 & 1)) & ~0xffffU);
}

namespace matmul {

using Lanes = float __attribute__((vector_size(32), aligned(4), may_alias));
constexpr long kTileRows = 16, kTileColumns = 6, kDepthBlock = 256;

// Keeps 10 bits of the mantissa, rounding to nearest.
inline float to_tf32(float x) {
  return x != x ? x : std::bit_cast<float>((std::bit_cast<unsigned>(x) + 0x1000) & ~0x1fffU);
}

// Lays `lines` lines out in groups of kWidth, depth by depth, padding the last group with zeros.
template <long kWidth>
void pack(Factor factor, long lines, long depth, Rounding rounding, std::vector<float>& packed) {
  packed.assign((lines + kWidth - 1) / kWidth * kWidth * depth, 0);
  float* out = packed.data();
  for (long first = 0; first < lines; first += kWidth) {
    const long width = std::min(kWidth, lines - first);
    for (long p = 0; p < depth; ++p, out += kWidth) {
      const float* in = factor.elements + first * factor.line_step + p * factor.depth_step;
      for (long i = 0; i < width; ++i) out[i] = in[i * factor.line_step];
    }
  }
  if (rounding == Rounding::kTf32) std::ranges::transform(packed, packed.begin(), to_tf32);
  if (rounding == Rounding::kBf16) std::ranges::transform(packed, packed.begin(), to_bf16);
}

inline void add_tile(const float* a, const float* b, long depth, float alpha, float* c, long ldc,
                     long rows, long columns) {
  Lanes sums[kTileColumns][2] = {};
  for (long p = 0; p < depth; ++p, a += kTileRows, b += kTileColumns) {
    const Lanes* column_of_a = reinterpret_cast<const Lanes*>(a);
#pragma GCC unroll 6
    for (long j = 0; j < kTileColumns; ++j) {
      sums[j][0] += column_of_a[0] * b[j];
      sums[j][1] += column_of_a[1] * b[j];
    }
  }
#pragma GCC unroll 6
  for (long j = 0; j < kTileColumns; ++j) {
    if (j >= columns) break;
    const Lanes low = alpha * sums[j][0], high = alpha * sums[j][1];
    float* out = c + j * ldc;
    if (rows == kTileRows) {
      reinterpret_cast<Lanes*>(out)[0] += low;
      reinterpret_cast<Lanes*>(out)[1] += high;
    } else {
      for (long i = 0; i < rows; ++i) out[i] += i < 8 ? low[i] : high[i - 8];
    }
  }
}

}  // namespace matmul

// c += alpha * a * b, where c is m by n and column-major.
inline void add_product(Factor a, Factor b, long m, long n, long k, float alpha,
                        Rounding rounding, float* c, long ldc) {
  using namespace matmul;
  std::vector<float> packed_a, packed_b;
  for (long p = 0; p < k; p += kDepthBlock) {
    const long depth = std::min(kDepthBlock, k - p);
    const Factor slice_of_b{b.elements + p * b.depth_step, b.line_step, b.depth_step};
    pack<kTileColumns>(slice_of_b, n, depth, rounding, packed_b);
    for (long i = 0; i < m; i += kTileRows) {
      const long rows = std::min(kTileRows, m - i);
      const float* corner = a.elements + i * a.line_step + p * a.depth_step;
      pack<kTileRows>({corner, a.line_step, a.depth_step}, rows, depth, rounding, packed_a);
      for (long j = 0; j < n; j += kTileColumns) {
        add_tile(packed_a.data(), &packed_b[j * depth], depth, alpha, c + j * ldc + i, ldc, rows,
                 std::min(kTileColumns, n - j));
      }
    }
  }
}

}  // namespace gpusim
