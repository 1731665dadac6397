// The primitives that AVX-512 and AVX2 share.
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

HS_INLINE u32 largest_lane(Bits x) {
  HS_UNROLL
  for (u32 distance = kLanes / 2; distance >= 4; distance /= 2) {
    const Bits partner = lane_numbers() ^ distance;
    x = max(x, HS_BINARY("vpermd", Bits, partner, x));
  }
  x = max(x, HS_UNARY("vpshufd $0x4e,", Bits, x));
  return max(x, HS_UNARY("vpshufd $0xb1,", Bits, x))[0];
}

}  // namespace halfstep
