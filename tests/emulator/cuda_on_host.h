// All that the .cu files take from CUDA, for a host compiler.
#pragma once

#include "scheduler.h"

#define HS_EMULATED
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

inline bool __any_sync(unsigned mask, bool vote) {
  for (int distance = 16; distance > 0; distance /= 2) vote |= __shfl_xor_sync(mask, vote, distance);
  return vote;
}

inline unsigned __funnelshift_r(unsigned low, unsigned high, int shift) {
  return ((unsigned long long)high << 32 | low) >> shift;
}
inline float __saturatef(float x) { return x > 1 ? 1 : x > 0 ? x : 0; }
inline double __dsqrt_rn(double x) { return __builtin_sqrt(x); }
inline float __fmul_rn(float a, float b) { return a * b; }
extern "C" float sqrtf(float x), fabsf(float x), copysignf(float size, float sign), fmaxf(float a, float b),
    fminf(float a, float b);

// What is inline PTX on a GPU.
namespace halfstep {
inline float from_half(unsigned short half) { return emulator::from_half(half); }
inline unsigned short to_half_nearest(float x) { return emulator::to_half(x, true); }
inline unsigned short to_half_toward_zero(float x) { return emulator::to_half(x, false); }
inline float flushed(float x) { return fabsf(x) < 0x1p-126f ? x * 0 : x; }
inline float rough_sqrt(float x) { return sqrtf(flushed(x)); }
inline float reciprocal(float x) { return flushed(1 / flushed(x)); }
inline int small_floor(float x) { return 0x4b000000 + int(x); }
inline unsigned pick_bytes(unsigned low, unsigned high, unsigned selector) {
  const unsigned long long both = (unsigned long long)high << 32 | low;
  unsigned picked = 0;
  for (int place = 0; place < 4; ++place, selector >>= 4) {
    const unsigned byte = both >> 8 * (selector & 7) & 0xff;
    picked |= (selector & 8 ? 0xff * (byte >> 7) : byte) << 8 * place;
  }
  return picked;
}
}  // namespace halfstep
