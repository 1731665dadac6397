"""Reads text as people save it, into one buffer of UTF-8 with LF line ends."""

from __future__ import annotations

import codecs
import os
from collections.abc import Iterator
from pathlib import Path

from halfstep.errors import ConfigError

_CHUNK_CHARACTERS = 1 << 20
# UTF-32 comes first, because its little-endian mark starts with UTF-16's.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}


def read_text(path: str | os.PathLike[str], encoding: str | None = None) -> bytearray:
    """The text of a file, or of the files under a folder in name order, as UTF-8. Each file ends in a newline.

    UTF-8, UTF-16 and marked UTF-32 are recognised. `encoding` is for the files that are none of these.
    """
    if encoding is not None:
        try:
            "".encode(encoding)
        except LookupError:
            raise ConfigError(f"Unknown task.encoding {encoding!r}. Give a Python codec, such as cp1252.") from None
    text = bytearray()
    try:
        for file in list_files(Path(path).expanduser()):
            _append_file(text, file, encoding)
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


def _append_file(text: bytearray, file: Path, fallback: str | None) -> None:
    if file.exists() and not file.is_file():
        raise ConfigError(f"task.data {file} is a pipe or a device, which a resumed run cannot read again.")
    start = len(text)
    detected = _detect_encoding(file)
    for encoding in [detected] if fallback is None else [detected, fallback]:
        try:
            with file.open(encoding=encoding, newline=None) as stream:
                while chunk := stream.read(_CHUNK_CHARACTERS):
                    if "\0" in chunk:
                        raise ConfigError(f"task.data {file} holds NUL bytes, so it is not a text file.")
                    text += chunk.encode()
        except UnicodeError as error:
            del text[start:]
            problem = _describe_bad_bytes(error)
        else:
            if len(text) > start and not text.endswith(b"\n"):
                text += b"\n"
            return
    raise ConfigError(
        f"task.data {file} is not {encoding} text: {problem}. Save it as UTF-8, or name its encoding, "
        "such as task.encoding=cp1252 for Windows or task.encoding=latin-1."
    )


def _detect_encoding(file: Path) -> str:
    with file.open("rb") as stream:
        head = stream.read(4096)
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if head.startswith(mark):
            return encoding
    # Unmarked UTF-16 shows as the zero halves of its spaces and Latin letters, nearly all on one side.
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > max(len(head) // 32, 8 * min(even, odd)):
        return "utf-16-be" if even > odd else "utf-16-le"
    if even or odd:
        raise ConfigError(f"task.data {file} holds NUL bytes, so it is not a text file. Unpack it or save it as UTF-8.")
    return "utf-8"


def _describe_bad_bytes(error: UnicodeError) -> str:
    if not isinstance(error, UnicodeDecodeError):
        return str(error)
    return f"{error.reason} in {error.object[max(error.start - 20, 0) : error.end + 10]!r}"
