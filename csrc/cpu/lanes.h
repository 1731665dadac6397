// The CPU's vector types, and the few instructions that the compiler's vector extension cannot
// express well. HS_AVX512 or HS_AVX2 picks the path; without either it is plain C++.
#pragma once

#include "base.h"

#if defined(HS_AVX512) || defined(HS_AVX2)
#define HS_X86
#endif

namespace halfstep {

#if defined(HS_AVX512)
constexpr int kLanes = 16;
#elif defined(HS_AVX2)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

typedef float Real __attribute__((vector_size(4 * kLanes)));
typedef u32 Bits __attribute__((vector_size(4 * kLanes)));
typedef i32 Ints __attribute__((vector_size(4 * kLanes)));
typedef u16 Shorts __attribute__((vector_size(2 * kLanes)));

HS_INLINE Real splat(float x) { return x - Real{}; }
HS_INLINE Real to_real(Ints x) { return __builtin_convertvector(x, Real); }
HS_INLINE Ints truncate(Real x) { return __builtin_convertvector(x, Ints); }
HS_INLINE double sqrt(double x) { return __builtin_sqrt(x); }

HS_INLINE Bits lane_numbers() {
  constexpr u32 numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return read<Bits>(numbers);
}

HS_INLINE double lane_sum(Real x) {
  double sum = 0;
  for (int lane = 0; lane < kLanes; ++lane) sum += x[lane];
  return sum;
}

// One thread has the whole block.
HS_INLINE u32 block_max(u32 x) { return x; }

}  // namespace halfstep

#ifdef HS_X86
#include "cpu/lanes_x86.h"
#else
#include "cpu/lanes_plain.h"
#endif
