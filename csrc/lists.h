// What the kernels over plain lists of tensors share between the platforms.
#pragma once

#include "tables.h"

namespace halfstep {

template <class Body>
HS_INLINE void with_dtype(i64 dtype, Body&& body) {
  if (dtype == kFloat32) {
    body(float{});
  } else if (dtype == kBfloat16) {
    body(bf16{});
  } else {
    body(fp16{});
  }
}

// One work item of a kernel over a list of tensors.
struct ListChunk {
  i64 index;
  ListRow row;
  i64 begin, end;

  HS_INLINE ListChunk(const ListArgs& list, i64 chunk)
      : index(find_row(list.rows, list.row_count, chunk)),
        row(list.rows[index]),
        begin((chunk - row.span.first_chunk) * list.chunk_elements),
        end(lesser(begin + list.chunk_elements, row.span.numel)) {}
};

}  // namespace halfstep
