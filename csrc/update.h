// One rule applied to one block in one set of formats: the part of the update that both platforms share.
// "kernel_config.h" is written for each kernel by ops/runtimes/sources.py. It defines Hyper, Rule, kLayerwise,
// Grad, Weight and Moment0 to Moment2.
#pragma once

#include "formats/moments.h"
#include "formats/weights.h"
#include "tables.h"

namespace halfstep {
#include "kernel_config.h"

template <int N>
using Moment = typename Pick<N, Moment0, Moment1, Moment2>::Type;
template <int N>
using OperandType =
    typename Pick<N, Grad, Weight::Stored, Weight::Extra, Moment0::Stored, Moment1::Stored, Moment2::Stored>::Type;

constexpr int kMoments = (kBytes<Moment0::Stored> > 0) + (kBytes<Moment1::Stored> > 0) + (kBytes<Moment2::Stored> > 0);
constexpr bool kAnyScaled = Moment0::kScaled || Moment1::kScaled || Moment2::kScaled;

// What is the same for all of a tensor's elements in one step.
struct Prepared {
  Rule rule;
  u32 noise_key;
};
static_assert(sizeof(Prepared) <= kPreparedBytes, "a rule may keep at most 120 bytes of coefficients");

HS_INLINE void prepare_row(const PrepareArgs& args, i64 index) {
  const UpdateRow& row = args.rows[index];
  const i64 group = row.group - args.first_group;
  if (group < 0 || group >= args.group_count || (args.skipped && *args.skipped)) return;
  constexpr int kOthers = sizeof(Hyper) / 8 - 1, kLrWords = sizeof(Scalar) / 8;
  const i64 first = group * (kLrWords + kOthers);
  double values[1 + kOthers];
  values[0] = Scalar{args.hyper[first], bit_cast<const float*>(args.hyper[first + 1]),
                     bit_cast<const double*>(args.hyper[first + 2])}.get();
  for_each_index<kOthers>([&](auto n) { values[1 + n.value] = args.hyper[first + kLrWords + n.value]; });
  const i64 step = ++*row.step;
  *reinterpret_cast<Prepared*>(args.prepared + index * kPreparedBytes) = {Rule(read<Hyper>(values), step),
                                                                          noise_key(row.noise_seed, step)};
}

struct TensorStep {
  Prepared prepared;
  float grad_factor;

  HS_INLINE TensorStep(const UpdateArgs& args, i64 row)
      : prepared(*reinterpret_cast<const Prepared*>(args.prepared + row * kPreparedBytes)),
        grad_factor(args.factor ? float(*args.factor) : 1.0f) {}
};

template <class R>
HS_INLINE float layer_factor(const R& rule, const UpdateArgs& args, const UpdateRow& row) {
  if constexpr (kLayerwise && sizeof(R) > 0) {
    return rule.layer_factor(sqrt(args.sums[2 * row.span.index]), sqrt(args.sums[2 * row.span.index + 1]));
  } else {
    return 1;
  }
}

// Where a tensor's blocks lie. The last block of each row may be short.
struct BlockGrid {
  i64 row_length, per_row, count;

  HS_INLINE explicit BlockGrid(const UpdateRow& row)
      : row_length(row.row_length),
        per_row((row_length + kBlockSize - 1) / kBlockSize),
        count(!kAnyScaled || row_length == row.span.numel ? per_row : row.span.numel / row_length * per_row) {}

  // Sets the block's first element and returns its length.
  HS_INLINE int locate(i64 block, i64& first) const {
    const i64 row = !kAnyScaled || count == per_row ? 0 : block / per_row, column = (block - row * per_row) * kBlockSize;
    first = row * row_length + column;
    return int(lesser(kBlockSize, row_length - column));
  }
};

// Contiguous runs of every operand: a whole block on the CPU, one thread's share of it in CUDA.
struct Run {
  void* data[kOperands];
  float scales[kMaxMoments];

  template <int N>
  HS_INLINE OperandType<N>* at(int offset) const {
    return static_cast<OperandType<N>*>(data[N]) + (kBytes<OperandType<N>> ? offset : 0);
  }
  HS_INLINE Weight weight(int offset) const { return Weight(at<kWeight>(offset), at<kExtra>(offset)); }

  HS_INLINE Real delta(const TensorStep& step, int offset, Real weight, Real* moments) const {
    for_each_index<kMoments>([&](auto n) {
      moments[n.value] = Moment<decltype(n)::value>::decode(at<kMoment0 + decltype(n)::value>(offset), scales[n.value]);
    });
    return step.prepared.rule.delta(weight, load(at<kGrad>(offset)) * step.grad_factor, moments);
  }
};

// Updates `Length` elements in place, and leaves the block's new scales in the run.
template <int Length>
HS_INLINE void update_run(Run& run, const TensorStep& step, float layer_factor, i64 first_element) {
  constexpr int kVectors = Length / kLanes;
  Real pending[kMaxMoments][kVectors], peaks[kMaxMoments] = {};
  Noise noise(step.prepared.noise_key, first_element);
  HS_UNROLL_RUN
  for (int i = 0; i < kVectors; ++i, noise.advance()) {
    const int offset = i * kLanes;
    const Weight weight = run.weight(offset);
    Real moments[kMaxMoments] = {};
    const Real delta = run.delta(step, offset, weight.value, moments);
    weight.add(kLayerwise ? delta * layer_factor : delta, run.at<kWeight>(offset), run.at<kExtra>(offset),
               noise.for_values());

    // An element whose moments overflowed starts again from zero, so that it cannot spoil its block's scale.
    Real total = moments[0];
    for (int n = 1; n < kMoments; ++n) total += moments[n];
    const auto healthy = abs(total) <= kLargestFloat;
    for_each_index<kMoments>([&](auto index) {
      constexpr int n = decltype(index)::value;
      if constexpr (!Moment<n>::kScaled) {
        Moment<n>::encode(run.at<kMoment0 + n>(offset), moments[n], noise);
      } else {
        const Real value = Moment<n>::kSquared ? sqrt(moments[n]) : moments[n];
        pending[n][i] = healthy ? value : splat(0);
        peaks[n] = max(Moment<n>::kSquared ? pending[n][i] : abs(pending[n][i]), peaks[n]);
      }
    });
  }
  if constexpr (!kAnyScaled) return;

  float inverses[kMaxMoments];
  for_each_index<kMoments>([&](auto index) {
    constexpr int n = decltype(index)::value;
    if constexpr (Moment<n>::kScaled) {
      const BlockScale scale = Moment<n>::scale_for(block_max(max(peaks[n], splat(kSmallestPeak))));
      run.scales[n] = scale.scale;
      inverses[n] = scale.inverse;
    }
  });
  noise = Noise(step.prepared.noise_key, first_element);
  HS_UNROLL_RUN
  for (int i = 0; i < kVectors; ++i, noise.advance()) {
    for_each_index<kMoments>([&](auto index) {
      constexpr int n = decltype(index)::value;
      if constexpr (Moment<n>::kScaled) {
        Moment<n>::encode(run.at<kMoment0 + n>(i * kLanes), pending[n][i], inverses[n], noise);
      }
    });
  }
}

// Adds up the squares of the weights and of the update that `update_run` will make. It writes nothing,
// so the update needs no buffer. An element that is not finite is left out, and is lost alone.
template <int Length>
HS_INLINE void add_layer_squares(const Run& run, const TensorStep& step, Real& weights, Real& deltas) {
  HS_UNROLL_RUN
  for (int offset = 0; offset < Length; offset += kLanes) {
    Real moments[kMaxMoments] = {};
    const Real weight = run.weight(offset).value, delta = run.delta(step, offset, weight, moments);
    weights += finite_or_zero(weight * weight);
    deltas += finite_or_zero(delta * delta);
  }
}

}  // namespace halfstep
