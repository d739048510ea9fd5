"""Superword training: the segments to learn from, and filters for candidate tokens."""

import re
from collections import Counter
from collections.abc import Iterable
from itertools import chain

from tokenizers import Regex, pre_tokenizers

from codetok.common.pretokenizers import SUPERBPE
from codetok.counts.rules import WordRules
from codetok.counts.words import WordCounts
from codetok.errors import InputError
from codetok.tokenizer.loaded import LoadedTokenizer
from codetok.tokenizer.pretokenization import find_fast_path

# The matches of [^\p{N}\n]+\n*|\n+|\p{N}, excluding digits, which never merge.
_SEGMENT = re.compile(rb"[^0-9\n]+\n*|\n+")
_TEXT_AFTER_NEWLINE = re.compile(rb"\n[^\n]")
_TWO_DIGITS = re.compile(rb"[0-9]{2}")
_OPERAND = re.compile(rb"[A-Za-z_\x80-\xff]")
_OPERATOR = re.compile(rb"[!-/:-@\[-^`{-~]")  # ASCII punctuation except the underscore


def count_segments(sample: Iterable[bytes], rules: WordRules) -> WordCounts:
    """Count the segments of `sample` that a superword may cover, once per document.

    Counting every occurrence spends superwords on lines that occur only in one generated file: it
    produced 0.7% more tokens on held-out packages.
    """
    counts = Counter[bytes]()
    for document in sample:
        segment_lists = (_SEGMENT.findall(text) for text in rules.split_and_normalize(document))
        counts.update(set(chain.from_iterable(segment_lists)))
    # Only `tokenizers` defines which non-ASCII characters the saved pre-tokenizer treats as
    # numeric.
    split_removing_numbers = pre_tokenizers.Split(Regex(r"\p{N}"), "removed").pre_tokenize_str
    non_ascii_counts = {
        segment: counts.pop(segment) for segment in list(counts) if not segment.isascii()
    }
    for segment, count in non_ascii_counts.items():
        for part, _ in split_removing_numbers(segment.decode()):
            counts[part.encode()] += count
    if not counts:
        raise InputError(
            "The text sample for learning superwords is empty. Count tables contain no text, and "
            "documents larger than training.superword_sample_bytes are skipped. Add a text "
            "source or increase that limit."
        )
    return WordCounts.from_mapping(counts)


def is_multiline(token: bytes) -> bool:
    return _TEXT_AFTER_NEWLINE.search(token) is not None


def has_operator_and_operand(token: bytes) -> bool:
    return bool(_OPERATOR.search(token) and _OPERAND.search(token))


def has_superwords(tokenizer: LoadedTokenizer) -> bool:
    """Return whether `tokenizer` splits only at numbers and no token spans lines or digits."""
    tokens = (tokenizer.token_bytes[id_] for id_ in tokenizer.ordinary_tokens.values())
    return (
        tokenizer.structure.has_simple_normalizer
        and not any(is_multiline(token) or _TWO_DIGITS.search(token) for token in tokens)
        and find_fast_path(tokenizer.backend.pre_tokenizer) == SUPERBPE.name
    )
