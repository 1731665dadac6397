// Branches, barriers, and the instructions through which threads learn of each other.
#include "core/warp.h"

namespace {

u32 taking(const Warp& warp, const Instruction& op) { return warp.active & warp.condition(op.conditions[0]); }

// Each lane goes to `base` plus its value of a register pair.
void jump_by_register(Warp& warp, const Instruction& op, u64 base) {
  const Words offsets = warp.raw(op.in[0]);
  for (u32 left = taking(warp, op); left;) {
    const u32 offset = offsets[__builtin_ctz(left)];
    const u32 together = left & where([&](int i) { return offsets[i] == offset; });
    warp.jump(together, u32(base + offset));
    left &= ~together;
  }
}

u32 special_register(const Warp& warp, int name, int lane) {
  const u32 below = (1u << lane) - 1;
  switch (name) {  // in the order of SPECIAL_REGISTERS in opcodes.py
    case 0:
      return 0;
    case 1:
      return warp.first_thread + lane;
    case 2:
      return warp.block->index;
    case 3:
      return lane;
    case 4:
      return below + 1;
    case 5:
      return below;
    case 6:
      return 2 * below + 1;
    case 7:
      return ~(2 * below + 1);
    case 8:
      return ~below;
    case 9:
      return kSharedWindow >> 32;
    default:
      return kLocalWindow >> 32;
  }
}

}  // namespace

OPCODE(NOP) {}

OPCODE(EXIT) { warp.path.lanes &= ~taking(warp, op); }

OPCODE(BPT) { trap("%s", "the kernel trapped"); }

// A warp always gathers before it needs to, so BRA.DIV is never taken and BRA.CONV always is.
OPCODE(BRA) {
  if (!op.has(kDIV)) warp.jump(taking(warp, op), op.in[op.inputs - 1].value);
}

OPCODE(CALL) {
  if (op.inputs != 1) trap("%s", "indirect calls are not implemented");
  warp.jump(taking(warp, op), op.in[0].value);
}

OPCODE(RET) { jump_by_register(warp, op, op.in[1].value); }

OPCODE(BRX) { jump_by_register(warp, op, 16 * warp.path.next + op.in[1].value); }

// With .EXCLUSIVE, the lanes that name the same mask go on without the others.
OPCODE(WARPSYNC) {
  if (!op.has(kEXCLUSIVE)) return;
  const Words masks = warp.words(op.in[0]);
  for (u32 left = warp.active; left; left &= ~warp.other_paths.back().lanes) {
    const u32 team = left & where([&](int i) { return masks[i] == masks[__builtin_ctz(left)]; });
    warp.other_paths.push_back({warp.path.next, team, true});
  }
  warp.path.lanes &= ~warp.active;
}

// Its predicate says that the lanes disagree.
OPCODE(R2UR) {
  const Words x = warp.words(op.in[0]);
  const u32 first = x[__builtin_ctz(warp.active)];
  warp.set(op.out, each([&](int) { return first; }));
  warp.set_flag(op.flags_out[0], warp.active & where([&](int i) { return x[i] != first; }) ? kAllLanes : 0);
}

OPCODE(BAR) {
  if (op.inputs != 1 || op.in[0].value) trap("%s", "named barriers are not implemented");
  if (!warp.other_paths.empty()) trap("%s", "only some threads of a warp reached this barrier");
  warp.block->arrivals += __builtin_popcount(warp.active);
  warp.block->votes += __builtin_popcount(taking(warp, op));
  warp.barrier = &op;
  warp.waiting = true;
}

// The result of the last BAR.RED.
OPCODE(B2R) {
  const u32 votes = warp.block->last_votes;
  warp.set(op.out, each([&](int) { return votes; }));
  const bool holds = warp.barrier->has(kAND) ? votes == warp.block->last_arrivals : votes > 0;
  warp.set_flag(op.flags_out[0], holds ? kAllLanes : 0);
}

OPCODE(S2R) {
  warp.set(op.out, each([&](int i) { return special_register(warp, op.in[0].value, i); }));
}

OPCODE(CS2R) {
  if (op.in[0].value) trap("%s", "CS2R is implemented for SRZ only");
  for (int word = 0; word < (op.has(k32) ? 1 : 2); ++word) warp.set(op.out, Words{}, word);
}

OPCODE(SHFL) {
  const Words values = warp.words(op.in[0]), steps = warp.words(op.in[1]), limits = warp.words(op.in[2]);
  Words result = values;
  u32 in_range = 0;
  warp.for_active([&](int lane) {
    const int step = steps[lane] % 32, segment = limits[lane] >> 8 & 31;
    const int start = lane & segment, limit = start | (limits[lane] & 31 & ~segment);
    const int source = op.has(kUP)     ? lane - step
                       : op.has(kDOWN) ? lane + step
                       : op.has(kBFLY) ? lane ^ step
                                       : start | (step & ~segment);
    if (op.has(kUP) ? source < limit : source > limit) return;
    if (!bit(warp.active, source)) trap("lane %d shuffles with lane %d, which takes no part", lane, source);
    result.values[lane] = values[source];
    in_range |= 1u << lane;
  });
  warp.set(op.out, result);
  warp.set_flag(op.flags_out[0], in_range);
}

OPCODE(VOTE) {
  const u32 ayes = taking(warp, op);
  const bool all = ayes == warp.active, holds = op.has(kANY) ? ayes : op.has(kALL) ? all : all || !ayes;
  warp.set(op.out, each([&](int) { return ayes; }));
  warp.set_flag(op.flags_out[0], holds ? kAllLanes : 0);
}

OPCODE(MATCH) {
  const Words x = warp.words(op.in[0]);
  warp.set(op.out,
           each([&](int i) { return warp.active & where([&](int other) { return x[other] == x[i]; }); }));
}

OPCODE(REDUX) {
  const Words x = warp.words(op.in[0]);
  const u32 flip = op.has(kS32) ? kSign : 0;
  u32 sum = 0, all = kAllLanes, any = 0, parity = 0, low = kAllLanes, high = 0;
  warp.for_active([&](int i) {
    sum += x[i], all &= x[i], any |= x[i], parity ^= x[i];
    low = std::min(low, x[i] ^ flip), high = std::max(high, x[i] ^ flip);
  });
  const u32 result = op.has(kSUM)   ? sum
                     : op.has(kMIN) ? low ^ flip
                     : op.has(kMAX) ? high ^ flip
                     : op.has(kOR)  ? any
                     : op.has(kXOR) ? parity
                                    : all;
  warp.set(op.out, each([&](int) { return result; }));
}
