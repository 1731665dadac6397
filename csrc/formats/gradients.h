// The 8-bit buffer in which gradients can be accumulated. It has the signed moment's codes, and one more for
// a value that is not finite, because the step must learn of an overflow. A scale of zero empties its block.
#pragma once

#include "formats/moments.h"

namespace halfstep {

struct CodedGradient : SignedCodeMoment<8, true> {
  using Stored = GradientCode;
  static constexpr int kLost = -128;

  static HS_INLINE Real decode(At<GradientCode> from, float scale) {
    const Real code = load_codes(from.as<i8>()), lost = splat(bit_cast<float>(scale == 0 ? 0u : 0x7fc00000u));
    return code == float(kLost) ? lost : code * scale * abs(code);
  }
  static HS_INLINE void encode(At<GradientCode> to, Real x, float inverse, const Noise& noise) {
    // A moment forgets the small bias of a rough root, but a sum would keep it.
    store_codes(to.as<i8>(), abs(x) <= kLargestFloat ? code_for<true>(x, inverse, noise) : Ints{} + kLost);
  }
};

}  // namespace halfstep
