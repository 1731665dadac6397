// The CPU's update kernels, for the rule and formats that kernel_config.h names.
#include "cpu/job.h"
#include "cpu/block.h"
#include "cpu/strides.h"
#if HS_FACTORED
#include "factored.h"
#endif

namespace halfstep {

#if HS_FACTORED
using RootSpace = float[2][kBlockSize + kLanes];

// Multiplies out `count` roots of one row, in whole vectors. Both sides have a vector to spare.
HS_INLINE void write_roots(const RootWalk& walk, int age, bool floored, int count, float* roots) {
  const float row = *walk.row_roots(age), *columns = walk.column_roots(age);
  const float lift = floored ? walk.quiet_row(age) / row : 0;
  HS_UNROLL_RUN
  for (int i = 0; i < count; i += kLanes) {
    const Real column = read<Real>(columns + i);
    write(roots + i, row * (kFloored ? lifted(column, lift) : column));
  }
}

// Finds the roots of a block of `count` elements, and moves the walk past it. A whole block within one row
// reads the columns' roots where they lie, unless the floor may raise some of them.
HS_INLINE void find_roots(RootWalk& walk, int count, Run& run, RootSpace& roots) {
  if (count == kBlockSize && walk.column + kBlockSize <= walk.factors.columns) {
    HS_UNROLL
    for (int age = 0; age < kRoots; ++age) {
      if (run.has_floor(age) && *walk.row_roots(age) < walk.quiet_row(age)) {
        write_roots(walk, age, true, kBlockSize, roots[age]);
        run.roots[age] = roots[age];
      } else {
        run.roots[age] = walk.column_roots(age);
        run.root_factors[age] = *walk.row_roots(age);
      }
    }
    return walk.advance(kBlockSize);
  }
  for (int done = 0; done < count;) {
    const int part = lesser(count - done, walk.factors.columns - walk.column);
    HS_UNROLL
    for (int age = 0; age < kRoots; ++age)
      write_roots(walk, age, run.has_floor(age), part, roots[age] + done);
    walk.advance(part);
    done += part;
  }
  HS_UNROLL
  for (int age = 0; age < kRoots; ++age) {
    run.roots[age] = roots[age];
    for (int i = count; i < kBlockSize; i += kLanes) write(roots[age] + i, Real{});
  }
}
#endif

// Calls body(run, first element) for each block of a chunk, and stores what it changed if `Writes`.
template <bool Writes, class Body>
HS_INLINE void for_each_block(const UpdateArgs& args, const Chunk& chunk, Body&& body) {
  UpdateRow row = chunk.row;  // a private copy, which stores through char pointers cannot alias
  for_each_operand([&](int n) { row.data[n] = chunk.data(args, n); });
  const i64 begin = chunk.first_block(args), end = begin + args.chunk_blocks;
  alignas(64) char spare[kOperands][kBlockSize * sizeof(float)];
  Strides strides[kOperands];
  for_each_operand([&](int n) { strides[n].follow(layout_of(row, n)); });
  Place place;
  locate(row, begin, place);
  i64 left_in_line = (place.line + 1) * row.line_length - place.element;
#if HS_FACTORED
  RootWalk walk(row.factors, args.scratch.of(chunk.entry), place.element);
#endif

  for (; place.block < end && place.element < row.numel; ++place.block) {
    const int count = lesser(kBlockSize, left_in_line);
    Run run = {};
    for_each_operand([&](auto index) {
      constexpr int n = decltype(index)::value;
      using T = OperandType<n>;
      run.data[n] = strides[n].open(reinterpret_cast<T*>(spare[n]), row.data[n], place.first<T>(row), count);
      if constexpr (kHasScales<n>) run.scales[n] = row.scales[n][place.block];
    });
#if HS_FACTORED
    alignas(64) RootSpace roots;
    find_roots(walk, count, run, roots);
#endif
    body(run, place.element);
    for_each_operand([&](auto index) {
      constexpr int n = decltype(index)::value;
      using T = OperandType<n>;
      if constexpr (Writes && n != kGrad) {
        if constexpr (kHasScales<n>) row.scales[n][place.block] = run.scales[n];
        if (run.data[n] == spare[n]) {
          strides[n].close(run.at<n>(0).run, row.data[n], place.first<T>(row), count);
        }
      }
    });
    place.element += count;
    left_in_line -= count;
    if (left_in_line == 0) ++place.line, left_in_line = row.line_length;
  }
}

HS_KERNEL(prepare, PrepareArgs) {
  const double* partials = args.judging.partials;
  const i64 slots = partials ? kSummingSlots : kPrepareSlots;
  for (i64 entry = item * slots; entry < lesser((item + 1) * slots, args.selection.count); ++entry) {
    prepare_entry(args, entry, partials ? sum_chunks(partials, args.selection, entry, 1) : 0);
  }
}

HS_KERNEL(update, UpdateArgs) {
  const Chunk chunk(args, item);
  Prepared step = chunk.prepared(args);
  if (step.skipped) return;
  const float factor = use_layer_sums(step.rule, args, chunk);
  const i64 noise_offset = chunk.row.noise_offset;
  for_each_block<true>(args, chunk,
                       [&](Run& run, i64 first) { update_block(run, step, factor, noise_offset + first); });
}

#if HS_FACTORED

HS_KERNEL(fold_factors, UpdateArgs) {
  const Lines lines(args, Chunk(args, item));
  if (!lines.step.skipped) fold_lines(lines, 0, 1);
}

HS_KERNEL(advance_factors, UpdateArgs) {
  const Lines lines(args, Chunk(args, item));
  if (!lines.step.skipped) advance_matrices(lines, 0, 1, [](double sum) { return sum; });
}

#endif

#if HS_LAYERWISE

HS_KERNEL(layer_squares, UpdateArgs) {
  const Chunk chunk(args, item);
  const Prepared step = chunk.prepared(args);
  if (step.skipped) return;
  Real weights = {}, deltas = {};
  for_each_block<false>(args, chunk, [&](Run& run, i64) {
    // Summing each block apart keeps the running sums short, and so accurate.
    Real block_weights = {}, block_deltas = {};
    add_layer_squares<kBlockSize, false>(run, step, block_weights, block_deltas);
    if (__builtin_expect(largest_lane(bits_of(block_weights + block_deltas)) >= kExponentBits, 0)) {
      block_weights = block_deltas = Real{};
      add_layer_squares<kBlockSize>(run, step, block_weights, block_deltas);
    }
    weights += block_weights;
    deltas += block_deltas;
  });
  args.partials[2 * chunk.number] = lane_sum(weights);
  args.partials[2 * chunk.number + 1] = lane_sum(deltas);
}

HS_KERNEL(layer_sums, UpdateArgs) {
  for (int column = 0; column < 2; ++column) {
    args.sums[2 * args.selection.slots[item] + column] =
        sum_chunks(args.partials + column, args.selection, item, 2);
  }
}

#endif

}  // namespace halfstep
