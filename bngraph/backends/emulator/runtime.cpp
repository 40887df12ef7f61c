// Runs a grid on one OS thread, with a fiber for each CUDA thread, so that a seed fixes the order.
//
// The schedule is as lopsided as CUDA allows, which is what exposes a missing barrier: a thread
// runs until it must wait, then its warp until all of it must, then its block.
// Python holds its interpreter lock across every call, so the globals here need no other.
#include "runtime.h"

#include <setjmp.h>
#include <signal.h>

#include <algorithm>
#include <cmath>
#include <cstdarg>
#include <cstdio>
#include <cstring>
#include <deque>
#include <memory>
#include <vector>

#include "fiber.h"
#include "memory.h"

using bn::emulator::Entry;
using bn::emulator::Runtime;

// Python fills in the first seven and reads the rest.
struct Launch {
  const Entry* entry;
  const void* arguments;
  uint64_t blocks, threads, shared_bytes, cooperative, seed;
  uint64_t loaded, stored;
  char fault[400];
};

namespace {

constexpr unsigned WARP = 32;
constexpr size_t STACK_BYTES = (64 << 10) + 320;  // skewed, to spread stacks over the cache's sets
constexpr int FAULT_SIGNALS[] = {SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGTRAP};

enum class State { ready, at_shuffle, at_barrier, polling, done };

struct Copy { void* slot; const void* from; unsigned bytes; uint64_t group; };

struct Thread {
  Fiber fiber;
  State state;
  int barrier_line, shuffle_mask;
  uint64_t offered, received;
  std::vector<Copy> parked;
  uint64_t closed_groups;
};

struct Block {
  Block(size_t threads, size_t shared_bytes) : threads(threads), shared(shared_bytes) {}
  unsigned index = 0;
  std::vector<Thread> threads;
  Guarded shared;
};

// What a launch owns. It lives on the heap, because a fault leaves the scheduler by a long jump.
struct Grid {
  std::deque<Block> blocks;
  std::vector<unsigned> block_order, warp_order, lane_order;
  std::vector<const unsigned*> counters;
};

extern Runtime runtime;
Memory memory;
Launch* launch;
std::unique_ptr<Grid> grid;
std::unique_ptr<Guarded> stacks;
size_t stack_count;
Block* block;
Thread* thread;
Fiber scheduler;
sigjmp_buf abandon;
uint64_t random_state, counter_writes;

[[noreturn]] __attribute__((format(printf, 1, 2))) void fail(const char* format, ...) {
  const int used = !thread ? 0 : snprintf(launch->fault, sizeof launch->fault,
                                          "block %u, thread %u: ", block->index, runtime.thread.x);
  va_list values;
  va_start(values, format);
  vsnprintf(launch->fault + used, sizeof launch->fault - used, format, values);
  va_end(values);
  siglongjmp(abandon, 1);
}

void on_signal(int signal, siginfo_t* info, void*) {
  if (signal == SIGFPE) fail("an integer was divided by zero");
  if (signal == SIGILL || signal == SIGTRAP) fail("a plain access is misaligned, or a trap was hit");
  if (block && block->shared.maps(info->si_addr))
    fail("an access at byte %td is outside the %zu bytes of shared memory",
         static_cast<unsigned char*>(info->si_addr) - block->shared.start,
         size_t(launch->shared_bytes));
  fail("a plain access at %p is outside every array", info->si_addr);
}

void wait(State state) {
  thread->state = state;
  switch_fiber(&thread->fiber, &scheduler);
}

// ---- What kernels call

Array& checked(const char* access, const void* pointer, unsigned bytes) {
  const auto address = reinterpret_cast<uintptr_t>(pointer);
  if (address & (bytes - 1)) fail("a %u-byte %s at %p is misaligned", bytes, access, pointer);
  if (Array* array = memory.holding(address, bytes)) return *array;
  if (const Array* array = memory.near(pointer))
    fail("a %u-byte %s at byte %td is outside its array of %zu bytes", bytes, access,
         ptrdiff_t(address - array->start), size_t(array->end - array->start));
  fail("a %u-byte %s at %p is outside every array", bytes, access, pointer);
}

void count_load(const void* from, unsigned bytes) {
  checked("load", from, bytes).loaded += bytes;
  launch->loaded += bytes;
}

void load(void* to, const void* from, unsigned bytes) {
  count_load(from, bytes);
  memcpy(to, from, bytes);
}

void store(void* to, const void* from, unsigned bytes) {
  Array& array = checked("store", to, bytes);
  if (!array.writable) fail("a store to a read-only array");
  array.stored += bytes;
  launch->stored += bytes;
  memcpy(to, from, bytes);
}

void park(void* slot, const void* from, unsigned bytes) {
  const ptrdiff_t offset = static_cast<unsigned char*>(slot) - runtime.shared;
  if (offset < 0 || size_t(offset) + bytes > launch->shared_bytes)
    fail("a slot at byte %td is outside the %zu bytes of shared memory", offset,
         size_t(launch->shared_bytes));
  if (offset % bytes) fail("a %u-byte slot at byte %td is misaligned", bytes, offset);
  if (bytes < 4) return load(slot, from, bytes);
  // The copy may land at any time before the wait, so neither the old nor the new value shows.
  count_load(from, bytes);
  memset(slot, POISON, bytes);
  thread->parked.push_back({slot, from, bytes, thread->closed_groups});
}

void close_group() { ++thread->closed_groups; }

void wait_groups_but(unsigned latest) {
  auto& copies = thread->parked;
  size_t due = 0;
  while (due < copies.size() && copies[due].group + latest < thread->closed_groups) ++due;
  // Copies in flight are not ordered: newest first, so that two into one slot go wrong.
  for (size_t i = due; i--;) memcpy(copies[i].slot, copies[i].from, copies[i].bytes);
  copies.erase(copies.begin(), copies.begin() + due);
}

void sync_threads(int line) {
  thread->barrier_line = line;
  wait(State::at_barrier);
}

void shuffle_xor(void* value, unsigned bytes, int mask) {
  if (mask < 0 || mask >= int(WARP)) fail("a shuffle's mask, %d, leaves the warp", mask);
  memcpy(&thread->offered, value, bytes);
  thread->shuffle_mask = mask;
  wait(State::at_shuffle);
  memcpy(value, &thread->received, bytes);
}

unsigned add_to_counter(unsigned* counter, unsigned amount) {
  if (!launch->cooperative) fail("meet() needs a cooperative launch");
  checked("atomic", counter, sizeof *counter);
  const unsigned before = *counter;
  *counter += amount;
  ++counter_writes;
  grid->counters.push_back(counter);
  wait(State::polling);
  return before;
}

unsigned read_counter(const unsigned* counter) {
  wait(State::polling);
  return *counter;
}

void trap() { fail("it trapped, as a barrier does when it has waited too long"); }

float from_half(unsigned short bits) {
  const unsigned exponent = bits >> 10 & 31, fraction = bits & 1023;
  float size = fraction * 0x1p-24f;
  if (exponent) {
    const unsigned wide = (exponent == 31 ? 255 : exponent + 112) << 23 | fraction << 13;
    memcpy(&size, &wide, sizeof size);
  }
  return bits >> 15 ? -size : size;
}

unsigned short to_half(float value) {
  if (value != value) return 0x7fff;
  const unsigned sign = std::signbit(value) << 15;
  const float size = std::fabs(value);
  if (size >= 65520) return sign | 0x7c00;
  if (size < 0x1p-14f) return sign | unsigned(std::nearbyint(size * 0x1p24f));
  unsigned bits;
  memcpy(&bits, &size, sizeof bits);
  return sign | (bits - (112 << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
}

Runtime runtime = {{}, {}, {}, {}, nullptr, load, store, park, close_group, wait_groups_but,
                   sync_threads, shuffle_xor, add_to_counter, read_counter, from_half, to_half,
                   trap};

// ---- The scheduler

unsigned random_below(unsigned limit) {
  random_state = random_state * 6364136223846793005u + 1442695040888963407u;
  return (random_state >> 32) * limit >> 32;
}

// Seed 0 is ascending, 1 descending, and any other shuffled anew on each call.
void arrange(std::vector<unsigned>& order, unsigned count) {
  order.resize(count);
  for (unsigned i = 0; i < count; ++i) order[i] = launch->seed == 1 ? count - 1 - i : i;
  if (launch->seed > 1)
    for (unsigned i = count; i > 1; --i) std::swap(order[i - 1], order[random_below(i)]);
}

void thread_body() {
  launch->entry->run(&runtime, launch->arguments);
  wait(State::done);
}

void begin(size_t place, unsigned index) {
  Block& fresh = grid->blocks[place];
  fresh.index = index;
  memset(fresh.shared.start, POISON, round_up(launch->shared_bytes, 16));
  char* stack = reinterpret_cast<char*>(stacks->start) + place * launch->threads * STACK_BYTES;
  for (Thread& each : fresh.threads) {
    each.state = State::ready;
    each.parked.clear();
    start_fiber(each.fiber, stack, STACK_BYTES, thread_body);
    stack += STACK_BYTES;
  }
}

void run_warp(unsigned first) {
  Thread* lanes = &block->threads[first];
  const unsigned width = std::min<size_t>(WARP, launch->threads - first);
  for (;;) {
    unsigned shuffling = 0;
    for (unsigned lane : grid->lane_order) {
      if (lane >= width) continue;
      if (lanes[lane].state == State::ready) {
        thread = &lanes[lane];
        runtime.thread.x = first + lane;
        switch_fiber(&scheduler, &thread->fiber);
        thread = nullptr;
      }
      shuffling += lanes[lane].state == State::at_shuffle;
    }
    if (shuffling == 0) return;
    if (shuffling < WARP)
      fail("deadlock: only %u threads of warp %u in block %u reach a shuffle", shuffling,
           first / WARP, block->index);
    for (unsigned lane = 0; lane < WARP; ++lane) {
      lanes[lane].received = lanes[lane ^ lanes[lane].shuffle_mask].offered;
      lanes[lane].state = State::ready;
    }
  }
}

// Runs a block until it ends, which returns true, or waits for other blocks.
bool run_block(Block& chosen) {
  block = &chosen;
  runtime.block.x = block->index;
  runtime.shared = block->shared.start;
  std::vector<Thread>& threads = block->threads;
  auto count = [&](State state) {
    return size_t(std::count_if(threads.begin(), threads.end(),
                                [&](const Thread& each) { return each.state == state; }));
  };
  if (threads[0].state == State::polling) {  // only thread 0 polls; the others are at a barrier
    threads[0].state = State::ready;
    run_warp(0);
    if (threads[0].state == State::polling) return false;
  }
  for (;;) {
    arrange(grid->warp_order, round_up(threads.size(), WARP) / WARP);
    arrange(grid->lane_order, WARP);
    for (unsigned warp : grid->warp_order) run_warp(warp * WARP);
    if (threads[0].state == State::polling) return false;
    const size_t waiting = count(State::at_barrier);
    if (waiting == 0) return true;
    if (waiting < threads.size())
      fail("deadlock: only %zu of %zu threads in block %u reach a __syncthreads", waiting,
           threads.size(), block->index);
    for (Thread& each : threads) {
      if (each.barrier_line != threads[0].barrier_line)
        fail("deadlock: threads of block %u wait at different __syncthreads, on lines %d and %d",
             block->index, threads[0].barrier_line, each.barrier_line);
      each.state = State::ready;
    }
  }
}

void run_in_turn() {
  arrange(grid->block_order, launch->blocks);
  for (unsigned index : grid->block_order) {
    begin(0, index);
    run_block(grid->blocks[0]);
  }
}

void run_together() {
  std::vector<unsigned>& running = grid->block_order;
  arrange(running, launch->blocks);
  for (unsigned index : running) begin(index, index);
  // A waiter reads its counter once a round at most, so some quiet rounds are needed to be sure.
  for (int quiet_rounds = 0; !running.empty(); ++quiet_rounds) {
    if (quiet_rounds == 4)
      fail("deadlock: %zu blocks, such as block %u, wait in meet() for blocks that never come",
           running.size(), running[0]);
    const uint64_t writes = counter_writes;
    const size_t before = running.size();
    auto finishes = [](unsigned index) {
      // With a shuffled order a block may run ahead, to arrive again before the others leave.
      for (unsigned turns = launch->seed > 1 ? 1 + 3 * random_below(2) : 1; turns--;)
        if (run_block(grid->blocks[index])) return true;
      return false;
    };
    running.erase(std::remove_if(running.begin(), running.end(), finishes), running.end());
    if (counter_writes != writes || running.size() != before) quiet_rounds = 0;
  }
  for (const unsigned* counter : grid->counters)
    if (*counter & 0xffff) fail("a counter is left with %u arrivals", *counter & 0xffff);
}

void run() {
  const size_t resident = launch->cooperative ? launch->blocks : 1;
  if (stack_count < resident * launch->threads) {
    stacks = std::make_unique<Guarded>(resident * launch->threads * STACK_BYTES);
    stack_count = stacks->start ? resident * launch->threads : 0;
    if (!stack_count) fail("the host has no memory for the threads' stacks");
  }
  for (size_t place = 0; place < resident; ++place)
    if (!grid->blocks.emplace_back(launch->threads, launch->shared_bytes).shared.start)
      fail("the host has no memory for the blocks' shared memory");
  runtime.block_size = {unsigned(launch->threads), 1, 1};
  runtime.grid_size = {unsigned(launch->blocks), 1, 1};
  random_state = launch->seed;
  launch->cooperative ? run_together() : run_in_turn();
}

}  // namespace

extern "C" {

Array* allocate(size_t bytes, size_t misalignment) { return memory.allocate(bytes, misalignment); }
void release(Array* array) { memory.release(array); }

bool has_fused_multiply_add() {
#ifdef __x86_64__
  return __builtin_cpu_supports("fma");
#else
  return false;
#endif
}

// A fault is left in `request->fault`.
void run_grid(Launch* request) {
  static char signal_stack[1 << 16];
  stack_t ours = {}, their_stack;
  ours.ss_sp = signal_stack, ours.ss_size = sizeof signal_stack;
  struct sigaction catching = {}, theirs[std::size(FAULT_SIGNALS)];
  catching.sa_sigaction = on_signal, catching.sa_flags = SA_SIGINFO | SA_ONSTACK;

  launch = request, grid = std::make_unique<Grid>();
  sigaltstack(&ours, &their_stack);
  for (size_t i = 0; i < std::size(theirs); ++i) sigaction(FAULT_SIGNALS[i], &catching, &theirs[i]);
  if (sigsetjmp(abandon, true) == 0) run();
  for (size_t i = 0; i < std::size(theirs); ++i) sigaction(FAULT_SIGNALS[i], &theirs[i], nullptr);
  sigaltstack(&their_stack, nullptr);
  block = nullptr, thread = nullptr, grid = nullptr;
}

}  // extern "C"
