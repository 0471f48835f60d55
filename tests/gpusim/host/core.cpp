// Starting up, and talking to the person who runs the tests.
#include "core.hpp"

#include <pthread.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "context.hpp"

namespace gpusim {
namespace {

[[noreturn]] void refuse_setting(const std::string& name, const std::string& wanted) {
  report(name + " must be " + wanted + ", not '" + std::getenv(name.c_str()) + "'");
  throw Refusal{CUDA_ERROR_INVALID_VALUE};
}

long number_setting(const char* name, long fallback, long most) {
  const char* text = std::getenv(name);
  if (!text || !*text) return fallback;
  char* end;
  const long number = std::strtol(text, &end, 10);
  if (*end || number < 0 || number > most) {
    refuse_setting(name, "a number from 0 to " + std::to_string(most));
  }
  return number;
}

bool schedule_is_eager() {
  const char* text = std::getenv("GPUSIM_SCHEDULE");
  if (!text || !*text || !std::strcmp(text, "deferred")) return false;
  if (std::strcmp(text, "eager")) refuse_setting("GPUSIM_SCHEDULE", "deferred or eager");
  return true;
}

void enter_forked_child() {
  if (phase == Phase::kReady) {
    phase = Phase::kForked;
    for (auto& [handle, context] : contexts.objects) context->process.disown();
  }
  big_lock.unlock();
}

// A child must not inherit the lock from a thread that it does not have.
const int fork_handlers =
    pthread_atfork([] { big_lock.lock(); }, [] { big_lock.unlock(); }, enter_forked_child);

}  // namespace

void report(const std::string& message) { std::fprintf(stderr, "gpusim: %s\n", message.c_str()); }

void refuse_unmodelled(const std::string& what) {
  report(what + " is not modelled");
  throw Refusal{CUDA_ERROR_NOT_SUPPORTED};
}

std::string hex(uintptr_t number) {
  char text[24];
  std::snprintf(text, sizeof text, "0x%lx", number);
  return text;
}

bool is_planted(const char* fault) {
  const char* text = std::getenv("GPUSIM_FAULT");
  return text && !std::strcmp(text, fault);
}

void initialise() {
  ++counters.inits;
  require(phase != Phase::kForked, CUDA_ERROR_NOT_INITIALIZED);
  if (phase == Phase::kReady) return;
  settings.device_count = number_setting("GPUSIM_DEVICES", 2, kMaxDevices);
  settings.memory_bytes = number_setting("GPUSIM_MEMORY_MB", 4096, 1 << 20) << 20;
  settings.eager = schedule_is_eager();
  require(settings.device_count > 0, CUDA_ERROR_NO_DEVICE);
  open_arena();
  phase = Phase::kReady;
}

}  // namespace gpusim

using namespace gpusim;

extern "C" void gpusim_read_counters(Counters* result) {
  const std::lock_guard held(big_lock);
  *result = counters;
}

extern "C" void gpusim_report_missing(const char* name) {
  report(std::string(name) + " is not implemented");
}

CUresult cuInit(unsigned flags) {
  return locked_call([&] {
    require(flags == 0);
    initialise();
  });
}

CUresult cuDriverGetVersion(int* version) {
  return locked_call([&] { store(version, CUDA_VERSION); });
}
