// A decoded instruction. decoder.py fills these structs, and mirrors them field by field.
#pragma once

#include <cstdint>

#include "modifiers.h"  // written from opcodes.py: enum Modifier, with a k before each name

using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;
using i32 = int32_t;
using i64 = int64_t;

// The uniform registers and predicates follow the ordinary ones, and each thread keeps its own copy of them.
constexpr int kZeroRegister = 255, kRegisters = 256 + 64;
constexpr int kTruePredicate = 7, kPredicates = 16;

struct Operand {
  enum Kind : u8 { kAbsent, kRegister, kImmediate, kConstant, kPredicate, kAddress };
  Kind kind;
  bool negated, inverted, absolute;
  u8 low_shift, high_shift;  // where the low and the high part start: R0.B1, R0.H0_H0
  u8 bank;                   // of a constant
  u8 scale;                  // of an address's register: R0.X8
  bool wide, uniform_wide;   // whether each register of an address is a pair
  u16 index, uniform_index;
  i64 value;  // an immediate, or an offset
};

// A number format. Integers have no exponent.
struct Format {
  u8 bits, exponent_bits;
  bool is_signed;
};

// How long threads wait at an instruction for the rest of their warp.
enum Patience : u8 { kRunsAtOnce, kReconverges, kNeedsTheWarp };

struct Warp;
struct Instruction;
using Handler = void (*)(Warp&, const Instruction&);

struct Instruction {
  Handler run;  // null until it is decoded
  u64 modifiers[3];
  Operand guard, out, in[4], conditions[3];
  u8 flags_out[2];  // the predicates that it writes
  u8 inputs;
  Patience patience;
  Format to, from;

  bool has(Modifier modifier) const { return modifiers[modifier / 64] >> modifier % 64 & 1; }
};

#define OPCODE(name) \
  extern "C" __attribute__((visibility("default"))) void run_##name(Warp& warp, const Instruction& op)
