// Dividing many numbers by one, in a quarter of the instructions of a division.
#pragma once

#include "base.h"

namespace halfstep {

struct Quotient {
  u32 whole, rest;
};

struct Divider {
  u32 divisor, inverse;

  HS_INLINE void set(u32 value) volatile {
    divisor = value;
    inverse = 0xffffffff / value;
  }
  // For a number below 2^31, of which the first estimate is at most 1 too low.
  HS_INLINE Quotient divide(u32 number) const volatile {
    const u32 by = divisor, whole = u64(number) * inverse >> 32, rest = number - whole * by;
    return rest < by ? Quotient{whole, rest} : Quotient{whole + 1, rest - by};
  }
};

// The largest divisor. What a chunk adds to a remainder then keeps a number below 2^31.
constexpr i64 kLargestDivisor = 1 << 30;

}  // namespace halfstep
