// Stream capture, and what it forbids. A call that breaks a rule also spoils the capture.
#pragma once

#include <thread>

#include "stream.hpp"

namespace gpusim {

struct Capture {
  CUstreamCaptureMode mode;
  std::thread::id thread = std::this_thread::get_id();
  std::vector<Work> nodes;
  bool spoilt = false;

  [[noreturn]] void spoil(const std::string& culprit,
                          CUresult status = CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
};

// For allocations, frees and waits. The capture's mode says which threads may not make them.
void forbid_unsafe_call(const std::string& what);

// A wait for a whole context takes in its capturing streams, whatever the thread and the mode.
void forbid_context_wait(const Context& context);

// For what CUDA can capture and the simulator cannot.
void forbid_unmodelled_capture(const Stream& stream, const std::string& what);

}  // namespace gpusim
