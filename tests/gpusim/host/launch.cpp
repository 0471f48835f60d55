// Checking and queueing a kernel launch.
#include <cstring>

#include "module.hpp"
#include "properties.hpp"

namespace gpusim {
namespace {

bool within(Index3 size, Index3 most) {
  return size.x && size.y && size.z && size.x <= most.x && size.y <= most.y && size.z <= most.z;
}

size_t argument_bytes(const Function& function) {
  const auto& parameters = function.parameters;
  const size_t bytes = parameters.empty() ? 0 : parameters.back().offset + parameters.back().bytes;
  if (bytes > kMaxPayloadBytes) refuse_unmodelled("a kernel with over 4 KB of parameters");
  return bytes;
}

std::string arguments_from_pointers(const Function& function, void** pointers) {
  std::string packed(argument_bytes(function), '\0');
  for (const Parameter& parameter : function.parameters) {
    require(pointers && *pointers);
    std::memcpy(&packed[parameter.offset], *pointers++, parameter.bytes);
  }
  return packed;
}

std::string arguments_from_buffer(const Function& function, void** extra) {
  const char* buffer = nullptr;
  size_t bytes = 0;
  for (; extra[0] != CU_LAUNCH_PARAM_END; extra += 2) {
    if (extra[0] == CU_LAUNCH_PARAM_BUFFER_POINTER) {
      buffer = static_cast<const char*>(extra[1]);
    } else {
      require(extra[0] == CU_LAUNCH_PARAM_BUFFER_SIZE);
      bytes = *static_cast<size_t*>(extra[1]);
    }
  }
  if (bytes != argument_bytes(function)) {
    report("kernel " + function.name + " takes " + std::to_string(argument_bytes(function)) +
           " bytes of arguments, but was given " + std::to_string(bytes));
    throw Refusal{bytes > argument_bytes(function) ? CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES
                                                   : CUDA_ERROR_INVALID_VALUE};
  }
  require(buffer || bytes == 0);
  return std::string(buffer, buffer + bytes);
}

}  // namespace
}  // namespace gpusim

using namespace gpusim;

CUresult cuLaunchKernel(CUfunction handle, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                        CUstream stream_handle, void** pointers, void** extra) {
  return driver_call([&] {
    const Context& context = current_context();
    const auto function = functions.at(handle);
    const auto stream = find_stream(stream_handle);
    require(function->context.get() == &context && stream->context.get() == &context,
            CUDA_ERROR_INVALID_HANDLE);
    const Index3 grid{grid_x, grid_y, grid_z}, block{block_x, block_y, block_z};
    require(within(grid, kMaxGrid) && within(block, kMaxBlock));
    const unsigned threads = block_x * block_y * block_z;
    require(threads <= std::min(function->max_threads, kMaxBlockThreads));
    require(threads <= function->threads_that_fit(), CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES);
    require(shared_bytes <= function->max_dynamic_shared_bytes);
    require(!(pointers && extra));
    const std::string arguments = extra ? arguments_from_buffer(*function, extra)
                                        : arguments_from_pointers(*function, pointers);
    stream->count(counters.launches);
    stream->enqueue({"kernel " + function->name, [=] {
                       Request request{Command::kLaunch};
                       request.kernel = function->id;
                       request.grid = grid;
                       request.block = block;
                       request.static_shared_bytes = function->static_shared_bytes;
                       request.dynamic_shared_bytes = shared_bytes;
                       request.start_reversed = settings.eager;
                       function->context->process.ask(request, arguments);
                       check_canaries(*function->context);
                     }});
  });
}
