// The GPU's quick way through a tile. A warp spans its width, so each thread stays with one pack's columns.
#pragma once

#include "cuda/packs.cuh"
#include "cuda/reduce.cuh"
#include "tiles.h"

namespace halfstep {

constexpr int kWarps = kThreads / kWarpSize;
constexpr int kWidestTile = kWarpSize * kPackSize;  // tile_columns in ops/runtimes/base.py

// Adds the squares of this warp's rows to `columns`, stores those rows' norms, and returns the sum of them
// all. `Direct` packs are whole and aligned, or else beyond the tile.
template <class T, bool Direct>
HS_INLINE float measure_rows(const ListChunk& chunk, const Tile& tile, float* columns) {
  constexpr bool kCoded = kSame<T, GradientCode>;
  constexpr int kRowsInFlight = Direct ? 8 / sizeof(T) / (1 + kCoded) : 1;
  const ListRow& row = chunk.row;
  const int column = threadIdx.x % kWarpSize * kPackSize, count = pack_count<kPackSize>(tile.width - column);
  const i64 distance = row_distance(row);
  i64 first = (kCoded ? code_position(row, tile.first_element) : tile.first_element) + column +
              threadIdx.x / kWarpSize * distance;
  float total = 0;
  HS_ROLLED
  for (int top = threadIdx.x / kWarpSize; top < tile.height; top += kWarps * kRowsInFlight) {
    Pack<T, kPackSize> packs[kRowsInFlight] = {};
    float scales[kRowsInFlight] = {};
    HS_UNROLL
    for (int line = 0; line < kRowsInFlight; ++line, first += kWarps * distance) {
      if (!Direct && row.source_layout && count == kPackSize) {
        stage_offsets<kPackSize>(row.source_layout, first);
        packs[line].gather(chunk.source);
      } else if (!Direct) {
        packs[line].load(chunk.source, row.source_layout, first, count);
      } else if (count > 0 && top + line * kWarps < tile.height) {
        packs[line].load_words(chunk.source, first);
        if (kCoded) scales[line] = global(row.scales)[first / kBlockSize];
      }
    }
    HS_UNROLL
    for (int line = 0; line < kRowsInFlight; ++line) {
      float sum = 0;
      HS_UNROLL
      for (int i = 0; i < kPackSize; ++i) {
        const float x = decode_gradient(at(packs[line].values, i), scales[line]);
        sum += x * x;
        columns[i] += x * x;
      }
      total += sum;
      sum = reduce_warp(sum, Add{});
      if (column == 0 && top + line * kWarps < tile.height)
        global(tile.row_norms)[top + line * kWarps] = sqrt(sum);
    }
  }
  return total;
}

// Returns the tile's sum of squares. If that is beyond fp32, the norms are wrong.
HS_INLINE double measure_quickly(const ListChunk& chunk, const Tile& tile) {
  const ListRow& row = chunk.row;
  float columns[kPackSize] = {}, total;
  with_source_type(row.source_dtype, [&](auto type) {
    using T = decltype(type);
    if constexpr (!kSame<T, GradientCode>) {
      if (row.factors.columns % kPackSize ||
          !Pack<T, kPackSize>::is_direct(chunk.source, row.source_layout, 0)) {
        total = measure_rows<T, false>(chunk, tile, columns);
        return;
      }
    }
    total = measure_rows<T, true>(chunk, tile, columns);
  });

  static_assert(kWidestTile == kThreads, "one thread finishes each column");
  __shared__ float per_warp[kWarps][kWidestTile];
  HS_UNROLL
  for (int i = 0; i < kPackSize; ++i)
    per_warp[threadIdx.x / kWarpSize][threadIdx.x % kWarpSize * kPackSize + i] = columns[i];
  __syncthreads();
  float sum = 0;
  HS_UNROLL
  for (int warp = 0; warp < kWarps; ++warp) sum += per_warp[warp][threadIdx.x];
  if (int(threadIdx.x) < tile.width) global(tile.column_norms)[threadIdx.x] = sqrt(sum);
  return reduce_threads(total, Add{});
}

// Most of a warp would lie beyond a narrow tile. A strided row may be a convolution's, and so unevenly
// spaced.
HS_INLINE bool is_narrow(const ListRow& row) {
  return row.factors.columns < 64 && (!row.source_layout || row.factors.stack > 1);
}

HS_INLINE double measure_tile(const ListChunk& chunk, float* scratch) {
  // In shared memory, the tile takes no registers from the loops.
  __shared__ Tile tile;
  if (threadIdx.x == 0) tile = Tile(chunk.row.factors, scratch, chunk.in_tensor);
  __syncthreads();
  double total;
  if (has_regular_tiles(chunk.row) && !is_narrow(chunk.row)) {
    total = measure_quickly(chunk, tile);
  } else {
    float share;
    with_source_type(chunk.row.source_dtype, [&](auto type) {
      share = measure_lines<decltype(type), float>(chunk, tile, threadIdx.x, kThreads);
    });
    total = reduce_threads(share, Add{});
  }
  if (total <= kLargestFloat) return total;
  return reduce_threads(measure_slowly(chunk, tile, threadIdx.x, kThreads), Add{});
}

}  // namespace halfstep
