// Events: markers in a stream that note the time at which they are reached.
#include <chrono>
#include <optional>

#include "capture.hpp"
#include "context.hpp"

namespace gpusim {
namespace {

using Clock = std::chrono::steady_clock;

struct Event {
  std::shared_ptr<Context> context;
  bool timed;
  std::optional<Marker> marker;
  std::shared_ptr<Clock::time_point> time;
};

auto& events = immortal<Registry<CUevent, Event>>();

Event& find_event(CUevent handle) {
  Event& event = *events.at(handle);
  event.context->require_healthy();
  return event;
}

}  // namespace
}  // namespace gpusim

using namespace gpusim;

CUresult cuEventCreate(CUevent* handle, unsigned flags) {
  return driver_call([&] {
    const auto event = std::make_shared<Event>();
    event->context = current_context().shared_from_this();
    event->timed = !(flags & CU_EVENT_DISABLE_TIMING);
    require(handle && !(flags & ~(CU_EVENT_BLOCKING_SYNC | CU_EVENT_DISABLE_TIMING)));
    *handle = events.add(event);
  });
}

CUresult cuEventDestroy_v2(CUevent handle) {
  return driver_call([&] { events.remove(handle); });
}

CUresult cuEventRecord(CUevent handle, CUstream stream_handle) {
  return driver_call([&] {
    Event& event = find_event(handle);
    const auto stream = find_stream(stream_handle);
    require(event.context == stream->context, CUDA_ERROR_INVALID_HANDLE);
    forbid_unmodelled_capture(*stream, "an event");
    event.time = std::make_shared<Clock::time_point>();
    event.marker = stream->enqueue({"event", [time = event.time] { *time = Clock::now(); }});
  });
}

CUresult cuEventSynchronize(CUevent handle) {
  return driver_call([&] {
    if (const auto marker = find_event(handle).marker) marker->synchronise();
  });
}

CUresult cuEventQuery(CUevent handle) {
  return driver_call([&] {
    if (const auto& marker = find_event(handle).marker) marker->poll();
  });
}

CUresult cuEventElapsedTime_v2(float* milliseconds, CUevent start_handle, CUevent end_handle) {
  return driver_call([&] {
    const Event &start = find_event(start_handle), &end = find_event(end_handle);
    require(start.timed && start.marker && end.timed && end.marker && start.context == end.context,
            CUDA_ERROR_INVALID_HANDLE);
    require(start.marker->reached() && end.marker->reached(), CUDA_ERROR_NOT_READY);
    store(milliseconds, std::chrono::duration<float, std::milli>(*end.time - *start.time).count());
  });
}

// What CUDA 12's clients call. The header of CUDA 13 gives this name to the newer function.
#undef cuEventElapsedTime
extern "C" CUresult cuEventElapsedTime(float*, CUevent, CUevent);
CUresult cuEventElapsedTime(float* milliseconds, CUevent start, CUevent end) {
  return cuEventElapsedTime_v2(milliseconds, start, end);
}

CUresult cuStreamWaitEvent(CUstream stream_handle, CUevent handle, unsigned flags) {
  return driver_call([&] {
    const auto stream = find_stream(stream_handle);
    require(flags == CU_EVENT_WAIT_DEFAULT);
    if (const auto& marker = find_event(handle).marker) stream->enqueue({"wait", [] {}}, {*marker});
  });
}
