// CUDA's math functions and intrinsics, on the host's libm.
#pragma once

#define GPUSIM_UNARY(name)                                         \
  extern "C" double name(double) noexcept;                         \
  extern "C" float name##f(float) noexcept;                        \
  constexpr float name(float x) { return __builtin_##name##f(x); } \
  template <class T>                                               \
  inline auto name(T x) -> decltype(double(x % 2)) {               \
    return name(double(x));                                        \
  }
GPUSIM_UNARY(acos)
GPUSIM_UNARY(acosh)
GPUSIM_UNARY(asin)
GPUSIM_UNARY(asinh)
GPUSIM_UNARY(atan)
GPUSIM_UNARY(atanh)
GPUSIM_UNARY(cbrt)
GPUSIM_UNARY(ceil)
GPUSIM_UNARY(cos)
GPUSIM_UNARY(cosh)
GPUSIM_UNARY(erf)
GPUSIM_UNARY(erfc)
GPUSIM_UNARY(exp)
GPUSIM_UNARY(exp10)
GPUSIM_UNARY(exp2)
GPUSIM_UNARY(expm1)
GPUSIM_UNARY(fabs)
GPUSIM_UNARY(floor)
GPUSIM_UNARY(lgamma)
GPUSIM_UNARY(log)
GPUSIM_UNARY(log10)
GPUSIM_UNARY(log1p)
GPUSIM_UNARY(log2)
GPUSIM_UNARY(nearbyint)
GPUSIM_UNARY(rint)
GPUSIM_UNARY(round)
GPUSIM_UNARY(sin)
GPUSIM_UNARY(sinh)
GPUSIM_UNARY(sqrt)
GPUSIM_UNARY(tan)
GPUSIM_UNARY(tanh)
GPUSIM_UNARY(tgamma)
GPUSIM_UNARY(trunc)

#define GPUSIM_BINARY(name)                                     \
  extern "C" double name(double, double) noexcept;              \
  extern "C" float name##f(float, float) noexcept;              \
  inline float name(float x, float y) { return name##f(x, y); } \
  template <class X, class Y>                                   \
  inline auto name(X x, Y y) -> decltype(double(x + y)) {       \
    return name(double(x), double(y));                          \
  }
GPUSIM_BINARY(atan2)
GPUSIM_BINARY(copysign)
GPUSIM_BINARY(fdim)
GPUSIM_BINARY(fmod)
GPUSIM_BINARY(hypot)
GPUSIM_BINARY(nextafter)
GPUSIM_BINARY(pow)
GPUSIM_BINARY(remainder)

extern "C" {
double fma(double, double, double) noexcept;
float fmaf(float, float, float) noexcept;
double ldexp(double, int) noexcept;
float ldexpf(float, int) noexcept;
double frexp(double, int*) noexcept;
float frexpf(float, int*) noexcept;
double modf(double, double*) noexcept;
float modff(float, float*) noexcept;
void sincos(double, double*, double*) noexcept;
void sincosf(float, float*, float*) noexcept;
long lrintf(float) noexcept;
long lroundf(float) noexcept;
}
inline float fma(float x, float y, float z) { return fmaf(x, y, z); }
inline void sincos(float x, float* sine, float* cosine) { sincosf(x, sine, cosine); }
inline float pow(float x, int y) { return powf(x, y); }

// These return the operand that is not NaN, and convert mixed operands as `+` does.
template <class X, class Y>
inline auto min(X x, Y y) -> decltype(x + y) {
  const decltype(x + y) a = x, b = y;
  return a < b || b != b ? a : b;
}
template <class X, class Y>
inline auto max(X x, Y y) -> decltype(x + y) {
  const decltype(x + y) a = x, b = y;
  return a > b || b != b ? a : b;
}
template <class X, class Y>
inline auto fmin(X x, Y y) {
  return min(x, y);
}
template <class X, class Y>
inline auto fmax(X x, Y y) {
  return max(x, y);
}
inline float fminf(float x, float y) { return min(x, y); }
inline float fmaxf(float x, float y) { return max(x, y); }

inline int abs(int x) { return x < 0 ? -x : x; }
inline long abs(long x) { return x < 0 ? -x : x; }
inline long long abs(long long x) { return x < 0 ? -x : x; }
inline float abs(float x) { return fabsf(x); }
inline double abs(double x) { return fabs(x); }
inline long labs(long x) { return abs(x); }
inline long long llabs(long long x) { return abs(x); }

inline bool isnan(double x) { return x != x; }
inline bool isinf(double x) { return __builtin_isinf(x); }
inline bool isfinite(double x) { return __builtin_isfinite(x); }
inline bool signbit(double x) { return __builtin_signbit(x); }
inline float nanf(const char*) { return __builtin_nanf(""); }

inline double rsqrt(double x) { return 1 / sqrt(x); }
inline float rsqrt(float x) { return 1 / sqrtf(x); }
inline float rsqrtf(float x) { return rsqrt(x); }
inline float sinpif(float x) { return sin(3.141592653589793 * x); }
inline float cospif(float x) { return cos(3.141592653589793 * x); }
inline void sincospif(float x, float* sine, float* cosine) {
  *sine = sinpif(x);
  *cosine = cospif(x);
}

inline float __expf(float x) { return expf(x); }
inline float __logf(float x) { return logf(x); }
inline float __log2f(float x) { return log2f(x); }
inline float __sinf(float x) { return sinf(x); }
inline float __cosf(float x) { return cosf(x); }
inline float __powf(float x, float y) { return powf(x, y); }
inline float __fdividef(float x, float y) { return x / y; }
inline float __saturatef(float x) { return fminf(fmaxf(x, 0), 1); }

namespace gpusim {
// Rounds here and now, which keeps g++ from fusing the operation with the next.
inline float unfused(float x) {
  asm("" : "+x"(x));
  return x;
}
}  // namespace gpusim
inline float __fadd_rn(float x, float y) { return gpusim::unfused(x) + gpusim::unfused(y); }
inline float __fsub_rn(float x, float y) { return gpusim::unfused(x) - gpusim::unfused(y); }
inline float __fmul_rn(float x, float y) { return gpusim::unfused(x * y); }
inline float __fdiv_rn(float x, float y) { return x / y; }
inline float __frcp_rn(float x) { return 1 / x; }
inline float __fsqrt_rn(float x) { return sqrtf(x); }
inline float __fmaf_rn(float x, float y, float z) { return fmaf(x, y, z); }

inline int __float2int_rz(float x) {
  return x != x ? 0 : int(min(max(double(x), -2147483648.0), 2147483647.0));
}
inline int __float2int_rn(float x) { return __float2int_rz(rintf(x)); }
inline int __float2int_rd(float x) { return __float2int_rz(floorf(x)); }
inline int __float2int_ru(float x) { return __float2int_rz(ceilf(x)); }
inline float __int2float_rn(int x) { return x; }
inline float __uint2float_rn(unsigned x) { return x; }

inline int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline float __int_as_float(int x) { return __builtin_bit_cast(float, x); }
inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
inline long long __double_as_longlong(double x) { return __builtin_bit_cast(long long, x); }
inline double __longlong_as_double(long long x) { return __builtin_bit_cast(double, x); }
inline double __hiloint2double(int high, int low) {
  return __longlong_as_double(static_cast<unsigned long long>(high) << 32 | unsigned(low));
}
inline int __double2hiint(double x) { return __double_as_longlong(x) >> 32; }
inline int __double2loint(double x) { return __double_as_longlong(x); }

inline int __mulhi(int x, int y) { return static_cast<long long>(x) * y >> 32; }
inline unsigned __umulhi(unsigned x, unsigned y) {
  return static_cast<unsigned long long>(x) * y >> 32;
}
inline unsigned long long __umul64hi(unsigned long long x, unsigned long long y) {
  return static_cast<unsigned __int128>(x) * y >> 64;
}
inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline int __ffs(int x) { return __builtin_ffs(x); }
