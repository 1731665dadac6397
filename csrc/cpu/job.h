// How a CPU kernel is called. Every thread enters with the same job and claims items until none is left.
// An item's result does not depend on who claims it, so neither does the kernel's.
#pragma once

#include "cpu/lanes.h"
#include "layout.h"
#include "tables.h"

namespace halfstep {

struct Job {
  const void* args;
  i64 items;
  i64 next_item;
};

#define HS_KERNEL(name, Args)                                                                         \
  static void name##_item(const Args& args, i64 item);                                                \
  extern "C" __attribute__((visibility("default"))) void name(Job* job) {                             \
    for (i64 item; (item = __atomic_fetch_add(&job->next_item, 1, __ATOMIC_RELAXED)) < job->items;) { \
      name##_item(*static_cast<const Args*>(job->args), item);                                        \
    }                                                                                                 \
  }                                                                                                   \
  HS_FLATTEN static void name##_item(const Args& args, i64 item)

// Short and strided blocks go through a contiguous, zero-padded copy.
template <class T>
__attribute__((noinline)) void gather(T* block, const char* data, const i64* layout, i64 first, int count) {
  if (count < kBlockSize) __builtin_memset(block, 0, kBlockSize * sizeof(T));
  if (!layout) return copy_bytes(block, data + first * sizeof(T), count * sizeof(T));
  for_each_offset(layout, first, count,
                  [&](int i, i64 offset) { block[i] = read<T>(data + offset * sizeof(T)); });
}

template <class T>
__attribute__((noinline)) void scatter(const T* block, char* data, const i64* layout, i64 first, int count) {
  if (!layout) return copy_bytes(data + first * sizeof(T), block, count * sizeof(T));
  for_each_offset(layout, first, count,
                  [&](int i, i64 offset) { write(data + offset * sizeof(T), block[i]); });
}

// Only for walks that jump. On a contiguous tensor it made a step up to 13% slower, on AMD Zen 3.
template <class T>
HS_INLINE void prefetch_block(const char* data, i64 first) {
  const u64 start = reinterpret_cast<u64>(data) + first * sizeof(T);  // which may lie past the tensor
  for (u64 byte = 0; byte < kBlockSize * sizeof(T); byte += 64)
    __builtin_prefetch(reinterpret_cast<const void*>(start + byte));
}

// The block where it lies, if it is whole and contiguous, or else its copy in `spare`.
template <class T>
HS_INLINE T* open_block(T* spare, char* data, const i64* layout, i64 first, int count) {
  if (__builtin_expect(layout || count < kBlockSize, 0)) {
    gather(spare, data, layout, first, stored_count<T>(count));
    return spare;
  }
  return reinterpret_cast<T*>(data) + first;
}

HS_INLINE double sum_chunks(const double* partials, const Selection& selection, i64 entry, int width) {
  double sum = 0;
  for (i64 chunk = selection.first_chunks[entry]; chunk < selection.first_chunks[entry + 1]; ++chunk) {
    sum += partials[chunk * width];
  }
  return sum;
}

}  // namespace halfstep
