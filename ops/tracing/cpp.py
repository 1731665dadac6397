"""Writes a rule's formulas as a C++ struct.

What is the same for all elements is computed once, in double precision, and kept in the struct as a coefficient.
"""

from __future__ import annotations

import ctypes
import math
import textwrap
from collections.abc import Sequence

from halfstep.ops.errors import KernelError
from halfstep.ops.tracing.graph import COMPARISONS, Level, Node
from halfstep.ops.tracing.tracer import STEP, Formulas, Update

_MOST_COEFFICIENTS = 30  # csrc/update.h has room for 120 bytes
_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "div": "/"}
_ONE_SIDED = {"maximum": "at_least", "minimum": "at_most"}
_NOT_FINITE = {"inf": "0x7f800000u", "-inf": "0xff800000u", "nan": "0x7fc00000u"}
_UPDATE = "HS_INLINE Real {}(Real weight, Real grad, Real* moments) const"


def struct_of(formulas: Formulas) -> str:
    coefficients = _Coefficients()
    methods = [_block(_UPDATE.format("delta"), _update_lines(formulas.delta, coefficients))]
    if formulas.direction:
        methods.append(_block(_UPDATE.format("direction"), _update_lines(formulas.direction, coefficients)))
        adapt = coefficients.bodies[Level.TENSOR].lines
        methods.append(_block("HS_INLINE void adapt(double weight_rms, double direction_rms)", adapt))
    if formulas.layer_factor:
        body = _Body(Level.TENSOR, coefficients)
        body.lines.append(f"return {body.value(*formulas.layer_factor)};")
        methods.append(_block("HS_INLINE float layer_factor(double weight_norm, double delta_norm) const", body.lines))
    if formulas.averaging:
        rate, floor = (coefficients.name_of(node) for node in formulas.averaging)
        methods.append(_block("HS_INLINE Averaging averaging() const", [f"return {{{rate}, {floor}}};"]))

    names = coefficients.names.values()
    if len(names) > _MOST_COEFFICIENTS:
        raise KernelError(
            f"The rule cannot become a kernel. It combines its tensors with {len(names)} different numbers that "
            f"depend on the hyperparameters or the step, and a kernel has room for {_MOST_COEFFICIENTS}."
        )
    members = [f"float {name} = 0;" for name in names]
    constructor = _block("HS_INLINE Rule(const Hyper& h, i64 step)", coefficients.bodies[Level.STEP].lines)
    parts = [*members, *(f"\n{method}" for method in (constructor, *methods))]
    return f'#include "rules/math.h"\n\n{_block("struct Rule", parts)};\n'


class _Coefficients:
    """The struct's members, and the code of the constructor and of `adapt`, which set them."""

    def __init__(self) -> None:
        self.names: dict[Node, str] = {}
        self.bodies = {level: _Body(level, self) for level in (Level.STEP, Level.TENSOR)}

    def name_of(self, node: Node) -> str:
        if node not in self.names:
            self.names[node] = f"c{len(self.names)}"
            body = self.bodies[node.level]
            body.lines.append(f"{self.names[node]} = {body.value(node)};")
        return self.names[node]


class _Body:
    """The lines of one method, which computes the nodes of one level."""

    def __init__(self, level: Level, coefficients: _Coefficients) -> None:
        self.lines: list[str] = []
        self._level = level
        self._coefficients = coefficients
        self._variables: dict[Node, str] = {}
        self._type, self._convert = ("Real", "splat") if level == Level.ELEMENT else ("double", "double")

    def value(self, node: Node) -> str:
        """A name or a literal for the node, after adding the lines that compute it."""
        if node.op == "constant":
            return self._literal(float(node.text))
        if node.level < self._level and node.op == "neg":  # a negation is free, and a coefficient takes a register
            return f"(-{self.value(*node.operands)})"
        if node.level < self._level:
            return f"{self._convert}({self._coefficients.name_of(node)})"
        if not node.operands and not node.text.startswith("moments"):  # which are overwritten, one after another
            return node.text
        if node not in self._variables:
            expression = self._expression(node)
            self._variables[node] = f"v{len(self._variables)}"
            self.lines.append(f"const {self._type} {self._variables[node]} = {expression};")
        return self._variables[node]

    def _literal(self, number: float) -> str:
        per_element = self._level == Level.ELEMENT
        number = ctypes.c_float(number).value if per_element else number
        if not math.isfinite(number):
            return f"{self._convert}(bit_cast<float>({_NOT_FINITE[repr(number)]}))"
        if per_element:
            return f"splat({number:#.9g}f)"
        return f"({number!r})" if math.copysign(1, number) < 0 else repr(number)

    def _expression(self, node: Node) -> str:
        if not node.operands:
            return node.text
        if node.op in COMPARISONS:
            return f"{self._test(node)} ? {self._literal(1.0)} : {self._literal(0.0)}"
        if node.op == "where":
            choice, if_true, if_false = node.operands
            return f"{self._test(choice)} ? {self.value(if_true)} : {self.value(if_false)}"
        if node.op == "pow" and node.operands[1] is STEP and self._level == Level.STEP:
            return f"power({self.value(node.operands[0])}, step)"
        if node.op in _ONE_SIDED and self._level == Level.ELEMENT:
            limit, limited = sorted(node.operands, key=lambda operand: operand.level)
            if limit.level < Level.ELEMENT:
                return f"math::{_ONE_SIDED[node.op]}({self.value(limited)}, {self.value(limit)})"
        operands = [self.value(operand) for operand in node.operands]
        if node.op == "div" and self._level == Level.ELEMENT and _is_like_a_root(node.operands[1]):
            return f"quotient({', '.join(operands)})"
        if node.op in _OPERATORS:
            return f" {_OPERATORS[node.op]} ".join(operands)
        return f"-{operands[0]}" if node.op == "neg" else f"math::{node.op}({', '.join(operands)})"

    def _test(self, node: Node) -> str:
        if node.op in COMPARISONS and node.level == self._level:
            return f" {COMPARISONS[node.op]} ".join(self.value(operand) for operand in node.operands)
        return f"{self.value(node)} != {self._literal(0.0)}"


def _is_like_a_root(node: Node) -> bool:
    """Whether it is a root, perhaps with an eps. Those are so far from overflow that a GPU divides by them faster."""
    if node.op in ("add", "maximum"):
        other, root = sorted(node.operands, key=lambda operand: operand.level)
        return other.level < Level.ELEMENT and _is_like_a_root(root)
    return node.op in ("sqrt", "root")


def _update_lines(updates: Sequence[Update], coefficients: _Coefficients) -> list[str]:
    """One kernel prepares the coefficients of all of a rule's tensors, so one struct serves those of both kinds."""
    variants = []
    for update in updates:
        body = _Body(Level.ELEMENT, coefficients)
        changed = {
            position: body.value(node)
            for position, node in enumerate(update.moments)
            if node.text != f"moments[{position}]"
        }
        result = body.value(update.result)
        stores = [f"moments[{position}] = {value};" for position, value in changed.items()]
        variants.append([*body.lines, *stores, f"return {result};"])
    if len(variants) == 1:
        return variants[0]
    return [f"{_block('if constexpr (!kFactored)', variants[0])} {_block('else', variants[1])}"]


def _block(head: str, lines: Sequence[str]) -> str:
    return "\n".join([f"{head} {{", *(textwrap.indent(line, "  ") for line in lines), "}"])
