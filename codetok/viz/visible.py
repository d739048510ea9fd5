"""Escape whitespace, control characters and invalid UTF-8 bytes for display."""

import re
import unicodedata
from functools import lru_cache

from codetok.viz.tokens import get_escaped_byte

_WHITESPACE_SYMBOLS = {" ": "·", "\t": "→", "\n": "↵", "\r": "←"}
# `str.isprintable` accepts these, but they have no glyph: fillers, variation selectors, etc.
_INVISIBLE = re.compile(
    "[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\ufe00-\ufe0f\uffa0\U000e0100-\U000e01ef]"
)


@lru_cache(maxsize=65_536)
def escape_invisible(text: str) -> str:
    """Return `text` as one line, with whitespace, control and invisible characters escaped."""
    escaped = []
    follows_letter = False
    for character in text:
        escaped.append(_escape_character(character, follows_letter))
        follows_letter = escaped[-1] == character
    return "".join(escaped)


def restore_whitespace(text: str) -> str:
    """Replace the whitespace symbols of `escape_invisible` with the original whitespace."""
    return text.translate(
        {ord(symbol): whitespace for whitespace, symbol in _WHITESPACE_SYMBOLS.items()}
    )


def escape_invisible_lines(text: str) -> str:
    return "↵\n".join(map(escape_invisible, text.split("\n")))


def _escape_character(character: str, follows_letter: bool) -> str:
    if character in _WHITESPACE_SYMBOLS:
        return _WHITESPACE_SYMBOLS[character]
    byte = get_escaped_byte(character)
    if byte:
        return f"<0x{byte:02X}>"
    is_lone_accent = not follows_letter and unicodedata.category(character) in ("Mn", "Me")
    is_invisible = is_lone_accent or _INVISIBLE.match(character) or not character.isprintable()
    if not is_invisible and character not in _WHITESPACE_SYMBOLS.values():
        return character
    return character.encode("unicode_escape").decode()
