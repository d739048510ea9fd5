"""Translate Oniguruma patterns to JavaScript regexes that match exactly what `tokenizers` matches.

Regex engines differ on `\\s`, case folding and the Unicode version of `\\p{L}`. Each character
class is therefore tested on every code point in `tokenizers`' engine and emitted as ranges.
"""

import re
from collections.abc import Iterable
from functools import cache

import numpy as np

from codetok.automata.unicode import (
    CODE_POINT_COUNT,
    Ranges,
    convert_mask_to_ranges,
    find_matching_ranges,
)

_ANCHORS = {
    r"\A": "^",
    r"\z": "$",
    r"\Z": r"(?=\n?$)",
    "^": r"(?:^|(?<=\n)(?!$))",
    "$": r"(?=\n|$)",
}
_GROUP = re.compile(r"\((?:\?(?:(?P<look><?[=!])|(?P<atomic>>)|(?P<flag>-?i)?:|<\w+>))?")
_ESCAPE = re.compile(
    r"\\(?:[pPx]\{[^}]*\}|x[0-7][0-9a-fA-F]|u[0-9a-fA-F]{4}|[AzZbBdDsSwWhHnrtfvae]|[^0-9a-zA-Z])"
)
_QUANTIFIER = re.compile(r"[?*+][?+]?|\{\d+\}|\{(?:\d+,\d*|,\d+)\}\??")
# Atoms with the same meaning in every engine, unless matching is case-insensitive.
_PORTABLE_ATOM = re.compile(
    r"[A-Za-z0-9' ]|\\[rnt]|\[\^?(?:[A-Za-z0-9]-[A-Za-z0-9]|[A-Za-z0-9]|\\[rnt])+\]"
)


class NotReproducibleError(Exception):
    """The page's encoder doesn't support a tokenizer feature, which the message names."""


def to_javascript(pattern: str) -> str:
    """Translate `pattern` to the source of a `RegExp` with the `u` flag."""
    try:
        return _Translator(pattern).parse_alternatives(ignore_case=False)
    except RecursionError as error:
        raise NotReproducibleError("a regex that is nested too deeply") from error


def escape_literal(text: str) -> str:
    return "".join(map(_escape_code_point, map(ord, text)))


def build_character_class(characters: Iterable[str]) -> str:
    members = np.zeros(CODE_POINT_COUNT, bool)
    members[list(map(ord, characters))] = True
    return build_class_from_ranges(convert_mask_to_ranges(members))


@cache
def _probe_character_class(atom: str, ignore_case: bool = False) -> str:
    """Return a class of all the characters that `atom` matches in `tokenizers`."""
    return build_class_from_ranges(find_matching_ranges(f"(?i:{atom})" if ignore_case else atom))


def build_class_from_ranges(ranges: Ranges) -> str:
    parts = (f"{_escape_code_point(start)}-{_escape_code_point(end - 1)}" for start, end in ranges)
    return f"[{''.join(parts)}]"


def _escape_code_point(code_point: int) -> str:
    return f"\\u{{{code_point:x}}}"


class _Translator:
    """A recursive-descent parser for a pattern that Oniguruma has already accepted."""

    def __init__(self, pattern: str) -> None:
        self.pattern = pattern
        self.position = 0
        self.atomic_group_count = 0
        self.lookbehind_depth = 0

    def parse_alternatives(self, ignore_case: bool) -> str:
        parts = []
        while self.position < len(self.pattern) and not self._is_next(")"):
            if self._consume_text("(?i)"):
                # The flag applies until the end of the enclosing group.
                parts.append(f"(?:{self.parse_alternatives(ignore_case=True)})")
            elif self._consume_text("|"):
                parts.append("|")
            else:
                parts.append(self._parse_quantifiers(self._parse_atom(ignore_case)))
        return "".join(parts)

    def _parse_quantifiers(self, atom: str) -> str:
        while match := self._consume_match(_QUANTIFIER):
            quantifier = match[0].replace("{,", "{0,")
            if quantifier in ("?+", "*+", "++"):
                atom = self._emit_atomic_group(f"(?:{atom}){quantifier[0]}")
            else:
                atom = f"(?:{atom}){quantifier}"
        return atom

    def _parse_atom(self, ignore_case: bool) -> str:
        group = self._consume_match(_GROUP)
        if group:
            return self._parse_group(group, ignore_case)
        atom = self._read_atom_source()
        if atom in _ANCHORS:
            return _ANCHORS[atom]
        if atom in (r"\b", r"\B"):
            word = _probe_character_class(r"\w")
            word_boundary = f"(?<={word})(?!{word})|(?<!{word})(?={word})"
            return f"(?:{word_boundary})" if atom == r"\b" else f"(?!{word_boundary})"
        if _PORTABLE_ATOM.fullmatch(atom) and not (ignore_case and re.search("[A-Za-z]", atom)):
            return atom
        if len(atom) == 1 and atom != "." and not ignore_case:
            return escape_literal(atom)
        return _probe_character_class(atom, ignore_case)

    def _parse_group(self, opening: re.Match[str], ignore_case: bool) -> str:
        if self._is_next("?") or self._is_next("*"):
            raise self._build_unsupported_error()
        is_lookbehind = opening["look"] in ("<=", "<!")
        self.lookbehind_depth += is_lookbehind
        inner = self.parse_alternatives(opening["flag"] == "i" if opening["flag"] else ignore_case)
        self.lookbehind_depth -= is_lookbehind
        self._consume_text(")")
        return (
            self._emit_atomic_group(inner)
            if opening["atomic"]
            else f"(?{opening['look'] or ':'}{inner})"
        )

    def _emit_atomic_group(self, inner: str) -> str:
        """Emulate an atomic group with a lookahead. This doesn't work inside a lookbehind."""
        if self.lookbehind_depth:
            raise self._build_unsupported_error()
        self.atomic_group_count += 1
        name = f"atomic{self.atomic_group_count}"
        return rf"(?=(?<{name}>{inner}))\k<{name}>"

    def _read_atom_source(self) -> str:
        """Consume one class, escape, anchor or character, and return its source."""
        start = self.position
        if self._consume_text("["):
            self._consume_text("^")
            self._consume_text("]")  # A leading `]` is a literal.
            while not self._consume_text("]"):
                self._read_atom_source()
        elif not self._consume_match(_ESCAPE):
            if self._is_next("\\") or self.position == len(self.pattern):
                raise self._build_unsupported_error()
            self.position += 1
        return self.pattern[start : self.position]

    def _is_next(self, text: str) -> bool:
        return self.pattern.startswith(text, self.position)

    def _consume_text(self, text: str) -> bool:
        is_match = self._is_next(text)
        self.position += len(text) * is_match
        return is_match

    def _consume_match(self, regex: re.Pattern[str]) -> re.Match[str] | None:
        match = regex.match(self.pattern, self.position)
        if match:
            self.position = match.end()
        return match

    def _build_unsupported_error(self) -> NotReproducibleError:
        excerpt = self.pattern[max(self.position - 1, 0) : self.position + 8]
        return NotReproducibleError(f"regex syntax that browsers don't support, near {excerpt}")
