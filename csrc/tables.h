// What Python hands to the kernels. ops/abi.py mirrors these structs; every field is 8 bytes wide.
#pragma once

#include "base.h"

namespace halfstep {

constexpr int kMaxMoments = 3;
constexpr int kHyperWords = 480;
constexpr int kUploadWords = 500;
constexpr int kPreparedBytes = 128;
// Tensors that one work item of the prepare kernel covers.
constexpr int kPrepareRows = 256;

enum Dtype : i64 { kFloat32, kBfloat16, kFloat16 };
enum Operand { kGrad, kWeight, kExtra, kMoment0, kOperands = kMoment0 + kMaxMoments };

// A number that is either known on the host or lives in a tensor.
struct Scalar {
  double value;
  const float* as_float;
  const double* as_double;

  HS_INLINE double get() const { return as_float ? *as_float : as_double ? *as_double : value; }
};

// The head of every table row: one tensor's share of the work items, and its place in the caller's list.
struct Span {
  i64 first_chunk;
  i64 chunks;
  i64 index;
  i64 numel;
};

// A layout is the number of dimensions, then a (size, stride) pair for each, innermost first.
// A null layout means contiguous.
HS_INLINE i64 offset_of(const i64* layout, i64 element) {
  if (!layout) return element;
  i64 offset = 0;
  HS_ROLLED
  for (i64 dim = 0; dim < layout[0]; ++dim) {
    const u64 size = layout[1 + 2 * dim];
    const u64 outer = u64(element) / size;
    offset += (element - i64(outer * size)) * layout[2 + 2 * dim];
    element = outer;
  }
  return offset;
}

// The row that owns `chunk`. Empty tensors own none, and taking the last match passes over them.
template <class Row>
HS_INLINE i64 find_row(const Row* rows, i64 count, i64 chunk) {
  i64 low = 0;
  for (i64 high = count; high - low > 1;) {
    const i64 middle = (low + high) / 2;
    if (rows[middle].span.first_chunk <= chunk) {
      low = middle;
    } else {
      high = middle;
    }
  }
  return low;
}

struct UploadArgs {
  i64* destination;
  i64 count;
  i64 words[kUploadWords];
};

struct ListRow {
  Span span;
  i64 source_dtype;
  const i64* source_layout;
  i64 destination_dtype;
  const i64* destination_layout;
};

// Addresses change far more often than the rest of a table, so they have an array of their own.
struct ListArgs {
  const ListRow* rows;
  i64 row_count;
  i64 chunk_elements;
  char* const* addresses;  // sources, then destinations, by row
};

struct MeasureArgs {
  ListArgs list;
  double* partials;  // one sum of squares per chunk
  double* sums;      // one per tensor, by Span::index
  Scalar scale;
  double max_norm;
  double* factor;  // null when the caller has other sums to add before it decides
  float* grad_norm;
  bool* skipped;
  i64* first_bad;
};

struct CopyArgs {
  ListArgs list;
  Scalar factor;
  float* found_inf;
};

struct UpdateRow {
  Span span;
  i64 row_length;  // blocks never cross a multiple of this
  i64 group;
  i64 gradient_slot;
  i64 noise_seed;
  i64 noise_offset;
  i64* step;
  const i64* grad_layout;
  const i64* weight_layout;
  char* data[kOperands];  // data[kGrad] is unused: see gradient_slot
  float* scales[kMaxMoments];
};

struct PrepareArgs {
  const UpdateRow* rows;
  i64 row_count;
  char* prepared;  // kPreparedBytes per row
  const bool* skipped;
  i64 first_group;
  i64 group_count;
  double hyper[kHyperWords];  // per group: lr as a Scalar, then the rule's other hyperparameters
};

struct UpdateArgs {
  const UpdateRow* rows;
  i64 row_count;
  i64 first_chunk;
  i64 chunk_blocks;
  char* const* gradients;
  const char* prepared;
  const bool* skipped;   // null when the gradients were not measured
  const double* factor;  // likewise
  double* partials;      // layer-wise rules: squared norms of weight and update, per chunk
  double* sums;          // the same per tensor, by Span::index
};

}  // namespace halfstep
