#include "module.hpp"

#include <unistd.h>

#include <fstream>
#include <sstream>

#include "image.hpp"
#include "properties.hpp"

namespace gpusim {
namespace {

struct Module {
  std::shared_ptr<Context> context;
  std::map<std::string, CUfunction> kernels;
};

auto& modules = immortal<Registry<CUmodule, Module>>();

// Returns the path, less its suffix, of the files that kernels/build_module.py writes.
std::string build_unless_cached(std::string_view image) {
  const std::string stem = kModuleFolder + ("/" + hex(std::hash<std::string_view>()(image)));
  const auto is_built = [&] { return ::access((stem + ".kernels").c_str(), R_OK) == 0; };
  if (!is_built()) {
    const std::string cubin_path = stem + "." + std::to_string(getpid()) + ".cubin";
    std::ofstream(cubin_path, std::ios::binary) << image;
    run_module_builder(cubin_path, stem);
    unlink(cubin_path.c_str());
    require(is_built(), CUDA_ERROR_NOT_SUPPORTED);
  }
  return stem;
}

Function parse_function(const std::string& line) {
  Function function{};
  std::istringstream fields(line);
  fields >> function.name >> function.max_threads >> function.registers >>
      function.static_shared_bytes;
  for (Parameter next; fields >> next.offset >> next.bytes;) function.parameters.push_back(next);
  function.max_dynamic_shared_bytes = kDefaultSharedBytes - function.static_shared_bytes;
  return function;
}

CUmodule load_module(const void* image) {
  const auto module = std::make_shared<Module>();
  module->context = current_context().shared_from_this();
  const std::string stem = build_unless_cached(checked_image(image));
  std::ifstream listing(stem + ".kernels");
  for (std::string line; std::getline(listing, line);) {
    const auto function = std::make_shared<Function>(parse_function(line));
    function->context = module->context;
    Request request{Command::kLoadKernel};
    request.kernel = module->kernels.size();
    try {
      function->id = module->context->process.ask(request, stem + ".so" + '\0').kernel;
    } catch (const Fault& fault) {
      module->context->fail("loading " + function->name, fault);
      throw Refusal{fault.status};
    }
    module->kernels[function->name] = functions.add(function);
  }
  return modules.add(module);
}

int function_attribute(const Function& function, CUfunction_attribute attribute) {
  switch (attribute) {
    case CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK:
      return std::min(function.max_threads, function.threads_that_fit());
    case CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES: return function.static_shared_bytes;
    case CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES: return function.max_dynamic_shared_bytes;
    case CU_FUNC_ATTRIBUTE_NUM_REGS: return function.registers;
    case CU_FUNC_ATTRIBUTE_BINARY_VERSION: return kArchitecture;
    default: refuse_unmodelled("function attribute " + std::to_string(attribute));
  }
}

}  // namespace

unsigned Function::threads_that_fit() const {
  const unsigned per_warp = (registers + 7) / 8 * 8 * 32;
  return kBlockRegisters / per_warp / 4 * 4 * 32;  // Warps get their registers four at a time.
}

}  // namespace gpusim

using namespace gpusim;

CUresult cuModuleLoadData(CUmodule* handle, const void* image) {
  return driver_call([&] { store(handle, load_module(image)); });
}

// The options steer the compiling of PTX, which a cubin does not need, so its logs are empty.
CUresult cuModuleLoadDataEx(CUmodule* handle, const void* image, unsigned count,
                            CUjit_option* options, void** values) {
  for (unsigned i = 0; i < count; ++i) {
    if (options[i] == CU_JIT_INFO_LOG_BUFFER_SIZE_BYTES ||
        options[i] == CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES) {
      values[i] = nullptr;
    }
  }
  return cuModuleLoadData(handle, image);
}

CUresult cuModuleUnload(CUmodule handle) {
  return driver_call([&] {
    for (const auto& [name, function] : modules.at(handle)->kernels) functions.remove(function);
    modules.remove(handle);
  });
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule handle, const char* name) {
  return driver_call([&] {
    const auto module = modules.at(handle);
    module->context->require_healthy();
    require(name);
    require(module->kernels.contains(name), CUDA_ERROR_NOT_FOUND);
    store(function, module->kernels[name]);
  });
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction handle) {
  return driver_call([&] { store(value, function_attribute(*functions.at(handle), attribute)); });
}

CUresult cuFuncSetAttribute(CUfunction handle, CUfunction_attribute attribute, int value) {
  return driver_call([&] {
    Function& function = *functions.at(handle);
    if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) {
      refuse_unmodelled("setting function attribute " + std::to_string(attribute));
    }
    require(value >= 0 && value + function.static_shared_bytes <= kMaxSharedBytes);
    function.max_dynamic_shared_bytes = value;
  });
}

// PyCUDA calls this before a launch that gives the shape again.
CUresult cuFuncSetBlockShape(CUfunction handle, int x, int y, int z) {
  return driver_call([&] {
    functions.at(handle);
    require(x > 0 && y > 0 && z > 0);
  });
}
