// Loading and rounding fp32, bf16 and fp16. Include a platform's lanes header first.
#pragma once

namespace halfstep {

constexpr u32 kSignBit = 0x80000000;
constexpr u32 kExponentBits = 0x7f800000;

HS_INLINE Bits bits_of(Real x) { return bit_cast<Bits>(x); }
HS_INLINE Real real_of(Bits x) { return bit_cast<Real>(x); }
HS_INLINE Real sign(Real x) { return x > 0.0f ? splat(1) : x < 0.0f ? splat(-1) : x; }
HS_INLINE Real finite_or_zero(Real x) { return abs(x) <= kLargestFloat ? x : splat(0); }

// Adds to a float's bit pattern. A NaN becomes the plain quiet one, as a carry would turn it into a number.
HS_INLINE Bits add_to_bits(Real x, Bits amount) { return x == x ? bits_of(x) + amount : Bits{} + 0x7fc00000; }

// Sixteen random bits per lane, in the low half. Rounding goes away from zero when they carry.
struct Dither {
  Bits bits;

  HS_INLINE Real uniform() const { return fraction16(bits); }
};

HS_INLINE Real load(At<float> from) { return read<Real>(address(from)); }
HS_INLINE Real load(At<bf16> from) { return real_of(load_high16(from)); }
HS_INLINE Real load(At<fp16> from) { return load_half(from); }

// The nearest value that the place's type can hold, ties to even.
HS_INLINE Real nearest(At<float>, Real x) { return x; }
HS_INLINE Real nearest(At<bf16>, Real x) {
#ifdef HS_ROUNDS_TO_BF16
  return nearest_bf16(x);
#else
  return real_of(add_to_bits(x, 0x7fff + (bits_of(x) >> 16 & 1)) & 0xffff0000);
#endif
}
HS_INLINE Real nearest(At<fp16>, Real x) { return from_half(to_half_nearest(x)); }

HS_INLINE void store(At<float> to, Real x) { write(address(to), x); }
HS_INLINE void store(At<bf16> to, Real x) { store_bits<16>(to, bits_of(nearest(to, x))); }
HS_INLINE void store(At<fp16> to, Real x) { store_half(to, to_half_nearest(x)); }

HS_INLINE void store_dithered(At<float> to, Real x, Dither) { write(address(to), x); }
HS_INLINE void store_dithered(At<bf16> to, Real x, Dither dither) {
  store_bits<16>(to, add_to_bits(x, dither.bits));
}
HS_INLINE void store_dithered(At<fp16> to, Real x, Dither dither) {
  // The dither is added as a number, not as bits, so that subnormals are unbiased too.
  const Real binade = at_most(at_least(real_of(bits_of(x) & kExponentBits), 0x1p-14f), 0x1p15f);
  const Real ulps = to_real(bit_cast<Ints>(dither.bits >> 3)) * 0x1p-23f;
  store_half(to, to_half_toward_zero(x + real_of(bits_of(binade) | (bits_of(x) & kSignBit)) * ulps));
}

template <bool Stochastic, class T>
HS_INLINE void store_rounded(At<T> to, Real x, Dither dither) {
  if constexpr (Stochastic) {
    store_dithered(to, x, dither);
  } else {
    store(to, x);
  }
}

// The same for state, which need not keep a NaN: the weight beside it has kept one.
template <bool Stochastic, class T>
HS_INLINE void store_state(At<T> to, Real x, Dither dither) {
  store_rounded<Stochastic>(to, x, dither);
}
template <bool Stochastic>
HS_INLINE void store_state(At<bf16> to, Real x, Dither dither) {
  if constexpr (Stochastic) {
    store_bits<16>(to, bits_of(x) + dither.bits);
  } else {
    store(to, x);
  }
}

}  // namespace halfstep
