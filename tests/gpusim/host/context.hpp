// Contexts, and each thread's stack of them.
#pragma once

#include <vector>

#include "memory.hpp"
#include "process.hpp"
#include "stream.hpp"

namespace gpusim {

constexpr int kMaxDevices = 16;

struct Context : std::enable_shared_from_this<Context> {
  CUcontext handle;
  CUdevice device;
  CUresult status = CUDA_SUCCESS;  // Once set, by a fault or by destruction, it stays.
  DeviceProcess process;
  std::shared_ptr<Stream> legacy_stream;
  std::vector<std::shared_ptr<Stream>> streams;  // The others, while they exist or have work.

  void require_healthy() const { require(status == CUDA_SUCCESS, status); }
  void fail(const std::string& culprit, const Fault& fault);
  // Runs all of its queued work.
  void drain();
};

inline auto& contexts = immortal<Registry<CUcontext, Context, CUDA_ERROR_INVALID_CONTEXT>>();

// Refuses if the calling thread has none, or it has faulted.
Context& current_context();

// The same, but as the runtime API beneath cuBLAS finds it: with none, it takes device 0's.
Context& runtime_context();

void require_device(CUdevice device);

}  // namespace gpusim
