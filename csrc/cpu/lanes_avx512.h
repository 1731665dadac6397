// The primitives for AVX-512, which narrows a vector in one instruction.
#pragma once

#include "cpu/lanes_x86.h"

namespace halfstep {

HS_INLINE Bits load_high16(At<bf16> from) { return HS_LOAD("vpmovzxwd", Bits, address(from)) << 16; }
template <int Shift, class T>
HS_INLINE void store16(At<T> to, Bits x) {
  write(address(to), HS_UNARY("vpmovdw", Shorts, x >> Shift));
}
template <int Shift, class T>
HS_INLINE void store8(At<T> to, Bits x) {
  write(address(to), HS_UNARY("vpmovdb", Xmm, x >> Shift));
}
template <class T>
HS_INLINE void store_code8(At<T> to, Ints x) {
  store8<0>(to, bit_cast<Bits>(x));
}
template <int Shift>
HS_INLINE void store4(At<Nibbles> to, Bits x) {
  typedef u64 Longs __attribute__((vector_size(4 * kLanes)));
  const Longs pairs = bit_cast<Longs>(x >> Shift & 15);
  const Xmm bytes = HS_UNARY("vpmovqb", Xmm, pairs | pairs >> 28);
  write(address(to), read<u64>(&bytes));
}
HS_INLINE Ints times_sign(Ints x, Real sign) { return sign < 0.0f ? -x : sign > 0.0f ? x : Ints{}; }

// Roots of positive numbers (NaN for zero) that stay off the divider, which the rule's own root and division
// fill.
HS_INLINE Real rough_sqrt(Real x) { return x * HS_UNARY("vrsqrt14ps", Real, x); }
HS_INLINE Real rough_quotient(Real x, Real divisor) { return x * HS_UNARY("vrcp14ps", Real, divisor); }
HS_INLINE Real fine_sqrt(Real x) {
  const Real inverse = HS_UNARY("vrsqrt14ps", Real, x), root = x * inverse;
  return root + (x - root * root) * (0.5f * inverse);
}

}  // namespace halfstep
