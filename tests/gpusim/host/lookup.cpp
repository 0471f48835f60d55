// Finding functions and error texts by name, in tables that exports.py makes from the headers.
#include <cudaTypedefs.h>
#include <dlfcn.h>

#include <cstring>

#include "core.hpp"

namespace gpusim {
namespace {

struct EntryPoint {
  const char* name;
  int version;
  const char* symbol;
};

struct ErrorText {
  CUresult status;
  const char* name;
  const char* description;
};

#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
#include "driver_tables.inc"

CUresult find_error_text(CUresult status, const char* ErrorText::* field, const char** result) {
  *result = nullptr;
  for (const ErrorText& text : kErrorTexts) {
    if (text.status == status) *result = text.*field;
  }
  return *result ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

}  // namespace
}  // namespace gpusim

using namespace gpusim;

CUresult cuGetErrorName(CUresult status, const char** name) {
  return find_error_text(status, &ErrorText::name, name);
}

CUresult cuGetErrorString(CUresult status, const char** description) {
  return find_error_text(status, &ErrorText::description, description);
}

CUresult cuGetProcAddress_v2(const char* name, void** function, int version, cuuint64_t flags,
                             CUdriverProcAddressQueryResult* outcome) {
  if (flags & CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM) {
    report("the per-thread default stream is not modelled");
    return CUDA_ERROR_NOT_SUPPORTED;
  }
  static void* const driver = dlopen("libcuda.so.1", RTLD_NOW);
  *function = nullptr;
  for (const EntryPoint& entry : kEntryPoints) {
    if (entry.version <= version && !std::strcmp(entry.name, name)) {
      *function = dlsym(driver, entry.symbol);
    }
  }
  if (outcome) {
    *outcome = *function ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
  }
  return CUDA_SUCCESS;
}
