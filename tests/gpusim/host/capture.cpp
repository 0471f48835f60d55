// Capturing a stream into a graph, and launching that.
#include "capture.hpp"

#include <optional>
#include <utility>

#include "context.hpp"

namespace gpusim {
namespace {

struct Graph {
  std::shared_ptr<Context> context;
  std::vector<Work> nodes;
  std::optional<Marker> last_launch;
};

auto& graphs = immortal<Registry<CUgraph, Graph, CUDA_ERROR_INVALID_VALUE>>();
auto& executables = immortal<Registry<CUgraphExec, Graph, CUDA_ERROR_INVALID_VALUE>>();

bool binds_this_thread(const Capture& capture) {
  if (capture.mode == CU_STREAM_CAPTURE_MODE_RELAXED) return false;
  return capture.mode == CU_STREAM_CAPTURE_MODE_GLOBAL ||
         capture.thread == std::this_thread::get_id();
}

}  // namespace

void Capture::spoil(const std::string& culprit, CUresult status) {
  report(culprit + " during a capture");
  spoilt = true;
  throw Refusal{status};
}

void forbid_unsafe_call(const std::string& what) {
  for (const auto& [handle, context] : contexts.objects) {
    for (const auto& stream : context->streams) {
      if (stream->capture && binds_this_thread(*stream->capture)) stream->capture->spoil(what);
    }
  }
}

void forbid_context_wait(const Context& context) {
  for (const auto& stream : context.streams) {
    if (stream->capture) stream->capture->spoil("a wait for the context");
  }
}

void forbid_unmodelled_capture(const Stream& stream, const std::string& what) {
  if (stream.capture) stream.capture->spoil(what + " is not modelled", CUDA_ERROR_NOT_SUPPORTED);
}

}  // namespace gpusim

using namespace gpusim;

CUresult cuStreamBeginCapture_v2(CUstream handle, CUstreamCaptureMode mode) {
  return driver_call([&] {
    const auto stream = find_stream(handle);
    require(stream != stream->context->legacy_stream, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    require(unsigned(mode) <= CU_STREAM_CAPTURE_MODE_RELAXED);
    require(!stream->capture, CUDA_ERROR_ILLEGAL_STATE);
    stream->capture = std::make_shared<Capture>(mode);
    stream->capture->spoilt = is_planted("capture");
    ++counters.captures;
  });
}

CUresult cuStreamIsCapturing(CUstream handle, CUstreamCaptureStatus* status) {
  return driver_call([&] {
    const auto capture = find_stream(handle)->capture;
    store(status, !capture          ? CU_STREAM_CAPTURE_STATUS_NONE
                  : capture->spoilt ? CU_STREAM_CAPTURE_STATUS_INVALIDATED
                                    : CU_STREAM_CAPTURE_STATUS_ACTIVE);
  });
}

CUresult cuStreamEndCapture(CUstream handle, CUgraph* graph) {
  return driver_call([&] {
    const auto stream = find_stream(handle);
    store(graph, nullptr);
    require(bool(stream->capture), CUDA_ERROR_ILLEGAL_STATE);
    require(stream->capture->mode == CU_STREAM_CAPTURE_MODE_RELAXED ||
                stream->capture->thread == std::this_thread::get_id(),
            CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD);
    const auto capture = std::exchange(stream->capture, nullptr);
    require(!capture->spoilt, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
    *graph = graphs.add(std::make_shared<Graph>(stream->context, std::move(capture->nodes)));
    ++counters.live_graphs;
  });
}

CUresult cuGraphDestroy(CUgraph graph) {
  return driver_call([&] {
    graphs.remove(graph);
    --counters.live_graphs;
  });
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec* executable, CUgraph graph,
                                     unsigned long long flags) {
  return driver_call([&] {
    current_context();
    if (flags) refuse_unmodelled("a flag of cuGraphInstantiate");
    require(!is_planted("instantiate"), CUDA_ERROR_OUT_OF_MEMORY);
    store(executable, executables.add(std::make_shared<Graph>(*graphs.at(graph))));
    ++counters.live_graphs;
  });
}

CUresult cuGraphExecDestroy(CUgraphExec executable) {
  return driver_call([&] {
    executables.remove(executable);  // Launches that are queued still run.
    --counters.live_graphs;
  });
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream_handle) {
  return driver_call([&] {
    Graph& graph = *executables.at(executable);
    const auto stream = find_stream(stream_handle);
    require(graph.context.get() == &current_context() && graph.context == stream->context);
    forbid_unmodelled_capture(*stream, "a graph's launch");
    if (graph.last_launch) stream->enqueue({"wait", [] {}}, {*graph.last_launch});
    for (const Work& node : graph.nodes) stream->enqueue(node);
    graph.last_launch = stream->end();
    counters.graph_launches += 1;
    counters.graph_nodes += graph.nodes.size();
  });
}
