// Adds a gradient to its buffer, which takes the place of a moment.
#pragma once

struct Accumulate {
  HS_INLINE Accumulate(const Hyper&, i64) {}

  HS_INLINE Real delta(Real weight, Real grad, Real* moments) const {
    moments[0] += grad;
    return weight;
  }
};
