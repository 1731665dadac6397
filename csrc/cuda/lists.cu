// The CUDA kernels over plain lists of tensors: the gradient norm, copy-cast-scale, and the table upload.
#include "cuda/packs.cuh"
#include "cuda/quick_tiles.cuh"
#include "cuda/reduce.cuh"
#include "decide.h"
#include "formats/gradients.h"
#include "lists.h"

namespace halfstep {

// Packs that each thread has in flight at once.
constexpr int kInFlight = 4;

// Calls body(pack, first element, count) for this thread's share of a chunk's source.
template <class T, int Length, class Body>
HS_INLINE void for_each_source_pack(const ListChunk& chunk, const char* data, Body&& body) {
  constexpr int kStride = kThreads * Length;
  const i64* layout = chunk.row.source_layout;
  i64 first = chunk.begin + threadIdx.x * Length;
  if (Pack<T, Length>::is_direct(data, layout, first)) {
    HS_ROLLED
    for (; first + (kInFlight - 1) * kStride + Length <= chunk.end; first += kInFlight * kStride) {
      Pack<T, Length> packs[kInFlight];
      HS_UNROLL
      for (int i = 0; i < kInFlight; ++i) packs[i].load_words(data, first + i * kStride);
      HS_UNROLL
      for (int i = 0; i < kInFlight; ++i) body(packs[i], first + i * kStride, Length);
    }
  }
  HS_ROLLED
  for (; first < chunk.end; first += kStride) {
    const int count = pack_count<Length>(chunk.end - first);
    Pack<T, Length> pack;
    pack.load(data, layout, first, count);
    body(pack, first, count);
  }
}

// A thread adds at most a few hundred squares in fp32; everything beyond that is summed in fp64.
template <class T>
HS_INLINE float square_sum(const ListChunk& chunk, const char* data, float factor) {
  constexpr int kLength = 16 / sizeof(T);
  float total = 0;
  for_each_source_pack<T, kLength>(chunk, data, [&](const Pack<T, kLength>& pack, i64, int) {
    float sum = 0;
    HS_UNROLL
    for (int i = 0; i < kLength; ++i) {
      const float x = load(at(pack.values, i)) * factor;
      sum += x * x;
    }
    total += sum;
  });
  return total;
}

// Unscaled codes cannot overflow, and each block's scale is applied in fp64.
HS_INLINE double coded_square_sum(const ListChunk& chunk) {
  constexpr int kLength = 16;
  double total = 0;
  for_each_source_pack<GradientCode, kLength>(
      chunk, chunk.source, [&](const Pack<GradientCode, kLength>& pack, i64 first, int) {
        const double scale = global(chunk.row.scales)[first / kBlockSize];
        float sum = 0;
        HS_UNROLL
        for (int i = 0; i < kLength; ++i) {
          const float x = CodedGradient::decode(at(pack.values, i), 1);
          sum += x * x;
        }
        if (scale != 0) total += sum * scale * scale;
      });
  return total;
}

extern "C" __global__ void __launch_bounds__(kThreads, 3) measure(const MeasureArgs args) {
  const ListChunk chunk(args.list, blockIdx.x);
  double sum;
  if (chunk.row.factors.bands) {
    sum = measure_tile(chunk, args.list.scratch.of(chunk.entry));
    if (threadIdx.x == 0) args.partials[chunk.number] = sum;
    return;
  }
  if (chunk.row.source_dtype == kGradientCodes) {
    sum = coded_square_sum(chunk);
  } else {
    with_dtype(chunk.row.source_dtype, [&](auto type) {
      sum = square_sum<decltype(type)>(chunk, chunk.source, 1);
      // A finite gradient's square may overflow fp32. Shrinking it first tells that from a true overflow.
      if (!is_finite(sum)) sum = square_sum<decltype(type)>(chunk, chunk.source, kShrink) * kUnshrinkSquare;
    });
  }
  sum = reduce_threads(sum, Add{});
  if (threadIdx.x == 0) args.partials[chunk.number] = sum;
}

// A single thread block, whose time is all latency. A thread sums a small tensor's chunks, and a warp a large
// one's.
extern "C" __global__ void __launch_bounds__(kThreads) conclude(const MeasureArgs args) {
  constexpr int kFewChunks = 96;
  const Selection& selection = args.list.selection;
  const int lane = threadIdx.x % kWarpSize;
  Tally tally;
  for (i64 entry = threadIdx.x; entry < selection.count; entry += kThreads) {
    if (selection.chunks_of(entry) > kFewChunks) continue;
    tally.include(args, entry, sum_chunks(args.partials, selection, entry, 1, 0, 1));
  }
  const bool any_large = selection.first_chunks[selection.count] > kFewChunks;
  for (i64 entry = threadIdx.x / kWarpSize; any_large && entry < selection.count;
       entry += kThreads / kWarpSize) {
    if (selection.chunks_of(entry) <= kFewChunks) continue;
    const double sum = reduce_warp(sum_chunks(args.partials, selection, entry, 1, lane, kWarpSize), Add{});
    if (lane == 0) tally.include(args, entry, sum);
  }
  tally.total = reduce_threads(tally.total, Add{});
  tally.first_bad = reduce_threads(tally.first_bad, [](i64 a, i64 b) { return lesser(a, b); });
  if (threadIdx.x == 0) decide(args, tally);
}

extern "C" __global__ void __launch_bounds__(kThreads, 2) copy(const CopyArgs args) {
  const ListChunk chunk(args.list, blockIdx.x);
  const char* source = chunk.source;
  char* destination = args.list.selection.destinations[chunk.entry];
  const float factor = args.factor.get();
  bool finite = true;
  with_dtype(chunk.row.source_dtype, [&](auto from) {
    with_dtype(chunk.row.destination_dtype, [&](auto to) {
      using From = decltype(from);
      using To = decltype(to);
      constexpr int kLength = sizeof(From) + sizeof(To) == 8 ? 4 : kPackSize;
      for_each_source_pack<From, kLength>(
          chunk, source, [&](const Pack<From, kLength>& in, i64 first, int count) {
            Pack<To, kLength> out = {};
            HS_UNROLL
            for (int i = 0; i < kLength; ++i) {
              store(at(out.values, i), load(at(in.values, i)) * factor);
              finite &= abs(load(at(out.values, i))) <= kLargestFloat;
            }
            out.store(destination, chunk.row.destination_layout, first, count);
          });
    });
  });
  // Every writer stores the same value, so their order does not matter.
  if (!finite && args.found_inf) *args.found_inf = 1;
}

// Tables reach the device as kernel parameters. Unlike a copy from the host, that never waits, needs no
// pinned memory, and is recorded whole by a CUDA graph.
extern "C" __global__ void __launch_bounds__(kThreads) upload(const __grid_constant__ UploadArgs args) {
  for (int i = threadIdx.x; i < args.count; i += kThreads) args.destination[i] = args.words[i];
}

}  // namespace halfstep
