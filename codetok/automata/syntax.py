"""Parse the subset of Oniguruma's regex syntax that compiles to an automaton."""

import re
from dataclasses import dataclass
from typing import NoReturn

from codetok.automata.unicode import Ranges, find_matching_ranges, get_multichar_foldings

MAX_NESTING_DEPTH = 50
MAX_REPEAT_COUNT = 200
MAX_CHARACTER_CLASSES = 100  # Each class needs a slow query to `tokenizers`.
_MAX_STACKED_QUANTIFIERS = 3
_ESCAPE = re.compile(
    r"\\(?:[pP]\{[^}]*\}|x\{[0-9a-fA-F]+\}|x[0-7][0-9a-fA-F]|u[0-9a-fA-F]{4}|[dDsSwWhHtnrfvae])"
)
_QUANTIFIER = re.compile(r"[*+?]|\{(?:(\d+)|(\d+),(\d*)|,(\d+))\}")
_GROUP = re.compile(r"\((?:\?(?:[:=!>]|-?i[:)]|<\w+>)|(?![?*]))")
_QUANTIFIER_BOUNDS = {"*": (0, None), "+": (1, None), "?": (0, 1)}


class UnsupportedPatternError(Exception):
    """A pre-tokenizer cannot compile to an automaton. The message names the construct."""


@dataclass(frozen=True)
class CharacterClass:
    ranges: Ranges
    folded: str = ""  # the case-folded form, if this is one case-insensitive character


@dataclass(frozen=True)
class Lookahead:
    """A zero-width assertion that the next character is in `ranges`, or is not if `is_negated`."""

    ranges: Ranges
    matches_end: bool  # whether the end of the text counts as being in `ranges`
    is_negated: bool = False


@dataclass(frozen=True)
class Concatenation:
    parts: tuple[Node, ...]


@dataclass(frozen=True)
class Alternation:
    parts: tuple[Node, ...]  # in priority order


@dataclass(frozen=True)
class Repeat:
    part: Node
    min_count: int
    max_count: int | None
    is_greedy: bool = True


Node = CharacterClass | Lookahead | Concatenation | Alternation | Repeat


def parse_pattern(pattern: str) -> Node:
    """Parse `pattern`, which must be a regex that `tokenizers` compiles."""
    return _Parser(pattern).parse_alternation(ignore_case=False, depth=0)


def build_literal(text: str) -> Node:
    return Concatenation(tuple(CharacterClass(_to_ranges(character)) for character in text))


def is_nullable(node: Node) -> bool:
    match node:
        case Concatenation(parts):
            return all(map(is_nullable, parts))
        case Alternation(parts):
            return any(map(is_nullable, parts))
        case Repeat(part, min_count):
            return not min_count or is_nullable(part)
    return isinstance(node, Lookahead)


def _to_ranges(character: str) -> Ranges:
    return ((ord(character), ord(character) + 1),)


def _raise_unsupported(construct: str) -> NoReturn:
    raise UnsupportedPatternError(construct)


class _Parser:
    def __init__(self, pattern: str) -> None:
        self._pattern = pattern
        self._offset = 0
        self._classes: set[tuple[str, bool]] = set()

    def _consume_literal(self, text: str) -> bool:
        is_next = self._pattern.startswith(text, self._offset)
        self._offset += len(text) * is_next
        return is_next

    def _consume_pattern(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        match = pattern.match(self._pattern, self._offset)
        self._offset = match.end() if match else self._offset
        return match

    def parse_alternation(self, *, ignore_case: bool, depth: int) -> Node:
        if depth > MAX_NESTING_DEPTH:
            _raise_unsupported(f"groups nested over {MAX_NESTING_DEPTH} deep")
        parts = [self._parse_concatenation(ignore_case, depth)]
        while self._consume_literal("|"):
            parts.append(self._parse_concatenation(ignore_case, depth))
        if not depth and self._offset < len(self._pattern):
            _raise_unsupported("an unmatched `)`")
        return parts[0] if len(parts) == 1 else Alternation(tuple(parts))

    def _parse_concatenation(self, ignore_case: bool, depth: int) -> Node:
        parts: list[Node] = []
        while self._pattern[self._offset : self._offset + 1] not in ("", "|", ")"):
            part = self._parse_quantifiers(self._parse_atom(ignore_case, depth))
            parts += part.parts if isinstance(part, Concatenation) else [part]
        _check_case_folding("".join(map(_get_folded_text, parts)))
        return parts[0] if len(parts) == 1 else Concatenation(tuple(parts))

    def _parse_quantifiers(self, node: Node) -> Node:
        quantifier_count = 0
        while match := self._consume_pattern(_QUANTIFIER):
            quantifier_count += 1
            if quantifier_count > _MAX_STACKED_QUANTIFIERS:
                _raise_unsupported(f"over {_MAX_STACKED_QUANTIFIERS} consecutive quantifiers")
            exact_count, min_count, max_count, upper_bound = match.groups()
            limit = exact_count or max_count or upper_bound
            counts = int(exact_count or min_count or 0), int(limit) if limit else None
            repeat = Repeat(node, *_QUANTIFIER_BOUNDS.get(match[0], counts))
            if max(repeat.min_count, repeat.max_count or 0) > MAX_REPEAT_COUNT:
                _raise_unsupported(
                    f"the quantifier `{match[0]}`, whose count exceeds {MAX_REPEAT_COUNT}"
                )
            if repeat.max_count is not None and repeat.min_count > repeat.max_count:
                _raise_unsupported(f"the quantifier `{match[0]}`, whose bounds are reversed")
            if match[0] != "?" and is_nullable(node):
                _raise_unsupported(
                    f"`{match[0]}` after a subpattern that can match the empty string"
                )
            # After {n}, `?` is a separate quantifier. So is `+` after any braces.
            if not exact_count and self._consume_literal("?"):
                node = Repeat(node, repeat.min_count, repeat.max_count, is_greedy=False)
            elif match[0] in _QUANTIFIER_BOUNDS and self._consume_literal("+"):
                node = _rewrite_possessive(repeat)
            else:
                node = repeat
        return node

    def _parse_atom(self, ignore_case: bool, depth: int) -> Node:
        if self._pattern[self._offset] == "(":
            return self._parse_group(ignore_case, depth + 1)
        if self._consume_literal("$"):
            return Lookahead(_to_ranges("\n"), matches_end=True)
        if self._consume_literal(r"\z"):
            return Lookahead((), matches_end=True)
        start = self._offset
        if self._pattern[start] == "[":
            self._skip_class()
        elif not (self._consume_pattern(_ESCAPE) or self._consume_literal(".")):
            return self._parse_character(ignore_case)
        return self._parse_class(self._pattern[start : self._offset], ignore_case)

    def _parse_character(self, ignore_case: bool) -> Node:
        is_escaped = self._consume_literal("\\")
        character = self._pattern[self._offset]
        self._offset += 1
        if is_escaped and character.isalnum():
            _raise_unsupported(f"`\\{character}`")
        if character == "^" and not is_escaped:
            _raise_unsupported("`^`, which is a look-behind")
        if ignore_case and character.lower() != character.upper():
            return self._parse_class(rf"\x{{{ord(character):x}}}", ignore_case)
        return CharacterClass(_to_ranges(character))

    def _parse_class(self, source: str, ignore_case: bool) -> CharacterClass:
        self._classes.add((source, ignore_case))
        if len(self._classes) > MAX_CHARACTER_CLASSES:
            _raise_unsupported(f"over {MAX_CHARACTER_CLASSES} distinct character classes")
        return _build_character_class(source, ignore_case)

    def _skip_class(self) -> None:
        depth = 0
        while True:
            if self._offset >= len(self._pattern):
                _raise_unsupported("a `[` with no recognised closing `]`")
            if self._consume_literal("["):
                depth += 1
                self._consume_literal("^")
                self._consume_literal("]")  # A leading `]` is a literal.
            elif self._consume_literal("]"):
                depth -= 1
                if not depth:
                    return
            else:
                self._consume_literal("\\")
                self._offset += 1

    def _parse_group(self, ignore_case: bool, depth: int) -> Node:
        match = self._consume_pattern(_GROUP)
        if not match:
            _raise_unsupported(f"the group `{self._pattern[self._offset : self._offset + 4]}`")
        prefix = match[0]
        if prefix.startswith(("(?i", "(?-i")):
            ignore_case = prefix.startswith("(?i")
        inner = self.parse_alternation(ignore_case=ignore_case, depth=depth)
        if not prefix.endswith(")"):  # (?i) applies until the end of the enclosing group.
            self._consume_literal(")")
        if prefix == "(?>":
            return _rewrite_possessive(inner)
        if prefix in ("(?=", "(?!"):
            return Lookahead(*_get_lookahead_ranges(inner), is_negated=prefix == "(?!")
        return inner


def _build_character_class(source: str, ignore_case: bool) -> CharacterClass:
    if not ignore_case:
        return CharacterClass(find_matching_ranges(source))
    ranges = find_matching_ranges(f"(?i:{source})")
    if not source.startswith("[^"):
        for character in get_multichar_foldings():
            if any(start <= ord(character) < stop for start, stop in ranges):
                _raise_unsupported(
                    f"case-insensitive `{source}`, which also matches `{character.casefold()}`"
                )
    is_single_letter = 0 < sum(stop - start for start, stop in ranges) <= 4
    return CharacterClass(ranges, chr(ranges[0][0]).casefold() if is_single_letter else "")


def _get_folded_text(node: Node) -> str:
    if isinstance(node, Repeat):
        return _get_folded_text(node.part) * min(node.min_count, 3) or "\0"
    return node.folded or "\0" if isinstance(node, CharacterClass) else "\0"


def _check_case_folding(folded_text: str) -> None:
    for character in get_multichar_foldings() if len(folded_text.replace("\0", "")) > 1 else ():
        if character.casefold() in folded_text:
            _raise_unsupported(
                f"case-insensitive `{character.casefold()}`, which also matches `{character}`"
            )


def _get_lookahead_ranges(node: Node) -> tuple[Ranges, bool]:
    if isinstance(node, CharacterClass):
        return node.ranges, False
    if isinstance(node, Lookahead) and not node.is_negated:
        return node.ranges, node.matches_end
    if not isinstance(node, Alternation):
        _raise_unsupported("a look-ahead of more than one character")
    options = [_get_lookahead_ranges(part) for part in node.parts]
    return sum((ranges for ranges, _ in options), ()), any(
        matches_end for _, matches_end in options
    )


def _rewrite_possessive(node: Node) -> Node:
    """Rewrite a possessive repeat as one that stops only at `max_count` or at a mismatch."""
    if not (isinstance(node, Repeat) and node.is_greedy and isinstance(node.part, CharacterClass)):
        _raise_unsupported("a possessive or atomic group")
    maximal_run = Concatenation(
        (node, Lookahead(node.part.ranges, matches_end=False, is_negated=True))
    )
    if node.max_count is None:
        return maximal_run
    return Alternation((Repeat(node.part, node.max_count, node.max_count), maximal_run))
