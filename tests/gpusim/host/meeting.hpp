// Where the ranks of an NCCL communicator meet: a sparse file that they all open, then unlink.
// There is no lock between processes, so a rank that is stopped cannot block another's call.
#pragma once

#include <nccl.h>

#include <atomic>

#include "core.hpp"

namespace gpusim {

constexpr int kMaxRanks = 64;
constexpr size_t kMaxMessageBytes = size_t{1} << 32;

// What a rank says about itself as it joins.
struct Member {
  int ranks, device;
  char host[256];
};

// All ranks must agree on this.
struct Collective {
  static constexpr int kNoRoot = -1;

  size_t count;
  ncclDataType_t type;
  int root;  // Of a broadcast. A sum has none.

  bool operator==(const Collective&) const = default;
  size_t bytes() const { return count * (type == ncclFloat16 ? 2 : 4); }
};

// Thrown by an NCCL call that is refused.
struct NcclRefusal {
  ncclResult_t status;
  std::string problem;
};

class Meeting {
 public:
  static ncclUniqueId new_id();

  // Returns once all have come. The lock must not be held.
  Meeting(const ncclUniqueId& id, int rank, const Member& self);
  Meeting(const Meeting&) = delete;
  ~Meeting() { leave(); }
  void leave();

  const Member& member(int peer) const { return seats_[peer].member; }
  bool is_present(int peer) const;
  // How many collectives it has given its part of.
  uint64_t posted(int peer) const { return seats_[peer].posted; }

  // Two slots are enough: whoever has posted a turn has read all of the one before.
  void post(const Collective& collective, const char* data, size_t bytes);
  const Collective& collective(int peer, uint64_t turn) const {
    return seats_[peer].collectives[turn % 2];
  }
  void read(int peer, uint64_t turn, char* data, size_t bytes) const;

  const int rank, ranks;

 private:
  struct Seat {
    std::atomic<bool> joined;
    std::atomic<uint64_t> posted;
    Member member;
    Collective collectives[2];
  };

  void join(const char* path, const Member& self);

  int file_ = -1;
  Seat* seats_ = nullptr;
};

}  // namespace gpusim
