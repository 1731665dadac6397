// The AVX-512 and AVX2 primitives.
#pragma once

namespace halfstep {

typedef u32 Xmm __attribute__((vector_size(16)));
typedef u32 Ymm __attribute__((vector_size(32)));
typedef u64 XmmPair __attribute__((vector_size(16)));

// result = instruction(operand)
#define HS_UNARY(instruction, Result, operand)                \
  ({                                                          \
    Result result;                                            \
    asm(instruction " %1, %0" : "=v"(result) : "v"(operand)); \
    result;                                                   \
  })
#define HS_BINARY(instruction, Result, first, second)                          \
  ({                                                                           \
    Result result;                                                             \
    asm(instruction " %2, %1, %0" : "=v"(result) : "v"(first), "v"(second)); \
    result;                                                                    \
  })

HS_INLINE Real sqrt(Real x) { return HS_UNARY("vsqrtps", Real, x); }
// Both return b when either is NaN.
HS_INLINE Real max(Real a, Real b) { return HS_BINARY("vmaxps", Real, a, b); }
HS_INLINE Real min(Real a, Real b) { return HS_BINARY("vminps", Real, a, b); }

HS_INLINE Real from_half(Shorts x) { return HS_UNARY("vcvtph2ps", Real, x); }
HS_INLINE Shorts to_half_nearest(Real x) { return HS_UNARY("vcvtps2ph $0,", Shorts, x); }
HS_INLINE Shorts to_half_toward_zero(Real x) { return HS_UNARY("vcvtps2ph $3,", Shorts, x); }

HS_INLINE Xmm read_lane_bytes(const void* from) {
  if (kLanes == 16) return read<Xmm>(from);
  return bit_cast<Xmm>(XmmPair{read<u64>(from), 0});
}

HS_INLINE Bits load_integer(const u16* from) { return HS_UNARY("vpmovzxwd", Bits, read<Shorts>(from)); }
HS_INLINE Ints load_integer(const i16* from) { return HS_UNARY("vpmovsxwd", Ints, read<Shorts>(from)); }
HS_INLINE Ints load_integer(const u8* from) { return HS_UNARY("vpmovzxbd", Ints, read_lane_bytes(from)); }
HS_INLINE Ints load_integer(const i8* from) { return HS_UNARY("vpmovsxbd", Ints, read_lane_bytes(from)); }

#ifdef HS_AVX512

HS_INLINE void store_low16(void* to, Bits x) { write(to, HS_UNARY("vpmovdw", Shorts, x)); }
HS_INLINE void store_low8(void* to, Bits x) { write(to, HS_UNARY("vpmovdb", Xmm, x)); }

// Roots of positive numbers that stay off the divider, which the rule's own root and division fill.
HS_INLINE Real rough_sqrt(Real x) { return x * HS_UNARY("vrsqrt14ps", Real, x); }
HS_INLINE Real fine_sqrt(Real x) {
  const Real inverse = HS_UNARY("vrsqrt14ps", Real, x), root = x * inverse;
  return root + (x - root * root) * (0.5f * inverse);
}

#else

HS_INLINE void store_low16(void* to, Bits x) {
  const Ymm pick = {0x05040100, 0x0d0c0908, 0, 0, 0x05040100, 0x0d0c0908, 0, 0};
  const Ymm halves = HS_BINARY("vpshufb", Ymm, x, pick);
  const Ymm joined = HS_UNARY("vpermq $8,", Ymm, halves);
  write(to, Xmm{joined[0], joined[1], joined[2], joined[3]});
}
HS_INLINE void store_low8(void* to, Bits x) {
  const Ymm pick = {0x0c080400, 0, 0, 0, 0x0c080400, 0, 0, 0}, order = {0, 4};
  const Ymm halves = HS_BINARY("vpshufb", Ymm, x, pick);
  const Ymm joined = HS_BINARY("vpermd", Ymm, order, halves);
  write(to, read<u64>(&joined));
}

HS_INLINE Real rough_sqrt(Real x) { return sqrt(x); }
HS_INLINE Real fine_sqrt(Real x) { return sqrt(x); }

#endif

// The largest of a block's values, given each lane's largest.
HS_INLINE float block_max(Real x) {
  HS_UNROLL
  for (u32 distance = kLanes / 2; distance > 0; distance /= 2) {
    const Bits partner = lane_numbers() ^ distance;
    x = max(x, HS_BINARY("vpermps", Real, partner, x));
  }
  return x[0];
}

}  // namespace halfstep
