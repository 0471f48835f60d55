#include "context.hpp"

#include "capture.hpp"

namespace gpusim {
namespace {

struct Primary {
  CUcontext handle;  // Stays the same when the context is reset and retained again.
  int users;
};

Primary primaries[kMaxDevices];

// Plain data, so that it still works while a thread or the process exits.
struct ContextStack {
  static constexpr int kCapacity = 1024;
  CUcontext handles[kCapacity];
  int depth;

  CUcontext top() const { return depth ? handles[depth - 1] : nullptr; }
  void push(CUcontext handle) {
    if (depth == kCapacity) refuse_unmodelled("a context stack this deep (is a pop missing?)");
    handles[depth++] = handle;
  }
  void pop() { depth -= depth > 0; }
};

thread_local ContextStack context_stack;

bool is_primary(CUcontext handle) {
  for (const Primary& primary : primaries) {
    if (handle && primary.handle == handle) return true;
  }
  return false;
}

CUcontext create_context(CUdevice device, CUcontext handle = nullptr) {
  const auto context = std::make_shared<Context>();
  context->device = device;
  context->legacy_stream = std::make_shared<Stream>(context, true);
  context->process.start(arena_fd);
  if (handle) contexts.objects[handle] = context;
  context->handle = handle ? handle : contexts.add(context);
  share_pinned_memory_with(*context);
  return context->handle;
}

void destroy_context(CUcontext handle) {
  const auto context = contexts.at(handle);
  context->drain();
  context->status = CUDA_ERROR_CONTEXT_IS_DESTROYED;
  release_memory_of(*context);
  context->process.stop();
  context->legacy_stream.reset();
  context->streams.clear();
  contexts.remove(handle);
}

CUcontext retain_primary(CUdevice device) {
  require_device(device);
  Primary& primary = primaries[device];
  if (primary.users == 0) primary.handle = create_context(device, primary.handle);
  ++primary.users;
  return primary.handle;
}

Context& context_or_current(CUcontext handle) {
  if (handle) return *contexts.at(handle);
  require(context_stack.top(), CUDA_ERROR_INVALID_CONTEXT);
  require(contexts.objects.contains(context_stack.top()), CUDA_ERROR_CONTEXT_IS_DESTROYED);
  return *contexts.at(context_stack.top());
}

void require_known(CUcontext handle) {
  require(is_primary(handle) || contexts.objects.contains(handle), CUDA_ERROR_INVALID_CONTEXT);
}

}  // namespace

void Context::fail(const std::string& culprit, const Fault& fault) {
  report(culprit + " on device " + std::to_string(device) + ": " + fault.problem);
  status = fault.status;
}

void Context::drain() {
  std::vector<Marker> ends;
  for (const auto& stream : streams) ends.push_back(stream->end());
  ends.push_back(legacy_stream->end());
  for (const Marker& end : ends) end.reach();
}

Context& current_context() {
  Context& context = context_or_current(nullptr);
  context.require_healthy();
  return context;
}

Context& runtime_context() {
  if (phase != Phase::kReady) initialise();
  if (!context_stack.top()) context_stack.push(retain_primary(0));
  return current_context();
}

}  // namespace gpusim

using namespace gpusim;

CUresult cuDevicePrimaryCtxRetain(CUcontext* handle, CUdevice device) {
  return driver_call([&] { store(handle, retain_primary(device)); });
}

CUresult cuDevicePrimaryCtxRelease_v2(CUdevice device) {
  return driver_call([&] {
    require_device(device);
    Primary& primary = primaries[device];
    require(primary.users > 0, CUDA_ERROR_INVALID_CONTEXT);
    if (--primary.users == 0) destroy_context(primary.handle);
  });
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* active) {
  return driver_call([&] {
    require_device(device);
    store(flags, 0);
    store(active, primaries[device].users > 0);
  });
}

CUresult cuCtxCreate_v4(CUcontext* handle, CUctxCreateParams*, unsigned, CUdevice device) {
  return driver_call([&] {
    require_device(device);
    store(handle, create_context(device));
    context_stack.push(*handle);
  });
}

// What cuCtxCreate means in CUDA 12. The header of CUDA 13 does not declare it.
extern "C" CUresult cuCtxCreate_v2(CUcontext*, unsigned, CUdevice);
CUresult cuCtxCreate_v2(CUcontext* handle, unsigned flags, CUdevice device) {
  return cuCtxCreate_v4(handle, nullptr, flags, device);
}

CUresult cuCtxDestroy_v2(CUcontext handle) {
  return driver_call([&] {
    require(!is_primary(handle), CUDA_ERROR_INVALID_CONTEXT);
    destroy_context(handle);
    if (context_stack.top() == handle) context_stack.pop();
  });
}

// PyCUDA calls this when it drops any context, and counts on the pop.
CUresult cuCtxDetach(CUcontext handle) {
  return driver_call([&] {
    require(handle && context_stack.top() == handle, CUDA_ERROR_INVALID_CONTEXT);
    if (!is_primary(handle)) destroy_context(handle);
    context_stack.pop();
  });
}

CUresult cuCtxGetCurrent(CUcontext* handle) {
  return driver_call([&] { store(handle, context_stack.top()); });
}

CUresult cuCtxSetCurrent(CUcontext handle) {
  return driver_call([&] {
    if (handle) require_known(handle);
    context_stack.pop();
    if (handle) context_stack.push(handle);
  });
}

CUresult cuCtxPushCurrent_v2(CUcontext handle) {
  return driver_call([&] {
    require_known(handle);
    context_stack.push(handle);
  });
}

CUresult cuCtxPopCurrent_v2(CUcontext* handle) {
  return driver_call([&] {
    require(context_stack.top(), CUDA_ERROR_INVALID_CONTEXT);
    if (handle) *handle = context_stack.top();
    context_stack.pop();
  });
}

CUresult cuCtxGetDevice_v2(CUdevice* device, CUcontext handle) {
  return driver_call([&] { store(device, context_or_current(handle).device); });
}

CUresult cuCtxGetDevice(CUdevice* device) { return cuCtxGetDevice_v2(device, nullptr); }

CUresult cuCtxSynchronize_v2(CUcontext handle) {
  return driver_call([&] {
    Context& context = context_or_current(handle);
    forbid_context_wait(context);
    ++counters.syncs;
    context.drain();
    context.require_healthy();
  });
}

CUresult cuCtxSynchronize() { return cuCtxSynchronize_v2(nullptr); }
