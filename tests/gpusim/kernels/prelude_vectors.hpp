// CUDA's short vectors, with their alignment.
#pragma once

#define GPUSIM_VECTORS(name, T)                                                 \
  struct alignas(2 * sizeof(T)) name##2 { T x, y; };                            \
  struct name##3 { T x, y, z; };                                                \
  struct alignas(sizeof(T) < 4 ? 4 * sizeof(T) : 16) name##4 { T x, y, z, w; }; \
  inline name##2 make_##name##2(T x, T y) { return {x, y}; }                    \
  inline name##3 make_##name##3(T x, T y, T z) { return {x, y, z}; }            \
  inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
GPUSIM_VECTORS(uchar, unsigned char)
GPUSIM_VECTORS(int, int)
GPUSIM_VECTORS(uint, unsigned)
GPUSIM_VECTORS(float, float)
GPUSIM_VECTORS(double, double)
