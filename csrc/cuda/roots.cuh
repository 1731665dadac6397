// A GPU thread's roots of a factored moment, for one pack of `Length` elements.
#pragma once

#include "cuda/divider.cuh"
#include "cuda/packs.cuh"
#include "run.h"
// After run.h, which has the kernel's formats.
#include "factored.h"

namespace halfstep {

// Never fused with a later sum, or a strided tensor would get other last bits.
HS_INLINE float element_root(float row, float column, float quiet_row) {
  return __fmul_rn(row, kFloored ? lifted(column, quotient(quiet_row, row)) : column);
}

template <int Length>
struct PackRoots {
  Pack<float, Length> ages[2];

  HS_INLINE void lend(Run& run) const {
    HS_UNROLL
    for (int age = 0; age < kRoots; ++age) run.roots[age] = ages[age].values;
  }

  // For a pack at any place. Its roots pass through the staging space, which a rolled loop can index.
  HS_INLINE void find(const UpdateArgs& args, const Chunk& chunk, const Run& run, i64 first) {
    HS_UNROLL
    for (int age = 0; age < kRoots; ++age) {
      RootWalk walk(chunk.row.factors, global(args.scratch.of(chunk.entry)), first);
      HS_ROLLED
      for (int i = 0; i < Length; ++i) {
        staged<float>(i) = walk.has_ended() ? 0 : root_at(walk, age, run.has_floor(age));
        walk.advance(1);
      }
      HS_UNROLL
      for (int i = 0; i < Length; ++i) ages[age].values[i] = staged<float>(i);
    }
  }

 private:
  static HS_INLINE float root_at(const RootWalk& walk, int age, bool floored) {
    return element_root(*walk.row_roots(age), *walk.column_roots(age), floored ? walk.quiet_row(age) : 0);
  }
};

// For the full packs of one chunk. Lines and matrices count from the chunk's first.
template <int Length>
struct ChunkRoots {
  const float *rows[2], *columns[2];  // the new roots and the old
  float quiet_rows[2];
  u32 first_column, first_row;
  Divider width, height;
  bool is_regular;  // whether the chunk lies in one matrix, whose rows are whole packs

  // Only the simplest kernels have the registers for any other.
  static constexpr bool kTakesAnyChunk = kRoots == 1 && !kFloored;

  // Returns whether it can serve the chunk, which has at most `count` elements.
  HS_INLINE bool start(const RootWalk& walk, i64 count) volatile {
    const Factors& factors = walk.factors;
    if (factors.columns > kLargestDivisor || factors.rows > kLargestDivisor) return false;
    for (int old = 0; old <= kRelativeMoments; ++old) {
      rows[old] = walk.row_roots(old);
      columns[old] = walk.column_roots(old) - walk.column;
      if (kFloored) quiet_rows[old] = walk.quiet_row(old);
    }
    first_column = walk.column;
    first_row = walk.row;
    width.set(factors.columns);
    if (kTakesAnyChunk) height.set(factors.rows);
    const bool in_one_matrix = walk.matrix + 1 == factors.stack ||
                               walk.column + count <= (factors.rows - walk.row) * factors.columns;
    is_regular = in_one_matrix && factors.columns % Length == 0;
    return kTakesAnyChunk || is_regular;
  }

  HS_INLINE void find(u32 offset, const Run& run, PackRoots<Length>& roots) const volatile {
    const Quotient line = width.divide(first_column + offset);
    if (kTakesAnyChunk && !is_regular) return find_across_rows(line, roots);
    HS_UNROLL
    for (int age = 0; age < kRoots; ++age) {
      Pack<float, Length>& pack = roots.ages[age];
      pack.load_words(reinterpret_cast<const char*>(columns[age]), line.rest);
      const float row = global(rows[age])[line.whole], quiet_row = run.has_floor(age) ? quiet_rows[age] : 0;
      HS_UNROLL
      for (int i = 0; i < Length; ++i) pack.values[i] = element_root(row, pack.values[i], quiet_row);
    }
  }

 private:
  HS_INLINE void find_across_rows(Quotient start, PackRoots<Length>& roots) const volatile {
    const Quotient matrix = height.divide(first_row + start.whole);
    const u32 length = width.divisor, lines = height.divisor;
    const float *row_roots = global(rows[0]), *column_roots = global(columns[0]);
    u32 line = start.whole, matrix_end = line - matrix.rest + lines;
    u32 column = matrix.whole * length + start.rest, row_end = column - start.rest + length;
    HS_UNROLL
    for (int i = 0; i < Length; ++i) {
      roots.ages[0].values[i] = __fmul_rn(column_roots[column], row_roots[line]);
      const bool ends_row = ++column == row_end;
      line += ends_row;
      const bool ends_matrix = line == matrix_end;
      if (ends_matrix) matrix_end += lines, row_end += length;
      if (ends_row && !ends_matrix) column -= length;
    }
  }
};

}  // namespace halfstep
