// The CUDA update kernels, for the rule and formats that kernel_config.h names. One thread block takes one
// chunk, in rounds of one pack for each thread.
#include "cuda/divider.cuh"
#include "cuda/packs.cuh"
#include "cuda/reduce.cuh"
#include "run.h"
#if HS_FACTORED
#include "cuda/roots.cuh"
#endif

namespace halfstep {

// With fp32 moments or weights, four elements already fill a 16-byte access, and adjacent threads' accesses
// then touch adjacent bytes. Scaled moments have work to do for each pack, so they take long ones.
constexpr bool kWide =
    !kScaledMoments && !kPackedWeight && (kBits<Weight::Stored> == 32 || kBits<Moment0::Stored> == 32);
constexpr int kLength = kWide ? 4 : kPackSize;
constexpr int kThreadsPerBlock = kBlockSize / kLength, kBlocksPerRound = kThreads / kThreadsPerBlock;
// Three thread blocks on a multiprocessor leave each thread 80 registers, which the largest packs would
// spill.
template <int N = kOperands>
constexpr int kPackBits = kLength * kBits<OperandType<N - 1>> + kPackBits<N - 1>;
template <>
constexpr int kPackBits<0> = 0;
#if __CUDA_ARCH__ >= 1000
constexpr int kResidentBlocks = 2;  // the same kernels need more registers from sm_100 on
#else
#if __CUDA_ARCH__ >= 800
constexpr int kMostPackBits = 640;
#else
constexpr int kMostPackBits = 576;  // scaled fp16 moments spill on sm_75
#endif
// Two roots for each element leave room only for the narrowest formats, and only on sm_90.
#if __CUDA_ARCH__ == 900
constexpr bool kRootsFit = kRoots < 2 || (kPackBits<> <= 320 && !Grad::kScaled);
#else
constexpr bool kRootsFit = kRoots < 2;
#endif
constexpr int kResidentBlocks =
    kPackBits<> > kMostPackBits || kMoments > 2 || !kRootsFit || kBits<Average::Stored> ? 2 : 3;
#endif

template <int N>
using OperandPack = Pack<OperandType<N>, stored_count<OperandType<N>>(kLength)>;

template <int N = kOperands>
struct Registers : Registers<N - 1> {
  OperandPack<N - 1> pack;
};
template <>
struct Registers<0> {};

// Calls body(operand number, its pack) for each operand that this kernel has.
template <class Body>
HS_INLINE void for_each_pack(Registers<>& registers, Body&& body) {
  for_each_operand([&](auto n) { body(n, static_cast<Registers<decltype(n)::value + 1>&>(registers).pack); });
}

// Where an element's position matters, state is contiguous even beside a strided weight, as in channels_last.
// The whole rounds then gather the weight and its gradient, if they share a layout.
constexpr bool kGathers = kByLines || kFactored || AllMoments::kNarrow || kSame<Weight::Extra, i8>;
template <int N>
constexpr bool kGathered = kGathers && (N == kGrad ? !Grad::kScaled : N == kWeight && !kWritesOutput);

HS_INLINE const i64* gathered_layout(const UpdateRow& row) {
  if (!kGathered<kGrad>) return kGathered<kWeight> ? row.weight_layout : nullptr;
  return !kGathered<kWeight> || row.grad_layout == row.weight_layout ? row.grad_layout : nullptr;
}

// Where a pack lies, in packs from the chunk's first element.
struct PackPlace {
  u32 packed;
  u32 padded;   // among gradient codes, whose lines are whole blocks
  bool is_own;  // and not a neighbour's
};

// For lines of whole packs that end in a short block. A thread beyond the end repeats the line's last pack,
// which needs no branch: it leaves the block's peaks as they are, and stores what that pack's own thread
// does.
struct ShortLines {
  u32 missing;  // packs at the end of each line
  u32 first;    // where in its line the chunk starts
  Divider padded_length;

  static HS_INLINE bool serves(const UpdateRow& row) {
    return is_one_line(row) || (row.line_length % kLength == 0 && row.line_length <= kLargestDivisor);
  }
  HS_INLINE void start(const UpdateRow& row, const Place& place) volatile {
    missing = 0;
    if (is_one_line(row)) return;
    const u32 length = row.line_length, padding = -length % kBlockSize;
    missing = padding / kLength;
    first = u32(place.element - place.line * length) / kLength;
    padded_length.set((length + padding) / kLength);
  }
  HS_INLINE PackPlace find(u32 number) const volatile {
    if (!kByLines) return {number, number, true};
    const u32 gap = missing;
    if (gap == 0) return {number, number, true};
    const Quotient line = padded_length.divide(first + number);
    const int beyond = line.rest + gap + 1 - padded_length.divisor;
    const u32 padded = number - (beyond > 0 ? beyond : 0);
    return {padded - line.whole * gap, padded, beyond <= 0};
  }
};

// The leading rounds in which every pack is full or absent, and contiguous and aligned unless it is gathered.
// That is nearly all of the work.
HS_INLINE u32 count_whole_rounds(const UpdateArgs& args, const Chunk& chunk) {
  const UpdateRow& row = chunk.row;
  bool direct = ShortLines::serves(row);
  for_each_operand([&](auto index) {
    constexpr int n = decltype(index)::value;
    if (kGathered<n> && gathered_layout(row)) return;
    direct &= OperandPack<n>::is_direct(chunk.data(args, n), layout_of(row, n), 0);
  });
  if (!direct) return 0;
  const i64 blocks = is_one_line(row) ? u64(row.numel) / kBlockSize
                                      : divided(row.numel, row.line_length) * blocks_per_line(row);
  return u32(lesser(args.chunk_blocks, blocks - chunk.first_block(args))) / kBlocksPerRound;
}

// What all threads know of their chunk. In shared memory each of these costs one instruction at each use, and
// together they leave over 20 registers to the arithmetic.
struct Rounds {
  i64 first_block, first_element;
  u32 whole;
  const i64* layout;  // of the gathered operands
  char* tensors[kOperands];
  char* data[kOperands];  // from the chunk's first element on, unless it is gathered
  float* scales[kOperands];
  ShortLines lines;
#if HS_FACTORED
  ChunkRoots<kLength> roots;
#endif

  HS_INLINE void start(const UpdateArgs& args, const Chunk& chunk) volatile {
    const UpdateRow& row = chunk.row;
    const i64* gathered = gathered_layout(row);
    Place place;
    locate(row, chunk.first_block(args), place);
    first_block = place.block;
    first_element = place.element;
    whole = count_whole_rounds(args, chunk);
    layout = gathered;
    for_each_operand([&](auto index) {
      constexpr int n = decltype(index)::value;
      using T = OperandType<n>;
      tensors[n] = chunk.data(args, n);
      data[n] = chunk.data(args, n) + (kGathered<n> && gathered ? 0 : place.first<T>(row) * sizeof(T));
      if constexpr (kHasScales<n>) scales[n] = row.scales[n] + place.block;
    });
    if (whole == 0) return;
    if (kByLines) lines.start(row, place);
#if HS_FACTORED
    const RootWalk walk(row.factors, args.scratch.of(chunk.entry), place.element);
    if (!roots.start(walk, args.chunk_blocks * kBlockSize)) whole = 0;
#endif
  }
};

// Branches once, so that no branch comes between the accesses of a round.
template <class Body>
HS_INLINE void with_flag(bool flag, Body&& body) {
  if (flag) return body(Index<1>{});
  body(Index<0>{});
}

template <bool Writes, class Body>
HS_INLINE void run_whole_rounds(const volatile Rounds& rounds, Body&& body) {
  const auto& data = rounds.data;
  const auto& scales = rounds.scales;
  const i64 first = rounds.first_element;
  const u32 packs = rounds.whole * kThreads;
  const bool strided = kGathers && rounds.layout;
  HS_ROLLED
  for (u32 pack_number = threadIdx.x; pack_number < packs; pack_number += kThreads) {
    const PackPlace place = rounds.lines.find(pack_number);
    if (!Writes && !place.is_own) continue;
    const auto address = [&](auto n, auto& pack) {
      const bool padded = kSame<OperandType<decltype(n)::value>, GradientCode>;
      return data[n] + u64(padded ? place.padded : place.packed) * pack.kSize;
    };
    Registers<> registers = {};
    Run run = {};
    with_flag(strided, [&](auto gathers) {
      if (gathers) stage_offsets<kLength>(rounds.layout, first + place.packed * kLength);
      for_each_pack(registers, [&](auto n, auto& pack) {
        if (gathers && kGathered<decltype(n)::value>) {
          pack.gather(data[n]);
        } else if (n != kWeight || !kWritesOutput) {
          pack.load_words(address(n, pack), 0);
        }
      });
    });
    for_each_pack(registers, [&](auto n, auto& pack) {
      run.data[n] = pack.values;
      if constexpr (kHasScales<decltype(n)::value>)
        run.scales[n] = global(scales[n])[pack_number / kThreadsPerBlock];
    });
#if HS_FACTORED
    PackRoots<kLength> roots;
    rounds.roots.find(place.packed * kLength, run, roots);
    roots.lend(run);
#endif
    body(run, first + place.packed * kLength);
    if (!Writes) continue;
    if (kByLines) __syncwarp();  // every thread has read the old scale and pack before one replaces them
    with_flag(strided, [&](auto gathers) {
      for_each_pack(registers, [&](auto n, auto& pack) {
        if (n == kGrad) return;
        if (gathers && kGathered<decltype(n)::value>) return pack.scatter(data[n]);
        pack.store_words(address(n, pack), 0);
      });
      // Or NVRTC 13.0 merges the last stores of both branches into narrow ones.
      if (kGathers && !gathers) asm volatile("" ::: "memory");
    });
    for_each_moment([&](auto n, auto format) {
      if (format.kScaled && threadIdx.x % kThreadsPerBlock == 0)
        global(scales[kMoment0 + n])[pack_number / kThreadsPerBlock] = run.scales[kMoment0 + n];
    });
  }
}

// Any other round. A warp stays together to the end, on zeros if need be, because the body shuffles.
template <bool Writes, class Body>
HS_INLINE void run_other_rounds(const UpdateArgs& args, const Chunk& chunk, const volatile Rounds& rounds,
                                Body&& body) {
  const UpdateRow& row = chunk.row;
  const int within = threadIdx.x % kThreadsPerBlock * kLength;
  HS_ROLLED
  for (int round = rounds.whole; round < int(args.chunk_blocks) / kBlocksPerRound; ++round) {
    const i64 block = rounds.first_block + round * kBlocksPerRound + threadIdx.x / kThreadsPerBlock;
    Place place;
    const int length = locate(row, block, place), count = pack_count<kLength>(length - within);
    if (!__any_sync(kWholeWarp, length > 0)) return;

    Registers<> registers;
    Run run = {};
    for_each_pack(registers, [&](auto n, auto& pack) {
      using T = OperandType<decltype(n)::value>;
      run.data[n] = pack.values;
      const i64 first = place.first<T>(row) + stored_count<T>(within);
      pack.load(rounds.tensors[n], layout_of(row, n), first, stored_count<T>(count));
      if constexpr (kHasScales<decltype(n)::value>)
        run.scales[n] = count > 0 ? global(row.scales[n])[block] : 0;
    });
#if HS_FACTORED
    PackRoots<kLength> roots;
    roots.find(args, chunk, run, place.element + within);
    roots.lend(run);
#endif
    body(run, place.element + within);
    if (!Writes) continue;
    if (kScaledMoments) __syncwarp();
    for_each_pack(registers, [&](auto n, auto& pack) {
      using T = OperandType<decltype(n)::value>;
      if (n == kGrad) return;
      const i64 first = place.first<T>(row) + stored_count<T>(within);
      pack.store(rounds.tensors[n], layout_of(row, n), first, stored_count<T>(count));
      if constexpr (kHasScales<decltype(n)::value>) {
        if (count > 0 && within == 0) global(row.scales[n])[place.block] = run.scales[n];
      }
    });
  }
}

// Calls body(run, first element) for this thread's share of a chunk, and stores what it changed if `Writes`.
template <bool Writes, class Body>
HS_INLINE void for_each_run(const UpdateArgs& args, const Chunk& chunk, Body&& body) {
  __shared__ volatile Rounds rounds;
  if (threadIdx.x == 0) rounds.start(args, chunk);
  __syncthreads();
  // In this order, nothing that only the other rounds need takes registers from the whole ones.
  run_other_rounds<Writes>(args, chunk, rounds, body);
  run_whole_rounds<Writes>(rounds, body);
}

extern "C" __global__ void __launch_bounds__(kThreads) prepare(const __grid_constant__ PrepareArgs args) {
  static_assert(kPrepareSlots == kThreads && kSummingSlots * kWarpSize == kThreads,
                "a thread or a warp each");
  const double* partials = args.judging.partials;
  const i64 thread = i64(blockIdx.x) * kThreads + threadIdx.x, entry = partials ? thread / kWarpSize : thread;
  if (entry >= args.selection.count) return;
  double sum = 0;
  if (partials) {
    const int lane = threadIdx.x % kWarpSize;
    sum = reduce_warp(sum_chunks(partials, args.selection, entry, 1, lane, kWarpSize), Add{});
    if (lane > 0) return;
  }
  prepare_entry(args, entry, sum);
}

extern "C" __global__ void __launch_bounds__(kThreads, kResidentBlocks) update(const UpdateArgs args) {
  const Chunk chunk(args, blockIdx.x);
  Prepared step = chunk.prepared(args);
  if (step.skipped) return;
  const float factor = use_layer_sums(step.rule, args, chunk);
  const u32 noise_offset = u32(chunk.row.noise_offset);
  for_each_run<true>(args, chunk, [&](Run& run, i64 first) {
    update_run<kLength>(run, step, factor, noise_offset + first);
  });
}

#if HS_FACTORED

extern "C" __global__ void __launch_bounds__(kThreads) fold_factors(const UpdateArgs args) {
  const Lines lines(args, Chunk(args, blockIdx.x));
  if (!lines.step.skipped) fold_lines(lines, threadIdx.x, kThreads);
}

extern "C" __global__ void __launch_bounds__(kThreads, 2) advance_factors(const UpdateArgs args) {
  const Lines lines(args, Chunk(args, blockIdx.x));
  if (lines.step.skipped) return;
  advance_matrices(lines, threadIdx.x, kThreads, [](double sum) { return reduce_threads(sum, Add{}); });
}

#endif

#if HS_LAYERWISE

extern "C" __global__ void __launch_bounds__(kThreads, 2) layer_squares(const UpdateArgs args) {
  const Chunk chunk(args, blockIdx.x);
  const Prepared step = chunk.prepared(args);
  if (step.skipped) return;
  float weights = 0, deltas = 0;
  for_each_run<false>(args, chunk,
                      [&](Run& run, i64) { add_layer_squares<kLength>(run, step, weights, deltas); });
  const double weight_sum = reduce_threads(double(weights), Add{}),
               delta_sum = reduce_threads(double(deltas), Add{});
  if (threadIdx.x == 0) {
    args.partials[2 * chunk.number] = weight_sum;
    args.partials[2 * chunk.number + 1] = delta_sum;
  }
}

extern "C" __global__ void __launch_bounds__(kThreads) layer_sums(const UpdateArgs args) {
  for (int column = 0; column < 2; ++column) {
    const double share =
        sum_chunks(args.partials + column, args.selection, blockIdx.x, 2, threadIdx.x, kThreads);
    const double sum = reduce_threads(share, Add{});
    if (threadIdx.x == 0) args.sums[2 * args.selection.slots[blockIdx.x] + column] = sum;
  }
}

#endif

}  // namespace halfstep
