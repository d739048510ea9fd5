"""Compute the byte span of each token in its source text."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from codetok.kernels.arrays import Int32s, Int64s
from codetok.tokenizer.alphabets import CHARACTERS
from codetok.tokenizer.loaded import LoadedTokenizer


class TokenSpans(NamedTuple):
    """Each token's byte range, relative to the start of the first text."""

    starts: Int64s
    ends: Int64s


def compute_token_spans(
    tokenizer: LoadedTokenizer, texts: Sequence[str], encoded: Sequence[Int32s]
) -> TokenSpans:
    """Return the spans of `encoded`: each text's ids, with special token literals as text."""
    sizes = tokenizer.token_sizes
    starts: list[Int64s] = [np.empty(0, np.int64)]
    ends: list[Int64s] = [np.empty(0, np.int64)]
    base_offset = 0
    for text, ids in zip(texts, encoded, strict=True):
        content = text.encode()
        widths = sizes[ids]
        # Summing sizes is much faster than `tokenizers` offsets, and is exact inside a character.
        if tokenizer.alphabet is CHARACTERS and widths.sum() == len(content) + 1:
            widths[0] -= 1  # The first token includes the prefix space.
        if tokenizer.alphabet and widths.sum() == len(content):
            token_ends = np.cumsum(widths, dtype=np.int64)
            token_starts = token_ends - widths
        else:
            offsets = tokenizer.text_backend.encode(text, add_special_tokens=False).offsets
            token_starts, token_ends = _to_byte_offsets(content, offsets).T
        starts.append(base_offset + token_starts)
        ends.append(base_offset + token_ends)
        base_offset += len(content)
    return TokenSpans(np.concatenate(starts), np.concatenate(ends))


def _to_byte_offsets(content: bytes, character_offsets: Sequence[tuple[int, int]]) -> Int64s:
    data = np.frombuffer(content, np.uint8)
    byte_offsets = np.append(np.flatnonzero((data & 0xC0) != 0x80), len(data))
    return byte_offsets[np.array(character_offsets, np.int64).reshape(-1, 2)]
