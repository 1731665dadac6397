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
  i64 number, entry;
  const ListRow& row;
  char* source;
  i64 in_tensor, begin, end;

  HS_INLINE ListChunk(const ListArgs& list, i64 item)
      : number(list.first_chunk + item),
        entry(list.selection.owner_of(number)),
        row(list.rows[list.selection.slots[entry]]),
        source(list.selection.sources[entry]),
        in_tensor(number - list.selection.first_chunks[entry]),
        begin(in_tensor * list.chunk_elements),
        end(lesser(begin + list.chunk_elements, row.numel)) {}
};

}  // namespace halfstep
