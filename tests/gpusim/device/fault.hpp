// A fault ends the device process, as it ends a real context. Its last reply says why.
#pragma once

#include <cuda.h>
#include <signal.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cstring>
#include <initializer_list>

#include "protocol.hpp"

namespace gpusim {

[[noreturn]] inline void die(CUresult status, const char* problem, const void* address = nullptr) {
  Reply reply{status, 0, reinterpret_cast<unsigned long>(address), {}};
  std::strncpy(reply.problem, problem, sizeof reply.problem - 1);
  send(kSocketFd, &reply, sizeof reply, MSG_NOSIGNAL);
  _exit(1);
}

inline void die_of_signal(int number, siginfo_t* info, void*) {
  switch (number) {
    case SIGILL:  // Raised by the alignment checks that are compiled into a module.
      die(CUDA_ERROR_MISALIGNED_ADDRESS, "misaligned address");
    case SIGFPE: die(CUDA_ERROR_LAUNCH_FAILED, "integer division by zero");
    case SIGABRT: die(CUDA_ERROR_ASSERT, "assertion failed");
    default: die(CUDA_ERROR_ILLEGAL_ADDRESS, "illegal address", info->si_addr);
  }
}

inline void catch_faults() {
  static char handler_stack[1 << 16];
  const stack_t stack{handler_stack, 0, sizeof handler_stack};
  sigaltstack(&stack, nullptr);
  struct sigaction action{};
  action.sa_sigaction = die_of_signal;
  action.sa_flags = SA_SIGINFO | SA_ONSTACK;
  for (int number : {SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGABRT}) sigaction(number, &action, nullptr);
}

}  // namespace gpusim
