// Weight formats. Each loads the weight in fp32, and later adds the rule's change and stores the sum.
// Users may overwrite a weight at any time, so `load` drops low bits that cannot belong to it.
// A format that is `kExact` reads back the very sum that it was given.
#pragma once

#include "formats/floats.h"

namespace halfstep {

template <class T, bool Stochastic>
struct NativeWeight {
  using Stored = T;
  using Extra = Nothing;
  static constexpr bool kExact = sizeof(T) == 4;
  Real value;

  NativeWeight() = default;
  HS_INLINE NativeWeight(At<T> weight, At<Extra>) : value(load(weight)) {}
  HS_INLINE void add(Real delta, At<T> weight, At<Extra>, Dither dither) const {
    store_rounded<Stochastic>(weight, value + delta, dither);
  }
};

template <class T>
struct CopiedWeight {
  using Stored = T;
  using Extra = float;
  static constexpr bool kExact = true;
  Real value;

  CopiedWeight() = default;
  HS_INLINE CopiedWeight(At<T> weight, At<float> master) {
    const Real narrow = load(weight), wide = load(master);
    value = nearest(weight, wide) == narrow ? wide : narrow;
  }
  HS_INLINE void add(Real delta, At<T> weight, At<float> master, Dither) const {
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
  static constexpr int kDropped = 16 - kBits<Low>;
  static constexpr bool kExact = kDropped == 0;
  Real value;

  SplitWeight() = default;
  HS_INLINE SplitWeight(At<bf16> weight, At<Low> low) {
    const Real high = load(weight);
    const Bits remainder = load_remainder(low);
    // Only zero and the infinities are their own doubles. A NaN stays one whatever its remainder.
    value = real_of(bits_of(high) + (high + high != high ? remainder : Bits{}));
  }
  HS_INLINE void add(Real delta, At<bf16> weight, At<Low> low, Dither dither) const {
    const Bits rounding = kDropped == 0 ? Bits{}
                          : Stochastic  ? dither.bits >> kBits<Low>
                                        : Bits{} + (1 << kDropped) / 2;
    const Bits sum = add_to_bits(value + delta, rounding);
    store_bits<16>(weight, sum + 0x8000);
    store_bits<kDropped>(low, sum);
  }

 private:
  template <class T>
  static HS_INLINE Bits load_remainder(At<T> low) {
    return bit_cast<Bits>(load_integer(low)) << kDropped;
  }
  static HS_INLINE Bits load_remainder(At<Nibbles> low) { return load_shifted4(low); }
};

// The most that rounding to the place's type can leave over: between half an ulp and one ulp.
HS_INLINE Real rounding_bound(At<float>, Real x) { return abs(x) * 0x1p-24f; }
HS_INLINE Real rounding_bound(At<bf16>, Real x) { return abs(x) * 0x1p-8f; }
HS_INLINE Real rounding_bound(At<fp16>, Real x) { return at_least(abs(x) * 0x1p-11f, 0x1p-25f); }

template <class T, class Compensation, bool Stochastic>
struct KahanWeight {
  using Stored = T;
  using Extra = Compensation;
  static constexpr bool kExact = false;
  Real value, high, low;

  KahanWeight() = default;
  HS_INLINE KahanWeight(At<T> weight, At<Compensation> compensation) : high(load(weight)) {
    const Real stored = load(compensation);
    low = abs(stored) <= rounding_bound(weight, high) ? stored : splat(0);
    value = high + low;
  }
  HS_INLINE void add(Real delta, At<T> weight, At<Compensation> compensation, Dither dither) const {
    const Real owed = low + delta, rounded = nearest(weight, high + owed);
    store_exact(weight, rounded);
    store_state<Stochastic>(compensation, owed - (rounded - high), dither);
  }

 private:
  template <class Other>
  static HS_INLINE void store_exact(At<Other> to, Real x) {
    store(to, x);
  }
  static HS_INLINE void store_exact(At<bf16> to, Real x) { store_bits<16>(to, bits_of(x)); }
};

// For a pass that changes no weight. The rule sees zero, and its result goes to a scratch tensor of T, if
// any.
template <class T>
struct Output {
  using Stored = T;
  using Extra = Nothing;
  Real value = {};

  Output() = default;
  HS_INLINE Output(At<T>, At<Extra>) {}
  HS_INLINE void add(Real result, At<T> output, At<Extra>, Dither) const {
    if constexpr (kBits<T> > 0) store(output, result);
  }
};

}  // namespace halfstep
