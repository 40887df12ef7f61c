// Switches between stacks on one OS thread.
#pragma once
#include <cstddef>

#if defined(__x86_64__) && defined(__linux__) && !defined(BN_PORTABLE_FIBERS)

// Ten times as quick as swapcontext, which makes a system call on each switch.
struct Fiber { void* stack_pointer; };

extern "C" __attribute__((visibility("hidden"))) void switch_fiber(Fiber* from, Fiber* to);
asm(R"(
  .pushsection .text
  .globl switch_fiber
  .hidden switch_fiber
switch_fiber:
  push %rbx; push %rbp; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov (%rsi), %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbp; pop %rbx
  pop %rax
  jmp *%rax
  .popsection
)");

inline void start_fiber(Fiber& fiber, char* stack, size_t bytes, void (*body)()) {
  constexpr int SAVED_REGISTERS = 6;
  // One spare word on top gives `body` the alignment that a call would.
  void** resume_at = reinterpret_cast<void**>(stack + bytes) - 2;
  *resume_at = reinterpret_cast<void*>(body);
  fiber.stack_pointer = resume_at - SAVED_REGISTERS;
}

#else

#include <ucontext.h>

using Fiber = ucontext_t;

inline void switch_fiber(Fiber* from, Fiber* to) { swapcontext(from, to); }

inline void start_fiber(Fiber& fiber, char* stack, size_t bytes, void (*body)()) {
  getcontext(&fiber);
  fiber.uc_stack.ss_sp = stack;
  fiber.uc_stack.ss_size = bytes;
  fiber.uc_link = nullptr;
  makecontext(&fiber, body, 0);
}

#endif
