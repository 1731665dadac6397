// The CPU's vector types, and the few instructions that the compiler's vector extension cannot
// express well. HS_AVX512 or HS_AVX2 picks the path; without either it is plain C++.
#pragma once

#include "base.h"

namespace halfstep {

#if defined(HS_AVX512)
constexpr int kLanes = 16;
#elif defined(HS_AVX2)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

typedef float Real __attribute__((vector_size(4 * kLanes)));
typedef u32 Bits __attribute__((vector_size(4 * kLanes)));
typedef i32 Ints __attribute__((vector_size(4 * kLanes)));
typedef u16 Shorts __attribute__((vector_size(2 * kLanes)));

HS_INLINE Real splat(float x) { return x - Real{}; }
HS_INLINE Real to_real(Ints x) { return __builtin_convertvector(x, Real); }
HS_INLINE Ints truncate(Real x) { return __builtin_convertvector(x, Ints); }
HS_INLINE Real abs(Real x) { return bit_cast<Real>(bit_cast<Bits>(x) & 0x7fffffff); }
HS_INLINE Real quotient(Real x, Real divisor) { return x / divisor; }
HS_INLINE float scalar_quotient(float x, float divisor) { return x / divisor; }
HS_INLINE Real fraction16(Bits x) { return to_real(bit_cast<Ints>(x)) * 0x1p-16f; }
HS_INLINE Ints small_floor(Real x) { return truncate(x); }
HS_INLINE double sqrt(double x) { return __builtin_sqrt(x); }
HS_INLINE float root_of(float x) { return __builtin_sqrtf(x); }

HS_INLINE Bits lane_numbers() {
  constexpr u32 numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return read<Bits>(numbers);
}

HS_INLINE double lane_sum(Real x) {
  double sum = 0;
  for (int lane = 0; lane < kLanes; ++lane) sum += x[lane];
  return sum;
}

// A group is consecutive vectors whose stores are joined. All of them must be stored, and in order.
#ifdef HS_AVX2
constexpr int kGroup = 4;
#else
constexpr int kGroup = 1;
#endif

template <class T>
HS_INLINE T* address(At<T> place) {
  return place.run + place.i * stored_count<T>(kLanes);
}

// Whether two vectors take the even and the odd ones of their elements, which spares AVX2 every shuffle of a
// bf16 operand. Each program defines it, and may say so only if it has no other kind of operand.
HS_INLINE bool lanes_alternate();

// One thread has the whole block.
HS_INLINE u32 block_max(u32 x) { return x; }

}  // namespace halfstep

#if defined(HS_AVX512)
#include "cpu/lanes_avx512.h"
#elif defined(HS_AVX2)
#include "cpu/lanes_avx2.h"
#else
#include "cpu/lanes_plain.h"
#endif

namespace halfstep {

HS_INLINE Real at_least(Real x, Real limit) { return max(x, limit); }
HS_INLINE Real at_least(Real x, float limit) { return max(x, splat(limit)); }
HS_INLINE Real at_most(Real x, float limit) { return min(x, splat(limit)); }

// For an x that is not negative.
HS_INLINE Real saturated(Real x) { return at_most(x, 1); }
HS_INLINE bool any_below(Real x, float limit) { return largest_lane(bit_cast<Bits>(x < limit)); }

// A NaN counts as the limit, of either sign, and loses to `size`.
#ifdef HS_AVX512
HS_INLINE Real clamped(Real x, float limit) { return HS_BINARY("vrangeps $2,", Real, x, splat(limit)); }
HS_INLINE Real larger_magnitude(Real x, Real size) { return HS_BINARY("vrangeps $11,", Real, x, size); }
#else
HS_INLINE Real clamped(Real x, float limit) { return at_most(at_least(x, -limit), limit); }
HS_INLINE Real larger_magnitude(Real x, Real size) { return at_least(abs(x), size); }
#endif

HS_INLINE Ints signed_floor(Real size, Real sign) { return times_sign(truncate(size), sign); }

HS_INLINE Real load_half(At<fp16> from) { return load_half(address(from)); }
template <class T>
HS_INLINE Ints load_integer(At<T> from) {
  return load_integer(static_cast<const T*>(address(from)));
}
HS_INLINE void store_half(At<fp16> to, Shorts x) { write(address(to), x); }

// Stores the bits of x from `Shift` upward.
template <int Shift, class T>
HS_INLINE void store_bits(At<T> to, Bits x) {
  if constexpr (sizeof(T) == 2) {
    store16<Shift>(to, x);
  } else if constexpr (kSame<T, Nibbles>) {
    store4<Shift>(to, x);
  } else {
    store8<Shift>(to, x);
  }
}

// 4-bit codes, each in the top bits of its lane, above other bits.
HS_INLINE Bits load_high4(At<Nibbles> place) {
  const Nibbles* from = address(place);
  Bits words = Bits{} + (kLanes == 4 ? read<u16>(from) : read<u32>(from));
  if constexpr (kLanes == 16) words = lane_numbers() < 8 ? words : Bits{} + read<u32>(from + 4);
  return words << (28 - lane_numbers() % 8 * 4);
}

// Signed 4-bit codes times 2^12.
HS_INLINE Bits load_shifted4(At<Nibbles> from) {
  return bit_cast<Bits>(bit_cast<Ints>(load_high4(from)) >> 28) << 12;
}

}  // namespace halfstep
