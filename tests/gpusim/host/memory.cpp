#include "memory.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>

#include "capture.hpp"
#include "context.hpp"

namespace gpusim {
namespace {

constexpr size_t kPageBytes = 4096, kAlignment = 256, kGapBytes = 256 * 1024;

auto& allocations = immortal<std::map<CUdeviceptr, Allocation>>();
size_t used_bytes[kMaxDevices];
// Only ever grows, so that a pointer to freed memory stays invalid.
CUdeviceptr next_address = kArenaStart + kGapBytes;

size_t round_up(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }

// An allocation ends as near to the end of its last page as its alignment allows.
size_t page_bytes(const Allocation& a) { return round_up(a.bytes, kPageBytes); }
size_t lead_bytes(const Allocation& a) { return page_bytes(a) - round_up(a.bytes, kAlignment); }
CUdeviceptr first_page(const Allocation& a) { return a.address - lead_bytes(a); }

void tell(Context& context, Command command, const Allocation& allocation) {
  if (context.status != CUDA_SUCCESS) return;
  try {
    context.process.ask({command, first_page(allocation), page_bytes(allocation)});
  } catch (const Fault& fault) {
    context.fail("mapping memory", fault);
  }
}

void tell_users(Command command, const Allocation& allocation) {
  for (auto& [handle, context] : contexts.objects) {
    if (allocation.pinned || context.get() == allocation.context) {
      tell(*context, command, allocation);
    }
  }
}

void* reserve(CUdeviceptr address, size_t bytes, int placement) {
  return mmap(reinterpret_cast<void*>(address), bytes, PROT_NONE,
              MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | placement, -1, 0);
}

CUdeviceptr allocate(size_t bytes, bool pinned) {
  Context& context = current_context();
  forbid_unsafe_call("an allocation");
  require(bytes > 0);
  const size_t available = settings.memory_bytes - (pinned ? 0 : used_bytes[context.device]);
  require(bytes <= available && in_arena(next_address + bytes + 2 * kGapBytes),
          CUDA_ERROR_OUT_OF_MEMORY);

  // A signalling NaN, which any arithmetic changes, and unlike its neighbours', which a copy does.
  static unsigned serial = 0;
  Allocation fresh{0, bytes, &context, pinned, nullptr, 0x7f810000 + serial++ % 0x3f0000};
  void* pages = mmap(pinned ? reinterpret_cast<void*>(next_address) : nullptr, page_bytes(fresh),
                     PROT_READ | PROT_WRITE, MAP_SHARED | MAP_POPULATE | (pinned ? MAP_FIXED : 0),
                     arena_fd, next_address - kArenaStart);
  require(pages != MAP_FAILED, CUDA_ERROR_OUT_OF_MEMORY);
  fresh.address = next_address + lead_bytes(fresh);
  fresh.storage = static_cast<char*>(pages) + lead_bytes(fresh);
  next_address += page_bytes(fresh) + kGapBytes;

  const size_t whole_words = bytes / 4 * 4;
  fill_words(pages, lead_bytes(fresh), fresh.canary);
  fill_words(fresh.storage, whole_words, kPoison);
  fill_words(fresh.storage + whole_words, round_up(bytes, kAlignment) - whole_words, fresh.canary);
  allocations[fresh.address] = fresh;
  tell_users(Command::kMap, fresh);
  if (!pinned) {
    used_bytes[context.device] += bytes;
    counters.allocations += 1;
    counters.live_bytes += bytes;
  }
  return fresh.address;
}

void release(const Allocation old) {
  tell_users(Command::kUnmap, old);
  if (old.pinned) {
    reserve(first_page(old), page_bytes(old), MAP_FIXED);
  } else {
    munmap(old.storage - lead_bytes(old), page_bytes(old));
    used_bytes[old.context->device] -= old.bytes;
    counters.frees += 1;
    counters.live_bytes -= old.bytes;
  }
  fallocate(arena_fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, first_page(old) - kArenaStart,
            page_bytes(old));
  allocations.erase(old.address);
}

// Like the driver, waits for the work that may still use the memory.
void free_memory(CUdeviceptr address, bool pinned) {
  if (!address) return;
  current_context();
  forbid_unsafe_call("a free");
  const Allocation* allocation = find_allocation(address);
  require(allocation && allocation->address == address && allocation->pinned == pinned);
  for (auto& [handle, context] : std::map(contexts.objects)) {
    if (pinned || context.get() == allocation->context) context->drain();
  }
  allocation->context->require_healthy();
  release(*allocation);
}

// `from` and `to` are offsets from the allocation's start, and `to` is a multiple of 4.
bool canary_intact(const Allocation& allocation, long from, long to) {
  unsigned changed = 0;
  for (; from % 4; ++from) {
    changed |= uint8_t(allocation.storage[from]) ^ uint8_t(allocation.canary >> from % 4 * 8);
  }
  const auto* words = reinterpret_cast<const unsigned*>(allocation.storage);
  for (long i = from / 4; i < to / 4; ++i) changed |= words[i] ^ allocation.canary;
  return !changed;
}

std::string describe(const Allocation& allocation) {
  const std::string device = "device " + std::to_string(allocation.context->device) + "'s";
  return (allocation.pinned ? "the pinned" : device) + " allocation of " +
         std::to_string(allocation.bytes) + " bytes at " + hex(allocation.address);
}

}  // namespace

void open_arena() {
  arena_fd = memfd_create("gpusim", MFD_CLOEXEC);
  const bool opened = arena_fd >= 0 && ftruncate(arena_fd, kArenaBytes) == 0 &&
                      reserve(kArenaStart, kArenaBytes, MAP_FIXED_NOREPLACE) != MAP_FAILED;
  if (!opened) report(std::string("cannot reserve device addresses: ") + std::strerror(errno));
  require(opened, CUDA_ERROR_OPERATING_SYSTEM);
}

void share_pinned_memory_with(Context& context) {
  for (const auto& [address, allocation] : allocations) {
    if (allocation.pinned) tell(context, Command::kMap, allocation);
  }
}

void release_memory_of(const Context& context) {
  for (auto next = allocations.begin(); next != allocations.end();) {
    const Allocation& allocation = (next++)->second;
    if (allocation.context == &context) release(allocation);
  }
}

const Allocation* find_allocation(CUdeviceptr address) {
  auto after = allocations.upper_bound(address);
  if (after == allocations.begin()) return nullptr;
  const Allocation& candidate = (--after)->second;
  return candidate.holds(address, 1) ? &candidate : nullptr;
}

bool in_arena(CUdeviceptr address) { return address - kArenaStart < kArenaBytes; }

std::string describe_address(CUdeviceptr address) {
  if (!in_arena(address)) return hex(address) + " (not device memory)";
  const auto near = allocations.upper_bound(address + kGapBytes / 2);
  if (near != allocations.begin()) {
    const Allocation& allocation = std::prev(near)->second;
    if (address < allocation.address + allocation.bytes + kGapBytes / 2) {
      const long offset = address - allocation.address;
      return hex(address) + " (byte " + std::to_string(offset) + " of " + describe(allocation) +
             ")";
    }
  }
  return hex(address) + " (freed, or far out of bounds)";
}

char* access(CUdeviceptr address, size_t bytes, const Context* user) {
  const Allocation* found = find_allocation(address);
  const bool reachable = found && (!user || found->pinned || found->context == user);
  if (!reachable || !found->holds(address, bytes)) {
    const CUdeviceptr culprit = reachable ? found->address + found->bytes : address;
    throw Fault{CUDA_ERROR_ILLEGAL_ADDRESS, "illegal address " + describe_address(culprit)};
  }
  return found->storage + (address - found->address);
}

void check_canaries(const Context& context) {
  for (const auto& [address, allocation] : allocations) {
    if (allocation.context != &context) continue;
    const long lead = std::min(lead_bytes(allocation), kAlignment);
    if (!canary_intact(allocation, -lead, 0)) {
      throw Fault{CUDA_ERROR_ILLEGAL_ADDRESS, "write before the start of " + describe(allocation)};
    }
    if (!canary_intact(allocation, allocation.bytes, round_up(allocation.bytes, kAlignment))) {
      throw Fault{CUDA_ERROR_ILLEGAL_ADDRESS, "write past the end of " + describe(allocation)};
    }
  }
}

}  // namespace gpusim

using namespace gpusim;

CUresult cuMemAlloc_v2(CUdeviceptr* address, size_t bytes) {
  return driver_call([&] { store(address, allocate(bytes, false)); });
}

CUresult cuMemFree_v2(CUdeviceptr address) {
  return driver_call([&] { free_memory(address, false); });
}

CUresult cuMemHostAlloc(void** address, size_t bytes, unsigned) {
  return driver_call([&] { store(address, reinterpret_cast<void*>(allocate(bytes, true))); });
}

CUresult cuMemAllocHost_v2(void** address, size_t bytes) {
  return cuMemHostAlloc(address, bytes, 0);
}

CUresult cuMemFreeHost(void* address) {
  return driver_call([&] { free_memory(reinterpret_cast<CUdeviceptr>(address), true); });
}

CUresult cuMemHostGetDevicePointer_v2(CUdeviceptr* address, void* host, unsigned flags) {
  return driver_call([&] {
    current_context();
    const Allocation* allocation = find_allocation(reinterpret_cast<CUdeviceptr>(host));
    require(allocation && allocation->pinned && flags == 0);
    store(address, reinterpret_cast<CUdeviceptr>(host));
  });
}

CUresult cuMemGetInfo_v2(size_t* available, size_t* total) {
  return driver_call([&] {
    store(available, settings.memory_bytes - used_bytes[current_context().device]);
    store(total, settings.memory_bytes);
  });
}

CUresult cuMemGetAddressRange_v2(CUdeviceptr* start, size_t* bytes, CUdeviceptr address) {
  return driver_call([&] {
    current_context();
    const Allocation* allocation = find_allocation(address);
    require(allocation, CUDA_ERROR_NOT_FOUND);
    if (start) *start = allocation->address;
    if (bytes) *bytes = allocation->bytes;
  });
}

static void get_attribute(void* result, CUpointer_attribute attribute, CUdeviceptr address) {
  const Allocation* found = find_allocation(address);
  const auto answer = [&](auto value) { std::memcpy(result, &value, sizeof value); };
  switch (attribute) {
    case CU_POINTER_ATTRIBUTE_CONTEXT: return answer(found ? found->context->handle : nullptr);
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL: return answer(found ? found->context->device : 0);
    case CU_POINTER_ATTRIBUTE_DEVICE_POINTER: return answer(found ? address : 0);
    case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR: return answer(found ? found->address : 0);
    case CU_POINTER_ATTRIBUTE_RANGE_SIZE: return answer(found ? found->bytes : 0);
    case CU_POINTER_ATTRIBUTE_IS_MANAGED: return answer(0u);
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
      return answer(!found ? 0 : found->pinned ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE);
    default: refuse_unmodelled("pointer attribute " + std::to_string(attribute));
  }
}

CUresult cuPointerGetAttribute(void* result, CUpointer_attribute attribute, CUdeviceptr address) {
  return driver_call([&] {
    require(find_allocation(address) && result);
    get_attribute(result, attribute, address);
  });
}

// A CUDA-aware MPI asks these two about every buffer. This one answers zeros for other memory.
CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute* attributes, void** results,
                                CUdeviceptr address) {
  return driver_call([&] {
    for (unsigned i = 0; i < count; ++i) get_attribute(results[i], attributes[i], address);
  });
}

// Only memory from cuMemMap has a handle, and there is none here.
CUresult cuMemRetainAllocationHandle(CUmemGenericAllocationHandle*, void*) {
  return driver_call([&] { require(false); });
}
