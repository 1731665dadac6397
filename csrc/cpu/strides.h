// Moving an operand's blocks between its own layout and a contiguous copy.
#pragma once

#include "cpu/job.h"

namespace halfstep {

// A layout with short lines, such as a convolution's in channels_last, repeats its offsets. With a table of
// them, a block needs no loop over its lines.
class Strides {
 public:
  HS_INLINE void follow(const i64* new_layout) {
    layout = new_layout;
    tabled = layout && layout[1] <= kBlockSize;
    for (i64 i = 0, line = 0; tabled && i < kBlockSize + layout[1]; line += layout[4]) {
      for (i64 column = 0; column < layout[1]; ++column) offsets[i++] = line + column * layout[2];
    }
  }

  template <class T>
  HS_INLINE T* open(T* spare, char* data, i64 first, int count) const {
    if (__builtin_expect(tabled, 0) && move<false>(spare, data, first, count)) return spare;
    return open_block(spare, data, layout, first, count);
  }
  template <class T>
  HS_INLINE void close(T* spare, char* data, i64 first, int count) const {
    if (!(tabled && move<true>(spare, data, first, count)))
      scatter(spare, data, layout, first, stored_count<T>(count));
  }

 private:
  // Does nothing and returns false unless the block is whole and lies in one plane.
  template <bool Stores, class T>
  __attribute__((noinline)) bool move(T* __restrict block, char* data, i64 first, int count) const {
    const Position start(layout, first);
    const i64 column = start.column;
    if (count < kBlockSize || start.line * layout[1] + column + kBlockSize > layout[1] * layout[3])
      return false;
    // In a dense tensor, this is the next plane's memory.
    if (!Stores) prefetch_block<T>(data, first + layout[1] * layout[3]);
    T* __restrict items = reinterpret_cast<T*>(data) + start.offset(layout) - offsets[column];
    HS_UNROLL
    for (int i = 0; i < kBlockSize; ++i) {
      if (Stores) {
        items[offsets[column + i]] = block[i];
      } else {
        block[i] = items[offsets[column + i]];
      }
    }
    return true;
  }

  const i64* layout;
  bool tabled;
  i64 offsets[3 * kBlockSize];
};

}  // namespace halfstep
