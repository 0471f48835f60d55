// Philox4x32-10 (Salmon and others, 2011): each group of four numbers depends on a counter.

extern "C" __global__ void uniform(const unsigned* __restrict__ state, float* __restrict__ out,
                                   unsigned count) {
  const unsigned multiplier_0 = 0xD2511F53u, multiplier_1 = 0xCD9E8D57u;
  FOR_EACH(group, (count + 3) / 4) {
    unsigned words[4] = {group, 0, state[2], state[3]};
    unsigned key_0 = state[0], key_1 = state[1];
#pragma unroll
    for (int round = 0; round < 10; ++round) {
      const unsigned a = words[0], c = words[2];
      words[0] = __umulhi(multiplier_1, c) ^ words[1] ^ key_0;
      words[1] = multiplier_1 * c;
      words[2] = __umulhi(multiplier_0, a) ^ words[3] ^ key_1;
      words[3] = multiplier_0 * a;
      key_0 += 0x9E3779B9u;
      key_1 += 0xBB67AE85u;
    }
#pragma unroll
    for (unsigned i = 0; i < 4; ++i)
      if (4 * group + i < count) out[4 * group + i] = (words[i] >> 8) * (1.0f / (1 << 24));
  }
}

// The count lives on the device, so that a recorded launch draws new numbers on every run.
extern "C" __global__ void advance(unsigned long long* state) {
  FOR_EACH(i, 1) ++state[1];
}
