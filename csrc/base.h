// Scalar types and helpers for both platforms. Kernels include no system header: NVRTC has none,
// and immintrin.h alone would double the time a CPU kernel takes to compile.
#pragma once

#ifdef __CUDACC_RTC__
#define HS_INLINE __device__ __forceinline__
#define HS_UNROLL _Pragma("unroll")
#define HS_ROLLED _Pragma("unroll 1")
// A thread's elements stay in registers only if the loops over them are unrolled.
#define HS_UNROLL_RUN HS_UNROLL
#define HS_FLATTEN
#elif defined(__SANITIZE_ADDRESS__) || defined(HS_EMULATED)
// With every access checked, inlined and unrolled kernels take three times as long to compile.
#define HS_INLINE inline
#define HS_UNROLL
#define HS_ROLLED
#define HS_UNROLL_RUN
#define HS_UNROLL_BY(count)
#define HS_FLATTEN
#else
#define HS_INLINE inline __attribute__((always_inline))
#define HS_UNROLL _Pragma("GCC unroll 8")
#define HS_ROLLED _Pragma("GCC unroll 1")
#define HS_UNROLL_RUN _Pragma("GCC unroll 2")
#define HS_PRAGMA(text) _Pragma(#text)
#define HS_UNROLL_BY(count) HS_PRAGMA(GCC unroll count)
#define HS_FLATTEN __attribute__((flatten))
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
// Two 4-bit codes, the earlier element's in the low half. Each row of a tensor starts a new byte.
struct Nibbles {
  u8 pair;
};
// One element of an 8-bit gradient buffer, in which each row is padded to whole blocks.
struct GradientCode {
  i8 code;
};
// The type of an operand that this kernel does not have.
struct Nothing {};

template <class T>
constexpr int kBits = 8 * sizeof(T);
template <>
constexpr int kBits<Nibbles> = 4;
template <>
constexpr int kBits<Nothing> = 0;

template <class A, class B>
constexpr bool kSame = false;
template <class A>
constexpr bool kSame<A, A> = true;

// The i-th vector of a run of elements. A GPU needs both parts to pick it from the run's registers.
template <class T>
struct At {
  T* run;
  int i;
  // On a CPU, room for the vectors of a group, whose stores may wait there for the last.
  void* held = nullptr;

  template <class Other>
  HS_INLINE At<Other> as() const {
    return {reinterpret_cast<Other*>(run), i, held};
  }
};
template <class T>
HS_INLINE At<T> at(const T* run, int i = 0) {
  return {const_cast<T*>(run), i};
}

// How many T hold `count` elements.
template <class T>
HS_INLINE constexpr int stored_count(int count) {
  return kSame<T, Nibbles> ? (count + 1) / 2 : count;
}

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

// Computed as unsigned, for which the compilers have a short way when both fit 32 bits.
HS_INLINE i64 divided(i64 a, i64 b) { return u64(a) / u64(b); }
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
