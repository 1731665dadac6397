"""What a rule reads besides its arguments: its globals, its closure, and the functions that it calls."""

from __future__ import annotations

import functools
import math
import numbers
import sys
from collections.abc import Callable
from types import BuiltinFunctionType, CellType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import torch

from halfstep.ops.rule import Rule
from halfstep.ops.tracing.values import Value, call

_IMMUTABLE = (numbers.Number, str, type(None), torch.dtype, BuiltinFunctionType)
_LIBRARIES = {"torch", "numpy", "halfstep", *sys.stdlib_module_names}


def _recording(function: Callable[..., float], name: str) -> Callable[..., Any]:
    def recorded(*args: Any) -> Any:
        return call(name, *args) if any(isinstance(arg, Value) for arg in args) else function(*args)

    return recorded


# Hyperparameters are floats in torch ops, so rules apply `math` to them, which would insist on a float here too.
_NAMES = ("sqrt", "pow", "exp", "expm1", "log", "log1p", "log2", "log10", "tanh", "atan", "atan2")
_MATH_FUNCTIONS = {name: _recording(getattr(math, name), name) for name in _NAMES}
_MATH = SimpleNamespace(**{**vars(math), **_MATH_FUNCTIONS, "fabs": _recording(math.fabs, "abs")})


def _float(number: Any) -> Any:
    return number.item() if isinstance(number, Value) else float(number)


class _Torch:
    """torch, but able to make a tensor of a `Value`."""

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)

    def tensor(self, data: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(data, Value):
            return call("clone", data).to(*args, **kwargs)
        return torch.tensor(data, *args, **kwargs)

    as_tensor = tensor


class Surroundings:
    """Makes copies of a rule's functions whose `math`, `torch` and `float` take a `Value`, and notes what they read."""

    def __init__(self) -> None:
        self._readings: dict[Any, tuple[Callable[[], Any], Any]] = {}
        self._copies: dict[FunctionType, FunctionType] = {}
        self._has_mutable = False

    def may_have_changed(self) -> bool:
        return self._has_mutable or any(read() is not value for read, value in self._readings.values())

    def stand_in(self, value: Any) -> Any:
        if value is torch:
            return _Torch()
        if value is math:
            return _MATH
        if isinstance(value, BuiltinFunctionType) and value.__self__ is math:
            return getattr(_MATH, value.__name__)
        if isinstance(value, FunctionType):
            return self._copy_of(value)
        if isinstance(value, MethodType):
            self._has_mutable = True
            return MethodType(self.stand_in(value.__func__), _Attributes(self, value.__self__))
        if isinstance(value, functools.partial):
            keywords = {name: self.stand_in(keyword) for name, keyword in value.keywords.items()}
            return functools.partial(self.stand_in(value.func), *map(self.stand_in, value.args), **keywords)
        self._has_mutable |= not _is_fixed(value)
        if isinstance(value, (Rule, ModuleType)) and not _is_fixed(value):
            return _Attributes(self, value)
        if type(value) in (list, tuple) and any(isinstance(item, FunctionType) for item in value):
            return type(value)(map(self.stand_in, value))
        return value

    def note(self, place: Any, read: Callable[[], Any]) -> Any:
        """Reads a variable, and returns the stand-in for its value."""
        value = read()
        self._readings[place] = read, value
        return self.stand_in(value)

    def _copy_of(self, function: FunctionType) -> FunctionType:
        if function in self._copies or str(function.__module__).partition(".")[0] == "torch":
            return self._copies.get(function, function)
        cells = tuple(CellType() for _ in function.__closure__ or ())
        copy = FunctionType(function.__code__, _Globals(self, function.__globals__), None, None, cells)
        self._copies[function] = copy  # before its closure is filled, which may hold the function itself
        copy.__defaults__ = tuple(map(self.stand_in, function.__defaults__ or ()))
        copy.__kwdefaults__ = {name: self.stand_in(value) for name, value in (function.__kwdefaults__ or {}).items()}
        for cell, original in zip(cells, function.__closure__ or (), strict=True):
            cell.cell_contents = self.note(id(original), functools.partial(getattr, original, "cell_contents"))
        return copy


def _is_fixed(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(_is_fixed(item) for item in value)
    if isinstance(value, (ModuleType, type)):  # a user's own may hold settings
        module = value.__name__ if isinstance(value, ModuleType) else value.__module__
        return module.partition(".")[0] in _LIBRARIES
    return isinstance(value, _IMMUTABLE)


class _Attributes:
    """Stands in for a method's `self`, another rule or a user's module, so that their functions are copied too."""

    def __init__(self, surroundings: Surroundings, original: Any) -> None:
        self._stand_in = surroundings.stand_in
        self._original = original

    def __getattribute__(self, name: str) -> Any:
        own = object.__getattribute__(self, "__dict__")
        value = getattr(own["_original"], name)  # also its `__class__`, which `super()` asks for
        return own["_stand_in"](value) if isinstance(value, (FunctionType, MethodType)) else value


class _Globals(dict[str, Any]):
    def __init__(self, surroundings: Surroundings, originals: dict[str, Any]) -> None:
        super().__init__(originals)
        self._surroundings = surroundings
        self._originals = originals

    def __getitem__(self, name: str) -> Any:
        if name not in self._originals:
            return {"float": _float}[name]  # a KeyError sends Python on to the builtins
        return self._surroundings.note((id(self._originals), name), functools.partial(self._originals.get, name))
