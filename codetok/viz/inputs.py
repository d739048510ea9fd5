"""Read and validate the input text. Every byte is preserved, including a BOM and CRLF."""

import re
from pathlib import Path
from typing import BinaryIO

from codetok.common.text import format_bytes
from codetok.errors import InputError

MAX_TEXT_BYTES = 5_000_000

_ESCAPES = {r"\n": "\n", r"\t": "\t", r"\r": "\r", "\\\\": "\\"}
_ESCAPE = re.compile(r"\\[ntr\\]")


def read_file(path: Path) -> str:
    try:
        with path.expanduser().open("rb") as file:
            return read_stream(file, str(path))
    except OSError as error:
        raise InputError(
            f"Can't read {path}: {error.strerror}. Pass the path of a text file."
        ) from error


def read_stream(stream: BinaryIO, name: str) -> str:
    content = stream.read(MAX_TEXT_BYTES + 1)
    if not content:
        raise InputError(f"There is nothing to tokenize: {name} is empty. Pass non-empty text.")
    _check_size(len(content), name)
    try:
        text = content.decode()
    except UnicodeDecodeError as error:
        raise _build_not_text_error(name, error.start) from error
    if "\0" in text:
        raise _build_not_text_error(name, content.index(0))
    return text


def check_text(text: str) -> None:
    try:
        _check_size(len(text.encode()), "The text")
    except UnicodeEncodeError as error:
        raise InputError(
            f"The text isn't valid Unicode at character {error.start}. Encode it as UTF-8."
        ) from error


def decode_escapes(text: str) -> str:
    return _ESCAPE.sub(lambda match: _ESCAPES[match[0]], text)


def has_literal_escapes(text: str) -> bool:
    return "\n" not in text and (r"\n" in text or r"\t" in text)


def _check_size(size: int, name: str) -> None:
    if size > MAX_TEXT_BYTES:
        raise InputError(
            f"{name} exceeds the visualiser's size limit of {format_bytes(MAX_TEXT_BYTES)}. "
            "Pass an excerpt, or evaluate the complete text with `codetok eval --data`."
        )


def _build_not_text_error(name: str, offset: int) -> InputError:
    return InputError(
        f"{name} is binary, or text in an encoding other than UTF-8 (byte offset {offset}). "
        "Pass a UTF-8 text file."
    )
