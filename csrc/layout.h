// Walking a tensor that is not contiguous. A layout is the number of dimensions, at least two, and then a
// (size, stride) pair for each, innermost first. A null layout means contiguous.
#pragma once

#include "base.h"

namespace halfstep {

// Where a plane of the two inner dimensions starts.
HS_INLINE i64 offset_of_plane(const i64* layout, i64 plane) {
  i64 offset = 0;
  HS_ROLLED
  for (i64 dim = 2; dim < layout[0]; ++dim) {
    const i64 size = layout[1 + 2 * dim], outer = plane < size ? 0 : divided(plane, size);
    offset += (plane - outer * size) * layout[2 + 2 * dim];
    plane = outer;
  }
  return offset;
}

// An element's place in the two inner dimensions.
struct Position {
  i64 plane, line, column;

  HS_INLINE Position(const i64* layout, i64 element) {
    const i64 lines_before = divided(element, layout[1]);
    plane = divided(lines_before, layout[3]);
    line = lines_before - plane * layout[3];
    column = element - lines_before * layout[1];
  }
  HS_INLINE i64 offset(const i64* layout) const {
    return offset_of_plane(layout, plane) + line * layout[4] + column * layout[2];
  }
};

// Calls body(i, offset) for the elements first + i. It divides only when it enters a plane.
template <class Body>
HS_INLINE void for_each_offset(const i64* layout, i64 first, int count, Body&& body) {
  HS_ROLLED
  for (int i = 0; i < count;) {
    const Position start(layout, first + i);
    const i64 stride = layout[2];
    i64 offset = start.offset(layout);
    int line_end = i + int(lesser(layout[1] - start.column, count));
    HS_ROLLED
    for (int lines = int(lesser(layout[3] - start.line, count)); lines > 0 && i < count; --lines) {
      HS_ROLLED
      for (; i < line_end && i < count; ++i, offset += stride) body(i, offset);
      offset += layout[4] - layout[1] * stride;
      line_end += int(lesser(layout[1], count));
    }
  }
}

}  // namespace halfstep
