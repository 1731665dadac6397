"""Refuses settings so deep, large or long that Hydra and YAML would crash on them, or never finish."""

from __future__ import annotations

import itertools
import re

import yaml

from halfstep.errors import ConfigError

_DEEPEST_NESTING = 20
_MOST_VALUES = 20_000
_LONG_NUMBER = re.compile(r"\d[\d_]{100}|0x[\da-fA-F_]{100}")
_DEPTH_CHANGES = dict.fromkeys("([{", 1) | dict.fromkeys(")]}", -1)


def check_argument(argument: str) -> None:
    key = argument.partition("=")[0]
    if problem := _problem_with(argument) or _problem_with_depth(key.count(".")):
        raise ConfigError(f"The value of {key[:60]} {problem}.")


def check_yaml(text: str) -> None:
    """Raises `ValueError` for a text past the limits, and YAML's own error for an invalid one."""
    count = 0
    sizes: dict[str | None, int] = {}  # of each anchor that is complete
    open_nodes: list[tuple[str | None, int]] = []
    for event in yaml.parse(text, yaml.SafeLoader):
        problem = None
        if isinstance(event, yaml.CollectionStartEvent):
            open_nodes.append((event.anchor, count))
            count += 1
            sizes[event.anchor] = _MOST_VALUES  # an alias inside its own anchor never ends
            problem = _problem_with_depth(len(open_nodes))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = open_nodes.pop()
            sizes[anchor] = count - start
        elif isinstance(event, yaml.AliasEvent):
            count += sizes.get(event.anchor, 1)
        elif isinstance(event, yaml.ScalarEvent):
            count += 1
            problem = _problem_with(event.value)
        if count > _MOST_VALUES:
            problem = f"makes it more than {_MOST_VALUES:,} values"
        if problem and event.start_mark:
            raise ValueError(f"line {event.start_mark.line + 1} {problem}")


def _problem_with(text: str) -> str | None:
    if "\0" in text:
        return "has a NUL character"
    if _LONG_NUMBER.search(text):
        return "has a number of over 100 digits"
    return _problem_with_depth(max(itertools.accumulate(_DEPTH_CHANGES.get(char, 0) for char in text), default=0))


def _problem_with_depth(depth: int) -> str | None:
    return f"is nested more than {_DEEPEST_NESTING} deep" if depth > _DEEPEST_NESTING else None
