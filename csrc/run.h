// One rule applied to a run of consecutive elements: a whole block on the CPU, one thread's share of it in
// CUDA.
#pragma once

#include "update.h"

namespace halfstep {

// Calls body(number, format) for each of the rule's moments.
template <class Body>
HS_INLINE void for_each_moment(Body&& body) {
  for_each_index<kMoments>([&](auto n) { body(n, Moment<decltype(n)::value>{}); });
}

// The same for each scaled moment that waits for another's scale, or for each that does not.
template <bool Waiting, class Body>
HS_INLINE void for_each_scaled(Body&& body) {
  for_each_moment([&](auto n, auto format) {
    using Format = decltype(format);
    if constexpr (Format::kScaled && kWaitsForScale<Format> == Waiting) body(n, format);
  });
}

HS_INLINE Real delta_of(const Prepared& step, Real weight, Real grad, Real* moments) {
  // Masks use infinite weights. Decaying a finite stand-in leaves them infinite instead of NaN.
  return step.rule.delta(clamped(weight, kLargestFloat), grad, moments);
}

struct Run {
  void* data[kOperands];
  float scales[kOperands];
  void* held[kOperands];  // see At
  // See kRoots. Each element's root is its item here times the factor.
  const float* roots[2];
  float root_factors[2] = {1, 1};

  template <int N>
  HS_INLINE At<OperandType<N>> at(int i) const {
    return {static_cast<OperandType<N>*>(data[N]), i, held[N]};
  }
  template <int N>
  HS_INLINE auto moment(Index<N>, int i) const {
    return at<kMoment0 + N>(i);
  }
  HS_INLINE Weight weight(int i) const { return Weight(at<kWeight>(i), at<kExtra>(i)); }

  HS_INLINE Real factored_root(int age, int i) const {
    return load(halfstep::at(roots[age], i)) * root_factors[age];
  }
  // Whether the new root, or the old one to which this block's moments are relative, has a floor.
  HS_INLINE bool has_floor(int age) const {
    bool marked = false;
    for_each_moment([&](auto n, auto format) {
      if (kOverFloor<decltype(format)>) marked |= scales[kMoment0 + n] < 0;
    });
    return kFloored && (age == 0 || marked);
  }
  HS_INLINE void decode_moments(int i, Real* moments) const {
    Real values[kMaxMoments];  // so that no store comes between two loads of the same codes
    for_each_moment([&](auto n, auto format) {
      if constexpr (kSame<decltype(format), FactoredMoment>) {
        values[n] = factored_root(0, i);
      } else {
        values[n] = format.decode(moment(n, i), scales[kMoment0 + n]);
      }
      if constexpr (kDivisor<decltype(format)> >= 0) values[n] *= stored_root<kDivisor<decltype(format)>>(i);
    });
    for_each_moment([&](auto n, auto) { moments[n] = values[n]; });
  }
  template <int N>
  HS_INLINE Real stored_root(int i) const {
    if constexpr (kSame<Moment<N>, FactoredMoment>) {
      return factored_root(1, i);
    } else {
      return Moment<N>::decode_root(at<kMoment0 + N>(i), scales[kMoment0 + N]);
    }
  }
  // A scaled format holds a squared moment by its root, and a relative one by its ratio to such a root.
  static HS_INLINE void take_roots(const Prepared& step, Real* moments) {
    for_each_moment([&](auto n, auto format) {
      if (format.kScaled && format.kSquared) moments[n] = sqrt(moments[n]);
    });
    for_each_moment([&](auto n, auto format) {
      constexpr int divisor = kDivisor<decltype(format)>;
      if constexpr (kWaitsForScale<decltype(format)>) {
        moments[n] = clamped(rough_quotient(moments[n], moments[divisor]), step.ratio_limits.clamped);
      } else if constexpr (divisor >= 0) {
        constexpr bool kIsRoot = kSame<Moment<divisor>, FactoredMoment>;
        const Real root = kIsRoot ? moments[divisor] : sqrt(moments[divisor]);
        const Real ratio = rough_quotient(moments[n], root);
        moments[n] = abs(ratio) < step.ratio_limits.dropped ? ratio : splat(0);
      }
    });
  }
  template <class Format>
  HS_INLINE float smallest_divisor(Format) const {
    return Moment<kDivisor<Format>>::smallest_root(scales[kMoment0 + kDivisor<Format>]);
  }
  // A root below the least that its block can store gives way to that one. Or the moment would be read back
  // too large, and its ratio could grow for ever.
  HS_INLINE void lower_waiting_ratios(Real* moments) const {
    for_each_scaled<true>([&](auto n, auto format) {
      const float inverse = scalar_quotient(1, smallest_divisor(format));
      moments[n] *= at_most(moments[kDivisor<decltype(format)>] * inverse, 1);
    });
  }
  HS_INLINE void encode_unscaled(int i, const Real* moments, Noise noise) const {
    for_each_moment([&](auto n, auto format) {
      using Format = decltype(format);
      if constexpr (!Format::kScaled && kBits<typename Format::Stored> > 0)
        format.encode(moment(n, i), moments[n], noise);
    });
  }
  template <bool Waiting>
  HS_INLINE void encode_scaled(int i, const Real* moments, const float* inverses, Noise noise) const {
    for_each_scaled<Waiting>(
        [&](auto n, auto format) { format.encode(moment(n, i), moments[n], inverses[n], noise); });
  }
  HS_INLINE Real gradient(const Prepared& step, int i) const {
    return Grad::decode(at<kGrad>(i), scales[kGrad]) * step.grad_factor;
  }
  HS_INLINE Real delta(const Prepared& step, int i, Real weight, Real* moments) const {
    return delta_of(step, weight, gradient(step, i), moments);
  }
  template <class P>
  HS_INLINE Real direction(const P& step, int i, Real weight, Real* moments) const {
    if constexpr (kAdaptive && sizeof(P) > 0) {
      return step.rule.direction(weight, gradient(step, i), moments);
    } else {
      return delta(step, i, weight, moments);
    }
  }
  HS_INLINE void move_weight(int i, const Weight& old, Real delta, Noise noise) const {
    old.add(delta, at<kWeight>(i), at<kExtra>(i), noise.for_values());
  }
  // After the weight has been stored, as it may read it back.
  template <class A = Average, class W>
  HS_INLINE void move_average(const Prepared& step, int i, const W& old, Real delta, Noise noise) const {
    if constexpr (kBits<typename A::Stored> > 0) {
      const Real now = W::kExact ? old.value + delta : weight(i).value;
      A::follow(at<kAverage>(i), old.value, now, step.average_decay, noise);
    }
  }
};

// The largest magnitude of each scaled moment. Compared as integers, infinities and NaNs come out on top.
template <bool Waiting = false>
struct Peaks {
  Bits lanes[kMaxMoments] = {};

  HS_INLINE void include(const Real* moments) {
    for_each_scaled<Waiting>([&](auto n, auto format) {
      if constexpr (kDivisor<decltype(format)> >= 0) {
        // A ratio is finite, which saves an instruction.
        lanes[n] = bits_of(larger_magnitude(moments[n], real_of(lanes[n])));
      } else {
        lanes[n] = max(lanes[n], bits_of(format.kSquared ? moments[n] : abs(moments[n])));
      }
    });
  }
  // Returns whether all are finite.
  HS_INLINE bool fold(u32* peaks) const {
    bool finite = true;
    for_each_scaled<Waiting>([&](auto n, auto format) {
      peaks[n] = largest_lane(lanes[n]);
      finite &= kDivisor<decltype(format)> >= 0 || peaks[n] < kExponentBits;
    });
    return finite;
  }
  // Leaves the block's new scales in the run, and gives their inverses.
  static HS_INLINE void set_scales(const u32* peaks, Run& run, float* inverses) {
    for_each_scaled<Waiting>([&](auto n, auto format) {
      const u32 peak = block_max(peaks[n]);
      const BlockScale scale = format.scale_for(bit_cast<float>(peak > kSmallestPeak ? peak : kSmallestPeak));
      const float mark = kOverFloor<decltype(format)> ? -1 : 1;
      run.scales[kMoment0 + n] = mark * scale.scale;
      inverses[n] = mark * scale.inverse;
    });
  }
};

// An element whose moments overflowed starts again from zero, so that it cannot spoil its block's scale.
HS_INLINE void restart_if_lost(Real* moments) {
  Real total = {};
  for_each_moment([&](auto n, auto format) {
    if (!kSame<decltype(format), FactoredMoment>) total += moments[n];
  });
  for_each_moment([&](auto n, auto format) {
    if (format.kScaled)
      moments[n] = abs(total) <= kLargestFloat && moments[n] != 0.0f ? moments[n] : splat(0);
  });
}

// Returns whether no element was lost.
template <int Vectors>
HS_INLINE bool choose_scales(Run& run, Peaks<> lane_peaks, Real (&moments)[Vectors][kMaxMoments],
                             float* inverses) {
  u32 peaks[kMaxMoments];
  const bool all_finite = lane_peaks.fold(peaks);
  if (__builtin_expect(!all_finite, 0)) {
    lane_peaks = {};
    HS_UNROLL_RUN
    for (int i = 0; i < Vectors; ++i) {
      if constexpr (kSame<Moment0, CodedGradient>) {
        const Real finite[kMaxMoments] = {finite_or_zero(moments[i][0])};  // this format records the loss
        lane_peaks.include(finite);
      } else {
        restart_if_lost(moments[i]);
        lane_peaks.include(moments[i]);
      }
    }
    lane_peaks.fold(peaks);
  }
  Peaks<>::set_scales(peaks, run, inverses);
  return all_finite;
}

// After `choose_scales`. Returns the new peaks.
template <int Vectors>
HS_INLINE Peaks<true> lower_ratios(const Run& run, Real (&moments)[Vectors][kMaxMoments]) {
  Peaks<true> lane_peaks;
  HS_UNROLL
  for (int i = 0; i < Vectors; ++i) {
    run.lower_waiting_ratios(moments[i]);
    lane_peaks.include(moments[i]);
  }
  return lane_peaks;
}

HS_INLINE void choose_waiting_scales(Run& run, const Peaks<true>& lane_peaks, float* inverses) {
  u32 peaks[kMaxMoments];
  lane_peaks.fold(peaks);
  Peaks<true>::set_scales(peaks, run, inverses);
}

// A GPU thread's way with narrow moments. cpu/block.h has the CPU's.
template <int Length>
HS_INLINE void update_in_stages(Run& run, const Prepared& step, float layer_factor, NoiseStream stream) {
  constexpr int kVectors = Length / kLanes;
  Real moments[kVectors][kMaxMoments], deltas[kVectors];
  Weight weights[kVectors];
  Noise noises[kVectors];

  HS_UNROLL_RUN
  for (int i = 0; i < kVectors; ++i) run.decode_moments(i, moments[i]);

  Peaks<> lane_peaks;
  HS_UNROLL_RUN
  for (int i = 0; i < kVectors; ++i) {
    weights[i] = run.weight(i);
    deltas[i] = run.delta(step, i, weights[i].value, moments[i]);
    run.take_roots(step, moments[i]);
    lane_peaks.include(moments[i]);
  }

  // Storing these before the scales are known frees their registers.
  HS_UNROLL_RUN
  for (int i = 0; i < kVectors; ++i) {
    noises[i] = stream.next();
    if (kLayerwise) deltas[i] *= layer_factor;
    run.move_weight(i, weights[i], deltas[i], noises[i]);
    run.encode_unscaled(i, moments[i], noises[i]);
  }
  HS_UNROLL_RUN
  for (int i = 0; i < kVectors; ++i) run.move_average(step, i, weights[i], deltas[i], noises[i]);

  float inverses[kMaxMoments];
  choose_scales(run, lane_peaks, moments, inverses);
  choose_waiting_scales(run, lower_ratios(run, moments), inverses);

  HS_UNROLL_RUN
  for (int i = 0; i < kVectors; ++i) {
    run.encode_scaled<false>(i, moments[i], inverses, noises[i]);
    run.encode_scaled<true>(i, moments[i], inverses, noises[i]);
  }
}

// Updates `Length` elements in place, and leaves the block's new scales in the run.
template <int Length>
HS_INLINE void update_run(Run& run, const Prepared& step, float layer_factor, i64 first_element) {
  NoiseStream stream(step.noise_key, first_element);
  if constexpr (kPackedWeight || AllMoments::kNarrow) {
    return update_in_stages<Length>(run, step, layer_factor, stream);
  }
  HS_UNROLL_RUN
  for (int i = 0; i < Length / kLanes; ++i) {
    const Noise noise = stream.next();
    const Weight weight = run.weight(i);
    Real moments[kMaxMoments];
    run.decode_moments(i, moments);
    const Real delta = run.delta(step, i, weight.value, moments) * (kLayerwise ? layer_factor : 1);
    run.move_weight(i, weight, delta, noise);
    run.move_average(step, i, weight, delta, noise);
    run.encode_unscaled(i, moments, noise);
  }
}

// Adds up the squares of the weights and of the update that `update_run` will make. It writes nothing,
// so the update needs no buffer. If `Careful`, an element that is not finite is left out, and is lost alone.
template <int Length, bool Careful = true>
HS_INLINE void add_layer_squares(const Run& run, const Prepared& step, Real& weights, Real& deltas) {
  HS_UNROLL_RUN
  for (int i = 0; i < Length / kLanes; ++i) {
    Real moments[kMaxMoments];
    run.decode_moments(i, moments);
    const Real weight = run.weight(i).value, delta = run.direction(step, i, weight, moments);
    if (kMeasuresWeights) weights += Careful ? finite_or_zero(weight * weight) : weight * weight;
    deltas += Careful ? finite_or_zero(delta * delta) : delta * delta;
  }
}

}  // namespace halfstep
