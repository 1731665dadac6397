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

template <class T, bool Squared, bool Stochastic>
struct PlainMoment {
  using Stored = T;
  static constexpr bool kScaled = false, kSquared = Squared;

  static HS_INLINE Real decode(const T* from, float) { return load(from); }
  static HS_INLINE void encode(T* to, Real x, const Noise& noise) {
    store_state<Stochastic>(to, x, dither_for<Squared>(noise));
  }
};

// The scale is a power of two, so a change of scale rounds nothing.
template <bool Squared, bool Stochastic>
struct HalfMoment {
  using Stored = fp16;
  static constexpr bool kScaled = true, kSquared = Squared;

  static HS_INLINE Real decode(const fp16* from, float scale) {
    const Real x = load(from) * scale;
    return Squared ? x * x : x;
  }
  static HS_INLINE BlockScale scale_for(float peak) {
    const u32 scale = (bit_cast<u32>(peak) & kExponentBits) - (14 << 23);
    return {bit_cast<float>(scale), bit_cast<float>((254u << 23) - scale)};
  }
  static HS_INLINE void encode(fp16* to, Real x, float inverse, const Noise& noise) {
    Real scaled = x * inverse;
    if constexpr (Squared)
      scaled = real_of(bit_cast<Bits>(times_sign(bit_cast<Ints>(max(scaled, splat(0x1p-14f))), x)));
    // Adding to the bits is unbiased for normal numbers only. Below those, 2^28 times under the block's peak,
    // a root is rounded up and anything else toward zero, so the element moves too little and never too much.
    const Real dithered = real_of(bits_of(scaled) + (dither_for<Squared>(noise).bits >> 3));
    write(to, Stochastic ? to_half_toward_zero(dithered) : to_half_nearest(scaled));
  }
};

// Code q stands for q |q| scale, which spends most codes on small values.
template <bool Stochastic>
struct SignedByteMoment {
  using Stored = i8;
  static constexpr bool kScaled = true, kSquared = false;
  static constexpr float kTop = 127;

  static HS_INLINE Real decode(const i8* from, float scale) {
    const Real code = to_real(load_integer(from));
    return code * scale * abs(code);
  }
  static HS_INLINE BlockScale scale_for(float peak) {
    return {peak * (1 / (kTop * kTop)), kTop * kTop / peak};
  }
  static HS_INLINE void encode(i8* to, Real x, float inverse, const Noise& noise) {
    // Taking u (1 - u) off before the root makes the decoded value unbiased, not merely the code.
    const Real u = Stochastic ? noise.for_values().uniform() : splat(0.5f);
    const Real root = rough_sqrt(max(abs(x) * inverse + (u * u - u), splat(0x1p-60f)));
    store8<0>(to, bit_cast<Bits>(times_sign(truncate(min(root + u, splat(kTop))), x)));
  }
};

// Code q stands for the root q^2 scale. Here it is the code that rounds without bias: the mean square is
// then a little high, by just what cancels the effect of its noise on the mean of 1 / root.
template <bool Stochastic>
struct SquaredByteMoment {
  using Stored = u8;
  static constexpr bool kScaled = true, kSquared = true;
  static constexpr float kTop = 255;

  static HS_INLINE Real decode(const u8* from, float scale) {
    const Real code = to_real(load_integer(from)), root = code * code * scale;
    return root * root;
  }
  static HS_INLINE BlockScale scale_for(float peak) {
    return {peak * (1 / (kTop * kTop)), kTop * kTop / peak};
  }
  static HS_INLINE void encode(u8* to, Real x, float inverse, const Noise& noise) {
    const Real u = Stochastic ? noise.for_squares().uniform() : splat(0.5f);
    // The floor is a hair above 1, so that the root's last bit cannot take the code to zero.
    const Real code = min(fine_sqrt(max(x * inverse, splat(1.000001f))) + u, splat(kTop));
    store8<0>(to, bit_cast<Bits>(times_sign(truncate(code), x)));
  }
};

}  // namespace halfstep
