// cuDNN's graph API. The real library describes, ranks and plans, as for an H100. Only the handle
// and the execution of a plan, which need a GPU, are ours.
#include <cublasLt.h>

#include "../host/capture.hpp"
#include "../host/context.hpp"
#include "descriptors.hpp"

namespace gpusim {
namespace {

struct DnnState {
  std::shared_ptr<Context> context;
  CUstream stream = nullptr;
};

auto& dnn_handles = immortal<Registry<cudnnHandle_t, DnnState, CUDA_ERROR_INVALID_VALUE>>();

#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
constexpr Attribute kGraphHandle = CUDNN_ATTR_OPERATIONGRAPH_HANDLE;

cudnnStatus_t dnn_status(CUresult status) {
  switch (status) {
    case CUDA_SUCCESS: return CUDNN_STATUS_SUCCESS;
    case CUDA_ERROR_NO_DEVICE:
    case CUDA_ERROR_NOT_INITIALIZED: return CUDNN_STATUS_NOT_INITIALIZED;
    case CUDA_ERROR_INVALID_VALUE: return CUDNN_STATUS_BAD_PARAM;
    case CUDA_ERROR_MISALIGNED_ADDRESS: return CUDNN_STATUS_BAD_PARAM_MISALIGNED_POINTER;
    case CUDA_ERROR_NOT_SUPPORTED: return CUDNN_STATUS_NOT_SUPPORTED;
    case CUDA_ERROR_OUT_OF_MEMORY: return CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED;
    default: return CUDNN_STATUS_EXECUTION_FAILED;
  }
}

void note_attribute(Descriptor& descriptor, Attribute name, cudnnBackendAttributeType_t type,
                    int64_t count, const void* values) {
  const auto as = [&]<class T>(T) { return static_cast<const T*>(values); };
  switch (type) {
    case CUDNN_TYPE_BACKEND_DESCRIPTOR:
      for (int64_t n = 0; n < count; ++n) {
        descriptor.parts[name] = find_descriptor(static_cast<void* const*>(values)[n]);
        if (name == CUDNN_ATTR_OPERATIONGRAPH_OPS) {
          descriptor.operations.push_back(descriptor.parts[name]);
        }
      }
      break;
    case CUDNN_TYPE_FLOAT: descriptor.floats[name] = *as(0.0f); break;
    case CUDNN_TYPE_HANDLE:
    case CUDNN_TYPE_VOID_PTR:
    case CUDNN_TYPE_INT64: descriptor.integers[name].assign(as(0L), as(0L) + count); break;
    case CUDNN_TYPE_DATA_TYPE:
    case CUDNN_TYPE_NAN_PROPOGATION:
    case CUDNN_TYPE_POINTWISE_MODE:
    case CUDNN_TYPE_CONVOLUTION_MODE:
    case CUDNN_TYPE_HEUR_MODE: descriptor.integers[name].assign(as(0), as(0) + count); break;
    default: break;
  }
}

const Descriptor& heuristic_of(const Descriptor& plan) {
  return plan.part(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG).part(CUDNN_ATTR_ENGINEHEUR_RESULTS);
}

void require_current(const Descriptor& graph) {
  const auto handle = reinterpret_cast<cudnnHandle_t>(graph.integer(kGraphHandle));
  require(dnn_handles.at(handle)->context.get() == &runtime_context(), CUDA_ERROR_INVALID_CONTEXT);
}

CUdeviceptr address_in(const Descriptor& pack, const Tensor& tensor) {
  const auto& ids = pack.integers.at(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS);
  const auto found = std::ranges::find(ids, tensor.unique_id);
  require(found != ids.end());
  const auto address = pack.integers.at(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS)[found - ids.begin()];
  require(address);
  require(address % tensor.alignment == 0, CUDA_ERROR_MISALIGNED_ADDRESS);
  return address;
}

void execute(const DnnState& state, std::shared_ptr<Descriptor> plan, const Descriptor& pack,
             const EngineFacts& engine, size_t workspace_bytes) {
  const auto stream = find_stream(state.stream);
  require(&runtime_context() == state.context.get() && stream->context == state.context,
          CUDA_ERROR_INVALID_CONTEXT);
  const Descriptor& graph = heuristic_of(*plan).part(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH);
  if (!graph.integers.contains(kGraphHandle)) refuse_unmodelled("running a deviceless plan");
  require_current(graph);
  Operation op = described(graph);
  const CUdeviceptr x_address = address_in(pack, op.x), w_address = address_in(pack, op.w);
  const CUdeviceptr y_address = address_in(pack, op.y);
  const CUdeviceptr bias_address = op.bias ? address_in(pack, *op.bias) : 0;
  const CUdeviceptr workspace = pack.integer(CUDNN_ATTR_VARIANT_PACK_WORKSPACE);
  require(workspace || !workspace_bytes);
  require(!is_planted("cudnn-fails"), CUDA_ERROR_UNKNOWN);
  require(!is_planted("cudnn-no-memory"), CUDA_ERROR_OUT_OF_MEMORY);

  const bool tensor_cores = engine.notes.contains(CUDNN_NUMERICAL_NOTE_TENSOR_CORE);
  const bool unrepeatable = engine.notes.contains(CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC);
  const bool wrong = is_planted("cudnn-wrong") || (tensor_cores && is_planted("cudnn-wrong-tf32")) ||
                     is_planted(("cudnn-wrong-" + std::to_string(engine.number)).c_str());
  const bool nan = is_planted("cudnn-nan"), rough = is_planted("cudnn-rough");
  if (tensor_cores || is_planted("cudnn-tf32")) op.convolution.rounding = Rounding::kTf32;
  if (is_planted("cudnn-relu-drops-nan")) op.keeps_nan = false;
  stream->count(counters.cudnn_calls);
  const auto run = [=, user = state.context.get()] {
    if (!plan->real) throw Fault{CUDA_ERROR_LAUNCH_FAILED, "its plan has been destroyed"};
    const Convolution& c = op.convolution;
    const auto read = [&](const Tensor& tensor, CUdeviceptr address) {
      return tensor.read(access(address, tensor.bytes(), user));
    };
    if (workspace_bytes) {
      fill_words(access(workspace, workspace_bytes, user), workspace_bytes / 4 * 4, kPoison);
    }
    auto x = read(op.x, x_address), w = read(op.w, w_address), y = read(op.y, y_address);
    const auto [result, tensor, address] =
        op.pass == Pass::kForward        ? std::tie(y, op.y, y_address)
        : op.pass == Pass::kBackwardData ? std::tie(x, op.x, x_address)
                                         : std::tie(w, op.w, w_address);
    for (float& value : result) value = op.beta == 0 ? 0 : op.beta * value;
    c.add(op.pass, op.alpha * (rough ? 1.00005f : 1), x.data(), w.data(), y.data());
    if (op.bias) {
      const auto bias = read(*op.bias, bias_address);
      const long pixels = c.volume(&Convolution::Axis::out);
      for (size_t i = 0; i < y.size(); ++i) {
        y[i] += bias[i / pixels % bias.size()];
        if (op.rectifies && (op.keeps_nan ? y[i] < 0 : !(y[i] > 0))) y[i] = 0;
      }
    }
    static unsigned runs = 0;
    if (unrepeatable) result[0] *= 1 + (tensor.is_bf16 ? 0x1p-7f : 0x1p-22f) * (++runs % 8);
    if (wrong) *std::ranges::max_element(result) *= 2;  // Zeros would hide it.
    if (nan) result[0] = __builtin_nanf("");
    tensor.write(result, access(address, tensor.bytes(), user));
  };
  stream->enqueue({"cuDNN convolution", run});
}

}  // namespace
}  // namespace gpusim

using namespace gpusim;

// The real cuDNN asks these two of cuBLASLt, and does without the engines that need it.
size_t cublasLtGetVersion() { return CUBLAS_VERSION; }

cublasStatus_t cublasLtCreate(cublasLtHandle_t*) { return CUBLAS_STATUS_NOT_SUPPORTED; }

cudnnStatus_t cudnnCreate(cudnnHandle_t* handle) {
  return dnn_status(locked_call([&] {
    require(!is_planted("cudnn-create"), CUDA_ERROR_NOT_INITIALIZED);
    require(!is_planted("cudnn-no-memory"), CUDA_ERROR_OUT_OF_MEMORY);
    forbid_unsafe_call("cudnnCreate");
    const auto state = std::make_shared<DnnState>(runtime_context().shared_from_this());
    store(handle, dnn_handles.add(state));
  }));
}

cudnnStatus_t cudnnDestroy(cudnnHandle_t handle) {
  return dnn_status(driver_call([&] {
    forbid_context_wait(*dnn_handles.at(handle)->context);
    dnn_handles.remove(handle);
  }));
}

cudnnStatus_t cudnnSetStream(cudnnHandle_t handle, cudaStream_t stream) {
  return dnn_status(driver_call([&] {
    require(find_stream(stream)->context == dnn_handles.at(handle)->context);
    dnn_handles.at(handle)->stream = stream;
  }));
}

cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t type,
                                           cudnnBackendDescriptor_t* real) {
  if (const auto status = REAL_CUDNN(cudnnBackendCreateDescriptor)(type, real)) return status;
  return dnn_status(
      locked_call([&] { descriptors[*real] = std::make_shared<Descriptor>(type, *real); }));
}

cudnnStatus_t cudnnBackendDestroyDescriptor(cudnnBackendDescriptor_t real) {
  const auto status = dnn_status(locked_call([&] {
    find_descriptor(real)->real = nullptr;
    descriptors.erase(real);
  }));
  return status ? status : REAL_CUDNN(cudnnBackendDestroyDescriptor)(real);
}

cudnnStatus_t cudnnBackendSetAttribute(cudnnBackendDescriptor_t real, Attribute name,
                                       cudnnBackendAttributeType_t type, int64_t count,
                                       const void* values) {
  if (name == CUDNN_ATTR_DEVICEPROP_DEVICE_ID && type == CUDNN_TYPE_INT32 && count == 1) {
    const auto status = driver_call([&] { require_device(*static_cast<const int*>(values)); });
    return status ? dnn_status(status) : describe_card(real);
  }
  // The real library would take our handle for one of its own.
  if (name != kGraphHandle || type != CUDNN_TYPE_HANDLE || count != 1) {
    const auto status = REAL_CUDNN(cudnnBackendSetAttribute)(real, name, type, count, values);
    if (status) return status;
  }
  return dnn_status(
      locked_call([&] { note_attribute(*find_descriptor(real), name, type, count, values); }));
}

cudnnStatus_t cudnnBackendFinalize(cudnnBackendDescriptor_t real) {
  std::shared_ptr<Descriptor> descriptor;
  bool asks_about_our_card = false;
  auto status = dnn_status(locked_call([&] {
    descriptor = find_descriptor(real);
    if (descriptor->type == CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR) {
      forbid_unsafe_call("building a cuDNN plan");
      require(!is_planted("cudnn-no-plan"), CUDA_ERROR_NOT_SUPPORTED);
    }
    const auto graph = descriptor->parts.find(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH);
    if (graph != descriptor->parts.end() && graph->second->integers.contains(kGraphHandle)) {
      require_current(*graph->second);
      const bool is_first = descriptor->integer(CUDNN_ATTR_ENGINEHEUR_MODE) == CUDNN_HEUR_MODE_A;
      require(!(is_first && is_planted("cudnn-no-heuristic")), CUDA_ERROR_NOT_SUPPORTED);
      asks_about_our_card = true;
    }
  }));
  if (!status && asks_about_our_card) {
    status = REAL_CUDNN(cudnnBackendSetAttribute)(
        real, CUDNN_ATTR_ENGINEHEUR_DEVICEPROP, CUDNN_TYPE_BACKEND_DESCRIPTOR, 1, &simulated_card());
  }
  if (!status) status = REAL_CUDNN(cudnnBackendFinalize)(real);
  if (!status) descriptor->finalized = true;
  return status;
}

cudnnStatus_t cudnnBackendGetAttribute(cudnnBackendDescriptor_t real, Attribute name,
                                       cudnnBackendAttributeType_t type, int64_t room,
                                       int64_t* count, void* values) {
  const auto status = REAL_CUDNN(cudnnBackendGetAttribute)(real, name, type, room, count, values);
  if (status || name != CUDNN_ATTR_ENGINEHEUR_RESULTS) return status;
  return dnn_status(locked_call([&] {
    for (int64_t n = 0; n < std::min(room, *count); ++n) {
      find_descriptor(static_cast<void**>(values)[n])->parts[name] = find_descriptor(real);
    }
  }));
}

cudnnStatus_t cudnnBackendExecute(cudnnHandle_t handle, cudnnBackendDescriptor_t real_plan,
                                  cudnnBackendDescriptor_t real_pack) {
  try {
    std::shared_ptr<Descriptor> plan, pack;
    {
      const std::lock_guard held(big_lock);
      plan = find_descriptor(real_plan), pack = find_descriptor(real_pack);
    }
    require(plan->finalized && pack->finalized);
    const EngineFacts engine = engine_facts(plan->part(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG).real);
    int64_t count, bytes;
    require(!REAL_CUDNN(cudnnBackendGetAttribute)(
        real_plan, CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE, CUDNN_TYPE_INT64, 1, &count, &bytes));
    return dnn_status(
        driver_call([&] { execute(*dnn_handles.at(handle), plan, *pack, engine, bytes); }));
  } catch (const Refusal& refusal) {
    return dnn_status(refusal.status);
  }
}
