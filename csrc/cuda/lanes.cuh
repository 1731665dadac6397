// The CUDA counterpart of cpu/lanes.h: a "vector" is one value, and neighbouring threads share a block.
#pragma once

#include "base.h"

namespace halfstep {

constexpr int kLanes = 1;
using Real = float;
using Bits = u32;
using Ints = i32;
using Shorts = u16;

// The emulator has its own versions of these.
#ifdef __CUDACC_RTC__
// result = instruction(x), with the constraint letter of each
#define HS_PTX(instruction, Result, to, from, x)   \
  Result result;                                   \
  asm(instruction ";" : "=" to(result) : from(x)); \
  return result

HS_INLINE Real from_half(Shorts x) { HS_PTX("cvt.f32.f16 %0, %1", float, "f", "h", x); }
// Subnormal inputs and results count as zero, which saves three instructions in four.
HS_INLINE Real rough_sqrt(Real x) { HS_PTX("sqrt.approx.ftz.f32 %0, %1", float, "f", "f", x); }
HS_INLINE Real reciprocal(Real x) { HS_PTX("rcp.approx.ftz.f32 %0, %1", float, "f", "f", x); }
// Only the low 22 bits are the floor. Unlike a conversion, this stays off the unit that roots and quotients
// fill.
HS_INLINE Ints small_floor(Real x) { return bit_cast<Ints>(__fadd_rz(x, 0x1p23f)); }
HS_INLINE u32 pick_bytes(u32 low, u32 high, u32 selector) {
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(low) : "r"(low), "r"(high), "r"(selector));
  return low;
}

#if __CUDA_ARCH__ >= 800
// For the same reason these convert a pair, half of which is idle.
#define HS_ROUNDS_TO_BF16
HS_INLINE Bits bf16_pair(Real x) { HS_PTX("cvt.rn.bf16x2.f32 %0, %1, 0f00000000", u32, "r", "f", x); }
HS_INLINE Real nearest_bf16(Real x) { return bit_cast<Real>(bf16_pair(x)); }
HS_INLINE Shorts to_half_nearest(Real x) { HS_PTX("cvt.rn.f16x2.f32 %0, 0f00000000, %1", u32, "r", "f", x); }
HS_INLINE Shorts to_half_toward_zero(Real x) {
  HS_PTX("cvt.rz.f16x2.f32 %0, 0f00000000, %1", u32, "r", "f", x);
}
#else
HS_INLINE Shorts to_half_nearest(Real x) { HS_PTX("cvt.rn.f16.f32 %0, %1", u16, "h", "f", x); }
HS_INLINE Shorts to_half_toward_zero(Real x) { HS_PTX("cvt.rz.f16.f32 %0, %1", u16, "h", "f", x); }
#endif
#endif

HS_INLINE Real splat(float x) { return x; }
HS_INLINE Real to_real(Ints x) { return float(x); }
HS_INLINE Bits lane_numbers() { return 0; }
HS_INLINE Real abs(Real x) { return fabsf(x); }
// x / 2^16, for x below 2^16. At 128, a float's last bit is worth just that.
HS_INLINE Real fraction16(Bits x) { return bit_cast<Real>(x | 0x43000000) - 128; }

HS_INLINE double sqrt(double x) { return __dsqrt_rn(x); }
HS_INLINE Real sqrt(Real x) { return sqrtf(x); }
HS_INLINE float root_of(float x) { return sqrtf(x); }
HS_INLINE Real fine_sqrt(Real x) { return rough_sqrt(x); }
// The divisor must be zero, infinite, or between 2^-126 and 2^126, as any root is.
HS_INLINE Real quotient(Real x, Real divisor) { return x * reciprocal(divisor); }
HS_INLINE Real rough_quotient(Real x, Real divisor) { return quotient(x, divisor); }
// The divisor must be at least 2^-124.
HS_INLINE float scalar_quotient(float x, float divisor) { return quotient(x * 0.25f, divisor * 0.25f); }
// Both return b when either is NaN, as on the CPU.
HS_INLINE Real max(Real a, Real b) { return a > b ? a : b; }
HS_INLINE Real min(Real a, Real b) { return a < b ? a : b; }
// The same in one instruction, for a limit that is a number.
HS_INLINE Real at_least(Real x, float limit) { return fmaxf(x, limit); }
HS_INLINE Real at_most(Real x, float limit) { return fminf(x, limit); }
HS_INLINE Real saturated(Real x) { return __saturatef(x); }
HS_INLINE Real clamped(Real x, float limit) { return at_most(at_least(x, -limit), limit); }
HS_INLINE Real larger_magnitude(Real x, Real size) { return at_least(abs(x), size); }
HS_INLINE Bits max(Bits a, Bits b) { return a > b ? a : b; }
HS_INLINE Ints signed_floor(Real size, Real sign) { return i32(copysignf(size, sign)); }
HS_INLINE u32 largest_lane(Bits x) { return x; }

template <class T>
HS_INLINE T* address(At<T> place) {
  return place.run + place.i;
}

// Narrow elements live in a pack's registers. Picking bytes from whole words takes one instruction, where the
// compiler's own way takes two or three.
template <class T>
HS_INLINE u32 byte_in_word(At<T> place) {
  return place.i * sizeof(T) % 4;
}
template <class T>
HS_INLINE T* word_at(At<T> place) {
  return place.run + place.i / (4 / sizeof(T)) * (4 / sizeof(T));
}
template <class T>
HS_INLINE u32 word_of(At<T> place) {
  return read<u32>(word_at(place));
}

HS_INLINE Real load_half(At<fp16> from) { return from_half(read<u16>(address(from))); }
HS_INLINE Bits load_high16(At<bf16> from) {
  return from.i % 2 ? word_of(from) & 0xffff0000 : word_of(from) << 16;
}
HS_INLINE Ints load_integer(At<u8> from) { return pick_bytes(word_of(from), 0, 0x4440 + byte_in_word(from)); }
HS_INLINE Ints load_integer(At<i8> from) {
  return pick_bytes(word_of(from), 0, 0x8880 + 0x1111 * byte_in_word(from));
}
HS_INLINE Ints load_integer(At<i16> from) {
  return pick_bytes(word_of(from), 0, 0x9910 + 0x1111 * byte_in_word(from));
}
HS_INLINE Bits load_high4(At<Nibbles> from) { return read<u32>(from.run) << (28 - 4 * from.i); }
// A signed 4-bit code times 2^12.
HS_INLINE Bits load_shifted4(At<Nibbles> from) {
  const u32 word = read<u32>(from.run), bytes = (from.i % 2 ? word : word << 4) & 0xf0f0f0f0;
  return pick_bytes(bytes, 0, 0x8804 + 0x1110 * (from.i / 2));
}

// Stores the bits of x from `Shift` upward, and leaves the word's other elements as they are.
template <int Shift, class T>
HS_INLINE void store_bits(At<T> to, Bits x) {
  constexpr u32 kMask = (1 << 4 * sizeof(T)) - 1, kSource = (0x54 + 0x11 * (Shift / 8)) & kMask;
  const u32 place = 4 * byte_in_word(to);
  write(word_at(to), pick_bytes(word_of(to), x, (0x3210 & ~(kMask << place)) | kSource << place));
}
template <class T>
HS_INLINE void store_code8(At<T> to, Ints x) {
  store_bits<0>(to, x);
}
HS_INLINE void store_half(At<fp16> to, Shorts x) { write(address(to), x); }
// A thread's eight 4-bit codes are one word. All must be read first, and then stored in order.
template <int Shift>
HS_INLINE void store_bits(At<Nibbles> to, Bits x) {
  write(to.run, __funnelshift_r(read<u32>(to.run), x >> Shift, 4));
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
