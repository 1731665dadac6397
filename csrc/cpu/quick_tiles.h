// The CPU's quick way through a tile: row by row, with the columns' sums in the cache.
#pragma once

#include "cpu/job.h"
#include "tiles.h"

namespace halfstep {

constexpr int kWidestTile = 2048;  // tile_columns in ops/runtimes/cpu.py

// Returns the sum of squares. If that is beyond fp32, the norms are wrong.
template <class T>
HS_INLINE double measure_quickly(const ListChunk& chunk, const Tile& tile) {
  constexpr bool kCoded = kSame<T, GradientCode>;
  constexpr int kChains = 4;
  const ListRow& row = chunk.row;
  Real columns[kWidestTile / kLanes];
  __builtin_memset(columns, 0, ((tile.width + kBlockSize - 1) & -kBlockSize) * sizeof(float));
  T spare[kBlockSize];
  double total = 0;
  i64 first = kCoded ? code_position(row, tile.first_element) : tile.first_element;
  for (int line = 0; line < tile.height; ++line, first += row_distance(row)) {
    Real sums[kChains] = {};
    for (int column = 0; column < tile.width; column += kBlockSize) {
      const int count = lesser(kBlockSize, tile.width - column);
      const T* block = open_block(spare, chunk.source, row.source_layout, first + column, count);
      prefetch_block<T>(chunk.source, first + column + 2 * row_distance(row));
      Real* block_columns = columns + column / kLanes;
      const float scale = kCoded ? row.scales[(first + column) / kBlockSize] : 0;
      HS_UNROLL
      for (int offset = 0; offset < kBlockSize; offset += kChains * kLanes) {
        HS_UNROLL
        for (int chain = 0; chain < kChains; ++chain) {
          const Real x = decode_gradient(at(block + offset, chain), scale);
          sums[chain] += x * x;
          block_columns[offset / kLanes + chain] += x * x;
        }
      }
    }
    const double sum = lane_sum(sums[0] + sums[1] + (sums[2] + sums[3]));
    tile.row_norms[line] = sqrt(sum);
    total += sum;
  }
  for (int i = 0; i * kLanes < tile.width; ++i) columns[i] = sqrt(columns[i]);
  copy_bytes(tile.column_norms, columns, tile.width * sizeof(float));
  return total;
}

HS_INLINE double measure_tile(const ListChunk& chunk, float* scratch) {
  const Tile tile(chunk.row.factors, scratch, chunk.in_tensor);
  double total;
  with_source_type(chunk.row.source_dtype, [&](auto type) {
    using T = decltype(type);
    total = has_regular_tiles(chunk.row) ? measure_quickly<T>(chunk, tile)
                                         : measure_lines<T, double>(chunk, tile, 0, 1);
  });
  return total <= kLargestFloat ? total : measure_slowly(chunk, tile, 0, 1);
}

}  // namespace halfstep
