"""Reads text files into one buffer of UTF-8 with LF line ends."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

from halfstep.errors import ConfigError

_CHUNK_CHARACTERS = 1 << 20
_NAME_IT = "name its encoding, such as task.encoding=cp1252 or task.encoding=utf-16"


def read_text(path: str | os.PathLike[str], encoding: str | None = None) -> bytearray:
    """The text of a file, or of the files under a folder in name order, as UTF-8. Each file ends in a newline.

    `encoding` is that of all the files, and UTF-8 by default.
    """
    text = bytearray()
    try:
        for file in list_files(Path(os.path.expanduser(path))):
            _append_file(text, file, encoding or "utf-8")
    except LookupError:
        raise ConfigError(f"Unknown task.encoding {encoding!r}. Give a Python codec, such as cp1252.") from None
    except OSError as error:
        raise ConfigError(
            f"Cannot read task.data {os.path.abspath(error.filename or path)}: {error.strerror}. "
            "Give a text file or a folder of them."
        ) from None
    return text


def python_reference() -> bytearray:
    """The language reference that ships with Python. It differs a little between Python versions."""
    try:
        from pydoc_data.topics import topics
    except ImportError:
        raise ConfigError("This Python lacks pydoc_data, the default text. Set task.data to a text file.") from None
    # Topics quote each other whole, which would put training text in the held-out part.
    paragraphs = dict.fromkeys(paragraph for name in sorted(topics) for paragraph in topics[name].split("\n\n"))
    return bytearray("\n\n".join(paragraphs), "utf-8")


def list_files(path: Path) -> Iterator[Path]:
    if not path.is_dir():
        yield path
        return
    for child in sorted(path.iterdir(), key=lambda child: child.name):
        if not child.name.startswith(".") and child.name.lower() not in ("desktop.ini", "thumbs.db", "__macosx"):
            yield from list_files(child)


def _append_file(text: bytearray, file: Path, encoding: str) -> None:
    if file.exists() and not file.is_file():
        raise ConfigError(f"task.data {file} is a pipe or a device, which a resumed run cannot read again.")
    start = len(text)
    try:
        with file.open(encoding=encoding) as stream:
            chunk = stream.read(_CHUNK_CHARACTERS).removeprefix("\N{BYTE ORDER MARK}")
            while chunk:
                if "\0" in chunk:
                    raise ConfigError(f"task.data {file} holds NUL bytes as {encoding}. If it is text, {_NAME_IT}.")
                text += chunk.encode()
                chunk = stream.read(_CHUNK_CHARACTERS)
    except UnicodeError as error:
        raise ConfigError(
            f"task.data {file} is not {encoding} text: {_describe_bad_bytes(error)}. Save it as UTF-8, or {_NAME_IT}."
        ) from None
    if len(text) > start and not text.endswith(b"\n"):
        text += b"\n"


def _describe_bad_bytes(error: UnicodeError) -> str:
    if not isinstance(error, UnicodeDecodeError):
        return str(error)
    return f"{error.reason} in {error.object[max(error.start - 20, 0) : error.end + 10]!r}"
