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

HS_INLINE float one_element(const ListChunk& chunk, i64 element) {
  const ListRow& row = chunk.row;
  Real value;
  if (row.source_dtype == kGradientCodes) {
    const i64 position = code_position(row, element);
    const GradientCode lanes[4 * kLanes] = {read<GradientCode>(chunk.source + position)};
    value = CodedGradient::decode(at(lanes), row.scales[position / kBlockSize]);
  } else {
    const i64 offset =
        row.source_layout ? Position(row.source_layout, element).offset(row.source_layout) : element;
    with_dtype(row.source_dtype, [&](auto type) {
      using T = decltype(type);
      const T lanes[2 * kLanes] = {reinterpret_cast<const T*>(chunk.source)[offset]};
      value = load(at(lanes));
    });
  }
  return read<float>(&value);
}

// Any tile, element by element and in fp64: small matrices, irregular codes, and squares that fp32 cannot
// hold. An element that is not finite is left out of its row and column, and is lost alone. Returns this
// thread's share of the sum of squares, in which it does count.
HS_INLINE double measure_slowly(const ListChunk& chunk, const Tile& tile, int thread, int threads) {
  const Factors& factors = chunk.row.factors;
  const int matrices = lesser(factors.tile_matrices, factors.stack - tile.matrix);
  const int rows = matrices * tile.height, lines = rows + matrices * tile.width;
  double total = 0;
  HS_ROLLED
  for (int line = thread; line < lines; line += threads) {
    const bool is_row = line < rows;
    const int column = line - rows, matrix = is_row ? 0 : column / tile.width;
    i64 element = tile.first_element +
                  (is_row ? line * factors.columns : column + matrix * tile.width * (tile.height - 1));
    double sum = 0;
    HS_ROLLED
    for (int left = is_row ? tile.width : tile.height; left > 0; --left) {
      const double x = one_element(chunk, element);
      if (is_row) total += x * x;
      if (is_finite(x)) sum += x * x;
      element += is_row ? 1 : factors.columns;
    }
    (is_row ? tile.row_norms[line] : tile.column_norms[column]) = norm_of(sum);
  }
  return total;
}

}  // namespace halfstep
