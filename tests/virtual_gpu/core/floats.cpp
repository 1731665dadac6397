// fp32 and fp64 arithmetic.
#include <cfenv>

#include "core/formats.h"

namespace {

using Floats = Lanes<float>;
using Doubles = Lanes<double>;

Floats flushed(const Floats& x) {
  const Words bits = bit_cast<Words>(x);
  return bit_cast<Floats>(each([&](int i) { return bits[i] & (bits[i] & 0x7f800000 ? kAllLanes : kSign); }));
}

Floats input(const Warp& warp, const Instruction& op, int n) {
  return op.has(kFTZ) ? flushed(warp.floats(op.in[n])) : warp.floats(op.in[n]);
}

// The GPU has one fp32 NaN.
void set_result(Warp& warp, const Instruction& op, Floats x) {
  if (op.has(kFTZ)) x = flushed(x);
  if (op.has(kSAT)) x = each([&](int i) { return saturated(x[i]); });
  const Words bits = bit_cast<Words>(x);
  warp.set(op.out, each([&](int i) { return (bits[i] & ~kSign) > 0x7f800000 ? ~kSign : bits[i]; }));
}

// each(body), rounded as the instruction says. The barriers keep the arithmetic between the changes of mode.
template <class Body>
auto each_rounded(const Instruction& op, Body body) {
  const Rounding rounding = rounding_of(op);
  if (rounding == Rounding::kNearest) return each(body);
  fesetround(rounding == Rounding::kUp     ? FE_UPWARD
             : rounding == Rounding::kDown ? FE_DOWNWARD
                                           : FE_TOWARDZERO);
  asm volatile("" : : "r"(&body) : "memory");
  auto result = each(body);
  asm volatile("" : : "r"(&result) : "memory");
  fesetround(FE_TONEAREST);
  return result;
}

double special_function(const Instruction& op, double x) {
  if (op.has(kRCP) || op.has(kRCP64H)) return 1 / x;
  if (op.has(kRSQ) || op.has(kRSQ64H)) return 1 / std::sqrt(x);
  if (op.has(kSQRT)) return std::sqrt(x);
  if (op.has(kEX2)) return std::exp2(x);
  if (op.has(kLG2)) return std::log2(x);
  if (op.has(kTANH)) return std::tanh(x);
  return op.has(kSIN) ? std::sin(2 * M_PI * x) : std::cos(2 * M_PI * x);
}

}  // namespace

OPCODE(FADD) {
  Floats a = input(warp, op, 0), b = input(warp, op, 1);
  set_result(warp, op, each_rounded(op, [&](int i) { return a[i] + b[i]; }));
}

OPCODE(FMUL) {
  static constexpr std::pair<Modifier, double> kScales[] = {{kD8, 0.125}, {kD4, 0.25}, {kD2, 0.5},
                                                            {kM2, 2},     {kM4, 4},    {kM8, 8}};
  Floats a = input(warp, op, 0), b = input(warp, op, 1);
  for (const auto& scale : kScales) {
    if (!op.has(scale.first)) continue;
    return set_result(warp, op, each_rounded(op, [&](int i) { return float(scale.second * a[i] * b[i]); }));
  }
  set_result(warp, op, each_rounded(op, [&](int i) { return a[i] * b[i]; }));
}

OPCODE(FFMA) {
  Floats a = input(warp, op, 0), b = input(warp, op, 1), c = input(warp, op, 2);
  set_result(warp, op, each_rounded(op, [&](int i) { return std::fma(a[i], b[i], c[i]); }));
}

OPCODE(FMNMX) {
  const Floats a = input(warp, op, 0), b = input(warp, op, 1);
  const u32 smaller = warp.condition(op.conditions[0]);
  const bool spreads = op.has(kNAN);
  Floats x = each([&](int i) { return extreme(a[i], b[i], bit(smaller, i), spreads); });
  if (op.has(kXORSIGN)) {
    const Words first = warp.raw(op.in[0]), second = warp.raw(op.in[1]);
    x = each([&](int i) { return std::copysign(x[i], bit_cast<float>(first[i] ^ second[i])); });
  }
  set_result(warp, op, x);
}

OPCODE(FSEL) {
  const Words a = bit_cast<Words>(input(warp, op, 0)), b = bit_cast<Words>(input(warp, op, 1));
  const u32 first = warp.condition(op.conditions[0]);
  warp.set(op.out, each([&](int i) { return b[i] ^ ((a[i] ^ b[i]) & -bit(first, i)); }));
}

OPCODE(FSETP) {
  const u32 holds = compare(op, input(warp, op, 0), input(warp, op, 1));
  set_flags(warp, op, holds, ~holds);
}

OPCODE(FSET) {
  const u32 holds = joined(warp, op, compare(op, input(warp, op, 0), input(warp, op, 1)));
  const u32 truth = op.has(kBF) ? bit_cast<u32>(1.0f) : kAllLanes;
  warp.set(op.out, each([&](int i) { return truth & -bit(holds, i); }));
}

// Whether a quotient needs the slow path. The hardware's limits are not published, so these are cautious.
OPCODE(FCHK) {
  const Words a = warp.raw(op.in[0]), b = warp.raw(op.in[1]);
  warp.set_flag(op.flags_out[0], where([&](int i) {
                  const int top = int(a[i] >> 23 & 0xff) - 127, bottom = int(b[i] >> 23 & 0xff) - 127;
                  return top <= -103 || top == 128 || std::abs(bottom) >= 125 ||
                         std::abs(top - bottom) >= 125;
                }));
}

// These results are correctly rounded, where the hardware's may be off by an ulp or two.
OPCODE(MUFU) {
  if (op.has(kF16) || op.has(kBF16)) {
    const SmallFloat format(op.to);
    const Words x = warp.raw(op.in[0]);
    const u32 keep = op.in[0].absolute ? format.nan : 0xffff, flip = op.in[0].negated ? format.sign : 0;
    return warp.set(op.out, each([&](int i) {
                      return format.encode(
                          special_function(op, format.decode((x[i] >> op.in[0].low_shift & keep) ^ flip)));
                    }));
  }
  Floats x = warp.floats(op.in[0]);
  if (op.has(kRCP64H) || op.has(kRSQ64H)) {  // from the high word of a double to the high word of the result
    return warp.set(
        op.out, each([&](int i) {
          const auto normal = [](double y) { return std::fabs(y) < 0x1p-1022 ? std::copysign(0.0, y) : y; };
          const double y =
              normal(special_function(op, normal(bit_cast<double>(u64(bit_cast<u32>(x[i])) << 32))));
          return u32(bit_cast<u64>(y) >> 32);
        }));
  }
  if (!op.has(kTANH)) x = flushed(x);
  x = op.has(kRCP)    ? each([&](int i) { return 1 / x[i]; })
      : op.has(kSQRT) ? each([&](int i) { return std::sqrt(x[i]); })
                      : each([&](int i) { return float(special_function(op, x[i])); });
  set_result(warp, op, op.has(kTANH) ? x : flushed(x));
}

OPCODE(DADD) {
  Doubles a = warp.doubles(op.in[0]), b = warp.doubles(op.in[1]);
  warp.set(op.out, each_rounded(op, [&](int i) { return a[i] + b[i]; }));
}

OPCODE(DMUL) {
  Doubles a = warp.doubles(op.in[0]), b = warp.doubles(op.in[1]);
  warp.set(op.out, each_rounded(op, [&](int i) { return a[i] * b[i]; }));
}

OPCODE(DFMA) {
  Doubles a = warp.doubles(op.in[0]), b = warp.doubles(op.in[1]), c = warp.doubles(op.in[2]);
  warp.set(op.out, each_rounded(op, [&](int i) { return std::fma(a[i], b[i], c[i]); }));
}

OPCODE(DSETP) {
  const Doubles a = warp.doubles(op.in[0]), b = warp.doubles(op.in[1]);
  if (op.has(kMIN) || op.has(kMAX)) {  // whether a is the answer, and whether both are NaN
    const auto wins = [&](int i) {
      return a[i] == a[i] && bit_cast<u64>(extreme(a[i], b[i], op.has(kMIN), false)) == bit_cast<u64>(a[i]);
    };
    return set_flags(warp, op, where(wins), where([&](int i) { return a[i] != a[i] && b[i] != b[i]; }));
  }
  const u32 holds = compare(op, a, b);
  set_flags(warp, op, holds, ~holds);
}
