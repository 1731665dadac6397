"""The error for a setting that cannot work, and its usual wording."""

from __future__ import annotations

import difflib
from collections.abc import Iterable


class ConfigError(ValueError):
    """A setting that cannot work. The message names the cause and the choices."""


class UnknownOptionError(ConfigError, TypeError):
    """A misspelt option. Also a TypeError, which is what Python raises for an unknown keyword."""


def describe_unknown(kind: str, name: object, choices: Iterable[str]) -> str:
    """The message for a name that is not one of `choices`."""
    choices = sorted(choices)
    folded = {choice.casefold(): choice for choice in choices}
    close = difflib.get_close_matches(str(name).casefold(), folded, n=1)
    hint = f" Did you mean {folded[close[0]]!r}?" if close else ""
    return f"Unknown {kind} {name!r}.{hint} Choose from: {', '.join(choices) or '(none)'}."
