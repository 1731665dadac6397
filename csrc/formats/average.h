// The moving average of a weight. Each format follows the weight from its value before an update to its value
// after.
#pragma once

#include "formats/noise.h"

namespace halfstep {

struct Decay {
  float kept, rate;  // each rounded by itself, as 1 - kept would lose most of its bits
};

// The decay of a parameter's update number `count` under ema_warmup.
HS_INLINE double warming_decay(double decay, double count) {
  const double limit = count > 1 ? count / (9 + count) : 0;
  return limit < decay ? limit : decay;
}

struct NoAverage {
  using Stored = Nothing;
};

// The average itself. Until its first update it is +0, which stands for the weight, so a true zero is -0.
struct FullAverage {
  using Stored = float;

  static HS_INLINE void follow(At<float> average, Real before, Real after, Decay decay, const Noise& noise) {
    const Real stored = load(average), old = bits_of(stored) == 0u ? before : stored, gap = after - old;
    // At a decay of 0.9999 most changes are under half an ulp, and rounding to nearest would drop them.
    const Real ulp = real_of(bits_of(old) & kExponentBits) * 0x1p-23f;
    const Real moved = old + (decay.rate * gap + (noise.for_squares().uniform() - 0.5f) * ulp);
    const Real now = abs(gap) <= kLargestFloat && gap != 0.0f ? moved : after;
    store(average, now == 0.0f ? real_of(Bits{} + kSignBit) : now);
  }
};

// The average minus the weight, times 64, in fp16. bf16's rounding errors would add up to several percent of
// that distance.
struct OffsetAverage {
  using Stored = fp16;
  static constexpr float kUnit = 64;

  // Rounding toward zero makes a distance beyond fp16's range stop at its end.
  static HS_INLINE void follow(At<fp16> distance, Real before, Real after, Decay decay, const Noise& noise) {
    const Real moved = load(distance) - kUnit * (after - before);
    store_dithered(distance, finite_or_zero(moved) * decay.kept, noise.for_squares());
  }
};

}  // namespace halfstep
