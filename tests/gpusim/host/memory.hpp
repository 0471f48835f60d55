// Device and pinned memory. A device address is mapped only in its context's device process; the
// host side reaches the same bytes through a second mapping, which it never hands out.
#pragma once

#include "core.hpp"

namespace gpusim {

struct Context;

struct Allocation {
  CUdeviceptr address;
  size_t bytes;
  Context* context;
  bool pinned;
  char* storage;    // The host side's view of `address`.
  unsigned canary;  // Fills what is left of its pages on either side.

  bool holds(CUdeviceptr start, size_t count) const {
    return start >= address && count <= bytes && start - address <= bytes - count;
  }
};

inline int arena_fd = -1;

void open_arena();
void share_pinned_memory_with(Context& context);
void release_memory_of(const Context& context);

// The live allocation that holds the byte at `address`, or null.
const Allocation* find_allocation(CUdeviceptr address);
// Whether the address was ever device or pinned memory, or lies beside some.
bool in_arena(CUdeviceptr address);
std::string describe_address(CUdeviceptr address);

// For queued work. Each throws a Fault. `user` is null for a copy, which may reach any device.
char* access(CUdeviceptr address, size_t bytes, const Context* user);
void check_canaries(const Context& context);

}  // namespace gpusim
