// An update kernel's types, and what it works out once for each tensor. Both platforms share this.
// "kernel_config.h" is written for each kernel by ops/runtimes/sources.py. It defines Hyper, Rule,
// kLayerwise, Grad, Weight and Moment0 to Moment2.
#pragma once

#include "formats/moments.h"
#include "formats/weights.h"
#include "tables.h"

namespace halfstep {
#include "kernel_config.h"

template <int N>
using Moment = typename Pick<N, Moment0, Moment1, Moment2>::Type;
template <int N>
using OperandType = typename Pick<N, Grad, Weight::Stored, Weight::Extra, Moment0::Stored, Moment1::Stored,
                                  Moment2::Stored>::Type;

constexpr int kMoments =
    (kBytes<Moment0::Stored> > 0) + (kBytes<Moment1::Stored> > 0) + (kBytes<Moment2::Stored> > 0);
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
                     bit_cast<const double*>(args.hyper[first + 2])}
                  .get();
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
        count(!kAnyScaled || row_length == row.span.numel ? per_row : row.span.numel / row_length * per_row) {
  }

  // Sets the block's first element and returns its length.
  HS_INLINE int locate(i64 block, i64& first) const {
    const i64 row = !kAnyScaled || count == per_row ? 0 : block / per_row,
              column = (block - row * per_row) * kBlockSize;
    first = row * row_length + column;
    return int(lesser(kBlockSize, row_length - column));
  }
};

}  // namespace halfstep
