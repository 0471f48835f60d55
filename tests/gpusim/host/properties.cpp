// What a device says about itself: an H100's limits, but few multiprocessors, to keep grids small.
#include "properties.hpp"

#include <cstdio>

#include "context.hpp"

namespace gpusim {
namespace {

int attribute_value(CUdevice_attribute attribute, CUdevice device) {
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return kArchitecture / 10;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: return kArchitecture % 10;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK: return kMaxBlockThreads;
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X: return kMaxBlock.x;
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y: return kMaxBlock.y;
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z: return kMaxBlock.z;
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X: return kMaxGrid.x;
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y: return kMaxGrid.y;
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z: return kMaxGrid.z;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK: return kDefaultSharedBytes;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: return kMaxSharedBytes;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR: return kMaxSharedBytes + 1024;
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK:
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR: return kBlockRegisters;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR: return 2048;
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCKS_PER_MULTIPROCESSOR: return 32;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return 4;
    case CU_DEVICE_ATTRIBUTE_WARP_SIZE: return 32;
    case CU_DEVICE_ATTRIBUTE_TOTAL_CONSTANT_MEMORY: return 65536;
    case CU_DEVICE_ATTRIBUTE_MAX_PITCH: return INT32_MAX;
    case CU_DEVICE_ATTRIBUTE_TEXTURE_ALIGNMENT: return 512;
    case CU_DEVICE_ATTRIBUTE_CLOCK_RATE:
    case CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE: return 1000000;
    case CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH: return 64;
    case CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE: return 1 << 20;
    case CU_DEVICE_ATTRIBUTE_ASYNC_ENGINE_COUNT: return 2;
    case CU_DEVICE_ATTRIBUTE_PCI_BUS_ID: return device + 1;
    case CU_DEVICE_ATTRIBUTE_GPU_OVERLAP:
    case CU_DEVICE_ATTRIBUTE_CONCURRENT_KERNELS:
    case CU_DEVICE_ATTRIBUTE_CAN_MAP_HOST_MEMORY:
    case CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING: return 1;
    default:  // Any other feature is absent.
      require(attribute > 0 && attribute < CU_DEVICE_ATTRIBUTE_MAX);
      return 0;
  }
}

template <class T>
CUresult answer(CUdevice device, T* result, std::type_identity_t<T> value) {
  return driver_call([&] {
    require_device(device);
    store(result, value);
  });
}

}  // namespace

void require_device(CUdevice device) {
  require(device >= 0 && device < settings.device_count, CUDA_ERROR_INVALID_DEVICE);
}

}  // namespace gpusim

using namespace gpusim;

CUresult cuDeviceGetCount(int* count) {
  return driver_call([&] { store(count, settings.device_count); });
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) { return answer(ordinal, device, ordinal); }

CUresult cuDeviceTotalMem_v2(size_t* bytes, CUdevice device) {
  return answer(device, bytes, settings.memory_bytes);
}

CUresult cuDeviceComputeCapability(int* major, int* minor, CUdevice device) {
  answer(device, major, kArchitecture / 10);
  return answer(device, minor, kArchitecture % 10);
}

CUresult cuDeviceGetName(char* name, int capacity, CUdevice device) {
  return driver_call([&] {
    require_device(device);
    require(name && capacity > 0);
    std::snprintf(name, capacity, "Simulated GPU (gpusim)");
  });
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  return driver_call([&] {
    require_device(device);
    store(value, attribute_value(attribute, device));
  });
}

CUresult cuDeviceCanAccessPeer(int* can, CUdevice device, CUdevice peer) {
  return driver_call([&] {
    require_device(device);
    require_device(peer);
    store(can, 0);
  });
}
