// What every part of the host side shares: the lock, errors, handles, settings and counters.
#pragma once

#include <cuda.h>

#include <chrono>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "../device/protocol.hpp"

namespace gpusim {

#include "paths.inc"

// Globals are never destroyed, because other threads and exit handlers may still call in.
template <class T>
T& immortal() {
  return *new T();
}

// In the order of the fields of Counters in __init__.py.
struct Counters {
  int64_t inits, launches, blas_calls, memsets, syncs, allocations, frees, live_bytes;
  int64_t bytes_to_device, bytes_to_host, bytes_on_device, nvrtc_compiles;
  int64_t cudnn_calls, captures, graph_launches, graph_nodes, live_graphs;
};

struct Settings {
  int device_count;
  size_t memory_bytes;
  bool eager;
};

enum class Phase { kUninitialised, kReady, kForked };

// Held for the whole of every call, also while queued work runs. It guards all state.
// Only a wait for another rank lets go of it.
inline std::mutex big_lock;
inline Phase phase = Phase::kUninitialised;
inline Settings settings;
inline Counters counters;

struct Unlocked {
  Unlocked() { big_lock.unlock(); }
  ~Unlocked() { big_lock.lock(); }
};

constexpr std::chrono::microseconds kPollingPause{500};

// Thrown by a call that is refused. The context stays usable.
struct Refusal {
  CUresult status;
};

// Thrown by queued work. The context answers every later call with the status.
struct Fault {
  CUresult status;
  std::string problem;
};

inline void require(bool condition, CUresult otherwise = CUDA_ERROR_INVALID_VALUE) {
  if (!condition) throw Refusal{otherwise};
}

template <class T>
void store(T* result, std::type_identity_t<T> value) {
  require(result);
  *result = value;
}

void report(const std::string& message);
[[noreturn]] void refuse_unmodelled(const std::string& what);
std::string hex(uintptr_t number);

// Whether GPUSIM_FAULT names this fault. It is read each time, so that a test can change it.
bool is_planted(const char* fault);

// Needs the lock.
void initialise();

template <class Body>
CUresult locked_call(Body body) {
  const std::lock_guard held(big_lock);
  try {
    body();
    return CUDA_SUCCESS;
  } catch (const Refusal& refusal) {
    return refusal.status;
  }
}

template <class Body>
CUresult driver_call(Body body) {
  return locked_call([&] {
    require(phase == Phase::kReady, CUDA_ERROR_NOT_INITIALIZED);
    body();
  });
}

inline uintptr_t last_handle = 0x51000000;

// Handles are numbers that are never used twice, so a stale or made-up one is always refused.
template <class Handle, class Object, CUresult kUnknown = CUDA_ERROR_INVALID_HANDLE>
struct Registry {
  std::map<Handle, std::shared_ptr<Object>> objects;

  Handle add(std::shared_ptr<Object> object) {
    const auto handle = reinterpret_cast<Handle>(last_handle += 16);
    objects[handle] = std::move(object);
    return handle;
  }

  std::shared_ptr<Object> at(Handle handle) const {
    const auto found = objects.find(handle);
    require(found != objects.end(), kUnknown);
    return found->second;
  }

  void remove(Handle handle) { require(objects.erase(handle), kUnknown); }
};

}  // namespace gpusim
