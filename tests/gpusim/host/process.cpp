#include "process.hpp"

#include <fcntl.h>
#include <signal.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <vector>

#include "memory.hpp"

namespace gpusim {
namespace {

// The child gets `descriptors` as 3, 4 and so on, and no others beyond the standard three.
pid_t spawn(std::vector<const char*> command, const std::vector<int>& descriptors, char** env) {
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  std::vector<int> copies;  // Numbered above every target, so that none is overwritten.
  int target = kSocketFd;
  for (int descriptor : descriptors) {
    copies.push_back(fcntl(descriptor, F_DUPFD_CLOEXEC, kSocketFd + descriptors.size()));
    posix_spawn_file_actions_adddup2(&actions, copies.back(), target++);
  }
  posix_spawn_file_actions_addclosefrom_np(&actions, target);
  // In a group of its own, the child is spared the Ctrl-C that its parent may want to survive.
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP);
  command.push_back(nullptr);
  pid_t pid;
  const int error =
      posix_spawn(&pid, command[0], &actions, &attributes, const_cast<char**>(command.data()), env);
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&actions);
  for (int copy : copies) close(copy);
  if (error) report(std::string("cannot start ") + command[0]);
  require(!error, CUDA_ERROR_OPERATING_SYSTEM);
  return pid;
}

void wait_for_exit(pid_t pid) { TEMP_FAILURE_RETRY(waitpid(pid, nullptr, 0)); }

}  // namespace

void DeviceProcess::start(int arena_fd) {
  int ends[2];
  require(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) == 0,
          CUDA_ERROR_OPERATING_SYSTEM);
  char* no_environment[] = {nullptr};
  pid_ = spawn({kDeviceProgram}, {ends[1], arena_fd}, no_environment);
  close(ends[1]);
  socket_ = ends[0];
}

void DeviceProcess::stop() {
  if (!pid_) return;
  shutdown(socket_, SHUT_RDWR);
  wait_for_exit(pid_);
  disown();
}

void DeviceProcess::disown() {
  if (pid_) close(socket_);
  pid_ = 0;
  socket_ = -1;
}

Reply DeviceProcess::ask(Request request, std::string_view payload) {
  const size_t bytes = offsetof(Request, payload) + payload.copy(request.payload, kMaxPayloadBytes);
  Reply reply;
  TEMP_FAILURE_RETRY(send(socket_, &request, bytes, MSG_NOSIGNAL));
  if (TEMP_FAILURE_RETRY(recv(socket_, &reply, sizeof reply, 0)) != sizeof reply) {
    throw Fault{CUDA_ERROR_LAUNCH_FAILED, "the device process died"};
  }
  if (reply.status != CUDA_SUCCESS) {
    const std::string where = reply.address ? " " + describe_address(reply.address) : "";
    throw Fault{CUresult(reply.status), reply.problem + where};
  }
  return reply;
}

void run_module_builder(const std::string& cubin_path, const std::string& stem) {
  wait_for_exit(spawn({kModuleBuilder, cubin_path.c_str(), stem.c_str()}, {}, environ));
}

}  // namespace gpusim
