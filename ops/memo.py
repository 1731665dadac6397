"""Remembers what has been worked out for a rule, for as long as that rule is in use.

A rule's function may be a method of its optimizer, so a cache that held the rule would keep the model alive too.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])

_ATTRIBUTE = "_memo"
_memos: weakref.WeakKeyDictionary[Any, weakref.ref[Memo]] = weakref.WeakKeyDictionary()


class Memo(dict[Any, Any]):
    """Equal rules share one, and only they hold it."""

    def __init__(self) -> None:
        self.identity = object()  # for the keys of other tables

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a copied rule finds its own


def memo_of(rule: Any) -> Memo:
    memo = vars(rule).get(_ATTRIBUTE)
    if memo is None and rule in _memos:
        memo = _memos[rule]()
    if memo is None:
        memo = Memo()
        _memos[rule] = weakref.ref(memo)
    vars(rule)[_ATTRIBUTE] = memo
    return memo


def cached_on_rule(function: Function) -> Function:
    """Caches a function whose first argument is a rule."""

    @functools.wraps(function)
    def cached(rule: Any, *arguments: Any) -> Any:
        memo = memo_of(rule)
        key = function, arguments
        if (result := memo.get(key, memo)) is memo:
            result = memo[key] = function(rule, *arguments)
        return result

    return cast(Function, cached)
