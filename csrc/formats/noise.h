// Counter-based random bits for stochastic rounding. ops/formats/noise.py computes the same ones.
#pragma once

#include "formats/floats.h"

namespace halfstep {

// One well-mixed key per tensor and step.
HS_INLINE u32 noise_key(i64 seed, i64 step) {
  u32 x = u32(seed) + u32(step) * 0x9e3779b9u;
  x = (x ^ x >> 16) * 0x21f0aaadu;
  x = (x ^ x >> 15) * 0x735a2d97u;
  return x ^ x >> 15;
}

struct Noise {
  Bits bits;

  // A moment and its divisor round independently, or their ratio would be biased.
  HS_INLINE Dither for_values() const { return {bits & 0xffff}; }
  HS_INLINE Dither for_squares() const { return {bits >> 16}; }
};

// Each element's bits are a bijection of the key, so they are as uniform over steps as the key is.
// One multiplication is then enough to tell the elements apart.
struct NoiseStream {
  static constexpr u32 kStride = 0x9e3779b9u;
  Bits counter;

  // `spacing` is the distance between two lanes' elements, and `advance` that to the next vector's.
  HS_INLINE NoiseStream(u32 key, i64 element, u32 spacing = 1)
      : counter(lane_numbers() * (spacing * kStride) + (key + u32(element) * kStride)) {}
  HS_INLINE Noise next(u32 advance = kLanes) {
    const Bits mixed = (counter ^ counter >> 15) * 0x735a2d97u;
    counter += advance * kStride;
    return {mixed};
  }
};

}  // namespace halfstep
