// NCCL. A collective is two pieces of work: one posts this rank's part, and the other, once all
// ranks have posted, writes the result.
#include <unistd.h>

#include <cstring>
#include <optional>
#include <thread>

#include "context.hpp"
#include "meeting.hpp"

namespace gpusim {
namespace {

auto& last_nccl_problem = immortal<std::string>();

std::string describe(const Collective& collective) {
  const std::string values =
      std::to_string(collective.count) + (collective.type == ncclFloat16 ? " float16" : " float32");
  if (collective.root == Collective::kNoRoot) return "sums " + values;
  return "broadcasts " + values + " from rank " + std::to_string(collective.root);
}

template <class T>
void add_to(char* sums, const char* terms, size_t count) {
  T* sum = reinterpret_cast<T*>(sums);
  const T* term = reinterpret_cast<const T*>(terms);
  for (size_t i = 0; i < count; ++i) sum[i] = T(float(sum[i]) + float(term[i]));
}

struct Communicator : std::enable_shared_from_this<Communicator> {
  Communicator(std::shared_ptr<Context> context, const ncclUniqueId& id, int rank, Member self)
      : context(std::move(context)), meeting(id, rank, self) {}

  void enqueue(const char* name, Collective collective, const void* from, void* to, CUstream);
  void serve_peers();
  bool all_posted(uint64_t turn);
  void finish(const Collective& collective, uint64_t turn, const void* to);
  void fail(ncclResult_t status, const std::string& problem);
  char* bytes_at(const void* address, const Collective& collective) const;

  const std::shared_ptr<Context> context;
  Meeting meeting;
  uint64_t turns = 0;
  std::deque<Marker> posts;  // Those that may not have run.
  std::optional<Marker> latest;
  ncclResult_t error = ncclSuccess;
  bool closed = false;
};

auto& communicators = immortal<Registry<ncclComm_t, Communicator, CUDA_ERROR_INVALID_VALUE>>();

void Communicator::enqueue(const char* name, Collective collective, const void* from, void* to,
                           CUstream stream_handle) {
  const auto stream = find_stream(stream_handle);
  if (stream->context != context) {
    throw NcclRefusal{ncclUnhandledCudaError, "the stream is not on the communicator's device"};
  }
  if (collective.type != ncclFloat32 && collective.type != ncclFloat16) {
    refuse_unmodelled("NCCL data type " + std::to_string(collective.type));
  }
  if (collective.count > kMaxMessageBytes / 4) refuse_unmodelled("so large a collective");
  if (collective.count == 0) return;

  const auto self = shared_from_this();
  const uint64_t turn = turns++;
  const bool sends = collective.root == Collective::kNoRoot || collective.root == meeting.rank;
  const auto post = [=] {
    if (self->closed) return;
    self->meeting.post(collective, sends ? self->bytes_at(from, collective) : nullptr,
                       sends ? collective.bytes() : 0);
  };
  // A communicator runs one collective at a time, whichever their streams.
  posts.push_back(
      stream->enqueue({name, post}, latest ? std::vector{*latest} : std::vector<Marker>{}));
  latest = stream->enqueue({name, [=] { self->finish(collective, turn, to); },
                            [=] { return self->closed || self->all_posted(turn); }});
}

// A GPU works while its host is elsewhere, so a peer's wait counts as a wait for this rank's part.
// The result is still not written until this rank waits for it, or the peer for a later one.
void Communicator::serve_peers() {
  for (;; std::this_thread::sleep_for(kPollingPause)) {
    const std::lock_guard held(big_lock);
    if (closed) return;
    while (!posts.empty() && posts.front().reached()) posts.pop_front();
    for (int peer = 0; peer < meeting.ranks && !posts.empty(); ++peer) {
      if (meeting.posted(peer) > meeting.posted(meeting.rank)) {
        posts.front().advance();
        break;
      }
    }
  }
}

// As on a GPU, work that waits for a rank that has gone goes on waiting until it is aborted.
bool Communicator::all_posted(uint64_t turn) {
  bool all = true;
  for (int peer = 0; peer < meeting.ranks; ++peer) {
    if (meeting.posted(peer) > turn) continue;
    all = false;
    // It may have posted just before it left.
    if (error == ncclSuccess && !meeting.is_present(peer) && meeting.posted(peer) <= turn) {
      fail(ncclRemoteError, "rank " + std::to_string(peer) + " has gone");
      report("NCCL rank " + std::to_string(meeting.rank) + " waits, but " + last_nccl_problem);
    }
  }
  return all;
}

void Communicator::finish(const Collective& collective, uint64_t turn, const void* to) {
  if (closed) return;
  for (int peer = 0; peer < meeting.ranks; ++peer) {
    if (const Collective& other = meeting.collective(peer, turn); other != collective) {
      fail(ncclInvalidUsage, "rank " + std::to_string(meeting.rank) + " " + describe(collective) +
                                 ", but rank " + std::to_string(peer) + " " + describe(other));
      throw Fault{CUDA_ERROR_LAUNCH_FAILED, last_nccl_problem};
    }
  }
  char* result = bytes_at(to, collective);
  meeting.read(std::max(collective.root, 0), turn, result, collective.bytes());
  if (collective.root != Collective::kNoRoot) return;
  const auto add = collective.type == ncclFloat16 ? add_to<__half> : add_to<float>;
  std::vector<char> terms(collective.bytes());
  for (int peer = 1; peer < meeting.ranks; ++peer) {
    meeting.read(peer, turn, terms.data(), terms.size());
    add(result, terms.data(), collective.count);
  }
}

void Communicator::fail(ncclResult_t status, const std::string& problem) {
  error = status;
  last_nccl_problem = problem;
}

char* Communicator::bytes_at(const void* address, const Collective& collective) const {
  const auto start = reinterpret_cast<CUdeviceptr>(address);
  if (start % (collective.bytes() / collective.count)) {
    throw Fault{CUDA_ERROR_MISALIGNED_ADDRESS, "misaligned address"};
  }
  return access(start, collective.bytes(), context.get());
}

Member introduce(int ranks, const Context& context) {
  Member self{ranks, context.device, {}};
  const char* host = std::getenv("NCCL_HOSTID");
  if (host) std::strncpy(self.host, host, sizeof self.host - 1);
  if (!host) gethostname(self.host, sizeof self.host - 1);
  return self;
}

void require_separate_gpus(const Meeting& meeting) {
  for (int second = 0; second < meeting.ranks; ++second) {
    for (int first = 0; first < second; ++first) {
      const Member &a = meeting.member(first), &b = meeting.member(second);
      if (a.device == b.device && !std::strcmp(a.host, b.host)) {
        throw NcclRefusal{ncclInvalidUsage, "ranks " + std::to_string(first) + " and " +
                                                std::to_string(second) + " use the same GPU"};
      }
    }
  }
}

template <class Body>
ncclResult_t nccl_call(Body body) {
  const std::lock_guard held(big_lock);
  try {
    require(phase != Phase::kForked, CUDA_ERROR_NOT_INITIALIZED);
    body();
    return ncclSuccess;
  } catch (const NcclRefusal& refusal) {
    last_nccl_problem = refusal.problem;
    return refusal.status;
  } catch (const Refusal& refusal) {
    if (refusal.status == CUDA_ERROR_INVALID_VALUE) {
      last_nccl_problem = "a stale communicator or a null pointer";
      return ncclInvalidArgument;
    }
    last_nccl_problem = "CUDA error " + std::to_string(refusal.status);
    return ncclUnhandledCudaError;
  }
}

void require_rank(const char* role, int rank, int ranks) {
  if (rank < 0 || rank >= ranks) {
    throw NcclRefusal{ncclInvalidArgument, "there is no " + (role + (" " + std::to_string(rank))) +
                                               " among " + std::to_string(ranks) + " ranks"};
  }
}

}  // namespace
}  // namespace gpusim

using namespace gpusim;

const char* ncclGetErrorString(ncclResult_t status) {
  switch (status) {
    case ncclSuccess: return "no error";
    case ncclUnhandledCudaError: return "unhandled cuda error";
    case ncclSystemError: return "unhandled system error";
    case ncclInvalidArgument: return "invalid argument";
    case ncclInvalidUsage: return "invalid usage";
    case ncclRemoteError: return "remote process exited";
    default: return "unknown result code";
  }
}

const char* ncclGetLastError(ncclComm_t) {
  thread_local char copy[1024];
  const std::lock_guard held(big_lock);
  std::snprintf(copy, sizeof copy, "%s", last_nccl_problem.c_str());
  return copy;
}

ncclResult_t ncclGetVersion(int* version) {
  return nccl_call([&] { store(version, NCCL_VERSION_CODE); });
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  return nccl_call([&] { store(id, Meeting::new_id()); });
}

ncclResult_t ncclCommInitRank(ncclComm_t* handle, int ranks, ncclUniqueId id, int rank) {
  return nccl_call([&] {
    require(handle);
    require_rank("rank", rank, ranks);
    if (ranks > kMaxRanks) refuse_unmodelled("a communicator of so many ranks");
    const auto context = runtime_context().shared_from_this();
    const auto communicator = [&] {
      const Unlocked while_others_come;
      return std::make_shared<Communicator>(context, id, rank, introduce(ranks, *context));
    }();
    require_separate_gpus(communicator->meeting);
    std::thread(&Communicator::serve_peers, communicator).detach();
    *handle = communicators.add(communicator);
  });
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t handle, ncclResult_t* error) {
  return nccl_call([&] { store(error, communicators.at(handle)->error); });
}

ncclResult_t ncclCommAbort(ncclComm_t handle) {
  return nccl_call([&] {
    if (!handle) return;
    const auto communicator = communicators.at(handle);
    communicator->closed = true;
    communicator->meeting.leave();
    communicators.remove(handle);
  });
}

ncclResult_t ncclAllReduce(const void* from, void* to, size_t count, ncclDataType_t type,
                           ncclRedOp_t operation, ncclComm_t handle, cudaStream_t stream) {
  return nccl_call([&] {
    if (operation != ncclSum) refuse_unmodelled("NCCL reduction " + std::to_string(operation));
    const Collective sum{count, type, Collective::kNoRoot};
    communicators.at(handle)->enqueue("ncclAllReduce", sum, from, to, stream);
  });
}

ncclResult_t ncclBroadcast(const void* from, void* to, size_t count, ncclDataType_t type, int root,
                           ncclComm_t handle, cudaStream_t stream) {
  return nccl_call([&] {
    const auto communicator = communicators.at(handle);
    require_rank("root", root, communicator->meeting.ranks);
    communicator->enqueue("ncclBroadcast", {count, type, root}, from, to, stream);
  });
}
