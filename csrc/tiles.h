// Measuring a gradient that has a factored moment. A work item is a tile, which leaves the norms of its rows
// and columns in the tensor's scratch space. Norms, unlike sums of squares, fit fp32 whenever the gradient
// does.
#pragma once

#include "decide.h"
#include "formats/gradients.h"
#include "layout.h"
#include "lists.h"

namespace halfstep {

// A rectangle of one matrix, or some whole small matrices.
struct Tile {
  i64 matrix, first_element;
  int height, width;
  float *row_norms, *column_norms;

  Tile() = default;
  HS_INLINE Tile(const Factors& factors, float* scratch, i64 item) {
    const i64 across = divided(item, factors.strips), strip = item - across * factors.strips;
    const i64 group = divided(across, factors.bands), band = across - group * factors.bands;
    matrix = group * factors.tile_matrices;
    const i64 top = band * factors.tile_rows, left = strip * factors.tile_columns,
              line = matrix * factors.rows + top;
    first_element = line * factors.columns + left;
    height = lesser(factors.tile_rows, factors.rows - top);
    width = lesser(factors.tile_columns, factors.columns - left);
    row_norms = scratch + factors.row_norms() + strip * factors.row_plane + line;
    column_norms = scratch + band * factors.column_plane + matrix * factors.columns + left;
  }
};

// Where an element's gradient code lies.
HS_INLINE i64 code_position(const ListRow& row, i64 element) {
  return element + divided(element, row.line_length) * (-row.line_length & (kBlockSize - 1));
}

// Whether vectors can take the rows of this tensor's tiles. A row of codes must start a block.
HS_INLINE bool has_regular_tiles(const ListRow& row) {
  const i64 columns = row.factors.columns;
  return row.factors.tile_matrices == 1 &&
         (row.source_dtype != kGradientCodes || columns % kBlockSize == 0 || columns == row.line_length);
}

// From the start of one of those rows to that of the next, in the source.
HS_INLINE i64 row_distance(const ListRow& row) {
  const i64 columns = row.factors.columns;
  return row.source_dtype == kGradientCodes ? (columns + kBlockSize - 1) & -kBlockSize : columns;
}

template <class Body>
HS_INLINE void with_source_type(i64 dtype, Body&& body) {
  if (dtype == kGradientCodes) return body(GradientCode{});
  with_dtype(dtype, body);
}

template <class T>
HS_INLINE Real decode_gradient(At<T> from, float) {
  return load(from);
}
HS_INLINE Real decode_gradient(At<GradientCode> from, float scale) {
  return CodedGradient::decode(from, scale);
}

// Where an element lies in the source.
HS_INLINE i64 source_position(const ListRow& row, i64 element) {
  if (row.source_dtype == kGradientCodes) return code_position(row, element);
  return row.source_layout ? Position(row.source_layout, element).offset(row.source_layout) : element;
}

template <class T>
HS_INLINE float source_value(const T* source, const float* scales, i64 position) {
  const T lanes[4 * kLanes] = {source[position]};
  const Real value =
      decode_gradient(at(lanes), kSame<T, GradientCode> ? scales[u64(position) / kBlockSize] : 0);
  return read<float>(&value);
}

// Calls body(first element, whether it is a row, the place of its norm) for this thread's lines of a tile.
template <class Body>
HS_INLINE void for_each_line(const Factors& factors, const Tile& tile, int thread, int threads, Body&& body) {
  const int matrices = lesser(factors.tile_matrices, factors.stack - tile.matrix);
  const u32 height = tile.height, width = tile.width;
  const i64 first = tile.first_element, distance = factors.columns;
  float *row_norms = tile.row_norms, *column_norms = tile.column_norms;
  HS_ROLLED
  for (u32 row = thread; row < matrices * height; row += threads)
    body(first + row * distance, true, row_norms[row]);
  HS_ROLLED
  for (u32 column = thread; column < matrices * width; column += threads)
    body(first + (column + column / width * width * (height - 1)), false, column_norms[column]);
}

// A line at a time and in fp32, for small or narrow matrices and for irregular codes. Along each line, the
// source's elements must be evenly spaced. Returns this thread's share of the sum of squares. If that is
// beyond fp32, the norms are wrong.
template <class T, class Total>
HS_INLINE Total measure_lines(const ListChunk& chunk, const Tile& tile, int thread, int threads) {
  const ListRow& row = chunk.row;
  const T* source = reinterpret_cast<const T*>(chunk.source);
  const float* scales = row.scales;
  const bool plain = !kSame<T, GradientCode> && !row.source_layout;
  const i64 row_step = plain ? 1 : source_position(row, 1);
  const i64 column_step = plain ? row.factors.columns : source_position(row, row.factors.columns);
  const int height = tile.height, width = tile.width;
  Total total = 0;
  for_each_line(row.factors, tile, thread, threads, [&](i64 first, bool is_row, float& norm) {
    i64 position = plain ? first : source_position(row, first);
    float sum = 0;
    HS_ROLLED
    for (int left = is_row ? width : height; left > 0; --left, position += is_row ? row_step : column_step) {
      const float x = source_value(source, scales, position);
      sum += x * x;
    }
    if (is_row) total += sum;
    norm = root_of(sum);
  });
  return total;
}

// Any tile, in fp64, for squares that fp32 cannot hold. An element that is not finite is left out of its row
// and column, and is lost alone. Returns this thread's share of the sum of squares, in which it does count.
HS_INLINE double measure_slowly(const ListChunk& chunk, const Tile& tile, int thread, int threads) {
  const ListRow& row = chunk.row;
  double total = 0;
  for_each_line(row.factors, tile, thread, threads, [&](i64 element, bool is_row, float& norm) {
    double sum = 0;
    HS_ROLLED
    for (int left = is_row ? tile.width : tile.height; left > 0; --left) {
      const i64 position = source_position(row, element);
      double x;
      with_source_type(row.source_dtype, [&](auto type) {
        x = source_value(reinterpret_cast<const decltype(type)*>(chunk.source), row.scales, position);
      });
      if (is_row) total += x * x;
      if (is_finite(x)) sum += x * x;
      element += is_row ? 1 : row.factors.columns;
    }
    norm = norm_of(sum);
  });
  return total;
}

}  // namespace halfstep
