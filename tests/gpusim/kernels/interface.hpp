// The contract between a compiled module and the device process that runs it.
#pragma once

namespace gpusim {

// What memory holds before it is written: NaN as a float or a double, and a wild index as an int.
constexpr unsigned kPoison = 0x7ffdead0;

// Fixed, so that `extern __shared__` arrays become constants.
constexpr unsigned long kDynamicSharedAddress = 0x1ffff0000000;

struct Index3 {
  unsigned x, y, z;
};

// What the lanes of a warp brought to a meeting.
struct WarpValues {
  unsigned present;
  unsigned long long of_lane[32];
};

struct BarrierVotes {
  unsigned present, in_favour;
};

// One block of a launch. Its threads start one by one, and a `turn` is a place in that order.
struct Block {
  Index3 grid_size, size, index;
  unsigned thread_count;
  const Index3* thread_at_turn;
  const char* arguments;
  BarrierVotes (*meet_block)(unsigned turn, bool vote);
  const WarpValues* (*meet_warp)(unsigned turn, unsigned mask, unsigned long long value);
  void (*trap)();
};

// Runs threads from `first_turn` on, and returns after the last one or the first that had to wait.
using KernelEntry = void (*)(const Block& block, unsigned first_turn);

}  // namespace gpusim
