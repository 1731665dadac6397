// A factored moment: advancing the means of its rows and columns, and finding an element's root from them.
// A tensor's work items cover its columns and then its rows. `thread` is one of the `threads` that share an
// item.
#pragma once

#include "decide.h"
#include "update.h"

namespace halfstep {

struct Lines {
  const UpdateRow& row;
  const Factors& factors;
  const Prepared& step;
  float* scratch;
  bool are_columns;
  i64 begin, end;

  HS_INLINE Lines(const UpdateArgs& args, const Chunk& chunk)
      : row(chunk.row),
        factors(row.factors),
        step(chunk.prepared(args)),
        scratch(args.scratch.of(chunk.entry)) {
    const i64 item = chunk.number - args.selection.first_chunks[chunk.entry];
    const i64 column_items = (factors.stack * factors.columns + kItemLines - 1) / kItemLines;
    are_columns = item < column_items;
    begin = (are_columns ? item : item - column_items) * kItemLines;
    end = lesser(begin + kItemLines, factors.stack * (are_columns ? factors.columns : factors.rows));
  }

  // The running mean, after a gradient whose `count` elements in this line have this sum of squares.
  HS_INLINE float advanced(float mean, double square_sum, i64 count) const {
    const Averaging averaging = step.rule.averaging();
    const double factor = step.grad_factor,
                 news = square_sum * factor * factor / (count ? count : 1) + averaging.floor;
    const double result = mean + averaging.rate * (news - mean);
    return result < kLargestFloat ? float(result) : kLargestFloat;
  }
};

// Joins the tiles' norms. That finishes the rows, while the columns may have other shards to wait for.
HS_INLINE void fold_lines(const Lines& lines, int thread, int threads) {
  const Factors& factors = lines.factors;
  const bool columns = lines.are_columns;
  const i64 planes = columns ? factors.bands : factors.strips,
            distance = columns ? factors.column_plane : factors.row_plane;
  float* norms = lines.scratch + (columns ? 0 : factors.row_norms());
  for (i64 line = lines.begin + thread; line < lines.end; line += threads) {
    double sum = 0;
    // An empty shard has no tile, and so nothing has written its norms.
    for (i64 plane = 0; lines.row.numel && plane < planes; ++plane) {
      const double norm = norms[plane * distance + line];
      sum += norm * norm;
    }
    if (columns) {
      norms[line] = norm_of(sum);
    } else {
      float& mean = lines.row.row_means[line];
      if (factors.keeps_old_roots) lines.scratch[factors.old_rows() + line] = sqrt(double(mean));
      mean = lines.advanced(mean, sum, factors.columns);
      norms[line] = sqrt(double(mean));
    }
  }
}

// Advances one matrix's columns, and leaves the roots of c / mean(c). `total` sums over the threads.
template <class Total>
HS_INLINE void advance_columns(const Lines& lines, i64 matrix, int thread, int threads, Total total) {
  const Factors& factors = lines.factors;
  const i64 begin = matrix * factors.columns + thread, end = (matrix + 1) * factors.columns;
  float *means = lines.row.column_means, *roots = lines.scratch, *old_roots = roots + factors.old_columns();
  double old_sum = 0, sum = 0;
  for (i64 column = begin; column < end; column += threads) {
    const double norm = roots[column];
    old_sum += means[column];
    sum += roots[column] = lines.advanced(means[column], norm * norm, lines.row.whole_rows);
  }
  old_sum = total(old_sum), sum = total(sum);
  const double old_inverse = old_sum > 0 ? factors.columns / old_sum : 0,
               inverse = sum > 0 ? factors.columns / sum : 0;
  for (i64 column = begin; column < end; column += threads) {
    if (factors.keeps_old_roots) old_roots[column] = sqrt(means[column] * old_inverse);
    means[column] = roots[column];
    roots[column] = sqrt(means[column] * inverse);
  }
}

// An item takes the matrices whose first column it has. A narrow one is left to a single thread.
template <class Total>
HS_INLINE void advance_matrices(const Lines& lines, int thread, int threads, Total total) {
  if (!lines.are_columns) return;
  const i64 columns = lines.factors.columns;
  const i64 begin = divided(lines.begin + columns - 1, columns),
            end = divided(lines.end + columns - 1, columns);
  if (columns < 32) {
    for (i64 matrix = begin + thread; matrix < end; matrix += threads) {
      advance_columns(lines, matrix, 0, 1, [](double sum) { return sum; });
    }
  } else {
    for (i64 matrix = begin; matrix < end; ++matrix) advance_columns(lines, matrix, thread, threads, total);
  }
}

// Walks the rows of a tensor's matrices. An element's root is its row's times its column's.
struct RootWalk {
  const Factors& factors;
  const float* scratch;
  i64 line, column, row = 0, first_column = 0;

  HS_INLINE RootWalk(const Factors& factors, const float* scratch, i64 element)
      : factors(factors),
        scratch(scratch),
        line(divided(element, factors.columns)),
        column(element - line * factors.columns) {
    const i64 matrix = factors.stack > 1 ? divided(line, factors.rows) : 0;
    row = line - matrix * factors.rows;
    first_column = matrix * factors.columns;
  }
  HS_INLINE bool has_ended() const { return line >= factors.stack * factors.rows; }
  // Both from the walk's place onward.
  HS_INLINE const float* row_roots(bool old) const {
    return scratch + (old ? factors.old_rows() : factors.row_norms()) + line;
  }
  HS_INLINE const float* column_roots(bool old) const {
    return scratch + (old ? factors.old_columns() : 0) + first_column + column;
  }
  HS_INLINE void next_row() {
    ++line, column = 0;
    if (++row == factors.rows) row = 0, first_column += factors.columns;
  }
};

}  // namespace halfstep
