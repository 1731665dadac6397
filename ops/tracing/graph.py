"""A rule's formula as a graph of operations on numbers. A condition is a number too: 1 or 0."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from enum import IntEnum

COMPARISONS = {"lt": "<", "le": "<=", "eq": "==", "ne": "!="}


class Level(IntEnum):
    """What a value differs with, and so how often it must be computed."""

    STEP = 0  # it follows from the hyperparameters and the step count
    TENSOR = 1  # and from a tensor's norms
    ELEMENT = 2


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """Equal formulas are the same object, so each is computed once."""

    op: str
    operands: tuple[Node, ...]
    level: Level
    text: str  # an input's name in C++, or a constant's digits


_node = functools.cache(Node)


def constant(value: float) -> Node:
    return _node("constant", (), Level.STEP, repr(float(value)))


def variable(name: str, level: Level) -> Node:
    return _node("variable", (), level, name)


def root_variable(name: str) -> Node:
    """An input that is known to be a square root."""
    return _node("root", (), Level.ELEMENT, name)


def apply(op: str, *operands: Node) -> Node:
    if op == "div" and operands[1].level < operands[0].level:
        return apply("mul", operands[0], apply("div", constant(1), operands[1]))
    return _node(op, operands, max(operand.level for operand in operands), "")


def condition(node: Node) -> Node:
    """1 where the node is not 0."""
    return node if node.op in COMPARISONS else apply("ne", node, constant(0))


@functools.cache
def merged(choice: Node, if_true: Node, if_false: Node) -> Node:
    """One formula for both sides of an `if`. Where they have the same form, only their coefficients are chosen."""
    if if_true is if_false:
        return if_true
    alike = if_true.op == if_false.op and if_true.level == if_false.level > choice.level
    if alike and if_true.operands:
        pairs = zip(if_true.operands, if_false.operands, strict=True)
        return apply(if_true.op, *(merged(choice, *pair) for pair in pairs))
    return apply("where", choice, if_true, if_false)
