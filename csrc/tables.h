// What Python hands to the kernels. ops/abi.py mirrors these structs; every field is 8 bytes wide.
// A table has one row for each slot, written once. A selection says which slots take part in one launch.
#pragma once

#include "base.h"

namespace halfstep {

constexpr int kMaxMoments = 4;
constexpr int kHyperWords = 480;
constexpr int kUploadWords = 500;
constexpr int kPreparedBytes = 152;
// Slots that one work item of the prepare kernel covers, and fewer if it has their partial sums to add.
constexpr int kPrepareSlots = 256, kSummingSlots = 8;

enum Dtype : i64 { kFloat32, kBfloat16, kFloat16, kGradientCodes };
enum Operand { kGrad, kWeight, kExtra, kAverage, kMoment0, kOperands = kMoment0 + kMaxMoments };

// A number that is either known on the host or lives in a tensor.
struct Scalar {
  double value;
  const float* as_float;
  const double* as_double;

  HS_INLINE double get() const { return as_float ? *as_float : as_double ? *as_double : value; }
};

// Arrays with one entry for each selected slot. A chunk is one work item of a kernel.
struct Selection {
  i64 count;
  const i64* slots;
  const i64* first_chunks;  // and one more, where the last entry's chunks end
  char* const* sources;     // gradients move far more often than anything else, so no row holds them
  char* const* destinations;

  HS_INLINE i64 chunks_of(i64 entry) const { return first_chunks[entry + 1] - first_chunks[entry]; }

  // Empty tensors own no chunk, and taking the last match passes over them.
  HS_INLINE int owner_of(i64 chunk) const {
    int low = 0;
    HS_ROLLED
    for (int high = int(count); high - low > 1;) {
      const int middle = (low + high) >> 1;
      if (first_chunks[middle] <= chunk) {
        low = middle;
      } else {
        high = middle;
      }
    }
    return low;
  }
};

struct UploadArgs {
  i64* destination;
  i64 count;
  i64 words[kUploadWords];
};

// How a tensor with a factored moment divides into matrices, and those into tiles. All zero for any other.
// While a step lasts, the tensor has scratch space: a plane of column norms for each band of tiles, and a
// plane of row norms for each strip. The first of each then becomes the roots. The old roots may follow,
// and then two numbers for each matrix, from which factored.h makes the floor.
struct Factors {
  i64 stack, rows, columns;
  i64 tile_matrices, tile_rows, tile_columns;
  i64 bands, strips;
  i64 column_plane, row_plane;
  i64 keeps_old_roots;
  i64 item_lines;  // rows or columns in one work item of factored.h

  HS_INLINE i64 row_norms() const { return bands * column_plane; }
  HS_INLINE i64 old_columns() const { return row_norms() + strips * row_plane; }
  HS_INLINE i64 old_rows() const { return old_columns() + column_plane; }
  HS_INLINE i64 quiet_rows() const { return keeps_old_roots ? old_rows() + row_plane : old_columns(); }
};

struct Scratch {
  float* memory;
  const i64* starts;  // one for each entry of the selection

  HS_INLINE float* of(i64 entry) const { return memory + starts[entry]; }
};

struct ListRow {
  i64 numel;
  i64 source_dtype;
  const i64* source_layout;
  const float* scales;  // of gradient codes
  i64 destination_dtype;
  const i64* destination_layout;
  i64 line_length;  // of gradient codes, without the padding
  Factors factors;
};

struct ListArgs {
  const ListRow* rows;
  Selection selection;
  i64 chunk_elements;
  i64 first_chunk;
  Scratch scratch;
};

struct MeasureArgs {
  ListArgs list;
  double* partials;  // one sum of squares per chunk
  double* sums;      // one per slot
  Scalar scale;
  double max_norm;
  double* factor;  // null when the caller has other sums to add before it decides
  bool* skipped;
  float* grad_norm;
  i64* first_bad;
};

struct CopyArgs {
  ListArgs list;
  Scalar factor;
  float* found_inf;
};

struct UpdateRow {
  i64 numel;
  i64 line_length;  // blocks never cross a multiple of this
  i64 group;
  i64 noise_seed;
  i64 noise_offset;
  i64* step;
  const i64* grad_layout;
  const i64* weight_layout;
  const i64* state_layout;
  char* data[kOperands];  // but the selection has the gradient, and a pass's output
  float* scales[kOperands];
  i64 whole_numel;  // over all shards
  i64 whole_rows;   // of each matrix, likewise
  float* row_means;
  float* column_means;
  Factors factors;
};

// For clipping by shares, where preparing a slot also judges its gradient. That saves each bucket a launch.
struct Judging {
  const double* limits;    // each slot's own max_norm; null in any other step
  const double* partials;  // null if `sums` is filled in already
  double* sums;
  Scalar scale;
};

struct PrepareArgs {
  const UpdateRow* rows;
  Selection selection;  // with the norm's chunks
  char* prepared;       // kPreparedBytes per slot
  Judging judging;
  bool* skipped;   // null when the gradients were not measured
  double* factor;  // likewise
  i64 per_slot;    // 1 if those two have an element for each slot, else 0
  i64 counts;      // what to add to the step count
  i64 noise_salt;
  i64 first_group;
  i64 group_count;
  double hyper[kHyperWords];  // per group: lr as a Scalar, the average's two words, and the rule's numbers
};

struct UpdateArgs {
  const UpdateRow* rows;
  Selection selection;
  i64 first_chunk;
  i64 chunk_blocks;
  const char* prepared;
  double* partials;  // layer-wise rules: squared norms of weight and update, per chunk
  double* sums;      // the same per slot
  Scratch scratch;
};

}  // namespace halfstep
