"""The torch operations that a rule may use, under their names and with their keywords, as operations of the graph."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from halfstep.ops.tracing.graph import Node, apply, condition, constant

_ZERO = constant(0)
_ONE = constant(1)
_LARGEST = constant(torch.finfo(torch.float32).max)
_MOST_MULTIPLICATIONS = 16


def _unary(op: str) -> Callable[..., Node]:
    return lambda input: apply(op, input)


def _binary(op: str) -> Callable[..., Node]:
    return lambda input, other: apply(op, input, other)


def _product(*factors: Node | None) -> Node:
    """Those factors that are the same for all elements are multiplied first, and so only once."""
    given = sorted((factor for factor in factors if factor is not None), key=lambda factor: factor.level)
    return functools.reduce(_binary("mul"), given)


def _inverse(input: Node) -> Node:
    return apply("div", _ONE, input)


def _power(input: Node, exponent: Node) -> Node:
    number = float(exponent.text) if exponent.op == "constant" else math.nan
    if not (abs(number) <= _MOST_MULTIPLICATIONS and (number.is_integer() or abs(number) in (0.25, 0.5))):
        return apply("pow", input, exponent)
    if number <= 0:
        return _inverse(_power(input, constant(-number))) if number else _ONE
    if number < 1:
        return apply("sqrt", _power(input, constant(2 * number)))
    return _product(*[input] * int(number))


def _lerp(input: Node, end: Node, weight: Node) -> Node:
    """From the nearer end, as in torch, so that a weight of 1 gives `end` exactly."""
    is_early = apply("lt", apply("abs", weight), constant(0.5))
    share = apply("where", is_early, weight, apply("sub", weight, _ONE))
    return apply("add", apply("where", is_early, input, end), apply("mul", share, apply("sub", end, input)))


def _clamp(input: Node, min: Node | None = None, max: Node | None = None) -> Node:
    raised = input if min is None else apply("maximum", input, min)
    return raised if max is None else apply("minimum", raised, max)


def _where(condition_: Node, input: Node, other: Node) -> Node:
    return apply("where", condition(condition_), input, other)


def _is_finite(input: Node) -> Node:
    return apply("le", apply("abs", input), _LARGEST)


def _nan_to_num(input: Node, nan: Node = _ZERO, posinf: Node | None = None, neginf: Node | None = None) -> Node:
    if nan is posinf is neginf:
        return _where(_is_finite(input), input, nan)
    infinite = _where(apply("lt", input, _ZERO), neginf or apply("neg", _LARGEST), posinf or _LARGEST)
    return _where(_is_finite(input), input, _where(apply("eq", input, input), infinite, nan))


OPERATIONS: dict[str, Callable[..., Any]] = {
    **{op: _unary(op) for op in ("neg", "abs", "sign", "sqrt", "exp", "expm1", "log", "log1p", "tanh")},
    **{op: _binary(op) for op in ("mul", "div", "atan2", "maximum", "minimum", "lt", "le", "eq", "ne")},
    "add": lambda input, other, *, alpha=None: apply("add", input, _product(alpha, other)),
    "sub": lambda input, other, *, alpha=None: apply("sub", input, _product(alpha, other)),
    "addcmul": lambda input, tensor1, tensor2, *, value=None: apply("add", input, _product(value, tensor1, tensor2)),
    "addcdiv": lambda input, tensor1, tensor2, *, value=None: apply(
        "add", input, _product(value, apply("div", tensor1, tensor2))
    ),
    "lerp": _lerp,
    "pow": _power,
    "square": lambda input: apply("mul", input, input),
    "reciprocal": _inverse,
    "rsqrt": lambda input: _inverse(apply("sqrt", input)),
    "log2": lambda input: apply("mul", apply("log", input), constant(1 / math.log(2))),
    "log10": lambda input: apply("mul", apply("log", input), constant(1 / math.log(10))),
    "sigmoid": lambda input: _inverse(apply("add", _ONE, apply("exp", apply("neg", input)))),
    "atan": lambda input: apply("atan2", input, _ONE),
    "clamp": _clamp,
    "clamp_min": lambda input, min: _clamp(input, min=min),
    "clamp_max": lambda input, max: _clamp(input, max=max),
    "relu": lambda input: _clamp(input, min=_ZERO),
    "gt": lambda input, other: apply("lt", other, input),
    "ge": lambda input, other: apply("le", other, input),
    "logical_not": lambda input: apply("eq", input, _ZERO),
    "logical_and": lambda input, other: _where(input, condition(other), _ZERO),
    "logical_or": lambda input, other: _where(input, _ONE, condition(other)),
    "logical_xor": lambda input, other: apply("ne", condition(input), condition(other)),
    "where": lambda condition, input, other: _where(condition, input, other),
    "masked_fill": lambda input, mask, value: _where(mask, value, input),
    "isfinite": _is_finite,
    "isnan": lambda input: apply("ne", input, input),
    "nan_to_num": _nan_to_num,
    "positive": lambda input: input,
    "copy": lambda input, src: src,
    "zeros_like": lambda input: _ZERO,
    "ones_like": lambda input: _ONE,
    "full_like": lambda input, fill_value: fill_value,
}
_SYNONYMS = {
    "absolute": "abs",
    "arctan": "atan",
    "arctan2": "atan2",
    "clip": "clamp",
    "clone": "positive",
    "divide": "div",
    "fill": "copy",
    "greater": "gt",
    "greater_equal": "ge",
    "less": "lt",
    "less_equal": "le",
    "max": "maximum",
    "min": "minimum",
    "multiply": "mul",
    "negative": "neg",
    "not_equal": "ne",
    "sgn": "sign",
    "subtract": "sub",
    "true_divide": "div",
    "zero": "zeros_like",
}
OPERATIONS.update({synonym: OPERATIONS[name] for synonym, name in _SYNONYMS.items()})
