// Test data for a library's routine, and the comparison of its result with ours. T is the
// type of the elements.

// Numbers in [-1, 1) that use the whole mantissa, so that a loss of precision shows.
extern "C" __global__ void scramble(T* out, unsigned count, unsigned seed) {
  FOR_EACH(i, count) {
    unsigned long long bits = ((unsigned long long)(seed + 1) << 32) + i;
    for (int round = 0; round < 3; ++round) bits = (bits ^ bits >> 29) * 0x9e3779b97f4a7c15ull;
    out[i] = int(bits >> 32) / 2147483648.0f;
  }
}

// Each thread's greatest difference, and after all those its greatest expected magnitude.
extern "C" __global__ void find_extremes(const T* __restrict__ actual,
                                         const T* __restrict__ expected,
                                         float* __restrict__ extremes, unsigned count,
                                         unsigned threads) {
  FOR_EACH(thread, threads) {
    float difference = 0, magnitude = 0;
    for (unsigned i = thread; i < count; i += threads) {
      const float found = actual[i], wanted = expected[i];
      const float apart = found != found && wanted != wanted ? 0.0f : fabsf(found - wanted);
      if (apart > difference || apart != apart) difference = apart;  // A NaN stays.
      magnitude = fmaxf(magnitude, fabsf(wanted));
    }
    extremes[thread] = difference;
    extremes[threads + thread] = magnitude;
  }
}
