// Integer arithmetic, logic and moves.
#include "core/formats.h"

namespace {

// An addend as the adder sees it: a negated one is its complement plus one, which can carry.
Lanes<u64> addend(const Words& raw, const Operand& operand) {
  const u32 flip = operand.negated || operand.inverted ? kAllLanes : 0, one = operand.negated;
  return each([&](int i) { return u64(raw[i] ^ flip) + one; });
}

void set_sum(Warp& warp, const Instruction& op, const Lanes<u64>& partial) {
  const u32 first = warp.condition(op.conditions[0], 0), second = warp.condition(op.conditions[1], 0);
  const auto sum = each([&](int i) { return partial[i] + (bit(first, i) + bit(second, i)); });
  warp.set(op.out, each([&](int i) { return u32(sum[i]); }));
  for (u32 carry = 0; carry < 2 && op.flags_out[carry] != kTruePredicate; ++carry) {
    warp.set_flag(op.flags_out[carry], where([&](int i) { return u32(sum[i] >> 32) > carry; }));
  }
}

u32 look_up(u32 table, u32 a, u32 b, u32 c) {
  const auto pick = [](u32 by, u32 set, u32 clear) { return (by & set) | (~by & clear); };
  const auto last = [&](int row) { return pick(c, -bit(table, row + 1), -bit(table, row)); };
  return pick(a, pick(b, last(6), last(4)), pick(b, last(2), last(0)));
}

u32 low_bits(u32 count) { return count >= 32 ? kAllLanes : (1u << count) - 1; }

u32 bit_count(const Instruction& op, u32 count) { return op.has(kW) ? count % 32 : std::min(count, 32u); }

// The smallest or largest of `count` operands, whole or in 16-bit halves.
void set_extreme(Warp& warp, const Instruction& op, const Words* operands, int count) {
  const u32 smaller = warp.condition(op.conditions[0]);
  const int bits = op.has(kU16x2) || op.has(kS16x2) ? 16 : 32;
  // Flipping the top bit makes unsigned numbers compare as signed ones.
  const u32 flip = op.has(kU32) || op.has(kU16x2) ? kSign : 0, keep = kAllLanes << (32 - bits);
  const i32 floor = op.has(kRELU) ? 0 : INT32_MIN;
  Words result = {};
  for (int up = 0; up < 32; up += bits) {
    const auto key = [&](int n, int i) { return i32((operands[n][i] << up & keep) ^ flip); };
    result = each([&](int i) {
      const i32 a = key(0, i), b = key(1, i), c = key(count - 1, i);
      const i32 low = std::min(std::min(a, b), c), high = std::max(std::max(a, b), c);
      return result[i] | (u32(std::max(bit(smaller, i) ? low : high, floor)) ^ flip) >> up;
    });
  }
  warp.set(op.out, result);
}

Words packed_sum(const Warp& warp, const Instruction& op) {
  const bool halves = op.has(k16x2) || op.has(kU16x2) || op.has(kS16x2);
  if (halves && (op.in[0].negated || op.in[1].negated)) trap("%s", "negated halves are not implemented");
  const Words a = warp.words(op.in[0]), b = warp.words(op.in[1]);
  const u32 lost_carry = halves ? 0x10000 : 0;
  return each([&](int i) { return a[i] + b[i] - (((a[i] & 0xffff) + (b[i] & 0xffff)) & lost_carry); });
}

}  // namespace

OPCODE(MOV) { warp.set(op.out, warp.words(op.in[0])); }

OPCODE(SEL) {
  const Words a = warp.words(op.in[0]), b = warp.words(op.in[1]);
  const u32 first = warp.condition(op.conditions[0]);
  warp.set(op.out, each([&](int i) { return b[i] ^ ((a[i] ^ b[i]) & -bit(first, i)); }));
}

OPCODE(IADD3) {
  const auto term = [&](int n) { return addend(warp.raw(op.in[n]), op.in[n]); };
  const auto a = term(0), b = term(1), c = term(2);
  set_sum(warp, op, each([&](int i) { return a[i] + b[i] + c[i]; }));
}

OPCODE(VIADD) { warp.set(op.out, packed_sum(warp, op)); }

OPCODE(LEA) {
  const Words low = warp.raw(op.in[0]);
  const Words high =
      op.inputs == 4 ? warp.raw(op.in[2]) : each([&](int i) { return u32(i32(low[i]) >> 31); });
  const int shift = op.in[op.inputs - 1].value, down = op.has(kHI) ? 32 : 0;
  // The first operand's sign applies after the shift.
  const auto a =
      addend(each([&](int i) { return u32((u64(high[i]) << 32 | low[i]) << shift >> down); }), op.in[0]);
  const auto b = addend(warp.raw(op.in[1]), op.in[1]);
  set_sum(warp, op, each([&](int i) { return a[i] + b[i]; }));
}

OPCODE(IMAD) {
  const Words a = warp.words(op.in[0]), b = warp.words(op.in[1]);
  const u32 carry = warp.condition(op.conditions[0], 0);
  if (!op.has(kWIDE) && !op.has(kHI)) {
    if (op.flags_out[0] != kTruePredicate) trap("%s", "a carry out of a narrow IMAD is not implemented");
    const Words c = warp.words(op.in[2]);
    return warp.set(op.out, each([&](int i) { return a[i] * b[i] + c[i] + bit(carry, i); }));
  }
  const auto product = op.has(kU32) ? each([&](int i) { return u64(a[i]) * b[i]; })
                                    : each([&](int i) { return u64(i64(i32(a[i])) * i32(b[i])); });
  const auto c = warp.pairs(op.in[2]);
  const u64 flip = op.in[2].negated || op.in[2].inverted ? ~0ull : 0;
  const u32 one = op.in[2].negated ? kAllLanes : carry;
  const auto sum = each([&](int i) { return product[i] + (c[i] ^ flip) + bit(one, i); });
  if (op.flags_out[0] != kTruePredicate) {
    warp.set_flag(op.flags_out[0], where([&](int i) { return sum[i] < product[i]; }) |
                                       (one & where([&](int i) { return sum[i] == product[i]; })));
  }
  op.has(kHI) ? warp.set(op.out, each([&](int i) { return u32(sum[i] >> 32); })) : warp.set(op.out, sum);
}

OPCODE(ISETP) {
  const Words a = warp.words(op.in[0]), b = warp.words(op.in[1]);
  u32 holds =
      op.has(kU32) ? compare(op, a, b) : compare(op, bit_cast<Lanes<i32>>(a), bit_cast<Lanes<i32>>(b));
  if (op.has(kEX)) {  // these are high words, and where they tie the low words decide
    const u32 tied = where([&](int i) { return a[i] == b[i]; });
    holds = (holds & ~tied) | (warp.condition(op.conditions[1]) & tied);
  }
  set_flags(warp, op, holds, ~holds);
}

OPCODE(IMNMX) {
  const Words operands[] = {warp.words(op.in[0]), warp.words(op.in[1]), warp.words(op.in[2])};
  set_extreme(warp, op, operands, op.inputs);
}

OPCODE(VIADDMNMX) {
  const Words operands[] = {packed_sum(warp, op), warp.words(op.in[2])};
  set_extreme(warp, op, operands, 2);
}

OPCODE(IABS) {
  const Words a = warp.words(op.in[0]);
  warp.set(op.out, each([&](int i) { return a[i] & kSign ? -a[i] : a[i]; }));
}

OPCODE(VABSDIFF) {
  const Words a = warp.words(op.in[0]), b = warp.words(op.in[1]), c = warp.words(op.in[2]);
  const auto read = [&](u32 x) { return extended(x, 32, !op.has(kU32)); };
  warp.set(op.out, each([&](int i) { return u32(std::abs(read(a[i]) - read(b[i])) + c[i]); }));
}

OPCODE(VABSDIFF4) {
  const Words a = warp.words(op.in[0]), b = warp.words(op.in[1]);
  Words result = op.has(kACC) ? warp.words(op.in[2]) : Words{};
  for (int at = 0; at < 32; at += 8) {
    const auto read = [&](u32 x) { return extended(x >> at, 8, !op.has(kU8)); };
    const int up = op.has(kACC) ? 0 : at;
    result = each([&](int i) { return result[i] + u32(std::abs(read(a[i]) - read(b[i])) << up); });
  }
  warp.set(op.out, result);
}

// The two formats are those of the first and the second factor.
OPCODE(IDP) {
  const Words a = warp.words(op.in[0]), b = warp.words(op.in[1]);
  Words sum = warp.words(op.in[2]);
  for (int n = 0; n < 32 / op.to.bits; ++n) {
    const int at = 8 * n + (op.has(kHI) ? 16 : 0);
    sum = each([&](int i) {
      return sum[i] + u32(extended(a[i] >> n * op.to.bits, op.to.bits, op.to.is_signed) *
                          extended(b[i] >> at, 8, op.from.is_signed));
    });
  }
  warp.set(op.out, sum);
}

OPCODE(LOP3) {
  const Words a = warp.words(op.in[0]), b = warp.words(op.in[1]), c = warp.words(op.in[2]);
  const u32 table = op.in[3].value;
  const Words result = each([&](int i) { return look_up(table, a[i], b[i], c[i]); });
  if (op.flags_out[0] != kTruePredicate) {
    const u32 nonzero = where([&](int i) { return result[i]; }), other = warp.condition(op.conditions[0], 0);
    warp.set_flag(op.flags_out[0], op.has(kPAND) ? nonzero & other : nonzero | other);
  }
  warp.set(op.out, result);
}

OPCODE(PLOP3) {
  const u32 a = warp.condition(op.conditions[0]), b = warp.condition(op.conditions[1]);
  const u32 c = warp.condition(op.conditions[2]);
  for (int n = 0; n < 2; ++n) warp.set_flag(op.flags_out[n], look_up(op.in[n].value, a, b, c));
}

OPCODE(SHF) {
  const Words low = warp.words(op.in[0]), count = warp.words(op.in[1]), high = warp.words(op.in[2]);
  const u32 width = op.to.bits, wrap = op.has(kW) ? width - 1 : kAllLanes, down = op.has(kHI) ? 32 : 0;
  const auto x = each([&](int i) { return u64(high[i]) << 32 | low[i]; });
  const auto by = each([&](int i) { return u64(std::min(count[i] & wrap, width)); });
  if (op.has(kL)) {
    return warp.set(op.out,
                    each([&](int i) { return u32((x[i] << by[i] % 64 & (by[i] / 64 - 1)) >> down); }));
  }
  const u64 is_signed = op.to.is_signed;
  warp.set(op.out, each([&](int i) {
             const u64 fill = -(x[i] >> 63 & is_signed);
             return u32((((x[i] ^ fill) >> by[i] % 64 & (by[i] / 64 - 1)) ^ fill) >> down);
           }));
}

OPCODE(PRMT) {
  // In each mode, the selector's two low bits choose among four ordinary selectors.
  static constexpr std::pair<Modifier, u64> kModes[] = {
      {kF4E, 0x6543'5432'4321'3210}, {kB4E, 0x0123'7012'6701'5670}, {kRC8, 0x3333'2222'1111'0000},
      {kECL, 0x3333'3222'3211'3210}, {kECR, 0x3210'2210'1110'0000}, {kRC16, 0x3232'1010'3232'1010}};
  const Words a = warp.words(op.in[0]), b = warp.words(op.in[2]);
  Words selector = warp.words(op.in[1]), result = {};
  for (const auto& mode : kModes) {
    if (op.has(mode.first)) selector = each([&](int i) { return u32(mode.second >> selector[i] % 4 * 16); });
  }
  for (int n = 0; n < 4; ++n) {
    result = each([&](int i) {
      const u32 code = selector[i] >> 4 * n, byte = (a[i] ^ ((a[i] ^ b[i]) & -bit(code, 2))) >> code % 4 * 8;
      return result[i] | ((code & 8 ? -bit(byte, 7) : byte) & 0xff) << 8 * n;
    });
  }
  warp.set(op.out, result);
}

OPCODE(BMSK) {
  const Words start = warp.words(op.in[0]), count = warp.words(op.in[1]);
  warp.set(op.out, each([&](int i) {
             return u32(u64(low_bits(bit_count(op, count[i]))) << bit_count(op, start[i]));
           }));
}

OPCODE(SGXT) {
  const Words a = warp.words(op.in[0]), count = warp.words(op.in[1]);
  warp.set(op.out, each([&](int i) {
             const u32 bits = bit_count(op, count[i]);
             return bits ? u32(extended(a[i], bits, !op.has(kU32))) : 0;
           }));
}

OPCODE(BREV) {
  const Words a = warp.words(op.in[0]);
  warp.set(op.out, each([&](int i) { return where([&](int place) { return bit(a[i], 31 - place); }); }));
}

OPCODE(POPC) {
  const Words a = warp.words(op.in[0]);
  warp.set(op.out, each([&](int i) { return u32(__builtin_popcount(a[i])); }));
}

OPCODE(FLO) {
  const Words a = warp.words(op.in[0]);
  warp.set(op.out, each([&](int i) -> u32 {
             const u32 x = !op.has(kU32) && a[i] & kSign ? ~a[i] : a[i];
             return !x ? kAllLanes : op.has(kSH) ? __builtin_clz(x) : 31 - __builtin_clz(x);
           }));
}

// In these two, the first input is the number of the first predicate.
OPCODE(P2R) {
  const int shift = op.has(kB3) ? 24 : op.has(kB2) ? 16 : op.has(kB1) ? 8 : 0;
  const Words old = warp.words(op.in[1]), mask = warp.words(op.in[2]);
  warp.set(op.out, each([&](int i) {
             u32 flags = 0;
             for (int n = 0; n < kTruePredicate; ++n)
               flags |= bit(warp.predicates[op.in[0].value + n], i) << n;
             return (old[i] & ~((mask[i] & 0xff) << shift)) | (flags & mask[i]) << shift;
           }));
}

OPCODE(R2P) {
  const Words flags = warp.words(op.in[1]);
  const u32 mask = op.inputs == 3 ? warp.words(op.in[2])[__builtin_ctz(warp.active)] : kAllLanes;
  for (int n = 0; n < kTruePredicate; ++n) {
    if (bit(mask, n)) warp.set_flag(op.in[0].value + n, where([&](int i) { return bit(flags[i], n); }));
  }
}
