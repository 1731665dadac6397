"""Amounts of memory, as people type and read them."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence

from halfstep.errors import ConfigError

_SIZE = re.compile(r"(\d{1,18}(?:\.\d*)?|\.\d+)\s*(?:([kmgt])(i?)b?|b)", re.IGNORECASE)
_SMALLEST_BARE_NUMBER = 10_000  # less is surely meant as gigabytes


def parse_size(size: str | float, name: str) -> int:
    """Bytes. "GB" and "g" are powers of 1,000, which errs on the safe side, and "GiB" is a power of 1,024."""
    if isinstance(size, str) and (match := _SIZE.fullmatch(size.strip())):
        number, prefix, binary = match.groups()
        return round(float(number) * (1024 if binary else 1000) ** " kmgt".index((prefix or " ").lower()))
    if size in (0, "0") or (isinstance(size, (int, float)) and _SMALLEST_BARE_NUMBER <= size < math.inf):
        return int(size)
    raise ConfigError(f"{name} must be a number with a unit, such as 24GB, 22.5GiB or 24564MiB, not {size!r}.")


def join_units(arguments: Sequence[str]) -> list[str]:
    """A shell splits `--memory 24 GiB` between the number and its unit."""
    joined: list[str] = []
    for word in arguments:
        if joined and word.isalpha() and _SIZE.fullmatch(joined[-1].rpartition("=")[2] + word):
            joined[-1] += word
        else:
            joined.append(word)
    return joined


def format_size(size: float) -> str:
    unit, name = (1e9, "GB") if size >= 1e9 else (1e6, "MB") if size >= 1e6 else (1e3, "kB")
    return f"{size / unit:,.1f} {name}"
