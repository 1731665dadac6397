// Arithmetic on pairs of fp16 or bf16 numbers.
#include "core/formats.h"

namespace {

using Doubles = Lanes<double>;

// Half 0 or 1 of input n.
Doubles input(const Warp& warp, const Instruction& op, int n, int half) {
  const Operand& operand = op.in[n];
  const SmallFloat format(op.from);
  const Words x = warp.raw(operand);
  const int shift = half ? operand.high_shift : operand.low_shift;
  const u32 keep = operand.absolute ? format.nan : 0xffff, flip = operand.negated ? format.sign : 0;
  const Doubles values = each([&](int i) { return format.decode((x[i] >> shift & keep) ^ flip); });
  return op.has(kFTZ) ? each([&](int i) { return format.flushed(values[i]); }) : values;
}

// a + b, with an odd last bit if it is inexact, so that rounding it again gives the right result.
double sticky_sum(double a, double b) {
  const double sum = a + b, part = sum - a, error = (a - (sum - part)) + (b - part);
  const bool settled = error == 0 || error != error || bit_cast<u64>(sum) & 1;
  return settled ? sum : std::nextafter(sum, error * INFINITY);
}

// Stores compute(half) in each half of the result. With .F32, half 0 fills all of it.
template <class Compute>
void set_halves(Warp& warp, const Instruction& op, Compute compute) {
  const SmallFloat format(op.to);
  Words result = {};
  for (int half = 0; half < 32 / op.to.bits; ++half) {
    Doubles x = compute(half);
    if (op.has(kSAT)) x = each([&](int i) { return saturated(x[i]); });
    if (op.has(kRELU)) x = each([&](int i) { return x[i] <= 0 ? 0 : x[i]; });
    Words bits = each([&](int i) { return format.encode(x[i]); });
    if (op.has(kFTZ))
      bits = each([&](int i) { return format.encode(format.flushed(format.decode(bits[i]))); });
    result = each([&](int i) { return result[i] | bits[i] << 16 * half; });
  }
  warp.set(op.out, result);
}

u32 compare_half(const Warp& warp, const Instruction& op, int half) {
  return compare(op, input(warp, op, 0, half), input(warp, op, 1, half));
}

}  // namespace

OPCODE(HADD2) {
  set_halves(warp, op, [&](int half) {
    const Doubles a = input(warp, op, 0, half), b = input(warp, op, 1, half);
    return each([&](int i) { return a[i] + b[i]; });
  });
}

OPCODE(HMUL2) {
  set_halves(warp, op, [&](int half) {
    const Doubles a = input(warp, op, 0, half), b = input(warp, op, 1, half);
    return each([&](int i) { return a[i] * b[i]; });
  });
}

OPCODE(HFMA2) {
  set_halves(warp, op, [&](int half) {
    const Doubles a = input(warp, op, 0, half), b = input(warp, op, 1, half), c = input(warp, op, 2, half);
    return each([&](int i) { return sticky_sum(a[i] * b[i], c[i]); });
  });
}

OPCODE(HMNMX2) {
  const u32 smaller = warp.condition(op.conditions[0]);
  set_halves(warp, op, [&](int half) {
    const Doubles a = input(warp, op, 0, half), b = input(warp, op, 1, half);
    const Doubles x = each([&](int i) { return extreme(a[i], b[i], bit(smaller, i), op.has(kNAN)); });
    if (!op.has(kXORSIGN)) return x;
    const auto sign = [&](int n, int i) {
      return bit(warp.raw(op.in[n])[i], 15 + (half ? op.in[n].high_shift : op.in[n].low_shift));
    };
    return each([&](int i) { return std::copysign(x[i], sign(0, i) == sign(1, i) ? 1 : -1); });
  });
}

OPCODE(HSET2) {
  const u32 low = joined(warp, op, compare_half(warp, op, 0)),
            high = joined(warp, op, compare_half(warp, op, 1));
  const u32 truth = op.has(kBF) ? SmallFloat(op.from).encode(1) : 0xffff;
  warp.set(op.out, each([&](int i) { return truth * (bit(high, i) << 16 | bit(low, i)); }));
}

OPCODE(HSETP2) {
  const u32 low = compare_half(warp, op, 0), high = compare_half(warp, op, 1);
  op.has(kH_AND) ? set_flags(warp, op, low & high, ~(low & high)) : set_flags(warp, op, low, high);
}
