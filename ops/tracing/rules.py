"""What the rest of halfstep asks of the tracer. Each rule is traced once."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from halfstep.errors import ConfigError
from halfstep.ops.errors import KernelError
from halfstep.ops.rule import Hyper, Rule, TwoStageRule
from halfstep.ops.tracing.cpp import struct_of
from halfstep.ops.tracing.tracer import Trace

# The trace from which each rule's kernels were made.
_compiled: dict[Rule, Trace] = {}


def source_of(rule: Rule) -> str:
    """C++ that defines the struct `Rule`. Raises `KernelError` if there is no `source` and tracing fails."""
    if rule.source is not None:
        return rule.source if rule.cpp_type == "Rule" else f"{rule.source}\nusing Rule = {rule.cpp_type};\n"
    trace = _compiled.get(rule) or Trace(rule)
    source = struct_of(trace.formulas)
    _compiled[rule] = trace
    return source


def refuse_changed_formula(rule: Rule, backend: str) -> None:
    """A kernel keeps the numbers that its rule read from a variable or an attribute when it was traced."""
    if backend == "portable":
        return
    if isinstance(rule, TwoStageRule):
        refuse_changed_formula(rule.second, backend)
    trace = _compiled.get(rule)
    if trace and trace.surroundings.may_have_changed() and Trace(rule).formulas != trace.formulas:
        raise ConfigError(
            f"The rule {getattr(rule.delta, '__qualname__', rule.delta)} reads a variable or an attribute that has "
            "changed since its kernel was compiled. Put that number in the parameter groups and among the rule's "
            "`hyperparameters`, and read it from `h`. Or pass backend='portable'."
        )


def protecting_inputs(rule: Rule, formula: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The rule's `delta` or `direction`, for views of the gradient and the state, which it must not change."""
    return functools.partial(_on_copies, formula) if _needs_copies(rule) else formula


@functools.lru_cache(maxsize=256)
def _needs_copies(rule: Rule) -> bool:
    try:
        return Trace(rule).needs_copies
    except KernelError:
        return True


def _on_copies(formula: Any, h: Hyper, step: Tensor, weight: Tensor, grad: Tensor, moments: list[Tensor]) -> Tensor:
    moments[:] = [moment.clone() for moment in moments]
    return formula(h, step, weight, grad.clone(), moments)
