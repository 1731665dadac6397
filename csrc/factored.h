// A factored moment: advancing the means of its rows and columns, and finding an element's root from them.
// A tensor's work items cover its columns and then its rows. `thread` is one of the `threads` that share an
// item.
#pragma once

#include "decide.h"
#include "update.h"

namespace halfstep {

// An element's root is its row's number times its column's. The floor is sqrt(min(r, c) / 2), so those
// numbers are kept as sqrt(r / 2) and sqrt(2 c / mean(c)). The floor then raises a column's number by `lift`,
// but not above 1.
constexpr float kRowFactor = kFloored ? 0.70710678f : 1;

HS_INLINE Real lifted(Real column, float lift) { return at_least(column, saturated(column * lift)); }

// One work item. Its arithmetic is fp32, as a stack of small matrices has nearly as many lines as elements.
struct Lines {
  const UpdateRow& row;
  const Factors& factors;
  const Prepared& step;
  float* scratch;
  bool are_columns;
  i64 begin, end;
  float rate, floor, norm_factor;

  HS_INLINE Lines(const UpdateArgs& args, const Chunk& chunk)
      : row(chunk.row),
        factors(row.factors),
        step(chunk.prepared(args)),
        scratch(args.scratch.of(chunk.entry)) {
    const i64 item = chunk.number - args.selection.first_chunks[chunk.entry];
    const i64 size = factors.item_lines;
    const i64 column_items = divided(factors.stack * factors.columns + size - 1, size);
    are_columns = item < column_items;
    begin = (are_columns ? item : item - column_items) * size;
    end = lesser(begin + size, factors.stack * (are_columns ? factors.columns : factors.rows));
    const Averaging averaging = step.rule.averaging();
    const float count = are_columns ? row.whole_rows : factors.columns;
    rate = averaging.rate;
    floor = averaging.rate * averaging.floor;
    norm_factor = step.grad_factor * root_of(rate / (count > 0 ? count : 1));
  }

  // The running mean, after a gradient that has this norm in this line.
  HS_INLINE float advanced(float mean, float norm) const {
    const float news = norm * norm_factor, result = (mean - rate * mean) + (news * news + floor);
    return result < kLargestFloat ? result : kLargestFloat;
  }
};

// The norm of a line, from those that the tiles have left in the planes.
HS_INLINE float joined_norm(const float* norms, i64 planes, i64 distance) {
  if (planes == 1) return *norms;
  double sum = 0;
  for (i64 plane = 0; plane < planes; ++plane) {
    const double norm = norms[plane * distance];
    sum += norm * norm;
  }
  return norm_of(sum);
}

// Joins the tiles' norms. That finishes the rows, while the columns may have other shards to wait for.
HS_INLINE void fold_lines(const Lines& lines, int thread, int threads) {
  const Factors& factors = lines.factors;
  const int count = lines.end - lines.begin;
  // An empty shard has no tile, and so nothing has written its norms.
  const i64 planes = !lines.row.numel ? 0 : lines.are_columns ? factors.bands : factors.strips;
  if (lines.are_columns) {
    float* norms = lines.scratch + lines.begin;
    for (int line = thread; line < count && planes != 1; line += threads)
      norms[line] = joined_norm(norms + line, planes, factors.column_plane);
    return;
  }
  float* norms = lines.scratch + factors.row_norms() + lines.begin;
  float* means = lines.row.row_means + lines.begin;
  const i64 distance = factors.row_plane;
  HS_ROLLED
  for (int line = thread; line < count; line += threads) {
    const float old = means[line], mean = lines.advanced(old, joined_norm(norms + line, planes, distance));
    if (kRelativeMoments) lines.scratch[factors.old_rows() + lines.begin + line] = kRowFactor * root_of(old);
    means[line] = mean;
    norms[line] = kRowFactor * root_of(mean);
  }
}

// Advances one matrix's columns, and leaves the roots of c / mean(c). `total` sums over the threads.
template <class Sum, class Total>
HS_INLINE void advance_columns(const Lines& lines, i64 matrix, int thread, int threads, Total total) {
  const Factors& factors = lines.factors;
  const i64 columns = factors.columns;
  float *means = lines.row.column_means + matrix * columns, *roots = lines.scratch + matrix * columns;
  const Sum share = Sum(1) / Sum(columns);
  Sum old_mean = 0, mean = 0;
  HS_ROLLED
  for (i64 column = thread; column < columns; column += threads) {
    old_mean += share * means[column];
    roots[column] = lines.advanced(means[column], roots[column]);
    mean += share * roots[column];
  }
  const auto root_of_total = [&](Sum part) {
    const float sum = total(part);
    return kRowFactor * root_of(sum < kLargestFloat ? sum : kLargestFloat);
  };
  const float old_root = root_of_total(old_mean), root = root_of_total(mean);
  const float old_inverse = old_root > 0 ? 1 / old_root : 0, inverse = root > 0 ? 1 / root : 0;
  if (kFloored && thread == 0) {
    float* quiet_rows = lines.scratch + factors.quiet_rows() + 2 * matrix;
    quiet_rows[0] = kRowFactor * root;
    quiet_rows[1] = kRowFactor * old_root;
  }
  HS_ROLLED
  for (i64 column = thread; column < columns; column += threads) {
    if (kRelativeMoments) roots[factors.old_columns() + column] = root_of(means[column]) * old_inverse;
    means[column] = roots[column];
    roots[column] = root_of(means[column]) * inverse;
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
      advance_columns<float>(lines, matrix, 0, 1, [](float sum) { return sum; });
    }
  } else {
    for (i64 matrix = begin; matrix < end; ++matrix)
      advance_columns<double>(lines, matrix, thread, threads, total);
  }
}

// Walks the rows of a tensor's matrices. An element's root is its row's times its column's.
struct RootWalk {
  const Factors& factors;
  const float* scratch;
  i64 line, column, matrix, row;

  HS_INLINE RootWalk(const Factors& factors, const float* scratch, i64 element)
      : factors(factors),
        scratch(scratch),
        line(divided(element, factors.columns)),
        column(element - line * factors.columns),
        matrix(factors.stack > 1 ? divided(line, factors.rows) : 0),
        row(line - matrix * factors.rows) {}
  HS_INLINE bool has_ended() const { return line >= factors.stack * factors.rows; }
  // Both from the walk's place onward.
  HS_INLINE const float* row_roots(bool old) const {
    return scratch + (old ? factors.old_rows() : factors.row_norms()) + line;
  }
  HS_INLINE const float* column_roots(bool old) const {
    return scratch + (old ? factors.old_columns() : 0) + matrix * factors.columns + column;
  }
  // The floor touches only rows whose number is below this one. Their lift is the quotient of the two.
  HS_INLINE float quiet_row(bool old) const { return scratch[factors.quiet_rows() + 2 * matrix + old]; }
  // At most to the end of the row.
  HS_INLINE void advance(int count) {
    column += count;
    if (column < factors.columns) return;
    ++line, column = 0;
    if (++row == factors.rows) row = 0, ++matrix;
  }
};

}  // namespace halfstep
