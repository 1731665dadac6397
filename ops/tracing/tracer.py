"""Calls a rule's functions with stand-ins, once for each way through their `if`s, and returns their formulas."""

from __future__ import annotations

import functools
import traceback
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from halfstep.errors import ConfigError
from halfstep.ops.errors import KernelError
from halfstep.ops.rule import Hyper, Rule
from halfstep.ops.tracing import graph
from halfstep.ops.tracing.graph import Level, Node
from halfstep.ops.tracing.surroundings import Surroundings
from halfstep.ops.tracing.values import Undecided, UnsupportedError, Value, decisions, node_of

STEP = graph.variable("double(step)", Level.STEP)
_MOST_NESTED_IFS = 8
_LIBRARIES = (Path(__file__).parent, Path(torch.__file__).parent)


class Update(NamedTuple):
    """The formulas of `delta` or `direction`."""

    result: Node
    moments: tuple[Node, ...]


class Formulas(NamedTuple):
    """An update is traced with a whole second moment and then, if the rule has a `Factoring`, with a factored one."""

    delta: tuple[Update, ...]
    direction: tuple[Update, ...]
    layer_factor: tuple[Node, ...]
    averaging: tuple[Node, ...]


class Trace:
    """Raises `KernelError` if the rule does something that a kernel cannot."""

    def __init__(self, rule: Rule) -> None:
        self._rule = rule
        self.surroundings = Surroundings()
        #: Whether the rule changes a tensor that it is given, or stores one moment's old values as another's.
        self.needs_copies = False
        norms = ("weight_rms", "direction_rms") if rule.direction else ()
        self.formulas = Formulas(
            delta=self._updates(rule.delta, norms),
            direction=self._updates(rule.direction, ()) if rule.direction else (),
            layer_factor=self._explore(rule.layer_factor, self._call_layer_factor) if rule.layer_factor else (),
            averaging=self._explore(rule.factoring.averaging, self._call_averaging) if rule.factoring else (),
        )

    def _updates(self, function: Callable[..., Any], norms: Sequence[str]) -> tuple[Update, ...]:
        updates = []
        for factored in (False, True) if self._rule.factoring else (False,):
            result, *moments = self._explore(function, functools.partial(self._call_update, norms, factored))
            updates.append(Update(result, tuple(moments)))
        return tuple(updates)

    def _hyper(self, factored: bool = False, norms: Sequence[str] = ()) -> Hyper:
        names = ("lr", *self._rule.hyperparameters)
        numbers = {name: Value(graph.variable(f"h.{name}", Level.STEP)) for name in names}
        numbers |= {name: Value(graph.variable(name, Level.TENSOR)) for name in norms}
        return Hyper(**{**numbers, "factored": factored})

    def _call_update(self, norms: Sequence[str], factored: bool, function: Callable[..., Any]) -> list[Any]:
        names = [moment.name for moment in self._rule.moments]
        old = [graph.variable(f"moments[{position}]", Level.ELEMENT) for position in range(len(names))]
        root = names.index(self._rule.factoring.moment) if factored and self._rule.factoring else None
        if root is not None:
            old[root] = graph.root_variable(old[root].text)
        inputs = [graph.variable("weight", Level.ELEMENT), graph.variable("grad", Level.ELEMENT), *old]
        arguments = [Value(node) for node in inputs]
        moments = arguments[2:]

        result = function(self._hyper(factored, norms), Value(STEP), *arguments[:2], moments)

        if len(moments) != len(old):
            raise UnsupportedError(f"it leaves {len(moments)} moments in the list, which had {len(old)}")
        new = [node_of(moment) for moment in moments]
        if root is not None and new[root] is not old[root]:
            raise ConfigError(
                f"The rule changes {names[root]!r} although `h.factored` is true. The step has then advanced that "
                "moment already, and hands the rule its root: use it as it is."
            )
        self.needs_copies |= any(argument.node is not node for argument, node in zip(arguments, inputs, strict=True))
        self.needs_copies |= any(node in old and node is not own for node, own in zip(new, old, strict=True))
        return [result, *moments]

    def _call_layer_factor(self, function: Callable[..., Any]) -> list[Any]:
        norms = [Value(graph.variable(name, Level.TENSOR)) for name in ("weight_norm", "delta_norm")]
        return [function(self._hyper(), *norms)]

    def _call_averaging(self, function: Callable[..., Any]) -> list[Any]:
        rate, floor = function(self._hyper(factored=True), Value(STEP))
        return [rate, floor]

    def _explore(self, function: Callable[..., Any], call: Callable[[Any], list[Any]]) -> tuple[Node, ...]:
        try:
            return _follow(functools.partial(call, self.surroundings.stand_in(function)), {})
        except ConfigError:
            raise
        except Exception as error:
            reason = error if isinstance(error, UnsupportedError) else f"{type(error).__name__}: {error}"
            if isinstance(error, AttributeError) and isinstance(error.obj, Hyper):
                reason = f"`h` has no attribute {error.name!r}; list it among the rule's hyperparameters"
            raise KernelError(f"The rule cannot become a kernel. {_place_of(error, function)}: {reason}.") from None


def _follow(call: Callable[[], list[Any]], decided: Mapping[Node, bool]) -> tuple[Node, ...]:
    """The call's results, given these decisions, and with both sides of each further one."""
    token = decisions.set(decided)
    try:
        return tuple(node_of(result) for result in call())
    except Undecided as fork:
        if len(decided) == _MOST_NESTED_IFS:
            problem = UnsupportedError(f"it makes more than {_MOST_NESTED_IFS} choices in a row; use torch.where")
            raise problem.with_traceback(fork.__traceback__) from None
        (choice,) = fork.args
    finally:
        decisions.reset(token)
    sides = zip(_follow(call, {**decided, choice: True}), _follow(call, {**decided, choice: False}), strict=True)
    return tuple(graph.merged(choice, *pair) for pair in sides)


def _place_of(error: Exception, function: Any) -> str:
    """The last line of the rule that ran, or else where the function begins."""
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if not any(Path(frame.filename).is_relative_to(library) for library in _LIBRARIES):
            return f"In {frame.filename}, line {frame.lineno}" + (f" (`{frame.line}`)" if frame.line else "")
    code = getattr(getattr(function, "func", function), "__code__", None)
    return f"In {code.co_filename}, line {code.co_firstlineno}" if code else f"In {function!r}"
