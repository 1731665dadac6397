// Rounding to, and reading from, the formats that instructions name. A double holds any of their values.
#pragma once

#include "core/warp.h"

enum class Rounding { kNearest, kTowardZero, kDown, kUp };

inline Rounding rounding_of(const Instruction& op) {
  if (op.has(kRZ) || op.has(kTRUNC)) return Rounding::kTowardZero;
  if (op.has(kRM) || op.has(kFLOOR)) return Rounding::kDown;
  return op.has(kRP) || op.has(kCEIL) ? Rounding::kUp : Rounding::kNearest;
}

inline double round_to_whole(double x, Rounding rounding) {
  switch (rounding) {
    case Rounding::kTowardZero:
      return std::trunc(x);
    case Rounding::kDown:
      return std::floor(x);
    case Rounding::kUp:
      return std::ceil(x);
    default:
      return std::nearbyint(x);
  }
}

inline double power_of_two(int exponent) { return bit_cast<double>(u64(exponent + 1023) << 52); }

// A float format of up to 32 bits.
struct SmallFloat {
  int fraction_bits, bias;
  u32 sign, nan, largest;
  bool has_infinity;

  explicit SmallFloat(Format format)
      : fraction_bits(format.bits - format.exponent_bits - 1),
        bias((1 << (format.exponent_bits - 1)) - 1),
        sign(1u << (format.bits - 1)),
        nan(sign - 1),
        has_infinity(format.exponent_bits > 4) {
    largest = has_infinity ? sign - (1u << fraction_bits) - 1 : nan - 1;
  }

  double decode(u32 bits) const {
    const u32 size = bits & nan;
    const int exponent = std::max<int>(size >> fraction_bits, 1);
    const u32 digits = size - ((exponent - 1) << fraction_bits);
    const double x = size <= largest ? digits * power_of_two(exponent - bias - fraction_bits)
                     : has_infinity && size == largest + 1 ? INFINITY
                                                           : NAN;
    return bits & sign ? -x : x;
  }

  u32 encode(double x, Rounding rounding = Rounding::kNearest, bool stay_finite = false) const {
    if (x != x) return nan;
    const bool negative = std::signbit(x);
    const int exponent = std::clamp<int>((bit_cast<u64>(x) >> 52 & 0x7ff) - 1023, 1 - bias, bias + 1);
    const double digits = std::fabs(round_to_whole(x * power_of_two(fraction_bits - exponent), rounding));
    const double size = digits + double(u64(exponent + bias - 1) << fraction_bits);
    const bool outward =
        rounding == Rounding::kNearest || rounding == (negative ? Rounding::kDown : Rounding::kUp);
    const u32 limit = largest + (!stay_finite && (outward || std::isinf(x)));
    return (negative ? sign : 0) | u32(std::min<double>(size, limit));
  }

  double flushed(double x) const { return std::fabs(x) < power_of_two(1 - bias) ? std::copysign(0.0, x) : x; }
};

// The nearest whole number that an integer format can hold, sign-extended.
inline u64 clamped(double whole, Format format) {
  const int bits = format.bits - format.is_signed;
  if (whole >= power_of_two(bits)) return ~0ull >> (64 - bits);
  return format.is_signed ? i64(std::max(whole, -power_of_two(bits))) : u64(std::max(whole, 0.0));
}

// The low bits of x, as an integer format reads them.
inline i64 extended(u64 x, int bits, bool is_signed) {
  const int spare = 64 - bits;
  return is_signed ? i64(x << spare) >> spare : x << spare >> spare;
}

// The smaller or the larger number. A NaN loses unless it `spreads`, and -0 is less than +0.
template <class T>
T extreme(T a, T b, bool smaller, bool spreads) {
  if (a != a || b != b) return spreads ? a + b : a != a ? b : a;
  return (a == b ? std::signbit(a) : a < b) == smaller ? a : b;
}

template <class T>
T saturated(T x) {
  return x > 0 ? std::min<T>(x, 1) : 0;
}
