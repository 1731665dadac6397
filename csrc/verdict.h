// From the gradients' sum of squares to the step's norm, factor and skip flag.
#pragma once

#include "tables.h"

namespace halfstep {

constexpr i64 kNoTensor = 1ll << 62;
// Any finite fp32 times kShrink has a square that can be summed in fp32.
constexpr float kShrink = 0x1p-72f;
constexpr double kUnshrinkSquare = 0x1p144;

HS_INLINE bool is_finite(double x) { return x - x == 0; }

HS_INLINE void decide(const MeasureArgs& args, double square_sum, i64 first_bad) {
  const double scale = args.scale.get();
  const double norm = sqrt(square_sum) / scale;
  const bool usable = norm <= kLargestFloat && scale > 0 && is_finite(scale);
  const bool clipped = args.max_norm > 0 && norm > args.max_norm;
  *args.factor = (clipped ? args.max_norm / norm : 1) / scale;
  *args.grad_norm = float(norm);
  *args.skipped = !usable;
  *args.first_bad = first_bad == kNoTensor ? -1 : first_bad;
}

}  // namespace halfstep
