// Runs the threads of one block. They share a stack until one has to wait, which then keeps it,
// so a kernel with no barrier is a plain loop. Each thread, and then each warp, runs as far ahead
// of the others as it may, which is what exposes a missing barrier.
#pragma once

#include <algorithm>

#include "fault.hpp"
#include "fiber.hpp"

namespace gpusim {

class Scheduler {
 public:
  static void run(KernelEntry entry, Block& block, bool reversed) {
    block.meet_block = meet_block;
    block.meet_warp = meet_warp;
    block.trap = [] { die(CUDA_ERROR_LAUNCH_FAILED, "trap"); };
    entry_ = entry;
    block_ = &block;
    reversed_ = reversed;
    if (!start_threads()) return;
    for_each_warp(settle);
    while (arriving_.present) {
      votes_ = arriving_;
      arriving_ = {};
      for_each_warp([](unsigned warp) {
        resume(warp, warps_[warp].alive);
        settle(warp);
      });
    }
  }

 private:
  struct Warp {
    unsigned alive;    // Lanes that have waited, and not yet returned.
    unsigned meeting;  // Lanes that wait for others of this warp.
    unsigned awaited_by_lane[32];
    unsigned long long brought_by_lane[32];
    void* stack_of_lane[32];
  };

  // Maps a turn to a thread's rank in the block, and a rank back to its turn.
  static unsigned reorder(unsigned n) { return reversed_ ? block_->thread_count - 1 - n : n; }

  static void for_each_warp(void (*visit)(unsigned)) {
    const unsigned count = (block_->thread_count + 31) / 32;
    for (unsigned i = 0; i < count; ++i) visit(reversed_ ? count - 1 - i : i);
  }

  // Returns whether any thread is left waiting.
  static bool start_threads() {
    unsigned stacks_held = 0;
    for (next_turn_ = 0; next_turn_ < block_->thread_count; next_turn_ = waiting_turn_ + 1) {
      if (!enter(fresh_stack(stacks_held, fiber_body))) break;
      ++stacks_held;
    }
    return stacks_held > 0;
  }

  static void fiber_body() {
    entry_(*block_, next_turn_);
    void* finished;
    left_to_wait_ = false;
    gpusim_switch_stack(&finished, scheduler_stack_);
  }

  // Returns whether the fiber came back to wait, rather than because it ended.
  static bool enter(void* stack) {
    gpusim_switch_stack(&scheduler_stack_, stack);
    return left_to_wait_;
  }

  static void resume(unsigned index, unsigned lanes) {
    Warp& warp = warps_[index];
    while (lanes) {
      const unsigned lane = reversed_ ? 31 - __builtin_clz(lanes) : __builtin_ctz(lanes);
      lanes &= ~(1U << lane);
      if (!enter(warp.stack_of_lane[lane])) warp.alive &= ~(1U << lane);
    }
  }

  // The lanes of a meeting at which everyone awaited has arrived, or 0.
  static unsigned complete_meeting(const Warp& warp) {
    for (unsigned left = warp.meeting; left; left &= left - 1) {
      const unsigned mask = warp.awaited_by_lane[__builtin_ctz(left)];
      unsigned arrived = 0;
      for (unsigned lane = 0; lane < 32; ++lane) {
        arrived |= unsigned{warp.awaited_by_lane[lane] == mask} << lane;
      }
      arrived &= warp.meeting;
      if (arrived == (mask & warp.alive)) return arrived;
    }
    return 0;
  }

  // Runs a warp until each of its lanes has returned or reached the block's barrier.
  static void settle(unsigned index) {
    Warp& warp = warps_[index];
    while (warp.meeting) {
      values_.present = complete_meeting(warp);
      if (!values_.present) {
        die(CUDA_ERROR_LAUNCH_FAILED, "deadlock: a lane named in a warp's mask never arrives");
      }
      std::copy_n(warp.brought_by_lane, 32, values_.of_lane);
      warp.meeting &= ~values_.present;
      resume(index, values_.present);
    }
  }

  static void wait(unsigned turn) {
    const unsigned rank = reorder(turn);
    Warp& warp = warps_[rank / 32];
    warp.alive |= 1U << rank % 32;
    waiting_turn_ = turn;
    left_to_wait_ = true;
    gpusim_switch_stack(&warp.stack_of_lane[rank % 32], scheduler_stack_);
  }

  static BarrierVotes meet_block(unsigned turn, bool vote) {
    arriving_.present += 1;
    arriving_.in_favour += vote;
    wait(turn);
    return votes_;
  }

  static const WarpValues* meet_warp(unsigned turn, unsigned mask, unsigned long long value) {
    const unsigned rank = reorder(turn), lane = rank % 32;
    if (!(mask >> lane & 1)) die(CUDA_ERROR_LAUNCH_FAILED, "a lane is missing from its own mask");
    Warp& warp = warps_[rank / 32];
    warp.meeting |= 1U << lane;
    warp.awaited_by_lane[lane] = mask;
    warp.brought_by_lane[lane] = value;
    wait(turn);
    return &values_;
  }

  static inline KernelEntry entry_;
  static inline const Block* block_;
  static inline bool reversed_, left_to_wait_;
  static inline unsigned next_turn_, waiting_turn_;
  static inline void* scheduler_stack_;
  static inline Warp warps_[kMaxBlockThreads / 32];
  static inline BarrierVotes arriving_, votes_;
  static inline WarpValues values_;
};

}  // namespace gpusim
