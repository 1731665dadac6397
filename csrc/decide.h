// From the gradients' sums of squares to the step's norm, factor and skip flag.
#pragma once

#include "tables.h"

namespace halfstep {

constexpr i64 kNoTensor = 1ll << 62;
// Any finite fp32 times kShrink has a square that can be summed in fp32.
constexpr float kShrink = 0x1p-72f;
constexpr double kUnshrinkSquare = 0x1p144;

HS_INLINE bool is_finite(double x) { return x - x == 0; }

HS_INLINE float norm_of(double square_sum) {
  const double norm = sqrt(square_sum);
  return norm < kLargestFloat ? float(norm) : kLargestFloat;
}

// Returns the norm.
HS_INLINE double judge(double square_sum, double scale, double max_norm, double& factor, bool& skipped) {
  const double norm = sqrt(square_sum) / scale;
  const bool clipped = max_norm > 0 && norm > max_norm;
  factor = (clipped ? max_norm / norm : 1) / scale;
  skipped = !(norm <= kLargestFloat && scale > 0 && is_finite(scale));
  return norm;
}

struct Tally {
  double total = 0;
  i64 first_bad = kNoTensor;

  HS_INLINE void include(const MeasureArgs& args, i64 entry, double sum) {
    const i64 slot = args.list.selection.slots[entry];
    args.sums[slot] = sum;
    total += sum;
    if (!is_finite(sum)) first_bad = lesser(first_bad, slot);
  }
};

HS_INLINE void decide(const MeasureArgs& args, const Tally& tally) {
  if (!args.factor) return;
  *args.grad_norm = float(judge(tally.total, args.scale.get(), args.max_norm, *args.factor, *args.skipped));
  *args.first_bad = tally.first_bad == kNoTensor ? -1 : tally.first_bad;
}

}  // namespace halfstep
