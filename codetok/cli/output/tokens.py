"""Token tables for a terminal.

Tables are padded here because `rich` would take minutes to lay out a large file's tokens.
"""

from collections.abc import Sequence

from rich.cells import cell_len
from rich.text import Text

from codetok.common.text import format_count
from codetok.tokenizer.loaded import LoadedTokenizer
from codetok.viz.tokens import (
    Tokenization,
    classify_tokens,
    decode_with_surrogates,
    has_min_token_count,
)
from codetok.viz.visible import escape_invisible, escape_invisible_lines

MAX_SEARCH_ROWS = 50
_MAX_COLUMN_WIDTH = 40
_TOKEN_STYLES = (
    "#000000 on #afd7ff",
    "#000000 on #ffffd7",
    "#000000 on #87d7af",
    "#000000 on #ffd7ff",
)
_HIGH_CONTRAST_TOKEN_STYLES = ("#ffffff on #000087", "#000000 on #ffd700")


def format_token_table(tokenization: Tokenization) -> str:
    kinds = classify_tokens(tokenization.tokenizer)
    rows = []
    for index, token in enumerate(tokenization.tokens):
        display_text = escape_invisible(decode_with_surrogates(token.content))
        offsets = f"{token.start}:{token.end}"
        rows.append((str(index), str(token.id), display_text, offsets, kinds.get(token.id, "")))
    return _format_table(("Index", "Id", "Token", "Offsets", ""), ">><<<", rows)


def format_splits_table(tokenization: Tokenization) -> str:
    rows = [
        (
            str(index),
            escape_invisible(split.text),
            f"{split.start}:{split.end}",
            str(split.token_count),
        )
        for index, split in enumerate(tokenization.list_splits())
    ]
    return _format_table(("Index", "Split", "Offsets", "Tokens"), "><<>", rows)


def format_summary_table(tokenizations: Sequence[Tokenization]) -> str:
    text = tokenizations[0].text
    size = len(text.encode())
    rows = [
        (
            tokenization.tokenizer.name,
            f"{tokenization.tokenizer.vocab_size:,}",
            f"{len(tokenization.tokens):,}",
            f"{size / len(tokenization.tokens):.2f}" if tokenization.tokens else "-",
            "exact" if tokenization.round_trips else "changes the text",
            "fewest" if has_min_token_count(tokenization, tokenizations) else "",
        )
        for tokenization in tokenizations
    ]
    header = ("Tokenizer", "Vocabulary", "Tokens", "Bytes/token", "Round trip", "")
    summary_line = f"Summary: {format_count(len(text), 'character')}, {format_count(size, 'byte')}"
    return f"{summary_line}\n{_format_table(header, '<>>><<', rows)}"


def format_vocabulary_table(tokenizer: LoadedTokenizer, ids: Sequence[int]) -> str:
    kinds = classify_tokens(tokenizer)
    contents = tokenizer.token_bytes
    rows = [
        (
            str(i),
            escape_invisible(decode_with_surrogates(contents[i])),
            str(len(contents[i])),
            kinds.get(i, ""),
        )
        for i in ids
    ]
    return _format_table(("Id", "Token", "Bytes", ""), "><><", rows)


def render_token_map(tokenization: Tokenization, *, high_contrast: bool = False) -> Text:
    """Render the text with its line breaks, and one background colour per token."""
    styles = _HIGH_CONTRAST_TOKEN_STYLES if high_contrast else _TOKEN_STYLES
    result = Text()
    index = 0
    for token, display_text in tokenization.list_display_cells():
        result.append(
            escape_invisible_lines(display_text), styles[index % len(styles)] if token else "dim"
        )
        index += token is not None
    return result


def _format_table(header: Sequence[str], alignments: str, rows: Sequence[Sequence[str]]) -> str:
    columns = []
    for alignment, title, *cells in zip(alignments, header, *rows, strict=True):
        widths = {cell: cell_len(cell) for cell in {title, *cells}}
        width = min(max(widths.values()), _MAX_COLUMN_WIDTH)
        padded = {
            cell: cell + " " * (width - cell_width) if alignment == "<" else cell.rjust(width)
            for cell, cell_width in widths.items()
        }
        rule = "─" * width if title else ""
        columns.append([padded[title], rule, *map(padded.__getitem__, cells)])
    return "\n".join("  ".join(row).rstrip() for row in zip(*columns, strict=True))
