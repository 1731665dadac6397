// Scalar types and helpers for both platforms. Kernels include no system header: NVRTC has none,
// and immintrin.h alone would double the time a CPU kernel takes to compile.
#pragma once

#ifdef __CUDACC_RTC__
#define HS_INLINE __device__ __forceinline__
#define HS_UNROLL _Pragma("unroll")
#define HS_ROLLED _Pragma("unroll 1")
// A thread's elements stay in registers only if the loops over them are unrolled.
#define HS_UNROLL_RUN HS_UNROLL
#else
#define HS_INLINE inline __attribute__((always_inline))
#define HS_UNROLL _Pragma("GCC unroll 8")
#define HS_ROLLED _Pragma("GCC unroll 1")
#define HS_UNROLL_RUN _Pragma("GCC unroll 2")
#endif

namespace halfstep {

using i8 = signed char;
using u8 = unsigned char;
using i16 = short;
using u16 = unsigned short;
using i32 = int;
using u32 = unsigned int;
using i64 = long long;
using u64 = unsigned long long;

struct bf16 {
  u16 bits;
};
struct fp16 {
  u16 bits;
};
// The type of an operand that this kernel does not have.
struct Nothing {};

template <class T>
constexpr int kBytes = sizeof(T);
template <>
constexpr int kBytes<Nothing> = 0;

constexpr float kLargestFloat = 3.402823466e38f;

// Elements that share one scale, and the unit in which every kernel walks a tensor.
constexpr int kBlockSize = 128;

HS_INLINE void copy_bytes(void* to, const void* from, u64 count) {
#ifdef __CUDACC_RTC__
  memcpy(to, from, count);
#else
  __builtin_memcpy(to, from, count);
#endif
}

template <class T>
HS_INLINE T read(const void* from) {
  T value;
  copy_bytes(&value, from, sizeof(T));
  return value;
}

template <class T>
HS_INLINE void write(void* to, T value) {
  copy_bytes(to, &value, sizeof(T));
}

template <class To, class From>
HS_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From), "bit_cast needs equal sizes");
  return read<To>(&from);
}

HS_INLINE i64 lesser(i64 a, i64 b) { return a < b ? a : b; }

HS_INLINE double power(double base, i64 exponent) {
  double result = 1;
  for (; exponent > 0; exponent >>= 1, base *= base) {
    if (exponent & 1) result *= base;
  }
  return result;
}

template <int N>
struct Index {
  static constexpr int value = N;
  HS_INLINE constexpr operator int() const { return N; }
};

// Calls body(Index<0>), ..., body(Index<Count - 1>), for loops whose index picks a type.
template <int Count, class Body>
HS_INLINE void for_each_index(Body&& body) {
  if constexpr (Count > 0) {
    for_each_index<Count - 1>(body);
    body(Index<Count - 1>{});
  }
}

template <int N, class First, class... Rest>
struct Pick : Pick<N - 1, Rest...> {};
template <class First, class... Rest>
struct Pick<0, First, Rest...> {
  using Type = First;
};

}  // namespace halfstep
