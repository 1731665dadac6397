// The primitives for AVX2. Its shuffles and packs work within each half of a vector, and crossing between the
// halves is slow. So narrow stores wait for the rest of their group, and cross once for all of it.
#pragma once

#include "cpu/lanes_x86.h"

namespace halfstep {

HS_INLINE Bits load_high16(At<bf16> from) {
  if (lanes_alternate()) {
    const Bits both = read<Bits>(from.run + from.i / 2 * 2 * kLanes);
    return from.i % 2 ? both & 0xffff0000 : both << 16;
  }
  const Bits pick = {0x01008080, 0x03028080, 0x05048080, 0x07068080,
                     0x09088080, 0x0b0a8080, 0x0d0c8080, 0x0f0e8080};
  const Bits twice = HS_LOAD("vbroadcasti128", Bits, address(from));
  return HS_BINARY("vpshufb", Bits, twice, pick);
}

// Returns the last `Count` vectors when x completes them, and otherwise null.
template <int Count, class T>
HS_INLINE const Bits* hold(At<T> to, Bits x) {
  Bits* held = static_cast<Bits*>(to.held);
  held[to.i % Count] = x;
  return to.i % Count == Count - 1 ? held : nullptr;
}

template <int Shift, class T>
HS_INLINE void store16(At<T> to, Bits x) {
  if (lanes_alternate()) {
    if (const Bits* pair = hold<2>(to, x)) {
      const Bits even = pair[0] >> Shift, odd = pair[1] << (16 - Shift);
      write(address(to) - kLanes, HS_BINARY("vpblendw $0xaa,", Bits, even, odd));
    }
    return;
  }
  constexpr u32 kOffset = Shift / 8 * 0x01010101, kFirst = 0x05040100 + kOffset,
                kSecond = 0x0d0c0908 + kOffset;
  const Bits pick = {kFirst, kSecond, kFirst, kSecond, kFirst, kSecond, kFirst, kSecond};
  if (const Bits* pair = hold<2>(to, HS_BINARY("vpshufb", Bits, x, pick))) {
    const Bits halves = HS_BINARY("vpblendd $0xcc,", Bits, pair[0], pair[1]);
    write(address(to) - kLanes, HS_UNARY("vpermq $0xd8,", Bits, halves));
  }
}

// Each half of `bytes` has four elements of each of the group's vectors.
template <class T>
HS_INLINE void store_group8(At<T> last, Bits bytes) {
  const Bits order = {0, 4, 1, 5, 2, 6, 3, 7};
  write(address(last) - 3 * kLanes, HS_BINARY("vpermd", Bits, order, bytes));
}

// Whether x completes its group. If so, `bytes` has one byte of each of the group's elements.
template <int Byte, class T>
HS_INLINE bool pick_bytes(At<T> to, Bits x, Bits& bytes) {
  const Bits pick = Bits{} + (0x0c080400 + Byte * 0x01010101);
  const Bits* group = hold<kGroup>(to, HS_BINARY("vpshufb", Bits, x, pick));
  if (!group) return false;
  const Bits early = HS_BINARY("vpblendd $0xaa,", Bits, group[0], group[1]);
  const Bits late = HS_BINARY("vpblendd $0xaa,", Bits, group[2], group[3]);
  bytes = HS_BINARY("vpblendd $0xcc,", Bits, early, late);
  return true;
}

template <int Shift, class T>
HS_INLINE void store8(At<T> to, Bits x) {
  if (Bits bytes; pick_bytes<Shift / 8>(to, x, bytes)) store_group8(to, bytes);
}

// Packs saturate, so they suit only numbers that fit.
template <class T>
HS_INLINE Bits pack_bytes(const Bits* group) {
  const Bits early = HS_BINARY("vpackssdw", Bits, group[0], group[1]);
  const Bits late = HS_BINARY("vpackssdw", Bits, group[2], group[3]);
  return kSame<T, u8> ? HS_BINARY("vpackuswb", Bits, early, late) : HS_BINARY("vpacksswb", Bits, early, late);
}

template <class T>
HS_INLINE void store_code8(At<T> to, Ints x) {
  if (const Bits* group = hold<kGroup>(to, bit_cast<Bits>(x))) store_group8(to, pack_bytes<T>(group));
}

template <int Shift>
HS_INLINE void store4(At<Nibbles> to, Bits x) {
  if (Bits picked; pick_bytes<Shift / 8>(to, x, picked)) {
    const Bits codes = picked >> Shift % 8 & 0x0f0f0f0f, one_and_sixteen = Bits{} + 0x10011001;
    const Bits pairs = HS_BINARY("vpmaddubsw", Bits, codes, one_and_sixteen);
    const Bits bytes = HS_BINARY("vpackuswb", Bits, pairs, pairs);
    const Xmm low = read<Xmm>(&bytes), high = HS_UNARY("vextracti128 $1,", Xmm, bytes);
    write(address(to) - 3 * kLanes / 2, HS_BINARY("vpunpcklwd", Xmm, low, high));
  }
}

HS_INLINE Ints times_sign(Ints x, Real sign) { return HS_BINARY("vpsignd", Ints, x, sign); }

// The root of a positive number (NaN for zero) to 12 bits. It stays off the divider, which the other roots
// fill.
HS_INLINE Real rough_sqrt(Real x) { return x * HS_UNARY("vrsqrtps", Real, x); }
HS_INLINE Real rough_quotient(Real x, Real divisor) { return x * HS_UNARY("vrcpps", Real, divisor); }
HS_INLINE Real fine_sqrt(Real x) { return sqrt(x); }

}  // namespace halfstep
