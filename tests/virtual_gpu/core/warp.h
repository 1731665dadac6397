// The state of 32 threads, and the reading and writing of their operands.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <stdexcept>
#include <vector>

#include "core/instruction.h"

constexpr int kLanes = 32;
constexpr u32 kAllLanes = 0xffffffff, kSign = 0x80000000;
// Where shared and local memory appear among generic addresses.
constexpr u64 kSharedWindow = 1ull << 56, kLocalWindow = 2ull << 56;

template <class... Values>
[[noreturn]] void trap(const char* format, Values... values) {
  char message[256];
  snprintf(message, sizeof message, format, values...);
  throw std::runtime_error(message);
}

template <class To, class From>
To bit_cast(From from) {
  return __builtin_bit_cast(To, from);
}

template <class T>
struct alignas(32) Lanes {
  T values[kLanes];
  T operator[](int lane) const { return values[lane]; }
};
using Words = Lanes<u32>;

// The value of body(lane) in each lane. The compiler turns most of these loops into vector code.
template <class Body>
__attribute__((always_inline)) inline auto each(Body body) {
  Lanes<decltype(body(0))> result;
  for (int lane = 0; lane < kLanes; ++lane) result.values[lane] = body(lane);
  return result;
}

// One bit for each lane in which test(lane) holds.
template <class Test>
__attribute__((always_inline)) inline u32 where(Test test) {
  u32 mask = 0;
  for (int lane = 0; lane < kLanes; ++lane) mask |= u32(bool(test(lane))) << lane;
  return mask;
}

inline u32 bit(u32 mask, int lane) { return mask >> lane & 1; }

struct Bytes {
  const char* data;
  u64 size;
};

struct Allocation {
  u64 start, size;
  int device;
};

// interpreter.py mirrors this struct.
struct Launch {
  Instruction* code;
  u64* executed;  // how many times a warp ran each instruction
  u32 length, grid, threads, shared_bytes, stack_bytes;
  int device;
  Bytes banks[4];
  bool (*decode)(u32 index);
  bool (*find_allocation)(u64 address, Allocation* found);
  const char* (*touch)(u64 start, u64 end, bool writes);  // returns the text of a race, or null
  const char* race;
  u32 failed_at;
  char failure[320];
};

// Bytes of global memory that were all read, or all written.
struct Run {
  u64 start, end;
  bool writes;
};

struct Block {
  Launch& launch;
  u32 index;
  std::vector<char> shared, local;
  std::vector<Allocation> last_touched;  // by each instruction
  std::vector<Run> open_runs, runs;      // the run that each instruction is extending, and the earlier ones
  u32 arrivals = 0, votes = 0;           // at the barrier that is filling
  u32 last_arrivals = 0, last_votes = 0;
};

// Threads of one warp that are at the same instruction.
struct Path {
  u32 next, lanes;
  bool alone = false;  // from WARPSYNC.EXCLUSIVE to the next BSYNC
};

struct Warp {
  Words registers[kRegisters];
  u32 predicates[kPredicates];
  Block* block;
  u32 first_thread;
  Path path;
  std::vector<Path> other_paths;
  u32 active;                  // the lanes of the path that pass the instruction's guard
  const Instruction* barrier;  // the last one that it reached
  bool waiting;

  template <class Body>
  void for_active(Body body) const {
    for (u32 left = active; left; left &= left - 1) body(__builtin_ctz(left));
  }

  // Word `word` of an operand, without its signs.
  Words raw(const Operand& operand, int word = 0) const {
    if (operand.kind == Operand::kRegister) return registers[next_to(operand.index, word)];
    const u32 value = operand.kind == Operand::kConstant
                          ? constant(operand.bank, offset(operand, __builtin_ctz(active)) + 4 * word, 4)
                          : operand.value >> 32 * word;
    return each([&](int) { return value; });
  }

  Words words(const Operand& operand) const {
    const Words x = raw(operand);
    const u32 flip = operand.negated || operand.inverted ? kAllLanes : 0, one = operand.negated;
    const u32 shift = operand.low_shift;
    return each([&](int i) { return (x[i] >> shift ^ flip) + one; });
  }

  Lanes<u64> pairs(const Operand& operand) const {
    const Words low = raw(operand), high = raw(operand, 1);
    return each([&](int i) { return u64(high[i]) << 32 | low[i]; });
  }

  Lanes<float> floats(const Operand& operand) const {
    const Words x = raw(operand);
    const u32 keep = operand.absolute ? ~kSign : kAllLanes, flip = operand.negated ? kSign : 0;
    return each([&](int i) { return bit_cast<float>((x[i] & keep) ^ flip); });
  }

  Lanes<double> doubles(const Operand& operand) const {
    const Lanes<u64> x = pairs(operand);
    const int shift = operand.kind == Operand::kImmediate ? 32 : 0;  // only the high word is encoded
    const u64 keep = ~(u64(operand.absolute) << 63), flip = u64(operand.negated) << 63;
    return each([&](int i) { return bit_cast<double>((x[i] << shift & keep) ^ flip); });
  }

  u32 condition(const Operand& operand, u32 if_absent = kAllLanes) const {
    if (operand.kind == Operand::kAbsent) return if_absent;
    const u32 mask = operand.kind == Operand::kPredicate
                         ? predicates[operand.index]
                         : where([&](int i) { return registers[operand.index][i] & kSign; });
    return operand.inverted ? ~mask : mask;
  }

  // The sum between an operand's square brackets.
  u64 offset(const Operand& operand, int lane) const {
    const auto part = [&](int index, bool wide) {
      return registers[index][lane] | (wide ? u64(registers[next_to(index, 1)][lane]) << 32 : 0);
    };
    return part(operand.index, operand.wide) * operand.scale +
           part(operand.uniform_index, operand.uniform_wide) + operand.value;
  }

  u32 constant(int bank, u32 at, int size) const {
    const Bytes& bytes = block->launch.banks[bank];
    if (u64(at) + size > bytes.size) trap("it reads c[%#x][%#x], which does not exist", bank, at);
    u32 value = 0;
    memcpy(&value, bytes.data + at, size);
    return value;
  }

  void set(const Operand& out, const Words& x, int word = 0) {
    if (out.index == kZeroRegister) return;
    Words& target = registers[out.index + word];
    const u32 mask = active;
    target =
        mask == kAllLanes ? x : each([&](int i) { return x[i] ^ ((x[i] ^ target[i]) & (bit(mask, i) - 1)); });
  }
  void set(const Operand& out, const Lanes<u64>& x) {
    set(out, each([&](int i) { return u32(x[i]); }));
    set(out, each([&](int i) { return u32(x[i] >> 32); }), 1);
  }
  void set(const Operand& out, const Lanes<double>& x) { set(out, bit_cast<Lanes<u64>>(x)); }
  void set(const Operand& out, const Lanes<float>& x) { set(out, bit_cast<Words>(x)); }

  void set_flag(int predicate, u32 mask) {
    if (predicate != kTruePredicate)
      predicates[predicate] = (predicates[predicate] & ~active) | (mask & active);
  }

  void jump(u32 lanes, u64 address) {
    if (!lanes) return;
    if (lanes == path.lanes) {
      path.next = address / 16;
    } else {
      path.lanes &= ~lanes;
      other_paths.push_back({u32(address / 16), lanes});
    }
  }

  static int next_to(int index, int word) { return index == kZeroRegister ? index : index + word; }
};

// The lanes in which the instruction's comparison of a with b holds. LTU and its like hold for NaN too.
template <class T>
u32 compare(const Instruction& op, const Lanes<T>& a, const Lanes<T>& b) {
  const u32 less = where([&](int i) { return a[i] < b[i]; }),
            more = where([&](int i) { return a[i] > b[i]; });
  const u32 same = where([&](int i) { return a[i] == b[i]; }), unordered = ~(less | more | same);
  if (op.has(kLT)) return less;
  if (op.has(kLE)) return less | same;
  if (op.has(kGT)) return more;
  if (op.has(kGE)) return more | same;
  if (op.has(kEQ)) return same;
  if (op.has(kNE)) return less | more;
  if (op.has(kLTU)) return less | unordered;
  if (op.has(kLEU)) return ~more;
  if (op.has(kGTU)) return more | unordered;
  if (op.has(kGEU)) return ~less;
  if (op.has(kEQU)) return same | unordered;
  if (op.has(kNEU)) return ~same;
  if (op.has(kNAN)) return unordered;
  if (op.has(kNUM)) return ~unordered;
  trap("%s", "it names no comparison");
}

// Joins a comparison with the instruction's first condition.
inline u32 joined(const Warp& warp, const Instruction& op, u32 mask) {
  const u32 other = warp.condition(op.conditions[0]);
  return op.has(kOR) ? mask | other : op.has(kXOR) ? mask ^ other : mask & other;
}

inline void set_flags(Warp& warp, const Instruction& op, u32 first, u32 second) {
  first = joined(warp, op, first), second = joined(warp, op, second);
  warp.set_flag(op.flags_out[0], first);
  warp.set_flag(op.flags_out[1], second);
}
