// Modules and their kernels.
#pragma once

#include <vector>

#include "context.hpp"

namespace gpusim {

struct Parameter {
  unsigned offset, bytes;
};

// Its limits and parameters are those that the real compiler recorded.
struct Function {
  std::shared_ptr<Context> context;
  std::string name;
  unsigned id;  // In the device process.
  unsigned max_threads, registers, static_shared_bytes, max_dynamic_shared_bytes;
  std::vector<Parameter> parameters;

  // The largest block for which there are enough registers.
  unsigned threads_that_fit() const;
};

inline auto& functions = immortal<Registry<CUfunction, Function>>();

}  // namespace gpusim
