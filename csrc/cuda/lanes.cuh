// The CUDA counterpart of cpu/lanes.h: a "vector" is one value, and neighbouring threads share a block.
#pragma once

#include "base.h"

namespace halfstep {

constexpr int kLanes = 1;
using Real = float;
using Bits = u32;
using Ints = i32;
using Shorts = u16;

#ifdef __CUDACC_RTC__
HS_INLINE Real from_half(Shorts half) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(half));
  return x;
}
HS_INLINE Shorts to_half_nearest(Real x) {
  u16 half;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(x));
  return half;
}
HS_INLINE Shorts to_half_toward_zero(Real x) {
  u16 half;
  asm("cvt.rz.f16.f32 %0, %1;" : "=h"(half) : "f"(x));
  return half;
}
#endif

HS_INLINE Real splat(float x) { return x; }
HS_INLINE Real to_real(Ints x) { return float(x); }
HS_INLINE Ints truncate(Real x) { return i32(x); }
HS_INLINE Bits lane_numbers() { return 0; }

HS_INLINE double sqrt(double x) { return __dsqrt_rn(x); }
HS_INLINE Real sqrt(Real x) { return sqrtf(x); }
HS_INLINE Real rough_sqrt(Real x) { return sqrtf(x); }
HS_INLINE Real fine_sqrt(Real x) { return sqrtf(x); }
// Both return b when either is NaN, as on the CPU.
HS_INLINE Real max(Real a, Real b) { return a > b ? a : b; }
HS_INLINE Real min(Real a, Real b) { return a < b ? a : b; }
HS_INLINE Bits max(Bits a, Bits b) { return a > b ? a : b; }
HS_INLINE Ints times_sign(Ints x, Real sign) { return sign < 0.0f ? -x : sign > 0.0f ? x : 0; }
HS_INLINE u32 largest_lane(Bits x) { return x; }

HS_INLINE Real load_half(const fp16* from) { return from_half(read<u16>(from)); }
HS_INLINE Bits load_high16(const bf16* from) { return Bits(read<u16>(from)) << 16; }
template <class T>
HS_INLINE Ints load_integer(const T* from) {
  return read<T>(from);
}
// These store the bits from `Shift` upward.
template <int Shift>
HS_INLINE void store16(void* to, Bits x) {
  write(to, u16(x >> Shift));
}
template <int Shift>
HS_INLINE void store8(void* to, Bits x) {
  write(to, u8(x >> Shift));
}

constexpr int kThreads = 256;
constexpr int kWarpSize = 32;
constexpr u32 kWholeWarp = 0xffffffff;
// Elements per thread: 16 bytes of a 16-bit operand.
constexpr int kPackSize = 8;

// The largest of a block's values, given each thread's largest. The whole warp must call it.
HS_INLINE u32 block_max(u32 x) {
  HS_UNROLL
  for (int distance = kBlockSize / kPackSize / 2; distance > 0; distance /= 2) {
    x = max(x, __shfl_xor_sync(kWholeWarp, x, distance));
  }
  return x;
}

}  // namespace halfstep
