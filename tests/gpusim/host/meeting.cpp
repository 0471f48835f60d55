#include "meeting.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <random>
#include <thread>

namespace gpusim {
namespace {

constexpr std::string_view kMeetingPrefix = "/tmp/gpusim-nccl-";

void require_system(bool succeeded, const char* action) {
  if (!succeeded)
    throw NcclRefusal{ncclSystemError, action + (": " + std::string(strerror(errno)))};
}

// A rank holds a lock on its own byte, which the system drops however the rank ends.
struct flock presence_lock(int rank) {
  return {.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = rank, .l_len = 1};
}

template <class Transfer, class Byte>
void transfer_slot(Transfer transfer, int file, int rank, uint64_t turn, Byte* data, size_t bytes) {
  const off_t slot = (1 + 2 * rank + turn % 2) * kMaxMessageBytes;
  for (size_t done = 0; done < bytes;) {
    const ssize_t moved =
        TEMP_FAILURE_RETRY(transfer(file, data + done, bytes - done, slot + done));
    if (moved <= 0) {
      throw Fault{CUDA_ERROR_OPERATING_SYSTEM, "the ranks' file: " + std::string(strerror(errno))};
    }
    done += moved;
  }
}

}  // namespace

ncclUniqueId Meeting::new_id() {
  std::random_device random;
  ncclUniqueId id{};
  std::snprintf(id.internal, sizeof id.internal, "%s%08x%08x%08x", kMeetingPrefix.data(), random(),
                random(), random());
  return id;
}

Meeting::Meeting(const ncclUniqueId& id, int rank, const Member& self)
    : rank(rank), ranks(self.ranks) {
  const std::string path(id.internal, strnlen(id.internal, sizeof id.internal));
  if (!path.starts_with(kMeetingPrefix) || path.find('/', kMeetingPrefix.size()) != path.npos) {
    throw NcclRefusal{ncclInvalidArgument, "the id did not come from ncclGetUniqueId"};
  }
  try {
    join(path.c_str(), self);
  } catch (const NcclRefusal&) {
    leave();
    throw;
  }
}

void Meeting::join(const char* path, const Member& self) {
  constexpr size_t bytes = kMaxRanks * sizeof(Seat);
  file_ = open(path, O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0600);
  // Unlike ftruncate, this cannot cut off what a quicker rank has posted.
  require_system(file_ >= 0 && pwrite(file_, "", 1, bytes) == 1, path);
  void* pages = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file_, 0);
  require_system(pages != MAP_FAILED, "mmap");
  seats_ = static_cast<Seat*>(pages);
  const struct flock lock = presence_lock(rank);
  if (fcntl(file_, F_OFD_SETLK, &lock) != 0) {
    throw NcclRefusal{ncclInvalidUsage, "rank " + std::to_string(rank) + " has already joined"};
  }
  seats_[rank].member = self;
  seats_[rank].joined = true;
  for (int peer = 0; peer < ranks; ++peer) {
    while (!seats_[peer].joined) std::this_thread::sleep_for(kPollingPause);
    if (member(peer).ranks != ranks) {
      unlink(path);
      throw NcclRefusal{ncclInvalidUsage, "the ranks do not agree on how many they are"};
    }
  }
  unlink(path);
}

void Meeting::leave() {
  if (seats_) munmap(seats_, kMaxRanks * sizeof(Seat));
  if (file_ >= 0) close(file_);
  seats_ = nullptr;
  file_ = -1;
}

bool Meeting::is_present(int peer) const {
  struct flock lock = presence_lock(peer);
  return peer == rank || fcntl(file_, F_OFD_GETLK, &lock) != 0 || lock.l_type != F_UNLCK;
}

void Meeting::post(const Collective& collective, const char* data, size_t bytes) {
  const uint64_t turn = posted(rank);
  transfer_slot(pwrite, file_, rank, turn, data, bytes);
  seats_[rank].collectives[turn % 2] = collective;
  ++seats_[rank].posted;
}

void Meeting::read(int peer, uint64_t turn, char* data, size_t bytes) const {
  transfer_slot(pread, file_, peer, turn, data, bytes);
}

}  // namespace gpusim
