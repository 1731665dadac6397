// The CPU's update kernels, for the rule and formats that kernel_config.h names.
#include "cpu/job.h"
#include "run.h"

namespace halfstep {

// Calls body(run, first element) for each block of a chunk, and stores what it changed if `Writes`.
template <bool Writes, class Body>
HS_INLINE void for_each_block(const UpdateArgs& args, const UpdateRow& shared_row, i64 chunk, Body&& body) {
  UpdateRow row = shared_row;  // a private copy, which stores through char pointers cannot alias
  row.data[kGrad] = args.gradients[row.gradient_slot];
  const BlockGrid grid(row);
  const i64 begin = (chunk - row.span.first_chunk) * args.chunk_blocks;
  const i64 end = lesser(begin + args.chunk_blocks, grid.count);
  const i64* const layouts[kOperands] = {row.grad_layout, row.weight_layout};
  alignas(64) char spare[kOperands][kBlockSize * sizeof(float)];

  for (i64 block = begin; block < end; ++block) {
    i64 first;
    const int count = grid.locate(block, first);
    Run run = {};
    for_each_index<kOperands>([&](auto index) {
      constexpr int n = decltype(index)::value;
      using T = OperandType<n>;
      if constexpr (kBytes<T> > 0) {
        run.data[n] = open_block(reinterpret_cast<T*>(spare[n]), row.data[n], layouts[n], first, count);
      }
    });
    for_each_moment([&](auto n, auto format) {
      if (format.kScaled) run.scales[n] = row.scales[n][block];
    });
    body(run, first);
    if (!Writes) continue;
    for_each_moment([&](auto n, auto format) {
      if (format.kScaled) row.scales[n][block] = run.scales[n];
    });
    for_each_index<kOperands>([&](auto index) {
      constexpr int n = decltype(index)::value;
      if constexpr (n != kGrad && kBytes<OperandType<n>> > 0) {
        if (run.data[n] == spare[n]) scatter(run.at<n>(0), row.data[n], layouts[n], first, count);
      }
    });
  }
}

HS_KERNEL(prepare, PrepareArgs) {
  const i64 end = lesser((item + 1) * kPrepareRows, args.row_count);
  for (i64 row = item * kPrepareRows; row < end; ++row) prepare_row(args, row);
}

HS_KERNEL(update, UpdateArgs) {
  if (args.skipped && *args.skipped) return;
  const i64 chunk = args.first_chunk + item, index = find_row(args.rows, args.row_count, chunk);
  const UpdateRow& row = args.rows[index];
  const TensorStep step(args, index);
  const float factor = layer_factor(step.prepared.rule, args, row);
  const i64 noise_offset = row.noise_offset;
  for_each_block<true>(args, row, chunk, [&](Run& run, i64 first) {
    update_run<kBlockSize>(run, step, factor, noise_offset + first);
  });
}

#if HS_LAYERWISE

HS_KERNEL(layer_squares, UpdateArgs) {
  if (args.skipped && *args.skipped) return;
  const i64 chunk = args.first_chunk + item, index = find_row(args.rows, args.row_count, chunk);
  const TensorStep step(args, index);
  Real weights = {}, deltas = {};
  for_each_block<false>(args, args.rows[index], chunk, [&](Run& run, i64) {
    // Summing each block apart keeps the running sums short, and so accurate.
    Real block_weights = {}, block_deltas = {};
    add_layer_squares<kBlockSize>(run, step, block_weights, block_deltas);
    weights += block_weights;
    deltas += block_deltas;
  });
  args.partials[2 * chunk] = lane_sum(weights);
  args.partials[2 * chunk + 1] = lane_sum(deltas);
}

HS_KERNEL(layer_sums, UpdateArgs) {
  const Span& span = args.rows[item].span;
  for (int column = 0; column < 2; ++column) {
    args.sums[2 * span.index + column] = sum_chunks(args.partials, span, 2, column);
  }
}

#endif

}  // namespace halfstep
