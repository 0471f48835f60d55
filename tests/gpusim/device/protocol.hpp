// What the host libraries and a device process say to each other, one reply to each request.
#pragma once

#include <cwchar>

#include "../kernels/interface.hpp"

namespace gpusim {

// Device and pinned memory are windows on one sparse file, at address - kArenaStart.
constexpr unsigned long kArenaStart = 0x200000000000;
constexpr unsigned long kArenaBytes = 1UL << 42;

// The descriptors that a device process starts with.
constexpr int kSocketFd = 3;
constexpr int kArenaFd = 4;

constexpr unsigned kMaxBlockThreads = 1024;
constexpr unsigned kMaxSharedBytes = 227 * 1024;
constexpr unsigned kMaxPayloadBytes = 4096;

enum class Command { kMap, kUnmap, kLoadKernel, kLaunch };

struct Request {
  Command command;
  unsigned long address, bytes;  // The pages to map or unmap.
  unsigned kernel;               // To load: its place in the module. To launch: its id.
  Index3 grid, block;
  unsigned static_shared_bytes, dynamic_shared_bytes;
  bool start_reversed;
  alignas(16) char payload[kMaxPayloadBytes];  // A module's path, or a kernel's arguments.
};

struct Reply {
  int status;             // A CUresult.
  unsigned kernel;        // The id of the kernel just loaded.
  unsigned long address;  // Where an illegal access went.
  char problem[200];
};

inline void fill_words(void* start, unsigned long bytes, unsigned word) {
  static_assert(sizeof(wchar_t) == sizeof word);
  std::wmemset(static_cast<wchar_t*>(start), word, bytes / sizeof word);
}

}  // namespace gpusim
