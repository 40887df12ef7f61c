// The contract between compiled kernels and the runtime that schedules their threads.
#pragma once

namespace bn::emulator {

struct Index { unsigned x, y, z; };

struct Runtime {
  Index thread, block, block_size, grid_size;
  unsigned char* shared;
  void (*load)(void* to, const void* from, unsigned bytes);
  void (*store)(void* to, const void* from, unsigned bytes);
  void (*park)(void* slot, const void* from, unsigned bytes);
  void (*close_group)();
  void (*wait_groups_but)(unsigned latest);
  void (*sync_threads)(int line);
  void (*shuffle_xor)(void* value, unsigned bytes, int mask);
  unsigned (*add_to_counter)(unsigned* counter, unsigned amount);
  unsigned (*read_counter)(const unsigned* counter);
  float (*from_half)(unsigned short bits);
  unsigned short (*to_half)(float value);
  void (*trap)();
};

// What a compiled library exports for each kernel. The last two are its __launch_bounds__.
struct Entry {
  void (*run)(Runtime* runtime, const void* arguments);
  unsigned argument_bytes, most_threads, blocks_per_sm;
};

}  // namespace bn::emulator
