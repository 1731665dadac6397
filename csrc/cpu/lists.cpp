// The CPU's kernels over plain lists of tensors: the gradient norm, and copy-cast-scale.
#include "cpu/job.h"
#include "cpu/quick_tiles.h"
#include "decide.h"
#include "formats/gradients.h"
#include "lists.h"

namespace halfstep {

HS_INLINE bool lanes_alternate() { return false; }

template <class T>
HS_INLINE double square_sum(const ListChunk& chunk, char* data) {
  // Short runs of fp32 additions, gathered in fp64, keep the sum accurate at any length.
  constexpr int kRunLength = 16 * kBlockSize, kChains = 4;
  T spare[kBlockSize];
  double total = 0;
  for (i64 run = chunk.begin; run < chunk.end; run += kRunLength) {
    Real sums[kChains] = {};
    for (i64 first = run; first < lesser(run + kRunLength, chunk.end); first += kBlockSize) {
      const T* block =
          open_block(spare, data, chunk.row.source_layout, first, lesser(kBlockSize, chunk.end - first));
      for (int offset = 0; offset < kBlockSize; offset += kChains * kLanes) {
        HS_UNROLL
        for (int chain = 0; chain < kChains; ++chain) {
          const Real x = load(at(block + offset, chain));
          sums[chain] += x * x;
        }
      }
    }
    total += lane_sum(sums[0] + sums[1] + (sums[2] + sums[3]));
  }
  if (is_finite(total)) return total;

  // A finite gradient's square may overflow fp32. Shrinking it first tells that from a true overflow.
  total = 0;
  for (i64 first = chunk.begin; first < chunk.end && is_finite(total); first += kBlockSize) {
    const T* block =
        open_block(spare, data, chunk.row.source_layout, first, lesser(kBlockSize, chunk.end - first));
    Real sum = {};
    HS_UNROLL_RUN
    for (int offset = 0; offset < kBlockSize; offset += kLanes) {
      const Real x = load(at(block + offset)) * kShrink;
      sum += x * x;
    }
    total += lane_sum(sum) * kUnshrinkSquare;
  }
  return total;
}

// Unscaled codes cannot overflow, and each block's scale is applied in fp64.
HS_INLINE double coded_square_sum(const ListChunk& chunk) {
  double total = 0;
  for (i64 first = chunk.begin; first < chunk.end; first += kBlockSize) {
    const double scale = chunk.row.scales[first / kBlockSize];
    const GradientCode* codes = reinterpret_cast<const GradientCode*>(chunk.source) + first;
    Real sum = {};
    HS_UNROLL
    for (int i = 0; i < kBlockSize / kLanes; ++i) {
      const Real x = CodedGradient::decode(at(codes, i), 1);
      sum += x * x;
    }
    if (scale != 0) total += lane_sum(sum) * scale * scale;
  }
  return total;
}

HS_KERNEL(measure, MeasureArgs) {
  const ListChunk chunk(args.list, item);
  double& sum = args.partials[chunk.number];
  if (chunk.row.factors.bands) {
    sum = measure_tile(chunk, args.list.scratch.of(chunk.entry));
  } else if (chunk.row.source_dtype == kGradientCodes) {
    sum = coded_square_sum(chunk);
  } else {
    with_dtype(chunk.row.source_dtype,
               [&](auto type) { sum = square_sum<decltype(type)>(chunk, chunk.source); });
  }
}

HS_KERNEL(conclude, MeasureArgs) {
  Tally tally;
  for (i64 entry = 0; entry < args.list.selection.count; ++entry) {
    tally.include(args, entry, sum_chunks(args.partials, args.list.selection, entry, 1));
  }
  decide(args, tally);
}

// Returns whether every stored value is finite.
template <class From, class To>
HS_INLINE bool copy_chunk(const ListChunk& chunk, char* source, char* destination, float factor) {
  From spare_source[kBlockSize];
  To spare_destination[kBlockSize];
  Real poison = {};
  for (i64 first = chunk.begin; first < chunk.end; first += kBlockSize) {
    const int count = lesser(kBlockSize, chunk.end - first);
    const From* from = open_block(spare_source, source, chunk.row.source_layout, first, count);
    To* to = open_block(spare_destination, destination, chunk.row.destination_layout, first, count);
    for (int offset = 0; offset < kBlockSize; offset += kGroup * kLanes) {
      Bits held[kGroup];
      HS_UNROLL
      for (int i = 0; i < kGroup; ++i) {
        const Real x = load(at(from + offset, i)) * factor;
        store(At<To>{to + offset, i, held}, x);
        poison = real_of(bits_of(poison) | bits_of(nearest(at(to), x) * 0.0f));
      }
    }
    if (to == spare_destination) scatter(to, destination, chunk.row.destination_layout, first, count);
  }
  return is_finite(lane_sum(poison));
}

HS_KERNEL(copy, CopyArgs) {
  const ListChunk chunk(args.list, item);
  char *source = chunk.source, *destination = args.list.selection.destinations[chunk.entry];
  with_dtype(chunk.row.source_dtype, [&](auto from) {
    with_dtype(chunk.row.destination_dtype, [&](auto to) {
      const bool finite =
          copy_chunk<decltype(from), decltype(to)>(chunk, source, destination, args.factor.get());
      float one = 1;
      if (!finite && args.found_inf) __atomic_store(args.found_inf, &one, __ATOMIC_RELAXED);
    });
  });
}

}  // namespace halfstep
