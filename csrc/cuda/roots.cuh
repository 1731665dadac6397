// A GPU thread's roots of a factored moment, for one pack of `Length` elements.
#pragma once

#include "cuda/divider.cuh"
#include "cuda/packs.cuh"
#include "run.h"
// After run.h, which has the kernel's formats.
#include "factored.h"

namespace halfstep {

template <int Length>
struct PackRoots {
  Pack<float, Length> kinds[kMaxRoots];

  HS_INLINE void lend(Run& run) const {
    HS_UNROLL
    for (int kind = 0; kind < kRoots; ++kind) run.roots[kind] = kinds[kind].values;
  }

  // For a pack at any place. Its roots pass through the staging space, which a rolled loop can index.
  HS_INLINE void find(const UpdateArgs& args, const Chunk& chunk, i64 first) {
    HS_UNROLL
    for (int kind = 0; kind < kRoots; ++kind) {
      RootWalk walk(chunk.row.factors, global(args.scratch.of(chunk.entry)), first);
      HS_ROLLED
      for (int i = 0; i < Length; ++i) {
        staged<float>(i) = walk.has_ended() ? 0 : root_at(walk, kind);
        if (++walk.column == walk.factors.columns) walk.next_row();
      }
      HS_UNROLL
      for (int i = 0; i < Length; ++i) kinds[kind].values[i] = staged<float>(i);
    }
  }

 private:
  static HS_INLINE float root_at(const RootWalk& walk, int kind) {
    const float row = *walk.row_roots(kind == kOldRoot), column = *walk.column_roots(kind == kOldRoot);
    if (kFloored && kind == kHandedRoot) return floored_root(row * column, row, column, *walk.column_floor());
    return row * column;
  }
};

// For the full packs of one chunk. Lines and matrices count from the chunk's first.
template <int Length>
struct ChunkRoots {
  const float *rows[2], *columns[2];  // the new roots and the old
  float column_floor;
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
    }
    if (kFloored) column_floor = *walk.column_floor();
    first_column = walk.column;
    first_row = walk.row;
    width.set(factors.columns);
    if (kTakesAnyChunk) height.set(factors.rows);
    const bool in_one_matrix = walk.matrix + 1 == factors.stack ||
                               walk.column + count <= (factors.rows - walk.row) * factors.columns;
    is_regular = in_one_matrix && factors.columns % Length == 0;
    return kTakesAnyChunk || is_regular;
  }

  HS_INLINE void find(u32 offset, PackRoots<Length>& roots) const volatile {
    const Quotient line = width.divide(first_column + offset);
    if (kTakesAnyChunk && !is_regular) return find_across_rows(line, roots);
    const float floor = kFloored ? column_floor : 0;
    HS_UNROLL
    for (int old = 0; old <= kRelativeMoments; ++old) {
      Pack<float, Length> pack;
      pack.load_words(reinterpret_cast<const char*>(columns[old]), line.rest);
      const float row = global(rows[old])[line.whole];
      HS_UNROLL
      for (int i = 0; i < Length; ++i) {
        // Never fused with a later sum, or a strided tensor would get other last bits.
        const float root = __fmul_rn(pack.values[i], row);
        roots.kinds[old ? kOldRoot : kBareRoot].values[i] = root;
        if (kFloored && !old)
          roots.kinds[kHandedRoot].values[i] = floored_root(root, row, pack.values[i], floor);
      }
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
      roots.kinds[kHandedRoot].values[i] = __fmul_rn(column_roots[column], row_roots[line]);
      const bool ends_row = ++column == row_end;
      line += ends_row;
      const bool ends_matrix = line == matrix_end;
      if (ends_matrix) matrix_end += lines, row_end += length;
      if (ends_row && !ends_matrix) column -= length;
    }
  }
};

}  // namespace halfstep
