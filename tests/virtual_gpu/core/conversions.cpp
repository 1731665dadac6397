// Conversions between formats.
#include "core/formats.h"

namespace {

using Doubles = Lanes<double>;

// Input n in the instruction's source format. 64-bit integers do not come this way.
Doubles input(const Warp& warp, const Instruction& op, int n) {
  const Operand& operand = op.in[n];
  const Format from = op.from;
  if (!from.exponent_bits) {
    const Words x = warp.words(operand);
    return each([&](int i) { return double(extended(x[i], from.bits, from.is_signed)); });
  }
  if (from.bits == 64) return warp.doubles(operand);
  const SmallFloat format(from);
  if (from.bits == 32) {
    const Lanes<float> x = warp.floats(operand);
    return op.has(kFTZ) ? each([&](int i) { return format.flushed(x[i]); })
                        : each([&](int i) { return double(x[i]); });
  }
  const Words x = warp.raw(operand);
  const u32 keep = operand.absolute ? format.nan : kAllLanes, flip = operand.negated ? format.sign : 0;
  return each([&](int i) { return format.decode((x[i] >> operand.low_shift & keep) ^ flip); });
}

Words narrow_floats(const Instruction& op, const Doubles& x) {
  const SmallFloat format(op.to);
  const Rounding rounding = rounding_of(op);
  const bool relu = op.has(kRELU), stay_finite = op.has(kSATFINITE);
  const Words bits =
      each([&](int i) { return format.encode(relu && x[i] <= 0 ? 0 : x[i], rounding, stay_finite); });
  if (!op.has(kFTZ) || op.to.bits != 32) return bits;
  return each([&](int i) { return format.encode(format.flushed(format.decode(bits[i]))); });
}

void set_floats(Warp& warp, const Instruction& op, const Doubles& x) {
  op.to.bits == 64 ? warp.set(op.out, x) : warp.set(op.out, narrow_floats(op, x));
}

Lanes<u64> integers(const Warp& warp, const Instruction& op, int n) {
  const Doubles x = input(warp, op, n);
  const Rounding rounding = rounding_of(op);
  const u64 nan = op.has(kNTZ) ? 0 : 1ull << (op.to.bits - 1);
  const bool relu = op.has(kRELU);
  return each([&](int i) {
    return x[i] != x[i] ? nan : relu && x[i] < 0 ? 0 : clamped(round_to_whole(x[i], rounding), op.to);
  });
}

// From the top: what still fits of the third input, then a, then b.
template <class T>
void set_packed(Warp& warp, const Instruction& op, const Lanes<T>& a, const Lanes<T>& b) {
  const Words rest = warp.words(op.in[2]);
  const int bits = op.to.bits;
  const u32 keep = (1u << bits) - 1;
  warp.set(op.out,
           each([&](int i) { return u32((u64(rest[i]) << bits | (a[i] & keep)) << bits | (b[i] & keep)); }));
}

// The double next to a 64-bit integer. An odd last bit marks an inexact one that will be rounded again.
double from_wide(const Instruction& op, u64 bits) {
  const __int128 exact = op.from.is_signed ? __int128(i64(bits)) : __int128(bits);
  const double x = double(exact);
  if (__int128(x) == exact) return x;
  const double other = std::nextafter(x, __int128(x) < exact ? INFINITY : -INFINITY);
  if (op.to.bits < 64) return bit_cast<u64>(x) & 1 ? x : other;
  const Rounding rounding = rounding_of(op);
  if (rounding == Rounding::kNearest) return x;
  const bool up = rounding == Rounding::kUp || (rounding == Rounding::kTowardZero && exact < 0);
  return up ? std::max(x, other) : std::min(x, other);
}

}  // namespace

OPCODE(F2F) { set_floats(warp, op, input(warp, op, 0)); }

OPCODE(I2F) {
  if (op.from.bits == 64) {
    const Lanes<u64> x = warp.pairs(op.in[0]);
    return set_floats(warp, op, each([&](int i) { return from_wide(op, x[i]); }));
  }
  const Doubles x = input(warp, op, 0);
  if (op.to.bits != 32 || rounding_of(op) != Rounding::kNearest) return set_floats(warp, op, x);
  warp.set(op.out, each([&](int i) { return float(x[i]); }));
}

OPCODE(FRND) {
  const Doubles x = input(warp, op, 0);
  const Rounding rounding = rounding_of(op);
  set_floats(warp, op, each([&](int i) { return round_to_whole(x[i], rounding); }));
}

OPCODE(F2I) {
  const Lanes<u64> x = integers(warp, op, 0);
  op.to.bits == 64 ? warp.set(op.out, x) : warp.set(op.out, each([&](int i) { return u32(x[i]); }));
}

OPCODE(I2I) {
  const Lanes<u64> x = integers(warp, op, 0);
  warp.set(op.out, each([&](int i) { return u32(extended(x[i], op.to.bits, false)); }));
}

OPCODE(F2IP) { set_packed(warp, op, integers(warp, op, 0), integers(warp, op, 1)); }

OPCODE(F2FP) {
  if (op.has(kUNPACK_B) || op.has(kUNPACK_B_MERGE_C)) {  // both numbers are in the first input
    const Words x = warp.words(op.in[0]);
    const SmallFloat from(op.from);
    const auto part = [&](int shift) { return each([&](int i) { return from.decode(x[i] >> shift); }); };
    Instruction merging = op;
    merging.in[2] = op.in[1];
    return set_packed(warp, merging, narrow_floats(op, part(op.from.bits)), narrow_floats(op, part(0)));
  }
  set_packed(warp, op, narrow_floats(op, input(warp, op, 0)), narrow_floats(op, input(warp, op, 1)));
}
