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

// The CUDA runtime looks these variants up whether or not it will use them.
int refuse_per_thread_call() {
  report("the per-thread default stream is not modelled");
  return CUDA_ERROR_NOT_SUPPORTED;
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

// The runtime API needs these undocumented tables, and returns an error without them. Nothing is
// printed, because merely importing scikit-cuda makes the runtime ask.
CUresult cuGetExportTable(const void**, const CUuuid*) { return CUDA_ERROR_NOT_SUPPORTED; }

CUresult cuGetProcAddress_v2(const char* name, void** function, int version, cuuint64_t flags,
                             CUdriverProcAddressQueryResult* outcome) {
  static void* const driver = dlopen("libcuda.so.1", RTLD_NOW);
  *function = nullptr;
  for (const EntryPoint& entry : kEntryPoints) {
    if (entry.version <= version && !std::strcmp(entry.name, name)) {
      *function = dlsym(driver, entry.symbol);
    }
  }
  if (*function && flags & CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM) {
    *function = reinterpret_cast<void*>(refuse_per_thread_call);
  }
  if (outcome) {
    *outcome = *function ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
  }
  return CUDA_SUCCESS;
}
