"""The stand-ins that a rule is called with. They act like tensors, and record what is done to them."""

from __future__ import annotations

import inspect
import numbers
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any

import torch

from halfstep.ops.tracing import graph
from halfstep.ops.tracing.graph import Level, Node
from halfstep.ops.tracing.operations import OPERATIONS

#: Which way each `if` goes in the call that is being traced.
decisions: ContextVar[Mapping[Node, bool]] = ContextVar("decisions")


class UnsupportedError(Exception):
    """The message completes a sentence that names a line of the rule."""


class Undecided(BaseException):
    """The rule has come to a new `if`. This is no `Exception`, so that the rule's own handlers let it pass."""


class Value:
    dtype = torch.float32
    device = torch.device("cpu")
    __array_ufunc__ = None  # so that NumPy's scalars leave their operators to this class

    def __init__(self, node: Node) -> None:
        self.node = node

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Value:
        return call(function.__name__, *args, **(kwargs or {}))

    def __getattr__(self, name: str) -> Callable[..., Value]:
        if name.startswith("_"):
            raise AttributeError(name)
        _operation(name)
        return lambda *args, **kwargs: call(name, self, *args, **kwargs)

    def __bool__(self) -> bool:
        if self.node.level == Level.ELEMENT:
            raise UnsupportedError("an `if` on a tensor cannot choose for each element; use torch.where")
        choice = graph.condition(self.node)
        if choice not in decisions.get():
            raise Undecided(choice)
        return decisions.get()[choice]

    def __float__(self) -> float:
        raise UnsupportedError(
            "this call needs a Python number, which only the step knows. The supported functions of `math` work in "
            "the rule and in its helpers"
        )

    def __hash__(self) -> int:
        raise UnsupportedError("a set or a dict cannot look up a number that only the step knows; use `==`")

    def __int__(self) -> int:
        raise UnsupportedError("`int()` needs a number that only the step knows")

    def __getitem__(self, index: Any) -> Value:
        raise UnsupportedError("indexing is not an element-wise operation")

    def __setitem__(self, index: Any, value: Any) -> None:
        raise UnsupportedError("assigning to an index is not an element-wise operation; use torch.where")

    def item(self) -> Value:
        if self.node.level == Level.ELEMENT:
            raise UnsupportedError("`item()` or `float()` of a tensor is not an element-wise operation")
        return Value(self.node)

    def new_tensor(self, data: Any) -> Value:
        return Value(node_of(data))

    def where(self, condition: Any, other: Any) -> Value:
        return call("where", condition, self, other)

    def to(self, *args: Any, **kwargs: Any) -> Value:
        for target in (*args, *kwargs.values()):
            if target is torch.bool:
                return self.bool()
            if isinstance(target, torch.dtype) and target not in (torch.float32, torch.float64):
                raise UnsupportedError(f"`to({target})` leaves fp32, in which the kernels compute")
        is_float_tensor = self.node.level == Level.ELEMENT and self.node.op not in graph.COMPARISONS
        return self if is_float_tensor else Value(self.node)  # torch, too, copies only what it converts

    def bool(self) -> Value:
        return Value(graph.condition(self.node))

    float = double = type = type_as = detach = contiguous = to


def node_of(value: Any) -> Node:
    if isinstance(value, Value):
        return value.node
    if isinstance(value, numbers.Real):
        return graph.constant(float(value))
    if isinstance(value, torch.Tensor):
        if value.dim() == 0 and value.is_cpu:  # as in torch.maximum(x, torch.tensor(0.0))
            return graph.constant(float(value))
        raise UnsupportedError("a kernel cannot read a tensor that is not among the rule's arguments")
    raise UnsupportedError(f"{value!r} is neither a number nor a tensor")


def call(name: str, /, *args: Any, out: Value | None = None, **kwargs: Any) -> Value:
    """Records the torch operation of this name. One that ends in an underscore changes its first argument."""
    operation = _operation(name)
    try:
        inspect.signature(operation).bind(*args, **kwargs)
    except TypeError:
        keywords = f" with {', '.join(kwargs)}" if kwargs else " with these arguments"
        raise UnsupportedError(f"`{name}`{keywords} is not among the element-wise operations of a kernel") from None
    operands = [None if arg is None else node_of(arg) for arg in args]
    node = operation(*operands, **{key: node_of(arg) for key, arg in kwargs.items() if arg is not None})
    changed = args[0] if name.endswith("_") else out
    if changed is None:
        return Value(node)
    changed.node = node
    return changed


def _operation(name: str) -> Callable[..., Node]:
    operation = OPERATIONS.get(name.removesuffix("_"))
    if operation is None:
        raise UnsupportedError(f"`{name}` is not among the element-wise operations of a kernel")
    return operation


def _add_operator(operator: str, name: str) -> None:
    def in_place(self: Value, other: Any) -> Value:
        # A hyperparameter is a Python float, which `+=` does not change for its other holders.
        return call(f"{name}_" if self.node.level == Level.ELEMENT else name, self, other)

    setattr(Value, f"__{operator}__", lambda self, *other: call(name, self, *other))
    setattr(Value, f"__r{operator}__", lambda self, other: call(name, other, self))
    setattr(Value, f"__i{operator}__", in_place)


_OPERATORS = {
    **{name: name for name in ("add", "sub", "mul", "pow", "neg", "abs", "lt", "le", "gt", "ge", "eq", "ne")},
    "truediv": "div",
    "floordiv": "floor_divide",
    "mod": "remainder",
    "matmul": "matmul",
    "pos": "positive",
    "and": "logical_and",
    "or": "logical_or",
    "xor": "logical_xor",
    "invert": "logical_not",
}
for _operator, _name in _OPERATORS.items():
    _add_operator(_operator, _name)
