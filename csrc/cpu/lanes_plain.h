// The primitives for any other processor. The compiler maps them to SSE2, NEON or scalar code.
#pragma once

namespace halfstep {

HS_INLINE Real sqrt(Real x) {
  for (int lane = 0; lane < kLanes; ++lane) x[lane] = __builtin_sqrtf(x[lane]);
  return x;
}
HS_INLINE Real rough_sqrt(Real x) { return sqrt(x); }
HS_INLINE Real fine_sqrt(Real x) { return sqrt(x); }
HS_INLINE Real rough_quotient(Real x, Real divisor) { return x / divisor; }
// Both return b when either is NaN.
HS_INLINE Real max(Real a, Real b) { return a > b ? a : b; }
HS_INLINE Real min(Real a, Real b) { return a < b ? a : b; }

HS_INLINE Bits max(Bits a, Bits b) { return a > b ? a : b; }
HS_INLINE Ints times_sign(Ints x, Real sign) { return sign < 0.0f ? -x : sign > 0.0f ? x : Ints{}; }

HS_INLINE u32 largest_lane(Bits x) {
  u32 largest = x[0];
  for (int lane = 1; lane < kLanes; ++lane) largest = x[lane] > largest ? x[lane] : largest;
  return largest;
}

HS_INLINE Bits load_high16(At<bf16> from) {
  return __builtin_convertvector(read<Shorts>(address(from)), Bits) << 16;
}
template <class T>
HS_INLINE Ints load_integer(const T* from) {
  return Ints{read<T>(from), read<T>(from + 1), read<T>(from + 2), read<T>(from + 3)};
}
template <int Shift, class T>
HS_INLINE void store16(At<T> to, Bits x) {
  write(address(to), __builtin_convertvector(x >> Shift, Shorts));
}
template <int Shift, class T>
HS_INLINE void store8(At<T> to, Bits x) {
  for (int lane = 0; lane < kLanes; ++lane) address(to)[lane] = T(x[lane] >> Shift);
}
template <class T>
HS_INLINE void store_code8(At<T> to, Ints x) {
  store8<0>(to, bit_cast<Bits>(x));
}
template <int Shift>
HS_INLINE void store4(At<Nibbles> to, Bits x) {
  x >>= Shift;
  write(address(to), u16((x[0] & 15) | (x[1] & 15) << 4 | (x[2] & 15) << 8 | x[3] << 12));
}

// fp16 has exponent bias 15 where fp32 has 127, and its subnormals are multiples of 2^-24.
constexpr u32 kHalfRebias = (127 - 15) << 23;

HS_INLINE Real from_half(Shorts half) {
  const Bits bits = __builtin_convertvector(half, Bits), size = bits & 0x7fff;
  const Bits subnormal = bit_cast<Bits>(to_real(bit_cast<Ints>(size)) * 0x1p-24f);
  const Bits normal = (size << 13) + kHalfRebias, special = (size << 13) | 0x7f800000;
  return bit_cast<Real>((size < 0x400 ? subnormal : size < 0x7c00 ? normal : special) | (bits >> 15 << 31));
}

HS_INLINE Real load_half(const fp16* from) { return from_half(read<Shorts>(from)); }

template <bool Nearest>
HS_INLINE Shorts to_half(Real x) {
  const Bits bits = bit_cast<Bits>(x), size = bits & 0x7fffffff;
  const Real small = min(bit_cast<Real>(size), splat(0x1p-14f));
  // The spacing of fp32 at 0.5 is 2^-24, so adding 0.5 rounds to a subnormal fp16.
  const Bits subnormal =
      Nearest ? bit_cast<Bits>(small + 0.5f) - 0x3f000000 : bit_cast<Bits>(truncate(small * 0x1p24f));
  const Bits normal = (size - kHalfRebias + (Nearest ? 0xfff + (size >> 13 & 1) : Bits{})) >> 13;
  const Bits limit = Bits{} + (Nearest ? 0x7c00 : 0x7bff);
  const Bits finite = size < 0x38800000 ? subnormal : normal < limit ? normal : limit;
  const Bits special = size > 0x7f800000 ? Bits{} + 0x7e00 : Bits{} + 0x7c00;
  return __builtin_convertvector((size < 0x7f800000 ? finite : special) | (bits >> 31 << 15), Shorts);
}
HS_INLINE Shorts to_half_nearest(Real x) { return to_half<true>(x); }
HS_INLINE Shorts to_half_toward_zero(Real x) { return to_half<false>(x); }

}  // namespace halfstep
