"""Formatting of tokens for messages."""

import re
from collections.abc import Sequence

from codetok.tokenizer.loaded import LoadedTokenizer

_MAX_TOKENS_SHOWN = 5


def format_quoted_list(tokens: Sequence[str]) -> str:
    shown = ", ".join(repr(token[:60]) for token in tokens[:_MAX_TOKENS_SHOWN])
    return shown + (
        f" and {len(tokens) - _MAX_TOKENS_SHOWN:,} more" if len(tokens) > _MAX_TOKENS_SHOWN else ""
    )


def format_quoted_tokens(ids: Sequence[int], tokenizer: LoadedTokenizer) -> str:
    return format_quoted_list([format_token(id_, tokenizer) for id_ in ids])


def format_token(id_: int, tokenizer: LoadedTokenizer) -> str:
    """Return a token's text, with each byte of an incomplete character written like <0xE1>."""
    if id_ >= tokenizer.vocab_size:
        return "(no such id)"
    text = tokenizer.token_bytes[id_].decode(errors="surrogateescape")
    return re.sub("[\udc80-\udcff]", lambda byte: f"<0x{ord(byte[0]) & 0xFF:02X}>", text)
