// Stacks that can be left and resumed. swapcontext would cost a system call at every barrier.
#pragma once

#include <sys/mman.h>

#include "protocol.hpp"

// Saves the x86-64 callee-saved registers, leaves the stack in *from and resumes `to`.
extern "C" void gpusim_switch_stack(void** from, void* to);
asm(R"(
  .pushsection .text
  .globl gpusim_switch_stack
gpusim_switch_stack:
  .irp reg, rbp, rbx, r12, r13, r14, r15
  push %\reg
  .endr
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  .irp reg, r15, r14, r13, r12, rbx, rbp
  pop %\reg
  .endr
  pop %rax
  jmp *%rax
  .popsection
)");

namespace gpusim {

// Readies stack number `slot` to run `body`, which must switch away rather than return.
inline void* fresh_stack(unsigned slot, void (*body)()) {
  constexpr unsigned long kStackBytes = 576 * 1024, kGuardBytes = 4096;
  static char* tops[kMaxBlockThreads];
  if (!tops[slot]) {
    auto* start = static_cast<char*>(mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE,
                                          MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
    mprotect(start, kGuardBytes, PROT_NONE);
    tops[slot] = start + kStackBytes - slot % 64 * 320;  // Staggered, to spread over cache sets.
  }
  void** frame = reinterpret_cast<void**>(tops[slot]) - 8;  // Six registers, body, its "caller".
  frame[6] = reinterpret_cast<void*>(body);
  frame[7] = nullptr;
  return frame;
}

}  // namespace gpusim
