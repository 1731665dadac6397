// A moving average of the weight, held as its distance from the weight, times 64, in fp16.
// bf16's rounding errors would add up to several percent of that distance.
#pragma once

#include "formats/noise.h"

namespace halfstep {

struct NoAverage {
  using Stored = Nothing;
};

struct HalfAverage {
  using Stored = fp16;
  static constexpr float kUnit = 64;

  // Rounding toward zero makes a distance beyond fp16's range stop at its end.
  static HS_INLINE void follow(At<fp16> distance, Real weight_change, float decay, const Noise& noise) {
    const Real moved = load(distance) - kUnit * weight_change;
    store_dithered(distance, finite_or_zero(moved) * decay, noise.for_squares());
  }
};

}  // namespace halfstep
