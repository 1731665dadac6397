"""The instructions that the interpreter knows, and the modifiers that it knows for each.

NVIDIA publishes only the names. The meanings are read off what the assembler makes of PTX, whose meaning is published,
and tests/machine_code/test_opcodes.py checks them in that way. A new opcode needs a line here and an OPCODE in core/.
"""

from enum import IntEnum
from typing import NamedTuple


class Patience(IntEnum):
    """How long threads wait at an instruction for the rest of their warp."""

    RUNS_AT_ONCE = 0
    RECONVERGES = 1
    NEEDS_THE_WARP = 2


class Opcode(NamedTuple):
    handler: str  # the OPCODE in core/ that runs it
    modifiers: str = ""
    writes_register: bool = True
    writes_flags: int = 0  # how many predicates it may write
    formats: str = "S32 S32"  # of its result and its inputs, unless its modifiers name others
    patience: Patience = Patience.RUNS_AT_ONCE


# name: (bits, exponent bits, signed)
FORMATS = {
    **{f"{kind}{bits}": (bits, 0, kind == "S") for kind in "US" for bits in (2, 4, 8, 16, 32, 64)},
    **{"F64": (64, 11, True), "F32": (32, 8, True), "F16": (16, 5, True), "E5M2": (8, 5, True), "E4M3": (8, 4, True)},
    **dict.fromkeys(["BF16", "BF16_V2"], (16, 8, True)),
}

SPECIAL_REGISTERS = {
    **dict.fromkeys(["SRZ", "SR_TID.Y", "SR_TID.Z", "SR_CTAID.Y", "SR_CTAID.Z", "SR_CgaCtaId"], 0),
    **{
        f"SR_{name}": number
        for number, name in enumerate(
            ["TID.X", "CTAID.X", "LANEID", "EQMASK", "LTMASK", "LEMASK", "GTMASK", "GEMASK", "SWINHI", "LWINHI"], 1
        )
    },
}

_ROUND = "RN RZ RM RP"
_WHOLE = "TRUNC FLOOR CEIL"
_ORDERED = "LT LE GT GE EQ NE AND OR XOR"
_COMPARE = f"{_ORDERED} LTU LEU GTU GEU EQU NEU NAN NUM"
_INTEGERS = "U8 S8 U16 S16 U32 S32 U64 S64"
_FLOATS = "F16 BF16 F32 F64"
_SIZES = "U8 S8 U16 S16 32 64 128"
_SCOPES = "STRONG CTA SM GPU SYS"
_GLOBAL = f"E {_SIZES} {_SCOPES} CONSTANT EF EL EN EU LU NA LTC64B LTC128B LTC256B"
_ATOMIC = f"E {_SCOPES} ADD MIN MAX INC DEC AND OR XOR EXCH CAS CAST SPIN POPC 32 64 S32 S64 F32 F64 FTZ RN"
_EXTREMES = "U32 U16x2 S16x2 RELU"
_HALF = "BF16_V2 FTZ"
_F32, _F16 = "F32 F32", "F16 F16"


def _effect(handler, modifiers="", **fields):
    return Opcode(handler, modifiers, writes_register=False, **fields)


def _collective(handler, modifiers, **fields):
    return Opcode(handler, modifiers, patience=Patience.NEEDS_THE_WARP, **fields)


OPCODES = {
    # core/integers.cpp
    "MOV": Opcode("MOV"),
    "SEL": Opcode("SEL"),
    "IADD3": Opcode("IADD3", "X", writes_flags=2),
    "VIADD": Opcode("VIADD", "16x2"),
    "LEA": Opcode("LEA", "HI X SX32", writes_flags=1),
    "IMAD": Opcode("IMAD", "MOV SHL IADD U32 WIDE HI X", writes_flags=1),
    "ISETP": _effect("ISETP", f"{_ORDERED} U32 EX", writes_flags=2),
    **dict.fromkeys(["IMNMX", "VIMNMX", "VIMNMX3"], Opcode("IMNMX", _EXTREMES)),
    "VIADDMNMX": Opcode("VIADDMNMX", _EXTREMES),
    "IABS": Opcode("IABS"),
    "VABSDIFF": Opcode("VABSDIFF", "U32"),
    "VABSDIFF4": Opcode("VABSDIFF4", "U8 ACC"),
    "IDP": Opcode("IDP", "4A 2A LO HI U8 S8 U16 S16"),
    "LOP3": Opcode("LOP3", "LUT PAND", writes_flags=1),
    "PLOP3": _effect("PLOP3", "LUT", writes_flags=2),
    "SHF": Opcode("SHF", "L R W HI U32 S32 U64 S64"),
    "PRMT": Opcode("PRMT", "F4E B4E RC8 ECL ECR RC16"),
    "BMSK": Opcode("BMSK", "W"),
    "SGXT": Opcode("SGXT", "W U32"),
    "BREV": Opcode("BREV"),
    "POPC": Opcode("POPC"),
    "FLO": Opcode("FLO", "U32 SH"),
    **dict.fromkeys(["P2R", "UP2UR"], Opcode("P2R", "B1 B2 B3")),
    **dict.fromkeys(["R2P", "UR2UP"], _effect("R2P")),
    # core/floats.cpp
    **{name: Opcode(name, f"{_ROUND} FTZ SAT", formats=_F32) for name in ("FADD", "FFMA")},
    "FMUL": Opcode("FMUL", f"{_ROUND} FTZ SAT D2 D4 D8 M2 M4 M8", formats=_F32),
    "FMNMX": Opcode("FMNMX", "FTZ NAN XORSIGN", formats=_F32),
    "FSEL": Opcode("FSEL", "FTZ", formats=_F32),
    "FSETP": _effect("FSETP", f"{_COMPARE} FTZ", writes_flags=2, formats=_F32),
    "FSET": Opcode("FSET", f"{_COMPARE} FTZ BF", formats=_F32),
    "FCHK": _effect("FCHK", writes_flags=1, formats=_F32),
    "MUFU": Opcode("MUFU", "RCP RSQ SQRT EX2 LG2 SIN COS TANH RCP64H RSQ64H F16 BF16", formats=_F32),
    **{name: Opcode(name, _ROUND, formats="F64 F64") for name in ("DADD", "DMUL", "DFMA")},
    "DSETP": _effect("DSETP", f"{_COMPARE} MIN MAX", writes_flags=2, formats="F64 F64"),
    # core/halves.cpp
    "HADD2": Opcode("HADD2", f"{_HALF} SAT F32", formats=_F16),
    "HMUL2": Opcode("HMUL2", f"{_HALF} SAT", formats=_F16),
    "HFMA2": Opcode("HFMA2", f"{_HALF} SAT RELU MMA", formats=_F16),
    "HMNMX2": Opcode("HMNMX2", f"{_HALF} NAN XORSIGN", formats=_F16),
    "HSET2": Opcode("HSET2", f"{_HALF} {_COMPARE} BF", formats=_F16),
    "HSETP2": _effect("HSETP2", f"{_HALF} {_COMPARE} H_AND", writes_flags=2, formats=_F16),
    # core/conversions.cpp
    "F2F": Opcode("F2F", f"{_FLOATS} {_ROUND} FTZ", formats=_F32),
    "FRND": Opcode("FRND", f"{_FLOATS} {_WHOLE} FTZ", formats=_F32),
    **dict.fromkeys(["I2F", "I2FP"], Opcode("I2F", f"{_FLOATS} {_INTEGERS} {_ROUND}", formats="F32 S32")),
    "F2I": Opcode("F2I", f"{_FLOATS} {_INTEGERS} {_WHOLE} FTZ NTZ", formats="S32 F32"),
    "F2IP": Opcode("F2IP", "U8 S8 F32 TRUNC NTZ RELU", formats="S32 F32"),
    "I2I": Opcode("I2I", "U8 S8 U16 S16 S32 SAT"),
    "I2IP": Opcode("F2IP", "U2 S2 U4 S4 U8 S8 U16 S16 S32 SAT RELU"),
    "F2FP": Opcode(
        "F2FP",
        "F16 BF16 F32 E4M3 E5M2 RZ RELU SATFINITE PACK_AB PACK_AB_MERGE_C UNPACK_B UNPACK_B_MERGE_C",
        formats="F16 F32",
    ),
    # core/memory.cpp
    **{name: Opcode(name, _GLOBAL) for name in ("LD", "LDG")},
    **{name: _effect(name, _GLOBAL) for name in ("ST", "STG")},
    **{name: Opcode(name, f"{_SIZES} LU") for name in ("LDS", "LDL")},
    **{name: _effect(name, _SIZES) for name in ("STS", "STL")},
    "LDC": Opcode("LDC", "U8 S8 U16 S16 64"),
    "LDGSTS": _effect("LDGSTS", f"{_GLOBAL} BYPASS"),
    **{name: Opcode(name, _ATOMIC, writes_flags=1) for name in ("ATOM", "ATOMG", "ATOMS")},
    "RED": _effect("ATOM", _ATOMIC),
    "REDG": _effect("ATOMG", _ATOMIC),
    # core/control.cpp
    "EXIT": _effect("EXIT"),
    "BPT": _effect("BPT", "TRAP"),
    "BRA": _effect("BRA", "U DIV CONV"),
    "CALL": _effect("CALL", "REL NOINC"),
    "RET": _effect("RET", "REL NODEC"),
    **dict.fromkeys(["BRX", "BRXU"], _effect("BRX")),
    "BAR": _collective("BAR", "SYNC DEFER_BLOCKING RED AND OR POPC", writes_register=False),
    "B2R": Opcode("B2R", "RESULT", writes_flags=1),
    **dict.fromkeys(["S2R", "S2UR"], Opcode("S2R")),
    "CS2R": Opcode("CS2R", "32"),
    "SHFL": _collective("SHFL", "IDX UP DOWN BFLY", writes_flags=1),
    **dict.fromkeys(["VOTE", "VOTEU"], _collective("VOTE", "ANY ALL EQ", writes_flags=1)),
    "MATCH": _collective("MATCH", "ANY"),
    "REDUX": _collective("REDUX", "SUM MIN MAX OR XOR S32"),
    "R2UR": Opcode("R2UR", writes_flags=1),
    "WARPSYNC": _collective("WARPSYNC", "ALL EXCLUSIVE", writes_register=False),
    "BSYNC": Opcode("NOP", patience=Patience.RECONVERGES),
    # One warp runs at a time and there are no caches, so these have nothing to do.
    **dict.fromkeys(["NOP", "BSSY", "BREAK", "YIELD", "NANOSLEEP", "ERRBAR", "CGAERRBAR", "LDGDEPBAR"], Opcode("NOP")),
    "BMOV": Opcode("NOP", "32 CLEAR"),
    "DEPBAR": Opcode("NOP", "LE"),
    "MEMBAR": Opcode("NOP", f"SC ALL {_SCOPES}"),
    "CCTL": Opcode("NOP", "E IVALL PF1 PF2"),
}

# The uniform datapath has the same instructions under names that start with U.
_UNIFORM = "MOV SEL IADD3 LEA IMAD ISETP LOP3 PLOP3 SHF PRMT BMSK SGXT BREV POPC FLO LDC F2FP"
OPCODES.update({f"U{name}": OPCODES[name] for name in _UNIFORM.split()})

MODIFIERS = sorted({name for opcode in OPCODES.values() for name in opcode.modifiers.split()})
