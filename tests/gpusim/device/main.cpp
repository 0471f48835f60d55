// The process in which one context's kernels run. It maps that context's memory and pinned memory
// and nothing else of the host's, so any other pointer faults, however it reached the kernel.
#include <dlfcn.h>
#include <link.h>
#include <poll.h>
#include <pthread.h>

#include <cstdio>
#include <vector>
#include <numeric>
#include <random>

#include "scheduler.hpp"

namespace gpusim {
namespace {

constexpr unsigned kSharedCanaryBytes = 4096;
constexpr unsigned kSharedCanary = 0x7fa5a5a5;

struct Kernel {
  KernelEntry entry;
  // __shared__ compiles to thread_local, which gathers a module's shared arrays in one place.
  void* static_shared;
  unsigned long static_shared_bytes;
};

std::vector<Kernel> kernels;

void map_pages(unsigned long address, unsigned long bytes, int access, int flags, int fd = -1) {
  void* wanted = reinterpret_cast<void*>(address);
  if (mmap(wanted, bytes, access, flags, fd, fd < 0 ? 0 : address - kArenaStart) != wanted) {
    die(CUDA_ERROR_OPERATING_SYSTEM, "the device process cannot map memory");
  }
}

unsigned load_kernel(const char* path, unsigned place) {
  void* module = dlopen(path, RTLD_NOW | RTLD_LOCAL);
  if (!module) die(CUDA_ERROR_INVALID_IMAGE, dlerror());
  Kernel kernel{static_cast<KernelEntry*>(dlsym(module, "gpusim_entries"))[place], nullptr, 0};
  dlsym(module, "gpusim_shared_anchor");  // Looking it up allocates the module's thread_locals.
  dlinfo(module, RTLD_DI_TLS_DATA, &kernel.static_shared);
  dl_iterate_phdr(
      [](dl_phdr_info* library, size_t, void* found) {
        Kernel& kernel = *static_cast<Kernel*>(found);
        if (library->dlpi_tls_data != kernel.static_shared) return 0;
        for (int i = 0; i < library->dlpi_phnum; ++i) {
          const auto& segment = library->dlpi_phdr[i];
          if (segment.p_type == PT_TLS) kernel.static_shared_bytes = segment.p_memsz;
        }
        return 1;
      },
      &kernel);
  kernels.push_back(kernel);
  return kernels.size() - 1;
}

void launch(const Request& request) {
  const Kernel& kernel = kernels[request.kernel];
  const Index3 grid = request.grid, size = request.block;
  const unsigned count = size.x * size.y * size.z;
  static Index3 ascending[kMaxBlockThreads], descending[kMaxBlockThreads];
  for (unsigned rank = 0; rank < count; ++rank) {
    ascending[rank] = {rank % size.x, rank / size.x % size.y, rank / size.x / size.y};
    descending[count - 1 - rank] = ascending[rank];
  }

  auto* dynamic_shared = reinterpret_cast<unsigned*>(kDynamicSharedAddress);
  unsigned* canary = dynamic_shared + (request.dynamic_shared_bytes + 3) / 4;
  fill_words(canary, kSharedCanaryBytes, kSharedCanary);

  Block block{grid, size, {}, count, nullptr, request.payload};
  bool reversed = request.start_reversed;  // Alternates, since no thread order may be relied on.
  // Nor may the order of blocks. Each launch starts elsewhere, and takes another step.
  static std::minstd_rand random;
  const unsigned long blocks = 1UL * grid.x * grid.y * grid.z;
  unsigned long next = random() % blocks, step = random() % blocks;
  while (std::gcd(step, blocks) != 1) ++step;
  for (unsigned long done = 0; done < blocks; ++done, next = (next + step) % blocks) {
    if (request.static_shared_bytes) {
      fill_words(kernel.static_shared, kernel.static_shared_bytes, kPoison);
    }
    fill_words(dynamic_shared, request.dynamic_shared_bytes, kPoison);
    block.index = {unsigned(next % grid.x), unsigned(next / grid.x % grid.y),
                   unsigned(next / grid.x / grid.y)};
    block.thread_at_turn = reversed ? descending : ascending;
    Scheduler::run(kernel.entry, block, reversed);
    reversed = !reversed;
  }
  std::fflush(stdout);
  if (std::count(canary, canary + kSharedCanaryBytes / 4, kSharedCanary) !=
      kSharedCanaryBytes / 4) {
    die(CUDA_ERROR_ILLEGAL_ADDRESS, "write past the end of dynamic shared memory");
  }
}

Reply serve(const Request& request) {
  Reply reply{};
  switch (request.command) {
    case Command::kMap:
      map_pages(request.address, request.bytes, PROT_READ | PROT_WRITE,
                MAP_SHARED | MAP_FIXED_NOREPLACE, kArenaFd);
      break;
    case Command::kUnmap: munmap(reinterpret_cast<void*>(request.address), request.bytes); break;
    case Command::kLoadKernel: reply.kernel = load_kernel(request.payload, request.kernel); break;
    case Command::kLaunch: launch(request); break;
  }
  return reply;
}

// A kernel that never ends must not outlive the program that launched it.
void* exit_with_host(void*) {
  pollfd host{kSocketFd, POLLRDHUP, 0};
  while (poll(&host, 1, -1) <= 0) continue;
  _exit(0);
}

}  // namespace
}  // namespace gpusim

int main() {
  using namespace gpusim;
  // A signal sent to a whole job is the host's to handle, and printf must never stop a kernel.
  for (int number : {SIGINT, SIGHUP, SIGTERM, SIGPIPE, SIGTTOU}) signal(number, SIG_IGN);
  catch_faults();
  pthread_t watcher;
  pthread_create(&watcher, nullptr, exit_with_host, nullptr);
  map_pages(kDynamicSharedAddress, kMaxSharedBytes + kSharedCanaryBytes, PROT_READ | PROT_WRITE,
            MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE);
  static Request request;
  while (recv(kSocketFd, &request, sizeof request, 0) > 0) {
    const Reply reply = serve(request);
    send(kSocketFd, &reply, sizeof reply, MSG_NOSIGNAL);
  }
}
