// The functions that a rule may use, for a `Real` and for a double. They treat NaNs and infinities as torch
// does. Like every rule, this is included inside the namespace halfstep.
#pragma once

namespace math {

using halfstep::abs;
using halfstep::sign;
using halfstep::sqrt;

// Doubles are for coefficients, which are worked out once for each tensor, so the platform's library will do.
#ifdef __CUDACC_RTC__
#define HS_LIBRARY(name) ::name
#else
#define HS_LIBRARY(name) __builtin_##name
#endif
HS_INLINE double abs(double x) { return HS_LIBRARY(fabs)(x); }
HS_INLINE double exp(double x) { return HS_LIBRARY(exp)(x); }
HS_INLINE double expm1(double x) { return HS_LIBRARY(expm1)(x); }
HS_INLINE double log(double x) { return HS_LIBRARY(log)(x); }
HS_INLINE double log1p(double x) { return HS_LIBRARY(log1p)(x); }
HS_INLINE double tanh(double x) { return HS_LIBRARY(tanh)(x); }
HS_INLINE double atan2(double y, double x) { return HS_LIBRARY(atan2)(y, x); }
HS_INLINE double pow(double base, double exponent) { return HS_LIBRARY(pow)(base, exponent); }
HS_INLINE double sign(double x) { return x > 0 ? 1 : x < 0 ? -1 : x; }
HS_INLINE double maximum(double a, double b) { return a > b || a != a ? a : b; }
HS_INLINE double minimum(double a, double b) { return a < b || a != a ? a : b; }

#if defined(__CUDACC_RTC__) && __CUDA_ARCH__ >= 800
HS_INLINE Real maximum(Real a, Real b) {
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(a) : "f"(a), "f"(b));
  return a;
}
HS_INLINE Real minimum(Real a, Real b) {
  asm("min.NaN.f32 %0, %1, %2;" : "=f"(a) : "f"(a), "f"(b));
  return a;
}
HS_INLINE Real at_least(Real x, Real limit) { return maximum(x, limit); }
HS_INLINE Real at_most(Real x, Real limit) { return minimum(x, limit); }
#else
HS_INLINE Real maximum(Real a, Real b) { return a == a ? max(a, b) : a; }
HS_INLINE Real minimum(Real a, Real b) { return a == a ? min(a, b) : a; }
// For a limit that is a number.
HS_INLINE Real at_least(Real x, Real limit) { return max(limit, x); }
HS_INLINE Real at_most(Real x, Real limit) { return min(limit, x); }
#endif

constexpr float kPi = 3.14159265f;
// ln 2 in two parts. The first is so short that its product with any exponent is exact.
constexpr float kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;
// Adding this to a number below 2^22 rounds it to an integer, which then stands in the low bits.
constexpr float kRounder = 0x1.8p23f;
constexpr u32 kRounderBits = 0x4b400000, kSignBit = 0x80000000;

HS_INLINE Real infinity() { return real_of(Bits{} + 0x7f800000); }
HS_INLINE Real not_a_number() { return real_of(Bits{} + 0x7fc00000); }
HS_INLINE Real with_sign_of(Real size, Real x) { return real_of(bits_of(size) | (bits_of(x) & kSignBit)); }

// first + x (second + x (...))
HS_INLINE Real polynomial(Real, float only) { return splat(only); }
template <class... Rest>
HS_INLINE Real polynomial(Real x, float first, float second, Rest... rest) {
  return first + x * polynomial(x, second, rest...);
}

// Taylor's series, for |x| up to ln 2 / 2.
HS_INLINE Real small_expm1(Real x) {
  return x * polynomial(x, 1, 1.f / 2, 1.f / 6, 1.f / 24, 1.f / 120, 1.f / 720, 1.f / 5040);
}

// 2^n e^rest. The power of two comes in two factors, so that subnormal and infinite results need no case.
HS_INLINE Real exp(Real x) {
  x = at_most(at_least(x, splat(-104)), splat(89));
  const Real shifted = x * 1.44269504f + kRounder, n = shifted - kRounder;
  const Real rest = x - n * kLn2High - n * kLn2Low;
  const Bits exponents = bits_of(shifted) - kRounderBits + 2 * 127, half = exponents >> 1;
  return (1 + small_expm1(rest)) * real_of(half << 23) * real_of((exponents - half) << 23);
}

HS_INLINE Real expm1(Real x) { return abs(x) < 0.34f ? small_expm1(x) : exp(x) - 1; }

HS_INLINE Real tanh(Real x) {
  const Real grown = expm1(2 * at_most(abs(x), splat(10)));
  return with_sign_of(quotient(grown, grown + 2), x);
}

// x = 2^n m, with m within a factor of sqrt 2 from 1. Then ln m = 2 artanh((m - 1) / (m + 1)).
HS_INLINE Real log(Real x) {
  constexpr u32 kRootOfHalf = 0x3f3504f3, kOne = 0x3f800000;
  const Bits bits = bits_of(x < 0x1p-126f ? x * 0x1p24f : x) + (kOne - kRootOfHalf);
  const Real n = to_real(bit_cast<Ints>(bits >> 23)) - (x < 0x1p-126f ? splat(127 + 24) : splat(127));
  const Real m = real_of((bits & 0x7fffff) + kRootOfHalf), s = quotient(m - 1, m + 1);
  const Real result =
      n * kLn2High + (n * kLn2Low + s * polynomial(s * s, 2, 2.f / 3, 2.f / 5, 2.f / 7, 2.f / 9));
  return x > 0.0f ? (x <= kLargestFloat ? result : x) : (x == 0.0f ? -infinity() : not_a_number());
}

// The second factor undoes the rounding of 1 + x.
HS_INLINE Real log1p(Real x) {
  const Real sum = 1 + x;
  return sum == 1.0f ? x : log(sum) * (x < 1.0f ? x / (sum - 1) : splat(1));
}

HS_INLINE Real is_integer(Real x) {
  const Real size = at_most(abs(x), splat(0x1p23f));
  return size + 0x1p23f - 0x1p23f == size ? splat(1) : splat(0);
}

// Its error grows with the logarithm of the result, to 1e-5 at the ends of fp32's range.
HS_INLINE Real pow(Real base, Real exponent) {
  const Real size = abs(base) == 1.0f ? splat(1) : exp(exponent * log(abs(base)));
  const Real of_fraction = base == 0.0f || base < -kLargestFloat ? size : not_a_number();
  const Real of_odd = is_integer(exponent) > 0.0f ? -size : of_fraction;
  const Real of_negative = is_integer(0.5f * exponent) > 0.0f ? size : of_odd;
  return exponent == 0.0f ? splat(1) : bits_of(base) >= kSignBit ? of_negative : size;
}

// Finds the angle in the first eighth of the circle, from its nearer edge, and then mirrors it.
HS_INLINE Real atan2(Real y, Real x) {
  const Real low = minimum(abs(x), abs(y)), high = maximum(abs(x), abs(y));
  const auto steep = low > 0.41421356f * high;
  const Real t = (steep ? 0.5f * low - 0.5f * high : low) / (steep ? 0.5f * low + 0.5f * high : high);
  Real angle = t * polynomial(t * t, 1, -1.f / 3, 1.f / 5, -1.f / 7, 1.f / 9, -1.f / 11, 1.f / 13, -1.f / 15);
  angle = high == 0.0f ? splat(0) : low == high ? splat(kPi / 4) : steep ? angle + kPi / 4 : angle;
  angle = abs(y) > abs(x) ? kPi / 2 - angle : angle;
  return with_sign_of(bits_of(x) >= kSignBit ? kPi - angle : angle, y);
}

}  // namespace math
