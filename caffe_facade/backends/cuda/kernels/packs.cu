// For kernels that move up to 128 bits at a time, and divide by multiplying.

template <int BYTES> struct Word;
template <> struct Word<2> { using Type = unsigned short; };
template <> struct Word<4> { using Type = unsigned; };
template <> struct Word<8> { using Type = uint2; };
template <> struct Word<16> { using Type = uint4; };

// Neighbouring elements, whose address is a multiple of their size or else of 16 bytes.
template <typename Element, int N>
union Pack {
  static constexpr int BYTES = sizeof(Element) * N < 16 ? sizeof(Element) * N : 16;
  static constexpr int WORDS = sizeof(Element) * N / BYTES;
  using Unit = typename Word<BYTES>::Type;

  Element at[N];
  Unit words[WORDS];

  __device__ __forceinline__ void load(const Element* source) {
#pragma unroll
    for (int n = 0; n < WORDS; ++n) words[n] = ((const Unit*)source)[n];
  }

  __device__ __forceinline__ void store(Element* target) const {
#pragma unroll
    for (int n = 0; n < WORDS; ++n) ((Unit*)target)[n] = words[n];
  }
};

#define FOR_LANES(k, count) _Pragma("unroll") for (int k = 0; k < (count); ++k)

// Granlund and Montgomery's division by a constant, for numbers below 2^31.
struct Divisor {
  unsigned value, multiplier, shift;

  // Returns the remainder, and leaves the quotient in `number`.
  __device__ __forceinline__ unsigned split(unsigned& number) const {
    const unsigned whole = number;
    number = (__umulhi(whole, multiplier) + whole) >> shift;
    return whole - number * value;
  }
};
