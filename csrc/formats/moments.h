// Moment formats. A scaled one holds value / scale with one scale per block, and holds a squared moment
// by its root, which halves the range to cover. A positive root never rounds to zero.
#pragma once

#include "formats/noise.h"

namespace halfstep {

// Smaller blocks are scaled as if they were this large, so that the scale's inverse stays finite.
constexpr u32 kSmallestPeak = (127 - 100) << 23;  // the bits of 2^-100

struct BlockScale {
  float scale, inverse;
};

template <bool Squared>
HS_INLINE Dither dither_for(const Noise& noise) {
  return Squared ? noise.for_squares() : noise.for_values();
}

struct NoMoment {
  using Stored = Nothing;
  static constexpr bool kScaled = false;
};

// It has no operand. factored.h advances it, and the rule is handed its root.
struct FactoredMoment {
  using Stored = Nothing;
  static constexpr bool kScaled = false, kSquared = true;
};

// What a rule says of its factored moment: v <- (1 - rate) v + rate (g^2 + floor).
struct Averaging {
  float rate, floor;
};

template <class T, bool Squared, bool Stochastic>
struct PlainMoment {
  using Stored = T;
  static constexpr bool kScaled = false, kSquared = Squared;

  static HS_INLINE Real decode(At<T> from, float) { return load(from); }
  static HS_INLINE void encode(At<T> to, Real x, const Noise& noise) {
    store_state<Stochastic>(to, x, dither_for<Squared>(noise));
  }
};

// The scale is a power of two, so a change of scale rounds nothing.
template <bool Squared, bool Stochastic>
struct HalfMoment {
  using Stored = fp16;
  static constexpr bool kScaled = true, kSquared = Squared;

  static HS_INLINE Real decode_root(At<fp16> from, float scale) { return load(from) * scale; }
  static HS_INLINE Real decode(At<fp16> from, float scale) {
    const Real x = decode_root(from, scale);
    return Squared ? x * x : x;
  }
  static HS_INLINE float smallest_root(float scale) {
    return (scale > 0x1p-100f ? scale : 0x1p-100f) * 0x1p-14f;
  }
  static HS_INLINE BlockScale scale_for(float peak) {
    const u32 scale = (bit_cast<u32>(peak) & kExponentBits) - (14 << 23);
    return {bit_cast<float>(scale), bit_cast<float>((254u << 23) - scale)};
  }
  static HS_INLINE void encode(At<fp16> to, Real x, float inverse, const Noise& noise) {
    Real scaled = x * inverse;
    if constexpr (Squared) scaled = x > 0.0f ? at_least(scaled, 0x1p-14f) : splat(0);
    // Adding to the bits is unbiased for normal numbers only. Below those, 2^28 times under the block's peak,
    // a root is rounded up and anything else toward zero, so the element moves too little and never too much.
    const Real dithered = real_of(bits_of(scaled) + (dither_for<Squared>(noise).bits >> 3));
    store_half(to, Stochastic ? to_half_toward_zero(dithered) : to_half_nearest(scaled));
  }
};

// Integer codes of 8 or 4 bits, of which the block's peak gets the largest.
template <int Width, bool Signed>
struct Codes {
  using Stored = typename Pick<Width == 4 ? 2 : Signed, u8, i8, Nibbles>::Type;
  static constexpr bool kScaled = true, kSquared = !Signed;
  static constexpr float kTop = (1 << (Width - Signed)) - 1;

  static HS_INLINE BlockScale scale_for(float peak) {
    return {peak * (1 / (kTop * kTop)), scalar_quotient(kTop * kTop, peak)};
  }
  static HS_INLINE Real load_codes(At<Stored> from) {
    if constexpr (Width == 8) {
      return to_real(load_integer(from));
    } else {
      const Bits high = load_high4(from);
      return to_real(Signed ? bit_cast<Ints>(high) >> 28 : bit_cast<Ints>(high >> 28));
    }
  }
  static HS_INLINE void store_codes(At<Stored> to, Ints codes) {
    if constexpr (Width == 8) {
      store_code8(to, codes);
    } else {
      store_bits<0>(to, bit_cast<Bits>(codes));
    }
  }
};

// Code q stands for q |q| scale, which spends most codes on small values.
template <int Width, bool Stochastic>
struct SignedCodeMoment : Codes<Width, true> {
  using Base = Codes<Width, true>;

  static HS_INLINE Real decode(At<typename Base::Stored> from, float scale) {
    const Real code = Base::load_codes(from);
    return code * scale * abs(code);
  }
  template <bool Fine = false>
  static HS_INLINE Ints code_for(Real x, float inverse, const Noise& noise) {
    // Taking u (1 - u) off before the root makes the decoded value unbiased, not merely the code.
    const Real u = Stochastic ? noise.for_values().uniform() : splat(0.5f);
    const Real square = at_least(abs(x) * inverse + (u * u - u), 0x1p-60f);
    const Real root = Fine ? fine_sqrt(square) : rough_sqrt(square);
    return signed_floor(at_most(root + u, Base::kTop), x);
  }
  static HS_INLINE void encode(At<typename Base::Stored> to, Real x, float inverse, const Noise& noise) {
    Base::store_codes(to, code_for(x, inverse, noise));
  }
};

// Code q stands for the root q^2 scale. Here it is the code that rounds without bias: the mean square is
// then a little high, by just what cancels the effect of its noise on the mean of 1 / root.
template <int Width, bool Stochastic>
struct SquaredCodeMoment : Codes<Width, false> {
  using Base = Codes<Width, false>;

  static HS_INLINE float smallest_root(float scale) { return scale; }
  static HS_INLINE Real decode_root(At<typename Base::Stored> from, float scale) {
    const Real code = Base::load_codes(from);
    return code * code * scale;
  }
  static HS_INLINE Real decode(At<typename Base::Stored> from, float scale) {
    const Real root = decode_root(from, scale);
    return root * root;
  }
  static HS_INLINE void encode(At<typename Base::Stored> to, Real x, float inverse, const Noise& noise) {
    const Real u = Stochastic ? noise.for_squares().uniform() : splat(0.5f);
    const Real code = at_least(fine_sqrt(x * inverse), x > 0.0f ? splat(1) : splat(0));
    Base::store_codes(to, small_floor(at_most(code + u, Base::kTop)));
  }
};

// Code q stands for q scale times the root of the moment at `Divisor`. That ratio has no outliers, so its
// codes are evenly spaced, and the root's rounding cancels in the next step. run.h multiplies and divides.
template <int Width, bool Stochastic, int Divisor>
struct RelativeMoment : Codes<Width, true> {
  using Base = Codes<Width, true>;

  static HS_INLINE BlockScale scale_for(float peak) {
    return {peak * (1 / Base::kTop), scalar_quotient(Base::kTop, peak)};
  }
  static HS_INLINE Real decode(At<typename Base::Stored> from, float scale) {
    return Base::load_codes(from) * scale;
  }
  static HS_INLINE void encode(At<typename Base::Stored> to, Real x, float inverse, const Noise& noise) {
    // Beside this number, a float's low 16 bits are x in fixed point, with the code in their upper half.
    const Bits fixed = bits_of(x * inverse + 0x1.8p15f);
    store_bits<8>(to, fixed + (Stochastic ? noise.for_values().bits >> 8 : Bits{} + 0x80));
  }
};

// By which a relative moment and its divisor decay. Both are 1 if the rule does not say.
struct Betas {
  double moment, divisor;
};

// For the ratio to a scaled root, and to any other. `RelativeMoment.limited` in ops/formats/moments.py
// explains them.
struct RatioLimits {
  float clamped, dropped;
};

HS_INLINE RatioLimits ratio_limits(Betas betas, i64 step) {
  if (betas.divisor >= 1 || step < 1) return {0x1p60f, 0x1p60f};
  const float reach = 1.25f / root_of(1 - betas.divisor), lone = reach * float(1 - betas.moment);
  return {(lone > 4 ? lone : 4) / root_of(1 - power(betas.divisor, step)), reach};
}

template <class Format>
constexpr int kDivisor = -1;
template <int Width, bool Stochastic, int Divisor>
constexpr int kDivisor<RelativeMoment<Width, Stochastic, Divisor>> = Divisor;

}  // namespace halfstep
