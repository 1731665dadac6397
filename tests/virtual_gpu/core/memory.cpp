// Loads, stores and atomics. Each access must be aligned, and lie within one allocation of the kernel's GPU.
#include "core/formats.h"

namespace {

enum Space { kGlobal, kShared, kLocal, kGeneric };

int size_of(const Instruction& op) { return op.has(k128) ? 16 : op.has(k64) ? 8 : op.to.bits / 8; }

char* on_chip(char* start, u64 capacity, u32 address, int size, const char* name) {
  if (u64(address) + size > capacity)
    trap("%s address %#x is beyond the %lu bytes there", name, address, capacity);
  return start + address;
}

void find_allocation(const Launch& launch, u64 address, int size, Allocation& found) {
  if (!launch.find_allocation(address, &found)) {
    trap("address %#lx is in no allocation of a GPU: it is host memory, or freed, or far out of bounds",
         address);
  }
  if (found.device != launch.device) {
    trap("address %#lx belongs to cuda:%d, but the kernel runs on cuda:%d", address, found.device,
         launch.device);
  }
  if (address + size > found.start + found.size) {
    trap("it touches %d bytes at offset %lu of an allocation of %lu bytes", size, address - found.start,
         found.size);
  }
}

inline void note_access(Block& block, u32 instruction, u64 address, int size, bool writes) {
  Run& run = block.open_runs[instruction];
  if (address < run.start || address > run.end) {
    if (run.end) block.runs.push_back(run);
    run = {address, address, writes};
  }
  run.end = std::max(run.end, address + size);
}

inline char* locate(Warp& warp, Space space, const Operand& operand, int lane, int size,
                    bool writes = false) {
  Block& block = *warp.block;
  const u64 address = warp.offset(operand, lane);
  if (address & (size - 1)) trap("address %#lx is misaligned for %d bytes", address, size);
  if (space == kGeneric) {
    const u64 window = address >> 32 << 32;
    space = window == kSharedWindow ? kShared : window == kLocalWindow ? kLocal : kGlobal;
  }
  if (space == kShared) return on_chip(block.shared.data(), block.shared.size(), address, size, "shared");
  if (space == kLocal) {
    const u64 stack = block.launch.stack_bytes;
    return on_chip(block.local.data() + (warp.first_thread + lane) * stack, stack, address, size, "local");
  }
  Allocation& known = block.last_touched[warp.path.next - 1];
  if (address < known.start || address + size > known.start + known.size) {
    find_allocation(block.launch, address, size, known);
  }
  note_access(block, warp.path.next - 1, address, size, writes);
  return reinterpret_cast<char*>(address);
}

u32 read(const char* from, int size, bool is_signed) {
  if (size >= 4) return *reinterpret_cast<const u32*>(from);
  return extended(size == 2 ? *reinterpret_cast<const u16*>(from) : u8(*from), 8 * size, is_signed);
}

void load(Warp& warp, const Instruction& op, Space space) {
  const int size = size_of(op), words = (size + 3) / 4;
  Words values[4];
  warp.for_active([&](int lane) {
    const char* from = locate(warp, space, op.in[0], lane, size);
    for (int n = 0; n < words; ++n) values[n].values[lane] = read(from + 4 * n, size, op.to.is_signed);
  });
  for (int n = 0; n < words; ++n) warp.set(op.out, values[n], n);
}

void store(Warp& warp, const Instruction& op, Space space) {
  const int size = size_of(op), words = (size + 3) / 4;
  Words values[4];
  for (int n = 0; n < words; ++n) values[n] = warp.raw(op.in[1], n);
  warp.for_active([&](int lane) {
    char* to = locate(warp, space, op.in[0], lane, size, true);
    if (size < 4) memcpy(to, values[0].values + lane, size);
    for (int n = 0; n < size / 4; ++n) memcpy(to + 4 * n, values[n].values + lane, 4);
  });
}

u64 combined(const Instruction& op, int size, u64 old, u64 given, u64 replacement) {
  if (op.has(kF64)) return bit_cast<u64>(bit_cast<double>(old) + bit_cast<double>(given));
  if (op.has(kF32)) {
    const SmallFloat format(op.to);
    return format.encode(
        format.flushed(format.flushed(format.decode(old)) + format.flushed(format.decode(given))));
  }
  if (op.has(kMIN) || op.has(kMAX)) {
    const bool is_signed = op.has(kS32) || op.has(kS64);
    const bool less =
        is_signed ? extended(old, 8 * size, true) < extended(given, 8 * size, true) : old < given;
    return less == op.has(kMIN) ? old : given;
  }
  if (op.has(kCAS) || op.has(kCAST)) return old == given ? replacement : old;
  if (op.has(kINC)) return old >= given ? 0 : old + 1;
  if (op.has(kDEC)) return old == 0 || old > given ? given : old - 1;
  if (op.has(kEXCH)) return given;
  return op.has(kAND) ? old & given : op.has(kOR) ? old | given : op.has(kXOR) ? old ^ given : old + given;
}

void atomic(Warp& warp, const Instruction& op, Space space) {
  const int size = size_of(op);
  const auto value = [&](int n) {
    const Words narrow = op.has(kPOPC) ? each([](int) { return 1u; }) : warp.raw(op.in[n]);
    return size == 8 ? warp.pairs(op.in[n]) : each([&](int i) { return u64(narrow[i]); });
  };
  const Lanes<u64> given = value(1), replacement = value(2);
  Lanes<u64> old = {};
  warp.for_active([&](int lane) {
    char* at = locate(warp, space, op.in[0], lane, size, true);
    memcpy(old.values + lane, at, size);
    const u64 next =
        op.has(kPOPC) ? old[lane] + 1 : combined(op, size, old[lane], given[lane], replacement[lane]);
    memcpy(at, &next, size);
  });
  if (op.has(kCAST)) {  // it answers whether the swap happened
    warp.set_flag(op.flags_out[0], where([&](int i) { return old[i] == given[i]; }));
    return warp.set(op.out, each([&](int i) { return u32(old[i] == given[i]); }));
  }
  size == 8 ? warp.set(op.out, old) : warp.set(op.out, each([&](int i) { return u32(old[i]); }));
}

}  // namespace

OPCODE(LD) { load(warp, op, kGeneric); }
OPCODE(LDG) { load(warp, op, kGlobal); }
OPCODE(LDS) { load(warp, op, kShared); }
OPCODE(LDL) { load(warp, op, kLocal); }
OPCODE(ST) { store(warp, op, kGeneric); }
OPCODE(STG) { store(warp, op, kGlobal); }
OPCODE(STS) { store(warp, op, kShared); }
OPCODE(STL) { store(warp, op, kLocal); }
OPCODE(ATOM) { atomic(warp, op, kGeneric); }
OPCODE(ATOMG) { atomic(warp, op, kGlobal); }
OPCODE(ATOMS) { atomic(warp, op, kShared); }

OPCODE(LDC) {
  const int size = size_of(op), part = std::min(size, 4), words = (size + 3) / 4;
  Words values[2];
  warp.for_active([&](int lane) {
    const u32 at = warp.offset(op.in[0], lane);
    if (at % size) trap("constant address %#x is misaligned for %d bytes", at, size);
    for (int n = 0; n < words; ++n) {
      values[n].values[lane] =
          extended(warp.constant(op.in[0].bank, at + 4 * n, part), 8 * part, op.to.is_signed);
    }
  });
  for (int n = 0; n < words; ++n) warp.set(op.out, values[n], n);
}

// The asynchronous copy from global to shared memory, which here is over at once.
OPCODE(LDGSTS) {
  const int size = size_of(op);
  const u32 reads = warp.condition(op.conditions[0]);
  warp.for_active([&](int lane) {
    char* to = locate(warp, kShared, op.in[0], lane, size);
    bit(reads, lane) ? memcpy(to, locate(warp, kGlobal, op.in[1], lane, size), size) : memset(to, 0, size);
  });
}
