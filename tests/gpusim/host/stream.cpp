#include "stream.hpp"

#include <thread>

#include "capture.hpp"
#include "context.hpp"

namespace gpusim {
namespace {

// A real queue is finite too. This bounds the memory of a loop that never waits.
constexpr size_t kMaxQueued = 4096;

auto& streams = immortal<Registry<CUstream, Stream>>();

// The legacy stream waits for every blocking stream of its context, and they wait for it.
void add_implicit_waits(Stream& stream, std::vector<Marker>& after) {
  const Context& context = *stream.context;
  if (&stream == context.legacy_stream.get()) {
    for (const auto& other : context.streams) {
      if (other->blocking && other->capture) {
        other->capture->spoil("use of the legacy stream", CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
      }
      if (other->blocking && !other->end().reached()) after.push_back(other->end());
    }
  } else if (stream.blocking) {
    after.push_back(context.legacy_stream->end());
  }
}

// A wait for the legacy stream covers the blocking streams too.
std::vector<Marker> awaited_with(Stream& stream) {
  std::vector<Marker> others;
  if (&stream == stream.context->legacy_stream.get()) add_implicit_waits(stream, others);
  return others;
}

void forbid_wait_in_capture(const Stream& stream) {
  if (stream.capture) stream.capture->spoil("a wait for the stream");
  forbid_unsafe_call("a wait");
}

}  // namespace

bool Marker::reached() const { return stream->finished_ >= position; }

bool Marker::advance() const {
  while (!reached()) {
    if (!stream->run_next()) return false;
  }
  return true;
}

void Marker::reach() const {
  while (!advance()) {
    const Unlocked while_peers_work;
    std::this_thread::sleep_for(kPollingPause);
  }
}

void Marker::synchronise() const {
  forbid_wait_in_capture(*stream);
  ++counters.syncs;
  reach();
  stream->context->require_healthy();
}

void Marker::poll() const {
  forbid_wait_in_capture(*stream);
  if (!reached() && stream->polled_ < position) {
    stream->polled_ = position;
    throw Refusal{CUDA_ERROR_NOT_READY};
  }
  require(advance(), CUDA_ERROR_NOT_READY);
  stream->context->require_healthy();
}

Marker Stream::enqueue(Work work, std::vector<Marker> after) {
  if (capture) {
    require(!capture->spoilt, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
    if (work.ready || !after.empty()) forbid_unmodelled_capture(*this, "a wait for other work");
    capture->nodes.push_back(std::move(work));
    return end();
  }
  add_implicit_waits(*this, after);
  queue_.push_back({std::move(work), std::move(after)});
  if (settings.eager) end().advance();
  if (queue_.size() > kMaxQueued) run_next();
  return end();
}

bool Stream::run_next() {
  const Queued& next = queue_.front();
  for (const Marker& marker : next.after) {
    if (!marker.advance()) return false;
  }
  if (context->status == CUDA_SUCCESS && next.work.ready && !next.work.ready()) return false;
  try {
    if (context->status == CUDA_SUCCESS) next.work.run();
  } catch (const Fault& fault) {
    context->fail(next.work.name, fault);
  }
  queue_.pop_front();
  ++finished_;
  return true;
}

std::shared_ptr<Stream> find_stream(CUstream handle) {
  if (!handle || handle == CU_STREAM_LEGACY) return current_context().legacy_stream;
  if (handle == CU_STREAM_PER_THREAD) refuse_unmodelled("the per-thread default stream");
  const auto stream = streams.at(handle);
  stream->context->require_healthy();
  return stream;
}

}  // namespace gpusim

using namespace gpusim;

CUresult cuStreamCreate(CUstream* handle, unsigned flags) {
  return driver_call([&] {
    Context& context = current_context();
    require(handle && flags <= CU_STREAM_NON_BLOCKING);
    std::erase_if(context.streams,
                  [](auto& old) { return old->destroyed && old->end().reached(); });
    context.streams.push_back(
        std::make_shared<Stream>(context.shared_from_this(), flags != CU_STREAM_NON_BLOCKING));
    *handle = streams.add(context.streams.back());
  });
}

CUresult cuStreamDestroy_v2(CUstream handle) {
  return driver_call([&] {
    streams.at(handle)->destroyed = true;  // Its work still runs.
    streams.at(handle)->capture.reset();
    streams.remove(handle);
  });
}

CUresult cuStreamSynchronize(CUstream handle) {
  return driver_call([&] {
    const auto stream = find_stream(handle);
    for (const Marker& marker : awaited_with(*stream)) marker.reach();
    stream->end().synchronise();
  });
}

CUresult cuStreamQuery(CUstream handle) {
  return driver_call([&] {
    const auto stream = find_stream(handle);
    for (const Marker& marker : awaited_with(*stream)) marker.poll();
    stream->end().poll();
  });
}
