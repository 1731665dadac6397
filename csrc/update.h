// An update kernel's types, and what it works out once for each tensor. Both platforms share this.
// "kernel_config.h" is written for each kernel by ops/runtimes/sources.py. It defines the formats Grad,
// Weight, Average and Moment0 to Moment3, then flags such as kFactored, and Hyper, ratio_betas and Rule.
#pragma once

#include "decide.h"
#include "formats/average.h"
#include "formats/gradients.h"
#include "formats/weights.h"
#include "tables.h"

namespace halfstep {
#include "kernel_config.h"

template <int N>
using Moment = typename Pick<N, Moment0, Moment1, Moment2, Moment3>::Type;
template <int N>
using OperandType = typename Pick<N, Grad::Stored, Weight::Stored, Weight::Extra, Average::Stored,
                                  Moment0::Stored, Moment1::Stored, Moment2::Stored, Moment3::Stored>::Type;
template <int N>
constexpr bool kHasScales =
    Pick<N, Grad, NoMoment, NoMoment, NoMoment, Moment0, Moment1, Moment2, Moment3>::Type::kScaled;

// Whether a format is relative to a scaled root. Its ratio must then wait for that root's new scale.
template <class Format>
constexpr bool kWaitsForScale = false;
template <int Width, bool Stochastic, int Divisor>
constexpr bool kWaitsForScale<RelativeMoment<Width, Stochastic, Divisor>> = Moment<Divisor>::kScaled;

// Whether it is relative to a root that has a floor. ops/formats/factored.py says how its scale marks that.
template <class Format>
constexpr bool kOverFloor = false;
template <int Width, bool Stochastic, int Divisor>
constexpr bool kOverFloor<RelativeMoment<Width, Stochastic, Divisor>> =
    kFloored && kSame<Moment<Divisor>, FactoredMoment>;

template <class... Formats>
struct Summary {
  static constexpr int kCount = (!kSame<Formats, NoMoment> + ...);
  static constexpr bool kScaled = (Formats::kScaled || ...);
  static constexpr bool kRelative = ((kDivisor<Formats> >= 0) || ...);
  static constexpr bool kWaitingInNibbles =
      ((kWaitsForScale<Formats> && kBits<typename Formats::Stored> == 4) || ...);
  static constexpr bool kNarrow = (kBits<typename Formats::Stored> | ...) % 32 != 0;
};
using AllMoments = Summary<Moment0, Moment1, Moment2, Moment3>;

constexpr int kMoments = AllMoments::kCount;
constexpr bool kScaledMoments = AllMoments::kScaled;
constexpr bool kRelativeMoments = AllMoments::kRelative;
constexpr bool kPackedWeight = kSame<Weight::Extra, Nibbles>;
constexpr bool kByLines = kScaledMoments || Grad::kScaled || kPackedWeight;
// A factored moment's roots for each element: the new one, and the old one if a moment is relative to it.
constexpr int kRoots = kFactored ? 1 + kRelativeMoments : 0;
constexpr bool kWritesOutput = kSame<Weight, Output<Weight::Stored>>;

// Calls body(operand number) for each operand that this kernel has.
template <class Body>
HS_INLINE void for_each_operand(Body&& body) {
  for_each_index<kOperands>([&](auto n) {
    if constexpr (kBits<OperandType<decltype(n)::value>> > 0) body(n);
  });
}

// What is the same for all of a tensor's elements in one step. One kernel prepares all the tensors of a
// rule, so nothing here may depend on their formats.
struct Prepared {
  Rule rule;
  u32 noise_key;
  float grad_factor;
  Decay average_decay;
  RatioLimits ratio_limits;
  u32 skipped;
};
static_assert(sizeof(Rule) <= 120 && sizeof(Prepared) <= kPreparedBytes,
              "a rule may keep at most 120 bytes of coefficients");

// `square_sum` is that of the entry's partial sums, if there are any.
HS_INLINE void prepare_entry(const PrepareArgs& args, i64 entry, double square_sum) {
  const i64 slot = args.selection.slots[entry];
  if (const Judging& each = args.judging; each.limits) {
    if (each.partials) each.sums[slot] = square_sum;
    judge(each.sums[slot], each.scale.get(), each.limits[slot], args.factor[slot], args.skipped[slot]);
  }
  const UpdateRow& row = args.rows[slot];
  const i64 group = row.group - args.first_group;
  if (group < 0 || group >= args.group_count) return;
  Prepared* prepared = reinterpret_cast<Prepared*>(args.prepared + slot * kPreparedBytes);
  if (args.skipped && args.skipped[slot * args.per_slot]) {
    prepared->skipped = true;
    return;
  }
  constexpr int kOthers = sizeof(Hyper) / 8 - 1, kLrWords = sizeof(Scalar) / 8;
  constexpr int kAverageWords = 2;  // its decay, and its count at the first step, or 0 without a warm-up
  const i64 first = group * (kLrWords + kAverageWords + kOthers);
  double values[1 + kOthers];
  values[0] = Scalar{args.hyper[first], bit_cast<const float*>(args.hyper[first + 1]),
                     bit_cast<const double*>(args.hyper[first + 2])}
                  .get();
  for_each_index<kOthers>(
      [&](auto n) { values[1 + n.value] = args.hyper[first + kLrWords + kAverageWords + n.value]; });
  const i64 step = *row.step += args.counts;
  const double factor = args.factor ? args.factor[slot * args.per_slot] : 1;
  double decay = args.hyper[first + kLrWords];
  const double first_count = args.hyper[first + kLrWords + 1];
  if (first_count != 0) decay = warming_decay(decay, first_count + (step - 1));
  const Hyper hyper = read<Hyper>(values);
  *prepared = {Rule(hyper, step),
               noise_key(row.noise_seed + args.noise_salt, step),
               float(factor),
               {float(decay), float(1 - decay)},
               ratio_limits(ratio_betas(hyper), step),
               false};
}

// Where a block starts. Not every operand has one item for each element.
struct Place {
  i64 block, line, element;

  template <class T>
  HS_INLINE i64 first(const UpdateRow& row) const {
    if constexpr (kSame<T, Nibbles>) return (element + line * (row.line_length & 1)) >> 1;
    return kSame<T, GradientCode> ? block * kBlockSize : element;
  }
};

// One work item: consecutive blocks of one tensor. The last block of each line may be short.
struct Chunk {
  i64 number;
  int entry;
  i64 slot;
  const UpdateRow& row;

  HS_INLINE Chunk(const UpdateArgs& args, i64 item)
      : number(args.first_chunk + item),
        entry(args.selection.owner_of(number)),
        slot(args.selection.slots[entry]),
        row(args.rows[slot]) {}

  HS_INLINE const Prepared& prepared(const UpdateArgs& args) const {
    return *reinterpret_cast<const Prepared*>(args.prepared + slot * kPreparedBytes);
  }
  HS_INLINE i64 first_block(const UpdateArgs& args) const {
    return (number - args.selection.first_chunks[entry]) * args.chunk_blocks;
  }
  HS_INLINE char* data(const UpdateArgs& args, int operand) const {
    if (operand == kGrad) return args.selection.sources[entry];
    return operand == kWeight && kWritesOutput ? args.selection.destinations[entry] : row.data[operand];
  }
};

HS_INLINE bool is_one_line(const UpdateRow& row) { return !kByLines || row.line_length == row.numel; }

HS_INLINE const i64* layout_of(const UpdateRow& row, int operand) {
  return operand == kGrad ? row.grad_layout : operand == kWeight ? row.weight_layout : row.state_layout;
}

HS_INLINE i64 blocks_per_line(const UpdateRow& row) {
  return (row.line_length + kBlockSize - 1) / kBlockSize;
}

// Finds a block and returns its length, which is zero past the tensor's end.
HS_INLINE int locate(const UpdateRow& row, i64 block, Place& place) {
  const i64 per_line = blocks_per_line(row);
  const i64 line = is_one_line(row) ? 0 : divided(block, per_line),
            column = (block - line * per_line) * kBlockSize;
  place = {block, line, line * row.line_length + column};
  return place.element < row.numel ? int(lesser(kBlockSize, row.line_length - column)) : 0;
}

// Gives the rule what `layer_squares` has found, and returns the factor for each change.
template <class R>
HS_INLINE float use_layer_sums(R& rule, const UpdateArgs& args, const Chunk& chunk) {
  if constexpr (kAdaptive && sizeof(R) > 0) {
    rule.adapt(sqrt(args.sums[2 * chunk.slot] / chunk.row.whole_numel),
               sqrt(args.sums[2 * chunk.slot + 1] / chunk.row.whole_numel));
  }
  if constexpr (kLayerwise && sizeof(R) > 0)
    return rule.layer_factor(sqrt(args.sums[2 * chunk.slot]), sqrt(args.sums[2 * chunk.slot + 1]));
  return 1;
}

}  // namespace halfstep
