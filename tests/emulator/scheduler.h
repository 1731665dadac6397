// What a kernel sees of the scheduler.
#pragma once

#define EXPORTED __attribute__((visibility("default")))

struct Dim {
  unsigned x;
};
EXPORTED extern Dim threadIdx, blockIdx;

namespace emulator {
EXPORTED void wait_for_block();
// Waits for the whole warp, and returns the word of the lane `distance` away by exclusive or.
EXPORTED unsigned long long exchange(unsigned long long word, int distance);
EXPORTED float from_half(unsigned short half);
EXPORTED unsigned short to_half(float x, bool nearest);
}  // namespace emulator
