"""What the rest of halfstep asks of the tracer. Each rule is traced once."""

from __future__ import annotations

from halfstep.errors import ConfigError
from halfstep.ops.errors import KernelError
from halfstep.ops.memo import cached_on_rule, memo_of
from halfstep.ops.rule import Rule, TwoStageRule
from halfstep.ops.tracing.cpp import struct_of
from halfstep.ops.tracing.tracer import Trace

_COMPILED = "the trace from which its kernels were made"


def source_of(rule: Rule) -> str:
    """C++ that defines the struct `Rule`. Raises `KernelError` if there is no `source` and tracing fails."""
    if rule.source is not None:
        return rule.source if rule.cpp_type == "Rule" else f"{rule.source}\nusing Rule = {rule.cpp_type};\n"
    trace = memo_of(rule).get(_COMPILED) or Trace(rule)
    source = struct_of(trace.formulas)
    memo_of(rule)[_COMPILED] = trace
    return source


def refuse_changed_formula(rule: Rule, backend: str) -> None:
    """A kernel keeps the numbers that its rule read from a variable or an attribute when it was traced."""
    if backend == "portable":
        return
    if isinstance(rule, TwoStageRule):
        refuse_changed_formula(rule.second, backend)
    trace = memo_of(rule).get(_COMPILED)
    if trace and trace.surroundings.may_have_changed() and Trace(rule).formulas != trace.formulas:
        raise ConfigError(
            f"The rule {getattr(rule.delta, '__qualname__', rule.delta)} reads a variable or an attribute that has "
            "changed since its kernel was compiled. Put that number in the parameter groups and among the rule's "
            "`hyperparameters`, and read it from `h`. Or pass backend='portable'."
        )


@cached_on_rule
def trace_of(rule: Rule) -> Trace | None:
    """None if the rule cannot be traced."""
    try:
        return Trace(rule)
    except KernelError:
        return None
