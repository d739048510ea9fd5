"""Tokens that preserve the `editor` pre-tokenizer's boundaries, as its pattern is not saved."""

import re

from codetok.common.pretokenizers import SUPERBPE
from codetok.config import MAX_INDENT_WIDTHS
from codetok.tokenizer.build import Merge
from codetok.tokenizer.loaded import LoadedTokenizer
from codetok.tokenizer.pretokenization import find_fast_path

_LINE_BREAK_AND_INDENT = re.compile(rb"[\r\n]+[ \t]*")
_LINE_BREAK = re.compile(rb"[\r\n]")


def build_indent_merges() -> list[Merge]:
    """Build the indent merges. Ranked first, they apply before a word can take the last space."""
    return [
        (b"\n" + character * width, character)
        for character, max_width in MAX_INDENT_WIDTHS.items()
        for width in range(max_width)
    ]


def is_editor_tokenizer(tokenizer: LoadedTokenizer) -> bool:
    """Return whether `tokenizer` splits only at numbers and joins line breaks only to indents."""
    tokens = (tokenizer.token_bytes[id_] for id_ in tokenizer.ordinary_tokens.values())
    line_break_tokens = [token for token in tokens if _LINE_BREAK.search(token)]
    return (
        tokenizer.structure.has_simple_normalizer
        and any(token.endswith((b" ", b"\t")) for token in line_break_tokens)
        and all(map(_LINE_BREAK_AND_INDENT.fullmatch, line_break_tokens))
        and find_fast_path(tokenizer.backend.pre_tokenizer) == SUPERBPE.name
    )
