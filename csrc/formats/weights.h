// Weight formats. Each loads the weight in fp32, and later adds the rule's change and stores the sum.
// Users may overwrite a weight at any time, so `load` drops low bits that cannot belong to it.
#pragma once

#include "formats/floats.h"

namespace halfstep {

template <class T, bool Stochastic>
struct NativeWeight {
  using Stored = T;
  using Extra = Nothing;
  Real value;

  NativeWeight() = default;
  HS_INLINE NativeWeight(const T* weight, const Extra*) : value(load(weight)) {}
  HS_INLINE void add(Real delta, T* weight, Extra*, Dither dither) const {
    store_rounded<Stochastic>(weight, value + delta, dither);
  }
};

template <class T>
struct MasterWeight {
  using Stored = T;
  using Extra = float;
  Real value;

  MasterWeight() = default;
  HS_INLINE MasterWeight(const T* weight, const float* master) {
    const Real narrow = load(weight), wide = load(master);
    value = nearest(weight, wide) == narrow ? wide : narrow;
  }
  HS_INLINE void add(Real delta, T* weight, float* master, Dither) const {
    const Real sum = value + delta;
    store(master, sum);
    store(weight, sum);
  }
};

// A bf16 weight and a signed remainder in units of the fp32 bit pattern. The bf16 half rounds ties away
// from zero: nearest-even would need one more bit, and truncation would shrink the weights.
template <class Low, bool Stochastic>
struct SplitWeight {
  using Stored = bf16;
  using Extra = Low;
  static constexpr int kDropped = 16 - 8 * sizeof(Low);
  Real value;

  SplitWeight() = default;
  HS_INLINE SplitWeight(const bf16* weight, const Low* low) {
    const Real high = load(weight);
    const Bits remainder = bit_cast<Bits>(load_integer(low)) << kDropped;
    // Only zero and the infinities are their own doubles. A NaN stays one whatever its remainder.
    value = real_of(bits_of(high) + (high + high != high ? remainder : Bits{}));
  }
  HS_INLINE void add(Real delta, bf16* weight, Low* low, Dither dither) const {
    const Bits rounding = kDropped == 0 ? Bits{} : Stochastic ? dither.bits >> 8 : Bits{} + 0x80;
    const Bits sum = add_to_bits(value + delta, rounding);
    store16<16>(weight, sum + 0x8000);
    if constexpr (kDropped == 0) {
      store16<0>(low, sum);
    } else {
      store8<kDropped>(low, sum);
    }
  }
};

// The most that rounding to the pointer's type can leave over: between half an ulp and one ulp.
HS_INLINE Real rounding_bound(const float*, Real x) { return abs(x) * 0x1p-24f; }
HS_INLINE Real rounding_bound(const bf16*, Real x) { return abs(x) * 0x1p-8f; }
HS_INLINE Real rounding_bound(const fp16*, Real x) { return max(abs(x) * 0x1p-11f, splat(0x1p-25f)); }

template <class T, class Compensation, bool Stochastic>
struct KahanWeight {
  using Stored = T;
  using Extra = Compensation;
  Real value, high, low;

  KahanWeight() = default;
  HS_INLINE KahanWeight(const T* weight, const Compensation* compensation) : high(load(weight)) {
    const Real stored = load(compensation);
    low = abs(stored) <= rounding_bound(weight, high) ? stored : splat(0);
    value = high + low;
  }
  HS_INLINE void add(Real delta, T* weight, Compensation* compensation, Dither dither) const {
    const Real owed = low + delta, rounded = nearest(weight, high + owed);
    store_exact(weight, rounded);
    store_state<Stochastic>(compensation, owed - (rounded - high), dither);
  }

 private:
  template <class Other>
  static HS_INLINE void store_exact(Other* to, Real x) {
    store(to, x);
  }
  static HS_INLINE void store_exact(bf16* to, Real x) { store16<16>(to, bits_of(x)); }
};

}  // namespace halfstep
