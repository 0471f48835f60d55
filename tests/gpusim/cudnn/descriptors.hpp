// Descriptors are the real library's. Beside each we keep what it was given, to execute from.
#pragma once

#include <cudnn.h>
#include <dlfcn.h>

#include <cstring>
#include <fstream>
#include <optional>
#include <set>

#include "../host/core.hpp"
#include "arithmetic.hpp"

// Call the real library without the lock, as it may call the driver.
extern "C" void* gpusim_real_cudnn(const char* name) {
  static void* const library = dlopen(gpusim::kRealCudnn, RTLD_NOW | RTLD_LOCAL);
  void* function = library ? dlsym(library, name) : nullptr;
  if (!function) {
    gpusim::report(std::string("cannot load ") + name + " from " + gpusim::kRealCudnn);
    std::abort();
  }
  return function;
}

#define REAL_CUDNN(name) reinterpret_cast<decltype(&name)>(gpusim_real_cudnn(#name))

namespace gpusim {

using Attribute = cudnnBackendAttributeName_t;

#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
constexpr Attribute kNanPropagation = CUDNN_ATTR_POINTWISE_NAN_PROPAGATION;

struct Descriptor {
  cudnnBackendDescriptorType_t type;
  cudnnBackendDescriptor_t real;  // Null once it has been destroyed.
  bool finalized = false;
  std::map<Attribute, std::vector<int64_t>> integers;  // Enums and pointers too.
  std::map<Attribute, float> floats;
  std::map<Attribute, std::shared_ptr<Descriptor>> parts;
  std::vector<std::shared_ptr<Descriptor>> operations;  // A graph's.

  int64_t integer(Attribute name) const { return integers.at(name).at(0); }

  const Descriptor& part(Attribute name) const {
    const auto found = parts.find(name);
    if (found == parts.end()) refuse_unmodelled("a cuDNN plan that no heuristic suggested");
    return *found->second;
  }
};

inline auto& descriptors = immortal<std::map<void*, std::shared_ptr<Descriptor>>>();

inline std::shared_ptr<Descriptor> find_descriptor(void* real) {
  const auto found = descriptors.find(real);
  require(found != descriptors.end());
  return found->second;
}

// The real library cannot ask the simulated card about itself, so it is told of an H100.
inline const std::string& card_description() {
  static const std::string text = [] {
    std::ifstream file(kCardDescription);
    return std::string(std::istreambuf_iterator<char>(file), {});
  }();
  return text;
}

inline cudnnStatus_t describe_card(cudnnBackendDescriptor_t card) {
  const std::string& text = card_description();
  return REAL_CUDNN(cudnnBackendSetAttribute)(card, CUDNN_ATTR_DEVICEPROP_JSON_REPRESENTATION,
                                              CUDNN_TYPE_CHAR, text.size() + 1, text.c_str());
}

inline const cudnnBackendDescriptor_t& simulated_card() {
  static const cudnnBackendDescriptor_t card = [] {
    cudnnBackendDescriptor_t made;
    if (REAL_CUDNN(cudnnBackendCreateDescriptor)(CUDNN_BACKEND_DEVICEPROP_DESCRIPTOR, &made) ||
        describe_card(made) || REAL_CUDNN(cudnnBackendFinalize)(made)) {
      report(std::string("cuDNN does not accept ") + kCardDescription);
      std::abort();
    }
    return made;
  }();
  return card;
}

// What the real library says of the engine behind an engine config.
struct EngineFacts {
  int64_t number;
  std::set<int> notes;
};

inline EngineFacts engine_facts(cudnnBackendDescriptor_t config) {
  const auto get = REAL_CUDNN(cudnnBackendGetAttribute);
  cudnnBackendDescriptor_t engine;
  int64_t count, number, note_count;
  int notes[CUDNN_NUMERICAL_NOTE_TYPE_COUNT];
  require(!REAL_CUDNN(cudnnBackendCreateDescriptor)(CUDNN_BACKEND_ENGINE_DESCRIPTOR, &engine));
  const bool failed =
      get(config, CUDNN_ATTR_ENGINECFG_ENGINE, CUDNN_TYPE_BACKEND_DESCRIPTOR, 1, &count, &engine) ||
      get(engine, CUDNN_ATTR_ENGINE_GLOBAL_INDEX, CUDNN_TYPE_INT64, 1, &count, &number) ||
      get(engine, CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, CUDNN_TYPE_NUMERICAL_NOTE, std::size(notes),
          &note_count, notes);
  REAL_CUDNN(cudnnBackendDestroyDescriptor)(engine);
  require(!failed);
  return {number, {notes, notes + note_count}};
}

// Packed, in float32 or bf16, with its channels second or last.
struct Tensor {
  int64_t unique_id, alignment;
  std::vector<int64_t> sizes;
  bool is_bf16, is_channels_last;
  long count = 1;

  explicit Tensor(const Descriptor& tensor)
      : unique_id(tensor.integer(CUDNN_ATTR_TENSOR_UNIQUE_ID)),
        alignment(tensor.integer(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT)),
        sizes(tensor.integers.at(CUDNN_ATTR_TENSOR_DIMENSIONS)),
        is_bf16(tensor.integer(CUDNN_ATTR_TENSOR_DATA_TYPE) == CUDNN_DATA_BFLOAT16) {
    if (!is_bf16 && tensor.integer(CUDNN_ATTR_TENSOR_DATA_TYPE) != CUDNN_DATA_FLOAT) {
      refuse_unmodelled("a cuDNN tensor that is neither float32 nor bf16");
    }
    std::vector<int64_t> plain(sizes.size());
    for (long axis = sizes.size() - 1; axis >= 0; count *= sizes[axis--]) plain[axis] = count;
    std::vector<int64_t> turned = plain;
    for (size_t axis = 2; axis < sizes.size(); ++axis) turned[axis] *= sizes[1];
    turned[1] = 1;
    const auto& strides = tensor.integers.at(CUDNN_ATTR_TENSOR_STRIDES);
    if (strides != plain && strides != turned) refuse_unmodelled("a cuDNN tensor that is not packed");
    is_channels_last = strides != plain;
  }

  long bytes() const { return count * (is_bf16 ? 2 : 4); }

  // Calls visit(index in NCHW, index in memory) for each element.
  void for_each(auto visit) const {
    const long channels = sizes[1], pixels = count / sizes[0] / channels;
    for (long start = 0, i = 0; start < count; start += channels * pixels) {
      for (long c = 0; c < channels; ++c) {
        for (long p = 0; p < pixels; ++p, ++i) visit(i, is_channels_last ? start + p * channels + c : i);
      }
    }
  }

  std::vector<float> read(const char* memory) const {
    std::vector<float> values(count);
    const auto* halves = reinterpret_cast<const unsigned short*>(memory);
    for_each([&](long i, long at) {
      values[i] = is_bf16 ? std::bit_cast<float>(unsigned{halves[at]} << 16)
                          : reinterpret_cast<const float*>(memory)[at];
    });
    return values;
  }

  void write(const std::vector<float>& values, char* memory) const {
    auto* halves = reinterpret_cast<unsigned short*>(memory);
    for_each([&](long i, long at) {
      if (is_bf16) {
        halves[at] = std::bit_cast<unsigned>(to_bf16(values[i])) >> 16;
      } else {
        reinterpret_cast<float*>(memory)[at] = values[i];
      }
    });
  }
};

struct Operation {
  Pass pass;
  float alpha, beta;
  Tensor x, w, y;
  Convolution convolution;
  std::optional<Tensor> bias;
  bool rectifies = false, keeps_nan = false;
};

// The real library has already judged whether the shapes agree.
inline Operation described_convolution(const Descriptor& operation) {
#define NAMES(pass, x, w, y)                                                                    \
  std::array {                                                                                  \
    CUDNN_ATTR_OPERATION_CONVOLUTION_##pass##_ALPHA, CUDNN_ATTR_OPERATION_CONVOLUTION_##pass##_BETA, \
        CUDNN_ATTR_OPERATION_CONVOLUTION_##pass##_CONV_DESC,                                    \
        CUDNN_ATTR_OPERATION_CONVOLUTION_##pass##_##x,                                          \
        CUDNN_ATTR_OPERATION_CONVOLUTION_##pass##_##w, CUDNN_ATTR_OPERATION_CONVOLUTION_##pass##_##y \
  }
  const auto [pass, names] = [&] {
    switch (operation.type) {
      case CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR:
        return std::pair(Pass::kForward, NAMES(FORWARD, X, W, Y));
      case CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR:
        return std::pair(Pass::kBackwardData, NAMES(BWD_DATA, DX, W, DY));
      case CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR:
        return std::pair(Pass::kBackwardFilter, NAMES(BWD_FILTER, X, DW, DY));
      default: refuse_unmodelled("a cuDNN operation other than a convolution");
    }
  }();
#undef NAMES
  const auto [alpha, beta, settings_name, x_name, w_name, y_name] = names;
  const Descriptor& settings = operation.part(settings_name);
  if (settings.integer(CUDNN_ATTR_CONVOLUTION_COMP_TYPE) != CUDNN_DATA_FLOAT ||
      settings.integer(CUDNN_ATTR_CONVOLUTION_CONV_MODE) != CUDNN_CROSS_CORRELATION) {
    refuse_unmodelled("a convolution other than a float32 cross-correlation");
  }
  const Tensor x(operation.part(x_name)), w(operation.part(w_name)), y(operation.part(y_name));
  const long groups = x.sizes[1] / w.sizes[1];
  Convolution c{x.sizes[0], groups, w.sizes[1], w.sizes[0] / groups, {}, Rounding::kNone};
  for (size_t a = 0; a + 2 < x.sizes.size(); ++a) {
    c.axes.at(a) = {x.sizes[2 + a],
                    y.sizes[2 + a],
                    w.sizes[2 + a],
                    settings.integers.at(CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES)[a],
                    settings.integers.at(CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS)[a],
                    settings.integers.at(CUDNN_ATTR_CONVOLUTION_DILATIONS)[a]};
  }
  return {pass, operation.floats.at(alpha), operation.floats.at(beta), x, w, y, c};
}

// A convolution, perhaps followed by the addition of a bias, and then by a ReLU.
inline Operation described(const Descriptor& graph) {
  Operation op = described_convolution(*graph.operations.at(0));
  for (size_t n = 1; n < graph.operations.size(); ++n) {
    const Descriptor& step = *graph.operations[n];
    const bool follows = op.pass == Pass::kForward && n <= 2 &&
                         step.type == CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR &&
                         Tensor(step.part(CUDNN_ATTR_OPERATION_POINTWISE_XDESC)).unique_id == op.y.unique_id;
    if (!follows) refuse_unmodelled("that cuDNN graph");
    const Descriptor& settings = step.part(CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR);
    const auto mode = n == 1 ? CUDNN_POINTWISE_ADD : CUDNN_POINTWISE_RELU_FWD;
    if (settings.integer(CUDNN_ATTR_POINTWISE_MODE) != mode) refuse_unmodelled("that cuDNN graph");
    if (n == 1) {
      op.bias.emplace(step.part(CUDNN_ATTR_OPERATION_POINTWISE_BDESC));
      if (op.bias->count != op.y.sizes[1]) refuse_unmodelled("a bias that is not for each channel");
    } else {
      const auto nan = settings.integers.find(kNanPropagation);
      op.rectifies = true;
      op.keeps_nan = nan != settings.integers.end() && nan->second.at(0) == 1;
    }
    op.y = Tensor(step.part(CUDNN_ATTR_OPERATION_POINTWISE_YDESC));
  }
  return op;
}

}  // namespace gpusim
