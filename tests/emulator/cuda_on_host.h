// All that the .cu files take from CUDA, for a host compiler.
#pragma once

#include "scheduler.h"

#define __global__ __attribute__((visibility("default")))
#define __launch_bounds__(...)
#define __grid_constant__
#define __shared__ static
#define __isGlobal(pointer) true
#define __builtin_assume(condition)

// -fsanitize=alignment checks every access through these.
struct alignas(8) uint2 {
  unsigned x, y;
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

inline void __syncthreads() { emulator::wait_for_block(); }
inline void __syncwarp() { emulator::exchange(0, 0); }

template <class T>
T __shfl_xor_sync(unsigned, T value, int distance) {
  unsigned long long word = 0;
  __builtin_memcpy(&word, &value, sizeof(T));
  word = emulator::exchange(word, distance);
  __builtin_memcpy(&value, &word, sizeof(T));
  return value;
}

inline double __dsqrt_rn(double x) { return __builtin_sqrt(x); }
extern "C" float sqrtf(float x);

// The three conversions that are inline PTX on a GPU.
namespace halfstep {
inline float from_half(unsigned short half) { return emulator::from_half(half); }
inline unsigned short to_half_nearest(float x) { return emulator::to_half(x, true); }
inline unsigned short to_half_toward_zero(float x) { return emulator::to_half(x, false); }
}  // namespace halfstep
