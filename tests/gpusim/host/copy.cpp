// Copies and fills. Each takes effect as late, and blocks as little, as CUDA's rules allow.
#include <algorithm>
#include <cstring>

#include "capture.hpp"
#include "context.hpp"

namespace gpusim {
namespace {

enum class Call { kBlocking, kAsync };

// The bytes of a copy: `count` rows, each `width` bytes long.
struct Rows {
  size_t width, count = 1;
  size_t bytes() const { return width * count; }
};

// One end of a copy.
struct Side {
  CUdeviceptr address;
  bool on_device;
  size_t pitch = 0;

  bool pageable() const { return !in_arena(address); }
  size_t span(Rows rows) const { return (rows.count - 1) * pitch + rows.width; }

  void validate(Rows rows) const {
    require(address && (rows.count == 1 || pitch >= rows.width));
    if (pageable() && !on_device) return;
    const Allocation* allocation = find_allocation(address);
    require(allocation && allocation->holds(address, span(rows)));
    require(on_device || allocation->pinned);
  }

  char* bytes(Rows rows) const {
    return pageable() ? reinterpret_cast<char*>(address) : access(address, span(rows), nullptr);
  }
};

Side device_side(CUdeviceptr address) { return {address, true}; }
Side host_side(const void* address) { return {reinterpret_cast<CUdeviceptr>(address), false}; }

Side either_side(CUdeviceptr address) {
  const Allocation* allocation = find_allocation(address);
  return {address, allocation && !allocation->pinned};
}

Side side_of_2d(CUmemorytype type, const void* host, CUdeviceptr device, size_t x, size_t y,
                size_t pitch) {
  if (type == CU_MEMORYTYPE_ARRAY) refuse_unmodelled("a CUDA array");
  const Side base = type == CU_MEMORYTYPE_HOST     ? host_side(host)
                    : type == CU_MEMORYTYPE_DEVICE ? device_side(device)
                                                   : either_side(device);
  return {base.address + y * pitch + x, base.on_device, pitch};
}

void copy_rows(Side to, Side from, Rows rows) {
  char *target = to.bytes(rows), *source = from.bytes(rows);
  if (rows.count == 1 && target != source && target < source + rows.width &&
      source < target + rows.width) {
    throw Fault{CUDA_ERROR_ILLEGAL_ADDRESS, "source and destination overlap"};
  }
  for (size_t row = 0; row < rows.count; ++row) {
    std::memmove(target + row * to.pitch, source + row * from.pitch, rows.width);
  }
}

void copy(Side to, Side from, Rows rows, CUstream stream_handle, Call call) {
  current_context();
  const auto stream = find_stream(stream_handle);
  if (rows.bytes() == 0) return;
  forbid_unmodelled_capture(*stream, "a copy");
  to.validate(rows);
  from.validate(rows);
  if (to.on_device) {
    (from.on_device ? counters.bytes_on_device : counters.bytes_to_device) += rows.bytes();
  } else if (from.on_device) {
    counters.bytes_to_host += rows.bytes();
  }

  if (from.pageable() && to.on_device) {
    // The buffer is read before the call returns, but its bytes may land much later.
    if (call == Call::kBlocking) stream->enqueue({"wait", [] {}}).synchronise();
    const auto staged = std::make_shared<std::string>(from.bytes(rows), from.span(rows));
    stream->enqueue({"copy", [=] {
                       copy_rows(to, {host_side(staged->data()).address, false, from.pitch}, rows);
                     }});
    return;
  }
  const Marker done = stream->enqueue({"copy", [=] { copy_rows(to, from, rows); }});
  if (call == Call::kBlocking && !(to.on_device && from.on_device)) done.synchronise();
}

void copy_2d(const CUDA_MEMCPY2D* c, CUstream stream, Call call) {
  require(c);
  copy(side_of_2d(c->dstMemoryType, c->dstHost, c->dstDevice, c->dstXInBytes, c->dstY, c->dstPitch),
       side_of_2d(c->srcMemoryType, c->srcHost, c->srcDevice, c->srcXInBytes, c->srcY, c->srcPitch),
       {c->WidthInBytes, c->Height}, stream, call);
}

void copy_3d(const CUDA_MEMCPY3D* c, CUstream stream, Call call) {
  require(c && (c->Depth <= 1 || std::min(c->srcHeight, c->dstHeight) >= c->Height));
  for (size_t z = 0; z < c->Depth; ++z) {
    const size_t to_y = (c->dstZ + z) * c->dstHeight + c->dstY;
    const size_t from_y = (c->srcZ + z) * c->srcHeight + c->srcY;
    copy(
        side_of_2d(c->dstMemoryType, c->dstHost, c->dstDevice, c->dstXInBytes, to_y, c->dstPitch),
        side_of_2d(c->srcMemoryType, c->srcHost, c->srcDevice, c->srcXInBytes, from_y, c->srcPitch),
        {c->WidthInBytes, c->Height}, stream, call);
  }
}

// Even the forms without "Async" do not wait.
template <class T>
CUresult fill(CUdeviceptr address, T value, size_t count, CUstream stream_handle) {
  return driver_call([&] {
    current_context();
    const auto stream = find_stream(stream_handle);
    if (count == 0) return;
    require(address % sizeof(T) == 0 && count < kArenaBytes);
    device_side(address).validate({count * sizeof(T)});
    stream->count(counters.memsets);
    stream->enqueue({"memset", [=, user = stream->context.get()] {
                       char* start = access(address, count * sizeof(T), user);
                       std::fill_n(reinterpret_cast<T*>(start), count, value);
                     }});
  });
}

}  // namespace
}  // namespace gpusim

using namespace gpusim;

CUresult cuMemcpyHtoD_v2(CUdeviceptr to, const void* from, size_t bytes) {
  return driver_call([&] { copy(device_side(to), host_side(from), {bytes}, 0, Call::kBlocking); });
}

CUresult cuMemcpyDtoH_v2(void* to, CUdeviceptr from, size_t bytes) {
  return driver_call([&] { copy(host_side(to), device_side(from), {bytes}, 0, Call::kBlocking); });
}

CUresult cuMemcpyDtoD_v2(CUdeviceptr to, CUdeviceptr from, size_t bytes) {
  return cuMemcpyDtoDAsync_v2(to, from, bytes, 0);
}

CUresult cuMemcpy(CUdeviceptr to, CUdeviceptr from, size_t bytes) {
  return driver_call(
      [&] { copy(either_side(to), either_side(from), {bytes}, 0, Call::kBlocking); });
}

CUresult cuMemcpy2D_v2(const CUDA_MEMCPY2D* description) {
  return driver_call([&] { copy_2d(description, 0, Call::kBlocking); });
}

CUresult cuMemcpy2DUnaligned_v2(const CUDA_MEMCPY2D* description) {
  return cuMemcpy2D_v2(description);
}

CUresult cuMemcpy3D_v2(const CUDA_MEMCPY3D* description) {
  return driver_call([&] { copy_3d(description, 0, Call::kBlocking); });
}

CUresult cuMemcpyHtoDAsync_v2(CUdeviceptr to, const void* from, size_t bytes, CUstream stream) {
  return driver_call(
      [&] { copy(device_side(to), host_side(from), {bytes}, stream, Call::kAsync); });
}

CUresult cuMemcpyDtoHAsync_v2(void* to, CUdeviceptr from, size_t bytes, CUstream stream) {
  return driver_call(
      [&] { copy(host_side(to), device_side(from), {bytes}, stream, Call::kAsync); });
}

CUresult cuMemcpyDtoDAsync_v2(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
  return driver_call(
      [&] { copy(device_side(to), device_side(from), {bytes}, stream, Call::kAsync); });
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
  return driver_call(
      [&] { copy(either_side(to), either_side(from), {bytes}, stream, Call::kAsync); });
}

CUresult cuMemcpy2DAsync_v2(const CUDA_MEMCPY2D* description, CUstream stream) {
  return driver_call([&] { copy_2d(description, stream, Call::kAsync); });
}

CUresult cuMemcpy3DAsync_v2(const CUDA_MEMCPY3D* description, CUstream stream) {
  return driver_call([&] { copy_3d(description, stream, Call::kAsync); });
}

CUresult cuMemsetD8_v2(CUdeviceptr address, unsigned char value, size_t count) {
  return fill(address, value, count, 0);
}

CUresult cuMemsetD16_v2(CUdeviceptr address, unsigned short value, size_t count) {
  return fill(address, value, count, 0);
}

CUresult cuMemsetD32_v2(CUdeviceptr address, unsigned value, size_t count) {
  return fill(address, value, count, 0);
}

CUresult cuMemsetD8Async(CUdeviceptr address, unsigned char value, size_t count, CUstream stream) {
  return fill(address, value, count, stream);
}

CUresult cuMemsetD16Async(CUdeviceptr address, unsigned short value, size_t count,
                          CUstream stream) {
  return fill(address, value, count, stream);
}

CUresult cuMemsetD32Async(CUdeviceptr address, unsigned value, size_t count, CUstream stream) {
  return fill(address, value, count, stream);
}
