// CUDA C++ for g++: keywords, thread indices, barriers and atomics. The real compiler has already
// accepted the source, so nothing is checked twice. No library header is read, for speed.
#pragma once

#include "interface.hpp"

#define __global__
#define __device__
#define __host__
#define __constant__
#define __grid_constant__
#define __shared__ thread_local
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __builtin_assume(condition)

using size_t = decltype(sizeof 0);
using ptrdiff_t = long;

extern "C" {
int printf(const char*, ...);
void* memcpy(void*, const void*, size_t) noexcept;
void* memset(void*, int, size_t) noexcept;
__attribute__((visibility("default"))) thread_local unsigned gpusim_shared_anchor;
}

#include "prelude_math.hpp"
#include "prelude_vectors.hpp"

// No pointer to these escapes, so that g++ can keep them in registers across a kernel's stores.
static uint3 threadIdx, blockIdx, blockDim, gridDim;
constexpr int warpSize = 32;

namespace gpusim {

static const Block* block;
static unsigned turn;
static bool has_waited;

template <class T>
inline T read_argument(const char* source) {
  alignas(T) char bytes[sizeof(T)];
  __builtin_memcpy(bytes, source, sizeof(T));
  return *reinterpret_cast<T*>(bytes);
}

template <auto kernel, class... Parameters>
inline void run_threads(unsigned first_turn, Parameters... arguments) {
  const Index3* threads = block->thread_at_turn;
  has_waited = false;
  for (unsigned next = first_turn, end = block->thread_count; next < end && !has_waited; ++next) {
    turn = next;
    threadIdx = {threads[next].x, threads[next].y, threads[next].z};
    kernel(arguments...);
  }
}

// Where the real compiler put a kernel's parameter.
template <unsigned kOffset, unsigned kBytes>
struct Slot {
  static constexpr unsigned offset = kOffset, bytes = kBytes;
};

template <auto kernel, class... Slots, class... Parameters>
inline void unpack_and_run(void (*)(Parameters...), unsigned first_turn) {
  static_assert(((sizeof(Parameters) == Slots::bytes) && ...),
                "g++ lays a parameter out otherwise");
  run_threads<kernel>(first_turn, read_argument<Parameters>(block->arguments + Slots::offset)...);
}

template <auto kernel, class... Slots>
void entry(const Block& current, unsigned first_turn) {
  block = &current;
  gridDim = {current.grid_size.x, current.grid_size.y, current.grid_size.z};
  blockDim = {current.size.x, current.size.y, current.size.z};
  blockIdx = {current.index.x, current.index.y, current.index.z};
  unpack_and_run<kernel, Slots...>(kernel, first_turn);
}

// Other threads run during a wait, and change the variables that say which thread this is.
struct Waiting {
  unsigned own_turn = turn;
  uint3 own_index = threadIdx;
  ~Waiting() {
    turn = own_turn;
    threadIdx = own_index;
    has_waited = true;
  }
};

inline BarrierVotes meet_block(bool vote) {
  Waiting waiting;
  return block->meet_block(turn, vote);
}

inline const WarpValues& meet_warp(unsigned mask, unsigned long long value) {
  Waiting waiting;
  return *block->meet_warp(turn, mask, value);
}

inline int lane() {
  return (threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z)) % 32;
}

template <class T>
inline T shuffle(unsigned mask, T value, int source) {
  unsigned long long bits = 0;
  __builtin_memcpy(&bits, &value, sizeof value);
  const WarpValues& values = meet_warp(mask, bits);
  bits = values.present >> source & 1 ? values.of_lane[source] : kPoison * 0x100000001ULL;
  __builtin_memcpy(&value, &bits, sizeof value);
  return value;
}

// Shared memory that a warp reads and writes in lock step, one access at a time.
template <class T>
struct LockStep {
  T* elements;
  T& operator[](size_t index) const {
    meet_warp(~0U, 0);
    return elements[index];
  }
};

// To the nearest, and a tie to even.
inline unsigned bf16_bits(float value) {
  const unsigned word = __builtin_bit_cast(unsigned, value);
  return value != value ? 0x7fff : (word + 0x7fff + (word >> 16 & 1)) >> 16;
}

template <class T>
struct Identity {
  using Type = T;
};
template <class T>
using Operand = typename Identity<T>::Type;  // Converts to T, and takes no part in deducing it.

}  // namespace gpusim

inline void __syncthreads() { gpusim::meet_block(false); }
inline int __syncthreads_count(int vote) { return gpusim::meet_block(vote).in_favour; }
inline int __syncthreads_or(int vote) { return __syncthreads_count(vote) != 0; }
inline int __syncthreads_and(int vote) { return __syncthreads_count(!vote) == 0; }
inline void __syncwarp(unsigned mask = ~0U) { gpusim::meet_warp(mask, 0); }
inline void __threadfence() {}
inline void __threadfence_block() {}
inline void __threadfence_system() {}
inline void __trap() { gpusim::block->trap(); }

inline unsigned __ballot_sync(unsigned mask, int vote) {
  const gpusim::WarpValues& votes = gpusim::meet_warp(mask, vote != 0);
  unsigned ballot = 0;
  for (int lane = 0; lane < 32; ++lane) ballot |= unsigned(votes.of_lane[lane] & 1) << lane;
  return ballot & votes.present;
}
inline int __any_sync(unsigned mask, int vote) { return __ballot_sync(mask, vote) != 0; }
inline int __all_sync(unsigned mask, int vote) { return __ballot_sync(mask, !vote) == 0; }

template <class T>
inline T __shfl_sync(unsigned mask, T value, int source, int width = 32) {
  return gpusim::shuffle(mask, value, (gpusim::lane() & -width) | (source & (width - 1)));
}
template <class T>
inline T __shfl_up_sync(unsigned mask, T value, unsigned delta, int width = 32) {
  const int own = gpusim::lane();
  return gpusim::shuffle(mask, value, own % width >= delta ? own - delta : own);
}
template <class T>
inline T __shfl_down_sync(unsigned mask, T value, unsigned delta, int width = 32) {
  const int own = gpusim::lane();
  return gpusim::shuffle(mask, value, own % width + delta < width ? own + delta : own);
}
template <class T>
inline T __shfl_xor_sync(unsigned mask, T value, int flip, int width = 32) {
  const int own = gpusim::lane(), other = (own ^ flip) & 31;
  return gpusim::shuffle(mask, value, other <= (own | (width - 1)) ? other : own);
}

template <class T>
inline T __ldg(const T* address) {
  return *address;
}

template <class T>
inline T __ldcg(const T* address) {
  return *address;
}

// One thread runs at a time, so a plain update is atomic.
#define GPUSIM_ATOMIC(name, updated)                    \
  template <class T>                                    \
  inline T name(T* address, gpusim::Operand<T> value) { \
    const T old = *address;                             \
    *address = updated;                                 \
    return old;                                         \
  }
GPUSIM_ATOMIC(atomicAdd, old + value)
GPUSIM_ATOMIC(atomicSub, old - value)
GPUSIM_ATOMIC(atomicExch, value)
GPUSIM_ATOMIC(atomicMin, value < old ? value : old)
GPUSIM_ATOMIC(atomicMax, value > old ? value : old)
GPUSIM_ATOMIC(atomicAnd, old& value)
GPUSIM_ATOMIC(atomicOr, old | value)
GPUSIM_ATOMIC(atomicXor, old ^ value)
GPUSIM_ATOMIC(atomicInc, old >= value ? 0 : old + 1)
GPUSIM_ATOMIC(atomicDec, old == 0 || old > value ? value : old - 1)

template <class T>
inline T atomicCAS(T* address, gpusim::Operand<T> expected, gpusim::Operand<T> value) {
  const T old = *address;
  if (old == expected) *address = value;
  return old;
}
