"""PTX instructions, each with its meaning as NVIDIA's manual of PTX gives it, in plain Python.

A snippet reads the 32-bit registers a, b and c and writes r. A meaning takes the bits of a, b and c. It returns bits,
or None where the result is NaN or is not specified. Those in ACROSS_LANES take a warp's values and the lane's number.
"""

import bisect
import functools
import math
import operator
import struct
from fractions import Fraction

INFINITY = {"f32": 0x7F800000, "f16": 0x7C00, "bf16": 0x7F80}


def signed(x, bits=32):
    return (x & (1 << bits) - 1) - ((x >> bits - 1 & 1) << bits)


def clamp(x, low, high):
    return max(low, min(high, x))


def number(bits, kind="f32"):
    if kind == "f16":
        return struct.unpack("<e", struct.pack("<H", bits & 0xFFFF))[0]
    return struct.unpack("<f", struct.pack("<I", bits if kind == "f32" else (bits & 0xFFFF) << 16))[0]


def rounded(x, kind="f32", mode="rn"):
    """Finds the neighbours of x among all bit patterns. The sign of an exact zero is left open."""
    if x != x or x == 0:
        return None
    top = INFINITY[kind]
    code = bisect.bisect_right(range(top + 1), abs(x), key=lambda bits: number(bits, kind)) - 1
    if code < top and number(code, kind) != abs(x):
        below = Fraction(number(code, kind))
        above = 2 * below - Fraction(number(code - 1, kind)) if code + 1 == top else Fraction(number(code + 1, kind))
        nearer_above = (abs(x), code % 2) > ((below + above) / 2, 0)
        code += {"rn": nearer_above, "rz": False, "rp": x > 0, "rm": x < 0}[mode]
    return code | (x < 0) << (31 if kind == "f32" else 15)


def exactly(function, kind="f32", mode="rn"):
    """The function of three floats, computed without error and then rounded."""

    def meaning(*operands):
        values = [number(bits, kind) for bits in operands]
        if not all(map(math.isfinite, values)) or not values[1]:
            return None
        return rounded(function(*map(Fraction, values)), kind, mode)

    return meaning


def halves(meaning):
    return lambda a, b, c: pair(*(meaning(a >> at & 0xFFFF, b >> at & 0xFFFF, c >> at & 0xFFFF) for at in (16, 0)))


def pair(high, low):
    return None if None in (high, low) else (high & 0xFFFF) << 16 | low & 0xFFFF


def whole(bits, rounding, low, high):
    x = number(bits)
    return 0 if x != x else rounding(clamp(x, low, high))


def larger(a, b, kind, nan_wins):
    numbers = [x for x in (number(a, kind), number(b, kind)) if x == x]
    return rounded(max(numbers), kind) if len(numbers) > nan_wins else None


def picked_bytes(a, b, places):
    source = struct.pack("<II", a, b)
    picked = [255 * (source[place % 8] > 127) if place > 7 else source[place] for place in places]
    return int.from_bytes(bytes(picked), "little")


def packed(high, low, rest, bits, least):
    high, low = (clamp(x, least, least + (1 << bits) - 1) % (1 << bits) for x in (high, low))
    return (rest << bits | high) << bits | low


def field(a, start, length):
    return a >> start & (1 << length) - 1


def wide(snippet):
    """Runs it on w = (a, b) and v = (c, a), and folds the result w into 32 bits."""
    return f"mov.b64 w,{{a,b}}; mov.b64 v,{{c,a}}; {snippet}; mov.b64 {{x,y}},w; mad.lo.u32 r,y,3,x"


def folded(function):
    def meaning(a, b, c):
        result = function(b << 32 | a, a << 32 | c, c)
        return result + 3 * (result >> 32)

    return meaning


def double_bits(x):
    return struct.unpack("<Q", struct.pack("<d", x))[0]


MODES = ("rn", "rz", "rm", "rp")
WHOLE = {"rni": round, "rzi": math.trunc, "rmi": math.floor, "rpi": math.ceil}

INTEGERS = {
    "prmt.b32 r,a,b,c": lambda a, b, c: picked_bytes(a, b, [field(c, 4 * n, 4) for n in range(4)]),
    "prmt.b32.f4e r,a,b,c": lambda a, b, c: picked_bytes(a, b, [c % 4 + n for n in range(4)]),
    "prmt.b32.b4e r,a,b,c": lambda a, b, c: picked_bytes(a, b, [(c % 4 - n) % 8 for n in range(4)]),
    "prmt.b32.rc8 r,a,b,c": lambda a, b, c: picked_bytes(a, b, [c % 4] * 4),
    "prmt.b32.ecl r,a,b,c": lambda a, b, c: picked_bytes(a, b, [max(c % 4, n) for n in range(4)]),
    "prmt.b32.ecr r,a,b,c": lambda a, b, c: picked_bytes(a, b, [min(c % 4, n) for n in range(4)]),
    "prmt.b32.rc16 r,a,b,c": lambda a, b, c: picked_bytes(a, b, [c % 2 * 2, c % 2 * 2 + 1] * 2),
    "lop3.b32 r,a,b,c,0xd8": lambda a, b, c: c & b | ~c & a,
    "shf.l.wrap.b32 r,a,b,c": lambda a, b, c: (b << 32 | a) << c % 32 >> 32,
    "shf.r.clamp.b32 r,a,b,c": lambda a, b, c: (b << 32 | a) >> min(c, 32),
    "shr.s32 r,a,c": lambda a, b, c: signed(a) >> min(c, 32),
    "bfe.u32 r,a,b,c": lambda a, b, c: field(a, b % 256, c % 256),
    "bfe.s32 r,a,5,9": lambda a, b, c: signed(a >> 5, 9),
    "bfi.b32 r,a,b,c,5": lambda a, b, c: b & ~(31 << c % 256) | a % 32 << c % 256,
    "bmsk.clamp.b32 r,a,b": lambda a, b, c: (1 << min(b, 32)) - 1 << min(a, 32),
    "bmsk.wrap.b32 r,a,b": lambda a, b, c: (1 << b % 32) - 1 << a % 32,
    "szext.wrap.s32 r,a,b": lambda a, b, c: b % 32 and signed(a, b % 32),
    "brev.b32 r,a": lambda a, b, c: int(f"{a:032b}"[::-1], 2),
    "popc.b32 r,a": lambda a, b, c: a.bit_count(),
    "clz.b32 r,a": lambda a, b, c: 32 - a.bit_length(),
    "bfind.s32 r,a": lambda a, b, c: max(signed(a), ~signed(a)).bit_length() - 1,
    "bfind.shiftamt.u32 r,a": lambda a, b, c: 32 - a.bit_length() if a else -1,
    "abs.s32 r,a": lambda a, b, c: abs(signed(a)),
    "sad.s32 r,a,b,c": lambda a, b, c: abs(signed(a) - signed(b)) + c,
    "vabsdiff4.u32.u32.u32.add r,a,b,c": lambda a, b, c: (
        c + sum(abs(field(a, at, 8) - field(b, at, 8)) for at in range(0, 32, 8))
    ),
    "dp4a.s32.u32 r,a,b,c": lambda a, b, c: c + sum(signed(a >> at, 8) * field(b, at, 8) for at in range(0, 32, 8)),
    "dp2a.hi.u32.s32 r,a,b,c": lambda a, b, c: c + a % 65536 * signed(b >> 16, 8) + (a >> 16) * signed(b >> 24, 8),
    "div.s32 r,a,b": lambda a, b, c: math.trunc(Fraction(signed(a), signed(b))) if b else None,
    "mul.hi.s32 r,a,b": lambda a, b, c: signed(a) * signed(b) >> 32,
    "mad.hi.u32 r,a,b,c": lambda a, b, c: (a * b >> 32) + c,
    "max.s32 x,a,b; max.s32 r,x,c": lambda *values: max(map(signed, values)),
    "add.u32 x,a,b; min.u32 r,x,c": lambda a, b, c: min((a + b) % 2**32, c),
    wide("sub.s64 w,w,v"): folded(lambda w, v, c: w - v),
    wide("mul.hi.u64 w,w,v"): folded(lambda w, v, c: w * v >> 64),
    wide("or.b64 v,v,1; rem.u64 w,w,v"): folded(lambda w, v, c: w % (v | 1)),
    wide("shl.b64 v,v,5; add.s64 w,w,v"): folded(lambda w, v, c: w + 32 * v),
    wide("shl.b64 v,v,5; sub.s64 w,w,v"): folded(lambda w, v, c: w - 32 * v),
    wide("shl.b64 w,w,c"): folded(lambda w, v, c: w << min(c, 64)),
    wide("shr.s64 w,w,c"): folded(lambda w, v, c: signed(w, 64) >> min(c, 64)),
    wide("min.s64 w,w,v"): folded(lambda w, v, c: min(signed(w, 64), signed(v, 64))),
    "and.b32 x,a,3; T: .branchtargets A,B,C,D; brx.idx x,T; A: add.s32 r,b,1; bra E; B: mul.lo.s32 r,b,c; bra E; "
    "C: popc.b32 r,b; bra E; D: not.b32 r,c; E: mov.b32 r,r": lambda a, b, c: (b + 1, b * c, b.bit_count(), ~c)[a % 4],
    "atom.global.inc.u32 x,[o],b; membar.gl; ld.global.u32 r,[o]": lambda a, b, c: 0 if a >= b else a + 1,
    "red.global.max.s32 [o],b; ld.volatile.global.u32 r,[o]": lambda a, b, c: max(signed(a), signed(b)),
    "atom.global.cas.b32 x,[o],b,c; ld.global.cg.u32 r,[o]": lambda a, b, c: c if a == b else a,
    "ld.global.nc.L1::no_allocate.L2::128B.s8 r,[o+5]": lambda a, b, c: signed(b >> 8, 8),
}

FLOATS = {
    **{f"fma.{mode}.f32 r,a,b,c": exactly(lambda a, b, c: a * b + c, mode=mode) for mode in MODES},
    **{f"div.{mode}.f32 r,a,b": exactly(lambda a, b, c: a / b, mode=mode) for mode in MODES},
    "add.rp.f32 r,a,b": exactly(lambda a, b, c: a + b, mode="rp"),
    "mul.rz.f32 r,a,b": exactly(lambda a, b, c: a * b, mode="rz"),
    "add.sat.f32 r,a,b": exactly(lambda a, b, c: clamp(a + b, 0, 1)),
    "mul.ftz.f32 r,a,0f4B000000": lambda a, b, c: rounded(number(a) * 2**23) if a & INFINITY["f32"] else a >> 31 << 31,
    "sqrt.rn.f32 r,a": lambda a, b, c: rounded(math.sqrt(number(a))) if number(a) > 0 else None,
    "max.f32 r,a,b": lambda a, b, c: larger(a, b, "f32", False),
    "max.NaN.f32 r,a,b": lambda a, b, c: larger(a, b, "f32", True) or (0x7FFFFFFF if math.isnan(number(a)) else None),
    "set.lt.f32.f32 r,a,b": lambda a, b, c: 0x3F800000 * (number(a) < number(b)),
    "set.ltu.u32.f32 r,a,b": lambda a, b, c: -(not number(a) >= number(b)),
    "cvt.f64.f32 d,a; cvt.f64.f32 e,b; div.rn.f64 d,d,e; cvt.rz.f32.f64 r,d": exactly(lambda a, b, c: a / b, mode="rz"),
    "cvt.f64.f32 d,a; cvt.f64.f32 e,b; max.f64 d,d,e; cvt.rn.f32.f64 r,d": lambda a, b, c: larger(a, b, "f32", False),
    wide("cvt.rn.f64.u64 d,w; sqrt.rn.f64 d,d; mov.b64 w,d"): folded(lambda w, v, c: double_bits(math.sqrt(w))),
}

HALVES = {
    **{f"fma.rn.{kind}x2 r,a,b,c": halves(exactly(lambda a, b, c: a * b + c, kind)) for kind in ("f16", "bf16")},
    "mov.b32 x,0x3f804200; fma.rn.bf16x2 r,a,x,c": lambda a, b, c: HALVES["fma.rn.bf16x2 r,a,b,c"](a, 0x3F804200, c),
    "fma.rn.relu.f16x2 r,a,b,c": halves(exactly(lambda a, b, c: max(a * b + c, 0), "f16")),
    "sub.sat.f16x2 r,a,b": halves(exactly(lambda a, b, c: clamp(a - b, 0, 1), "f16")),
    "mul.f16x2 r,a,b": halves(exactly(lambda a, b, c: a * b, "f16")),
    "max.f16x2 r,a,b": halves(lambda a, b, c: larger(a, b, "f16", False)),
    "abs.bf16x2 x,a; max.NaN.bf16x2 r,x,b": halves(lambda a, b, c: larger(a & 0x7FFF, b, "bf16", True)),
    "set.lt.f16x2.f16x2 r,a,b": halves(lambda a, b, c: 0x3C00 * (number(a, "f16") < number(b, "f16"))),
    "setp.gt.f16x2 p|q,a,b; selp.b32 x,1,0,p; selp.b32 y,65536,0,q; or.b32 r,x,y": halves(
        lambda a, b, c: number(a, "f16") > number(b, "f16")
    ),
    "xor.b32 x,a,b; mov.b32 {h,g},x; cvt.f32.f16 r,g": lambda a, b, c: rounded(number((a ^ b) >> 16, "f16")),
}

CONVERSIONS = {
    **{f"cvt.{m}.s32.f32 r,a": lambda a, b, c, f=f: whole(a, f, -(2**31), 2**31 - 1) for m, f in WHOLE.items()},
    **{f"cvt.{m}.f32.s32 r,a": lambda a, b, c, m=m: rounded(signed(a), mode=m) for m in MODES},
    **{f"mov.b64 w,{{a,b}}; cvt.{m}.f32.u64 r,w": lambda a, b, c, m=m: rounded(b << 32 | a, mode=m) for m in MODES},
    **{
        f"cvt.{mode}.{kind}x2.f32 r,a,b": lambda a, b, c, kind=kind, mode=mode: pair(
            rounded(number(a), kind, mode), rounded(number(b), kind, mode)
        )
        for kind in ("f16", "bf16")
        for mode in ("rn", "rz")
    },
    "cvt.rn.satfinite.f16x2.f32 r,a,a": lambda a, b, c: (
        None if math.isnan(number(a)) else pair(*[rounded(clamp(number(a), -65504, 65504), "f16")] * 2)
    ),
    "cvt.rm.f16.f32 h,a; mov.b32 r,{h,0}": lambda a, b, c: rounded(number(a), "f16", "rm"),
    "cvt.rmi.f32.f32 r,a": lambda a, b, c: rounded(math.floor(number(a))) if math.isfinite(number(a)) else None,
    "cvt.rpi.u32.f32 r,a": lambda a, b, c: whole(a, math.ceil, 0, 2**32 - 1),
    "cvt.rni.sat.s8.f32 r,a": lambda a, b, c: whole(a, round, -128, 127),
    "cvt.rzi.u8.f32 r,a": lambda a, b, c: whole(a, math.trunc, 0, 255),
    "cvt.rni.s32.f32 x,a; cvt.rni.s32.f32 y,b; cvt.pack.sat.s8.s32.b32 r,x,y,c": lambda a, b, c: packed(
        whole(a, round, -128, 127), whole(b, round, -128, 127), c, 8, -128
    ),
    "cvt.pack.sat.u8.s32.b32 r,a,b,c": lambda a, b, c: packed(signed(a), signed(b), c, 8, 0),
    "cvt.pack.sat.s4.s32.b32 r,a,b,c": lambda a, b, c: packed(signed(a), signed(b), c, 4, -8),
    "cvt.pack.sat.s16.s32 r,a,b": lambda a, b, c: packed(signed(a), signed(b), 0, 16, -32768),
    "cvt.sat.s8.s32 r,a": lambda a, b, c: clamp(signed(a), -128, 127),
    "shr.b32 x,a,16; cvt.rn.f32.s8 r,x": lambda a, b, c: rounded(signed(a >> 16, 8)),
}

FROM_SM_90 = {
    "max.u16x2 r,a,b": halves(lambda a, b, c: max(a, b)),
    "min.s16x2.relu r,a,b": halves(lambda a, b, c: max(0, min(signed(a, 16), signed(b, 16)))),
    "add.u16x2 r,a,b": halves(lambda a, b, c: a + b),
    "add.s16x2 x,a,b; max.s16x2 r,x,c": halves(lambda a, b, c: max(signed(a + b, 16), signed(c, 16))),
    "add.bf16x2 r,a,b": halves(exactly(lambda a, b, c: a + b, "bf16")),
    "set.lt.u32.bf16x2 r,a,b": halves(lambda a, b, c: -(number(a, "bf16") < number(b, "bf16"))),
    "max.xorsign.abs.f32 r,a,b": lambda a, b, c: (
        (size := larger(a % 2**31, b % 2**31, "f32", True)) and size | (a ^ b) >> 31 << 31
    ),
}

ACROSS_LANES = {
    "shfl.sync.up.b32 r,a,3,0,-1": lambda a, lane: a[lane - 3 if lane >= 3 else lane],
    "shfl.sync.down.b32 r,a,3,0x181f,-1": lambda a, lane: a[lane + 3 if lane % 8 < 5 else lane],
    "shfl.sync.bfly.b32 r,a,5,31,-1": lambda a, lane: a[lane ^ 5],
    "shfl.sync.idx.b32 r,a,a,0x101f,-1": lambda a, lane: a[lane // 16 * 16 + a[lane] % 16],
    "redux.sync.max.u32 r,a,-1": lambda a, lane: max(a),
    "redux.sync.min.s32 r,a,-1": lambda a, lane: min(map(signed, a)),
    "redux.sync.add.s32 r,a,-1": lambda a, lane: sum(a),
    "redux.sync.xor.b32 r,a,-1": lambda a, lane: functools.reduce(operator.xor, a),
    "mov.u32 x,%laneid; and.b32 x,x,16; shl.b32 y,0xffff,x; redux.sync.max.u32 r,a,y": lambda a, lane: max(
        a[lane // 16 * 16 :][:16]
    ),
    "setp.lt.s32 p,a,0; vote.sync.ballot.b32 r,p,-1": lambda a, lane: sum(x >> 31 << n for n, x in enumerate(a)),
    "setp.ne.s32 p,a,0; vote.sync.all.pred q,p,-1; selp.b32 r,1,0,q": lambda a, lane: all(a),
    "match.any.sync.b32 r,a,-1": lambda a, lane: sum((x == a[lane]) << n for n, x in enumerate(a)),
    "setp.lt.s32 p,a,0; bar.red.popc.u32 r,0,p": lambda a, lane: sum(x >> 31 for x in a),
    "mov.u32 r,%lanemask_le": lambda a, lane: 2 ** (lane + 1) - 1,
}

WITHIN_A_LANE = {**INTEGERS, **FLOATS, **HALVES, **CONVERSIONS, **FROM_SM_90}
