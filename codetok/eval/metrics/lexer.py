"""Find the byte spans of a text's lexical tokens and indentation.

Python's `tokenize` is many times slower, stops at the first syntax error in a fragment, and splits
f-strings differently between versions. The tests compare this lexer with its output.
"""

import keyword
import re
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Literal, get_args

import numpy as np

from codetok.common.languages import is_file_type
from codetok.kernels.arrays import Int64s

LexerLanguage = Literal["python", "braces"]
Spans = dict[str, Int64s]  # (start, end) rows

LEXICAL = "lexical"
ALL_INDENTATION = "all indented lines"
INDENTATION = (ALL_INDENTATION, "2 spaces", "4 spaces", "tabs", "nested", "CRLF")
CONSTRUCTS = (
    *("snake_case", "CamelCase", "SCREAMING_CASE"),
    *("keywords", "numbers", "comments", "docstrings"),
)

_NAME = rb"(?P<name>[A-Za-z_\x80-\xff][\w\x80-\xff]*+)"
_NUMBER = rb"(?P<numbers>0[xX]\w++|(?:\d[\d_]*+\.?|\.\d)[\d_]*+(?:[eE][-+]?\d)?\w*+)"
_OPERATOR = rb"(?:\*\*|<<|>>|[-+*/%&|^@<>=!:])=|\.\.\.|\*\*|<<|>>|->|[^\s\\]"
# An unterminated string extends to the end of its line or text, so no byte is scanned twice.
_QUOTED = rb""""(?:[^"\\\n]++|\\\r?.)*+"?|'(?:[^'\\\n]++|\\\r?.)*+'?"""
_TRIPLE = rb'''"""(?:[^"\\]++|\\.|"(?!""))*+(?:""")?'''
_PREFIX = rb"(?:[rR][bBfF]?|[bBfF][rR]?|[uU])?"
_RULES = {
    "python": (
        rb"(?P<comments>#[^\r\n]*+)",
        rb"(?P<triple>%s(?:%s|%s))" % (_PREFIX, _TRIPLE, _TRIPLE.replace(b'"', b"'")),
        rb"%s(?:%s)" % (_PREFIX, _QUOTED),
        _NAME,
        _NUMBER,
        rb"//=?|" + _OPERATOR,
    ),
    "braces": (
        rb"(?P<docstrings>/\*\*(?!/).*?(?:\*/|\Z)|///[^\r\n]*+)",
        rb"(?P<comments>/\*.*?(?:\*/|\Z)|//[^\r\n]*+)",
        rb"'[A-Za-z_]++(?=[,> ][^'\n]{0,200}+\n)",  # A Rust lifetime.
        rb"`[^`]*+`?|" + _QUOTED,
        _NAME,
        _NUMBER,
        rb"[=!]==|=>|&&|\|\||\+\+|--|::|" + _OPERATOR,
    ),
}
_LEXERS = {name: re.compile(b"|".join(rules), re.DOTALL) for name, rules in _RULES.items()}
# Most tokens are a bracket or a plain identifier. Matching those first, and skipping all rules at
# whitespace, finds the same tokens in under half the time.
_FAST_PATH_PATTERN = rb"""[(),\[\]]|[A-Za-z_]\w*+(?!['"\x80-\xff])"""
_SPLIT_PATTERNS = {
    name: re.compile(
        rb"(?=\S)(%s|%s)" % (_FAST_PATH_PATTERN, re.sub(rb"\(\?P<\w+>", b"(?:", lexer.pattern)),
        re.DOTALL,
    )
    for name, lexer in _LEXERS.items()
}
_INDENT = re.compile(rb"((?<![\r\n])\r?\n[\r\n]*+[ \t]++)(?![\r\n]|\Z)")
_KINDS = (None, "triple", *INDENTATION, *CONSTRUCTS)
_CONTINUATION_BYTES = b"([{,=+%"  # After one of these, a string is part of an expression.
_KEYWORDS = frozenset(word.encode() for word in keyword.kwlist)

_PYTHON_LINE = re.compile(
    r"^[ \t]*+(?:(?:async )?def \w++ ?\(|class \w++[(:]|import [\w.]++(?:,| as |\s*$)"
    r"|from [\w.]++ import |(?:if|elif|else|for|while|try|except|with)\b.{0,200}:\s*$"
    r"|[\w.]++ ?[-+]?= ?.{0,200}[^;{\s]\s*$|[\w.]++\(.{0,200}\)\s*$|#|\"\"\")",
    re.MULTILINE,
)
_BRACES_LINE = re.compile(
    r"(?:[);\]\w\"'];|[)\w>] ?\{)[ \t\r]*+$|^[ \t]*+(?:\}[ \t\r]*+$|//|/\*|\* )", re.MULTILINE
)
_PYTHON_PREFILTER = re.compile(
    r"^[ \t]*+(?:def |class |import |from |[\w.]++(?: ?=|\())", re.MULTILINE
)
_BRACES_PREFILTER = re.compile(r"[{}][ \t\r;]*+$|\);", re.MULTILINE)
_BRACE_LANGUAGES = (
    *("C", "C#", "C++", "CUDA", "Dart", "Go", "Java", "JavaScript", "Kotlin", "PHP", "Protobuf"),
    *("Rust", "Scala", "Solidity", "Swift", "TypeScript", "Zig"),
)
_DETECTION_CHARACTERS = 20_000
_MIN_CODE_LINE_FRACTION = 0.08
_MIN_MARKDOWN_CODE_LINE_FRACTION = 0.4


def select_lexer(text: str, recorded_language: str) -> LexerLanguage | None:
    """Select a lexer by `recorded_language`, or by detection if that is not a known file type.

    The recorded language takes precedence because Ruby, shell and TOML can resemble Python.
    """
    if recorded_language == "Python":
        return "python"
    if recorded_language in _BRACE_LANGUAGES:
        return "braces"
    return None if is_file_type(recorded_language) else detect_lexer_language(text)


def detect_lexer_language(text: str) -> LexerLanguage | None:
    """Classify `text` as "python", "braces" (C-like syntax) or None by matching line patterns."""
    head = text[:_DETECTION_CHARACTERS]
    python_line_count = len(_PYTHON_LINE.findall(head)) if _PYTHON_PREFILTER.search(head) else 0
    braces_line_count = len(_BRACES_LINE.findall(head)) if _BRACES_PREFILTER.search(head) else 0
    min_fraction = _MIN_MARKDOWN_CODE_LINE_FRACTION if "\n```" in head else _MIN_CODE_LINE_FRACTION
    if max(python_line_count, braces_line_count) < min_fraction * (head.count("\n") + 1):
        return None
    return "python" if python_line_count >= braces_line_count else "braces"


def lex(source: bytes, language: LexerLanguage) -> Spans:
    """Return the spans of all lexical tokens, and of each construct and indent style present."""
    tokens, kinds = _find_spans(source, _SPLIT_PATTERNS[language], _TOKEN_CLASSIFIERS[language])
    for index in np.flatnonzero(kinds == _KINDS.index("triple")).tolist():
        if _is_statement(source, tokens, index):
            kinds[index] = _KINDS.index("docstrings")
    indents, styles = _find_spans(source, _INDENT, _classify_indent)
    spans = {name: tokens[kinds == _KINDS.index(name)] for name in CONSTRUCTS}
    spans |= {name: indents[styles == _KINDS.index(name)] for name in INDENTATION}
    spans[ALL_INDENTATION] = indents
    return {LEXICAL: tokens} | {name: rows for name, rows in spans.items() if len(rows)}


def _find_spans(
    source: bytes, pattern: re.Pattern[bytes], classify: Callable[[bytes], int]
) -> tuple[Int64s, Int64s]:
    """Return each match's span and kind. Python code runs only on a cache miss in `classify`."""
    parts = pattern.split(source)  # alternating unmatched text and matches
    offsets = np.cumsum(np.fromiter(map(len, parts), np.int64, len(parts)))
    return offsets[:-1].reshape(-1, 2), np.fromiter(map(classify, parts[1::2]), np.int64)


def _classify_token(language: LexerLanguage, token: bytes) -> int:
    match = _LEXERS[language].match(token)
    kind = match.lastgroup if match else None
    return _KINDS.index(_classify_identifier(token, language) if kind == "name" else kind)


_TOKEN_CLASSIFIERS = {
    name: lru_cache(1 << 16)(partial(_classify_token, name)) for name in get_args(LexerLanguage)
}


def _classify_identifier(name: bytes, language: LexerLanguage) -> str | None:
    if name in _KEYWORDS:
        return "keywords" if language == "python" else None
    stripped = name.strip(b"_")
    if stripped.isupper():
        return "SCREAMING_CASE" if len(stripped) > 1 else None
    if stripped.islower():
        return "snake_case" if b"_" in stripped else None
    return "CamelCase" if b"_" not in stripped and re.search(rb".[A-Z]", stripped) else None


def _is_statement(source: bytes, tokens: Int64s, index: int) -> bool:
    """Return whether the token at `index` starts a line and does not continue an expression."""
    if index == 0:
        return True
    previous_start, previous_end, start, _ = tokens[index - 1 : index + 1].ravel().tolist()
    is_continuation = (
        previous_end - previous_start == 1 and source[previous_start] in _CONTINUATION_BYTES
    )
    return b"\n" in source[previous_end:start] and not is_continuation


@lru_cache(1 << 10)
def _classify_indent(match: bytes) -> int:
    if match.startswith(b"\r"):
        return _KINDS.index("CRLF")
    indent = match.lstrip(b"\r\n")
    if b"\t" in indent:
        return _KINDS.index("tabs")
    style = "nested" if len(indent) >= 8 else {2: "2 spaces", 4: "4 spaces"}.get(len(indent))
    return _KINDS.index(style)
