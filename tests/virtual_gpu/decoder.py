"""Turns a line of disassembly into the structs of core/instruction.h."""

import functools
import re
from ctypes import Structure, c_bool, c_int64, c_uint8, c_uint16, c_uint64, c_void_p

from virtual_gpu.errors import UnknownInstruction
from virtual_gpu.opcodes import FORMATS, MODIFIERS, OPCODES, SPECIAL_REGISTERS

ABSENT, REGISTER, IMMEDIATE, CONSTANT, PREDICATE, ADDRESS = range(6)
ZERO_REGISTER, FIRST_UNIFORM_REGISTER = 255, 256
TRUE_PREDICATE, FIRST_UNIFORM_PREDICATE = 7, 8

_MODIFIER_BITS = {name: 1 << place for place, name in enumerate(MODIFIERS)}
# Where the low and the high part of a register start. ".24" and ".28" say how much of it a packing keeps.
_PARTS = {
    **dict.fromkeys(["", "H1_H0", "H0", "B0", "24", "28"], (0, 16)),
    **{"H0_H0": (0, 0), "H1_H1": (16, 16), "H1": (16, 16), "B1": (8, 0), "B2": (16, 0), "B3": (24, 0)},
}
_NUMBER = re.compile(r"[-+]?(\d[\d.e+-]*|INF|[QS]NAN|0x[0-9a-f]+)")


class Operand(Structure):
    _fields_ = (
        ("kind", c_uint8),
        *((name, c_bool) for name in ("negated", "inverted", "absolute")),
        *((name, c_uint8) for name in ("low_shift", "high_shift", "bank", "scale")),
        *((name, c_bool) for name in ("wide", "uniform_wide")),
        *((name, c_uint16) for name in ("index", "uniform_index")),
        ("value", c_int64),
    )


class Format(Structure):
    _fields_ = (("bits", c_uint8), ("exponent_bits", c_uint8), ("is_signed", c_bool))


class Instruction(Structure):
    _fields_ = (
        ("run", c_void_p),
        ("modifiers", c_uint64 * 3),
        ("guard", Operand),
        ("out", Operand),
        ("sources", Operand * 4),
        ("conditions", Operand * 3),
        ("flags_out", c_uint8 * 2),
        ("inputs", c_uint8),
        ("patience", c_uint8),
        ("to", Format),
        ("source_format", Format),
    )


def decode(text, immediate, find_handler):
    """`immediate` is the field of the encoding that holds a float, whose text does not always give its bits."""
    guard, name, operands = re.fullmatch(r"(?:@(\S+) +)?(\S+) *(.*)", text).groups()
    name, *modifiers = name.split(".")
    if name not in OPCODES:
        raise UnknownInstruction(f"the opcode {name} is unknown")
    opcode = OPCODES[name]
    if unknown := [modifier for modifier in modifiers if modifier not in opcode.modifiers.split()]:
        raise UnknownInstruction(f"the modifier .{unknown[0]} of {name} is unknown")

    op = Instruction(find_handler(opcode.handler), patience=opcode.patience)
    bits = sum(_MODIFIER_BITS[modifier] for modifier in set(modifiers))
    op.modifiers[:] = [bits >> shift & (2**64 - 1) for shift in (0, 64, 128)]
    op.to, op.source_format = (Format(*FORMATS[name]) for name in _formats(opcode, modifiers))
    if guard:
        op.guard = _operand(guard)
    if opcode.handler != "NOP":
        words = re.sub(r"\.reuse|desc\[\w+\]", "", operands).replace(",", " ").split()
        if op.source_format.exponent_bits:
            words = _with_float_bits(words, immediate)
        _place(op, opcode, [_operand(word, wide_address="E" in modifiers) for word in words])
    return op


def _formats(opcode, modifiers):
    """The formats of the result and of the inputs."""
    to, source = opcode.formats.split()
    named = [modifier for modifier in modifiers if modifier in FORMATS]
    if opcode.handler == "HADD2" and "F32" in named:
        return "F32", "BF16" if "BF16_V2" in named else source
    if len(named) != 1:
        return named or (to, source)
    if _is_float(to) != _is_float(source):
        return (named[0], source) if _is_float(named[0]) == _is_float(to) else (to, named[0])
    return named[0], source if opcode.handler == "F2FP" else named[0]


def _is_float(format_name):
    return FORMATS[format_name][1] > 0


def _with_float_bits(words, immediate):
    """Replaces a float, or a pair of 16-bit floats, by its bits."""
    places = [place for place, word in enumerate(words) if _NUMBER.fullmatch(word)]
    return [*words[: places[0]], hex(immediate), *words[places[-1] + 1 :]] if places else words


def _place(op, opcode, operands):
    """Results come first, with the register and the predicates in either order."""
    op.out.index, flags = ZERO_REGISTER, []
    needs_register = opcode.writes_register
    for operand in list(operands):
        if operand.kind == PREDICATE and len(flags) < opcode.writes_flags:
            flags.append(operand.index)
        elif operand.kind == REGISTER and needs_register:
            op.out, needs_register = operand, False
        else:
            break
        operands.pop(0)
    sources = [operand for operand in operands if operand.kind != PREDICATE]
    conditions = [operand for operand in operands if operand.kind == PREDICATE]
    if opcode.handler == "PLOP3":
        conditions, sources = operands[:3], operands[3:]
    elif (opcode.writes_register and sources and operands[0].kind == PREDICATE) or len(sources) > 4:
        raise UnknownInstruction("this form of it is unknown")
    op.flags_out[:] = [*flags, TRUE_PREDICATE, TRUE_PREDICATE][:2]
    op.sources[: len(sources)], op.inputs = sources, len(sources)
    op.conditions[: len(conditions)] = conditions


@functools.cache
def _operand(word, wide_address=False):
    operand = Operand(high_shift=16, scale=1, index=ZERO_REGISTER, uniform_index=ZERO_REGISTER)
    if word in SPECIAL_REGISTERS or word in ("PR", "UPR") or re.fullmatch(r"-?0x[0-9a-f]+", word):
        named = {**SPECIAL_REGISTERS, "PR": 0, "UPR": FIRST_UNIFORM_PREDICATE}
        operand.kind, operand.value = IMMEDIATE, named[word] if word in named else int(word, 16)
        return operand
    operand.negated, operand.inverted, operand.absolute = word[0] == "-", word[0] in "~!", "|" in word
    bare = word.lstrip("-~!").replace("|", "")
    if match := re.fullmatch(r"(U?)P([0-6T])", bare):
        first = FIRST_UNIFORM_PREDICATE if match[1] else 0
        operand.kind, operand.index = PREDICATE, TRUE_PREDICATE if match[2] == "T" else first + int(match[2])
        return operand
    match = re.fullmatch(r"(?:(U?R(?:\d+|Z))|(?:c\[0x([0-3])\])?\[([^]]+)\])(?:\.(\w+))?", bare)
    part = match and (match[4] or "").removesuffix("SIGN")
    if part not in _PARTS:
        raise UnknownInstruction(f"the operand {word} is unknown")
    operand.low_shift, operand.high_shift = _PARTS[part]
    if match[1]:
        operand.kind, operand.index = REGISTER, _register(match[1])
    else:
        operand.kind, operand.bank = (CONSTANT, int(match[2])) if match[2] else (ADDRESS, 0)
        _fill_address(operand, match[3], wide_address)
    return operand


def _fill_address(operand, terms, wide):
    for term in terms.split("+"):
        name, _, suffix = term.partition(".")
        if re.fullmatch(r"-?0x[0-9a-f]+", term):
            operand.value += int(term, 16)
        elif re.fullmatch(r"UR(\d+|Z)(\.64)?", term):
            operand.uniform_index, operand.uniform_wide = _register(name), wide
        elif re.fullmatch(r"R(\d+|Z)(\.(64|U32|X4|X8|X16))?", term):
            operand.index, operand.wide = _register(name), wide and suffix != "U32"
            operand.scale = int(suffix[1:]) if suffix.startswith("X") else 1
        else:
            raise UnknownInstruction(f"the address [{terms}] is unknown")


def _register(name):
    if name.endswith("Z"):
        return ZERO_REGISTER
    return FIRST_UNIFORM_REGISTER + int(name[2:]) if name[0] == "U" else int(name[1:])
