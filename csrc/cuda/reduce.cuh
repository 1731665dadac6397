// Reductions in a fixed order, without atomics: the same input gives the same bits on every run.
#pragma once

#include "cuda/lanes.cuh"
#include "tables.h"

namespace halfstep {

struct Add {
  template <class T>
  HS_INLINE T operator()(T a, T b) const {
    return a + b;
  }
};

template <class T, class Combine>
HS_INLINE T reduce_warp(T value, Combine combine) {
  HS_UNROLL
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
    value = combine(value, __shfl_xor_sync(kWholeWarp, value, distance));
  }
  return value;
}

// Every thread of the thread block must call it, and every thread gets the result.
template <class T, class Combine>
HS_INLINE T reduce_threads(T value, Combine combine) {
  __shared__ T per_warp[kThreads / kWarpSize];
  value = reduce_warp(value, combine);
  if (threadIdx.x % kWarpSize == 0) per_warp[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  value = per_warp[0];
  for (int warp = 1; warp < kThreads / kWarpSize; ++warp) value = combine(value, per_warp[warp]);
  __syncthreads();  // the next call reuses per_warp
  return value;
}

// One thread's share of a tensor's partial sums, when `threads` threads split them.
HS_INLINE double sum_chunks(const double* partials, const Selection& selection, i64 entry, int width,
                            int thread, int threads) {
  constexpr int kInFlight = 8;
  const i64 end = selection.first_chunks[entry + 1];
  double sum = 0;
  HS_ROLLED
  for (i64 first = selection.first_chunks[entry] + thread; first < end; first += kInFlight * threads) {
    double terms[kInFlight];
    HS_UNROLL
    for (int i = 0; i < kInFlight; ++i)
      terms[i] = first + i * threads < end ? partials[(first + i * threads) * width] : 0;
    HS_UNROLL
    for (int i = 0; i < kInFlight; ++i) sum += terms[i];
  }
  return sum;
}

}  // namespace halfstep
