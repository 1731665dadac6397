// The CUDA update kernels, for the rule and formats that kernel_config.h names. One thread block takes one
// chunk.
#include "cuda/packs.cuh"
#include "cuda/reduce.cuh"
#include "run.h"

namespace halfstep {

// With nothing narrower than fp32, four elements already fill a 16-byte access, and adjacent threads'
// accesses then touch adjacent bytes.
constexpr bool kAllWide = (kBytes<OperandType<0>> | kBytes<OperandType<1>> | kBytes<OperandType<2>> |
                           kBytes<OperandType<3>> | kBytes<OperandType<4>> | kBytes<OperandType<5>>) == 4;
constexpr int kLength = kAllWide ? 4 : kPackSize;
constexpr int kThreadsPerBlock = kBlockSize / kLength;

template <int N>
using OperandPack = Pack<OperandType<N>, kLength>;

template <int N = kOperands>
struct Registers : Registers<N - 1> {
  OperandPack<N - 1> pack;
};
template <>
struct Registers<0> {};

// Calls body(operand number, its pack) for each operand that this kernel has.
template <class Body>
HS_INLINE void for_each_pack(Registers<>& registers, Body&& body) {
  for_each_index<kOperands>([&](auto index) {
    constexpr int n = decltype(index)::value;
    if constexpr (kBytes<OperandType<n>> > 0) body(n, static_cast<Registers<n + 1>&>(registers).pack);
  });
}

// Calls body(run, first element) for this thread's share of a chunk, and stores what it changed if `Writes`.
// A warp stays together to the end, on zeros if need be, because the body shuffles.
template <bool Writes, class Body>
HS_INLINE void for_each_run(const UpdateArgs& args, const UpdateRow& row, i64 chunk, Body&& body) {
  const BlockGrid grid(row);
  const i64 begin = (chunk - row.span.first_chunk) * args.chunk_blocks;
  const i64 end = lesser(begin + args.chunk_blocks, grid.count);
  const i64* const layouts[kOperands] = {row.grad_layout, row.weight_layout};
  char* const data[kOperands] = {
      args.gradients[row.gradient_slot], row.data[1], row.data[2], row.data[3], row.data[4], row.data[5]};
  const int within = threadIdx.x % kThreadsPerBlock * kLength;

  HS_ROLLED
  for (i64 warp_block = begin + threadIdx.x / kWarpSize * (kWarpSize / kThreadsPerBlock); warp_block < end;
       warp_block += kThreads / kThreadsPerBlock) {
    const i64 block = warp_block + threadIdx.x % kWarpSize / kThreadsPerBlock;
    i64 first = 0;
    const int count = block < end ? pack_count<kLength>(grid.locate(block, first) - within) : 0;
    first += within;

    Registers<> registers;
    Run run = {};
    bool direct = count == kLength;
    for_each_pack(registers, [&](int n, auto& pack) {
      run.data[n] = pack.values;
      direct &= pack.is_direct(data[n], layouts[n], first);
    });
    for_each_moment([&](auto n, auto format) {
      if (format.kScaled && count > 0) run.scales[n] = global(row.scales[n])[block];
    });
    // One branch for all operands, so that all their loads are in flight together.
    if (direct) {
      for_each_pack(registers, [&](int n, auto& pack) { pack.load_words(data[n], first); });
    } else {
      for_each_pack(registers, [&](int n, auto& pack) { pack.load(data[n], layouts[n], first, count); });
    }

    body(run, first);

    if (!Writes) continue;
    if (direct) {
      for_each_pack(registers, [&](int n, auto& pack) {
        if (n != kGrad) pack.store_words(data[n], first);
      });
    } else {
      for_each_pack(registers, [&](int n, auto& pack) {
        if (n != kGrad) pack.store(data[n], layouts[n], first, count);
      });
    }
    if (kAnyScaled) __syncwarp();  // every thread has read the old scale before one replaces it
    for_each_moment([&](auto n, auto format) {
      if (format.kScaled && count > 0 && within == 0) {
        global(row.scales[n])[block] = run.scales[n];
      }
    });
  }
}

extern "C" __global__ void __launch_bounds__(kThreads) prepare(const __grid_constant__ PrepareArgs args) {
  static_assert(kPrepareRows == kThreads, "one thread per row");
  const i64 row = i64(blockIdx.x) * kThreads + threadIdx.x;
  if (row < args.row_count) prepare_row(args, row);
}

extern "C" __global__ void __launch_bounds__(kThreads, 2) update(const UpdateArgs args) {
  if (args.skipped && *args.skipped) return;
  const i64 chunk = args.first_chunk + blockIdx.x, index = find_row(args.rows, args.row_count, chunk);
  const UpdateRow& row = args.rows[index];
  const TensorStep step(args, index);
  const float factor = layer_factor(step.prepared.rule, args, row);
  const i64 noise_offset = row.noise_offset;
  for_each_run<true>(args, row, chunk, [&](Run& run, i64 first) {
    update_run<kLength>(run, step, factor, noise_offset + first);
  });
}

#if HS_LAYERWISE

extern "C" __global__ void __launch_bounds__(kThreads, 2) layer_squares(const UpdateArgs args) {
  if (args.skipped && *args.skipped) return;
  const i64 chunk = args.first_chunk + blockIdx.x, index = find_row(args.rows, args.row_count, chunk);
  const TensorStep step(args, index);
  float weights = 0, deltas = 0;
  for_each_run<false>(args, args.rows[index], chunk,
                      [&](Run& run, i64) { add_layer_squares<kLength>(run, step, weights, deltas); });
  const double weight_sum = reduce_threads(double(weights), Add{}),
               delta_sum = reduce_threads(double(deltas), Add{});
  if (threadIdx.x == 0) {
    args.partials[2 * chunk] = weight_sum;
    args.partials[2 * chunk + 1] = delta_sum;
  }
}

extern "C" __global__ void __launch_bounds__(kThreads) layer_sums(const UpdateArgs args) {
  const Span span = args.rows[blockIdx.x].span;
  for (int column = 0; column < 2; ++column) {
    const double sum =
        reduce_threads(sum_chunks(args.partials, span, 2, column, threadIdx.x, kThreads), Add{});
    if (threadIdx.x == 0) args.sums[2 * span.index + column] = sum;
  }
}

#endif

}  // namespace halfstep
