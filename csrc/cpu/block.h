// The order in which a CPU works through one block. With narrow formats, one loop over all the arithmetic is
// so long a chain of dependent instructions that the processor cannot overlap its iterations. Short loops
// in a row are faster, though they pass everything through memory.
#pragma once

#include "run.h"

namespace halfstep {

constexpr int kVectors = kBlockSize / kLanes;

template <class T, int N = kOperands>
constexpr bool kAllAre =
    (kSame<OperandType<N - 1>, T> || kBits<OperandType<N - 1>> == 0) && kAllAre<T, N - 1>;
template <class T>
constexpr bool kAllAre<T, 0> = true;

HS_INLINE bool lanes_alternate() { return kLanes == 8 && kAllAre<bf16> && !kFactored; }

// With a narrow moment and its root, a whole block unrolled is too much for the cache of decoded
// instructions, which two hardware threads share. Under AVX-512, only the factored moment gains from it.
constexpr bool kShortBody = kFactored || (kBits<Moment0::Stored> % 32 == 0 && !kPackedWeight);
constexpr bool kUnrollsWholly = kGroup == 1 ? kLanes == 16 && kFactored : kShortBody;
constexpr int kUnrolledGroups = kUnrollsWholly ? kVectors / kGroup : kGroup == 1 ? 2 : 1;

// Calls body(its group, its number in the group, its number in the block) for each vector.
template <class Body>
HS_INLINE void for_each_vector(const Run& block, Body&& body) {
  HS_UNROLL_BY(kUnrolledGroups)
  for (i64 first = 0; first < kVectors; first += kGroup) {
    Bits held[kOperands][kGroup];
    Run group = {};
    for_each_operand([&](auto index) {
      constexpr int n = decltype(index)::value;
      group.data[n] = static_cast<char*>(block.data[n]) + first * (kLanes * kBits<OperandType<n>> / 8);
      group.scales[n] = block.scales[n];
      group.held[n] = held[n];
    });
    HS_UNROLL
    for (int age = 0; age < kRoots; ++age) {
      group.roots[age] = block.roots[age] + first * kLanes;
      group.root_factors[age] = block.root_factors[age];
    }
    HS_UNROLL
    for (int i = 0; i < kGroup; ++i) body(group, i, first + i);
  }
}

// Most blocks can store all their roots, and knowing that spares them a pass. In four bits about half cannot,
// and a branch would cost more than the pass.
constexpr bool kLowersAlways = AllMoments::kWaitingInNibbles;

struct LeastDivisors {
  Real lanes[kMaxMoments];

  HS_INLINE LeastDivisors() {
    for_each_scaled<true>([&](auto n, auto) { lanes[n] = splat(kLargestFloat); });
  }
  HS_INLINE void include(const Real* moments) {
    for_each_scaled<true>(
        [&](auto n, auto format) { lanes[n] = min(lanes[n], moments[kDivisor<decltype(format)>]); });
  }
  HS_INLINE bool are_storable(const Run& block) const {
    bool storable = true;
    for_each_scaled<true>(
        [&](auto n, auto format) { storable &= !any_below(lanes[n], block.smallest_divisor(format)); });
    return storable;
  }
};

HS_INLINE void update_block_in_stages(Run& block, const Prepared& step, float layer_factor,
                                      i64 first_element) {
  Real moments[kVectors][kMaxMoments], grads[kVectors], deltas[kVectors];
  Weight weights[kVectors];
  for_each_vector(block, [&](const Run& run, int i, i64 v) {
    run.decode_moments(i, moments[v]);
    weights[v] = run.weight(i);
    grads[v] = run.gradient(step, i);
  });

  Peaks<> peaks;
  Peaks<true> ratio_peaks;
  LeastDivisors least;
  for_each_vector(block, [&](const Run& run, int, i64 v) {
    deltas[v] = delta_of(step, weights[v].value, grads[v], moments[v]) * (kLayerwise ? layer_factor : 1);
    run.take_roots(step, moments[v]);
    peaks.include(moments[v]);
    if (!kLowersAlways) ratio_peaks.include(moments[v]), least.include(moments[v]);
  });
  float inverses[kMaxMoments];
  const bool all_finite = choose_scales(block, peaks, moments, inverses);
  if constexpr (!kLowersAlways) {
    if (!all_finite || !least.are_storable(block)) ratio_peaks = lower_ratios(block, moments);
    choose_waiting_scales(block, ratio_peaks, inverses);
  }

  // This needs no scale, so the processor has work while it waits for them.
  NoiseStream stream(step.noise_key, first_element, lanes_alternate() ? 2 : 1);
  Noise noises[kVectors];
  for_each_vector(block, [&](const Run& run, int i, i64 v) {
    noises[v] = stream.next(!lanes_alternate() ? kLanes : i % 2 ? 2 * kLanes - 1 : 1);
    run.move_weight(i, weights[v], deltas[v], noises[v]);
    run.encode_unscaled(i, moments[v], noises[v]);
    if (kLowersAlways) {
      run.lower_waiting_ratios(moments[v]);
      ratio_peaks.include(moments[v]);
    }
  });
  if (kLowersAlways) choose_waiting_scales(block, ratio_peaks, inverses);
  for_each_vector(block, [&](const Run& run, int i, i64 v) {
    run.encode_scaled<false>(i, moments[v], inverses, noises[v]);
    if (!kLowersAlways) run.encode_scaled<true>(i, moments[v], inverses, noises[v]);
  });
  if constexpr (kLowersAlways) {
    for_each_vector(block, [&](const Run& run, int i, i64 v) {
      run.encode_scaled<true>(i, moments[v], inverses, noises[v]);
    });
  }
  if constexpr (kBits<Average::Stored> > 0) {
    for_each_vector(block, [&](const Run& run, int i, i64 v) {
      run.move_average(step, i, weights[v], deltas[v], noises[v]);
    });
  }
}

// Updates a block in place, and leaves its new scales in the run.
HS_INLINE void update_block(Run& block, const Prepared& step, float layer_factor, i64 first_element) {
  if constexpr (kAllAre<float>) {
    update_run<kBlockSize>(block, step, layer_factor, first_element);
  } else {
    update_block_in_stages(block, step, layer_factor, first_element);
  }
}

}  // namespace halfstep
