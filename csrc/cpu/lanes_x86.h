// The AVX-512 and AVX2 primitives.
#pragma once

namespace halfstep {

typedef u32 Xmm __attribute__((vector_size(16)));

// result = instruction(operand)
#define HS_UNARY(instruction, Result, operand)                \
  ({                                                          \
    Result result;                                            \
    asm(instruction " %1, %0" : "=v"(result) : "v"(operand)); \
    result;                                                   \
  })
#define HS_BINARY(instruction, Result, first, second)                        \
  ({                                                                         \
    Result result;                                                           \
    asm(instruction " %2, %1, %0" : "=v"(result) : "v"(first), "v"(second)); \
    result;                                                                  \
  })

HS_INLINE Real sqrt(Real x) { return HS_UNARY("vsqrtps", Real, x); }
// Both return b when either is NaN.
HS_INLINE Real max(Real a, Real b) { return HS_BINARY("vmaxps", Real, a, b); }
HS_INLINE Real min(Real a, Real b) { return HS_BINARY("vminps", Real, a, b); }

HS_INLINE Bits max(Bits a, Bits b) { return HS_BINARY("vpmaxud", Bits, a, b); }

// result = instruction(memory). Widening straight from memory takes half the time of widening a register.
#define HS_LOAD(instruction, Result, from)                                                                  \
  ({                                                                                                        \
    Result result;                                                                                          \
    asm(instruction " %1, %0" : "=v"(result) : "m"(*reinterpret_cast<const Packed<sizeof(*from)>*>(from))); \
    result;                                                                                                 \
  })

template <int Width>
struct __attribute__((may_alias)) Packed {
  char bytes[Width * kLanes];
};

HS_INLINE Real load_half(const fp16* from) { return HS_LOAD("vcvtph2ps", Real, from); }
HS_INLINE Real from_half(Shorts x) { return HS_UNARY("vcvtph2ps", Real, x); }
HS_INLINE Shorts to_half_nearest(Real x) { return HS_UNARY("vcvtps2ph $0,", Shorts, x); }
HS_INLINE Shorts to_half_toward_zero(Real x) { return HS_UNARY("vcvtps2ph $3,", Shorts, x); }

HS_INLINE Ints load_integer(const i16* from) { return HS_LOAD("vpmovsxwd", Ints, from); }
HS_INLINE Ints load_integer(const u8* from) { return HS_LOAD("vpmovzxbd", Ints, from); }
HS_INLINE Ints load_integer(const i8* from) { return HS_LOAD("vpmovsxbd", Ints, from); }

typedef u64 Longs __attribute__((vector_size(4 * kLanes)));

// The low four bits of each two lanes, joined in the low byte of the first.
HS_INLINE Bits join_nibbles(Bits x) {
  const Longs pairs = bit_cast<Longs>(x & 15);
  return bit_cast<Bits>(pairs | pairs >> 28);
}

#ifdef HS_AVX512

HS_INLINE Bits load_high16(const bf16* from) { return HS_LOAD("vpmovzxwd", Bits, from) << 16; }
template <int Shift>
HS_INLINE void store16(void* to, Bits x) {
  write(to, HS_UNARY("vpmovdw", Shorts, x >> Shift));
}
template <int Shift>
HS_INLINE void store8(void* to, Bits x) {
  write(to, HS_UNARY("vpmovdb", Xmm, x >> Shift));
}
HS_INLINE void store4(Nibbles* to, Bits x) {
  const Xmm bytes = HS_UNARY("vpmovqb", Xmm, join_nibbles(x));
  write(to, read<u64>(&bytes));
}
HS_INLINE Ints times_sign(Ints x, Real sign) { return sign < 0.0f ? -x : sign > 0.0f ? x : Ints{}; }

// Roots of positive numbers (NaN for zero) that stay off the divider, which the rule's own root and division
// fill.
HS_INLINE Real rough_sqrt(Real x) { return x * HS_UNARY("vrsqrt14ps", Real, x); }
HS_INLINE Real fine_sqrt(Real x) {
  const Real inverse = HS_UNARY("vrsqrt14ps", Real, x), root = x * inverse;
  return root + (x - root * root) * (0.5f * inverse);
}

#else

HS_INLINE Bits load_high16(const bf16* from) {
  const Bits pick = {0x01008080, 0x03028080, 0x05048080, 0x07068080,
                     0x09088080, 0x0b0a8080, 0x0d0c8080, 0x0f0e8080};
  const Bits twice = HS_LOAD("vbroadcasti128", Bits, from);
  return HS_BINARY("vpshufb", Bits, twice, pick);
}
template <int Shift>
HS_INLINE void store16(void* to, Bits x) {
  constexpr u32 kOffset = Shift / 8 * 0x01010101, kFirst = 0x05040100 + kOffset,
                kSecond = 0x0d0c0908 + kOffset;
  const Bits pick = {kFirst, kSecond, 0, 0, kFirst, kSecond, 0, 0};
  const Bits halves = HS_BINARY("vpshufb", Bits, x, pick), joined = HS_UNARY("vpermq $8,", Bits, halves);
  write(to, Xmm{joined[0], joined[1], joined[2], joined[3]});
}
template <int Shift>
HS_INLINE void store8(void* to, Bits x) {
  constexpr u32 kBytesToKeep = 0x0c080400 + Shift / 8 * 0x01010101;
  const Bits pick = {kBytesToKeep, 0, 0, 0, kBytesToKeep, 0, 0, 0}, order = {0, 4};
  const Bits halves = HS_BINARY("vpshufb", Bits, x, pick), joined = HS_BINARY("vpermd", Bits, order, halves);
  write(to, read<u64>(&joined));
}
HS_INLINE void store4(Nibbles* to, Bits x) {
  const Bits pick = {0x80800800, 0, 0, 0, 0x08008080, 0, 0, 0}, joined = join_nibbles(x);
  const Bits halves = HS_BINARY("vpshufb", Bits, joined, pick);
  write(to, u32(halves[0] | halves[4]));
}
HS_INLINE Ints times_sign(Ints x, Real sign) { return HS_BINARY("vpsignd", Ints, x, sign); }

HS_INLINE Real rough_sqrt(Real x) { return sqrt(x); }
HS_INLINE Real fine_sqrt(Real x) { return sqrt(x); }

#endif

HS_INLINE u32 largest_lane(Bits x) {
  HS_UNROLL
  for (u32 distance = kLanes / 2; distance > 0; distance /= 2) {
    const Bits partner = lane_numbers() ^ distance;
    const Bits other = HS_BINARY("vpermd", Bits, partner, x);
    x = max(x, other);
  }
  return x[0];
}

}  // namespace halfstep
