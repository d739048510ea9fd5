"""Extend a character-level BPE vocabulary with new merges and characters."""

import re
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from codetok.common.pretokenizers import Pretokenizer
from codetok.common.progress import ProgressCallback
from codetok.config import Training
from codetok.counts.words import WordCounts
from codetok.encoding.bpe import Bpe
from codetok.tokenizer.alphabets import CHARACTERS
from codetok.tokenizer.audit import decode_ordinary_tokens, get_mergeable_tokens
from codetok.tokenizer.build import Merge
from codetok.tokenizer.loaded import LoadedTokenizer
from codetok.train.learn import RejectPredicate
from codetok.train.merges import MergeLearner, MergePredicate

_DIGIT = re.compile(r"\d")
_INTERIOR_SPACE = re.compile(rb"[^ ] |  [^ ]")
# A character-level tokenizer has no pre-tokenizer. Words are split where its tokens always end:
# before a run of spaces, after a line, and around a digit if it has single-digit tokens.
_WORD_PRETOKENIZER = Pretokenizer("spaces", r" *[^ \n]+\n*| *\n+| +")
_WORD_AND_DIGIT_PRETOKENIZER = Pretokenizer("spaces and digits", r" *[^ \n0-9]+\n*| *\n+| +|[0-9]")


def has_single_digit_tokens(tokenizer: LoadedTokenizer) -> bool:
    texts = decode_ordinary_tokens(tokenizer).values()
    return not any(len(text) > 1 and text.isascii() and _DIGIT.search(text) for text in texts)


def select_word_pretokenizer(tokenizer: LoadedTokenizer) -> Pretokenizer:
    return (
        _WORD_AND_DIGIT_PRETOKENIZER if has_single_digit_tokens(tokenizer) else _WORD_PRETOKENIZER
    )


def build_convention_filter(tokenizer: LoadedTokenizer) -> RejectPredicate:
    """Return a predicate that rejects tokens that the tokenizer's own trainer would not create."""
    has_single_digits = has_single_digit_tokens(tokenizer)
    # SentencePiece merges any two halves of a token. A new half could therefore make an unreachable
    # token reachable in SentencePiece but not in `tokenizers`.
    bpe = Bpe.from_tokenizer(tokenizer)
    unreachable_tokens = [
        bpe.tokens[id_] for id_ in bpe.find_unreachable(get_mergeable_tokens(tokenizer).values())
    ]
    halves = {
        half
        for token in unreachable_tokens
        for index in range(len(token))
        for half in (token[:index], token[index:])
    }

    def violates_convention(token: bytes) -> bool:
        has_digit = has_single_digits and _DIGIT.search(token.decode(errors="ignore"))
        return bool(has_digit or _INTERIOR_SPACE.search(token) or token in halves)

    return violates_convention


def extend_character_bpe(
    tokenizer: LoadedTokenizer,
    words: WordCounts,
    max_tokens: int,
    training: Training,
    is_allowed: MergePredicate,
    progress: ProgressCallback,
) -> tuple[list[str], list[Merge]]:
    """Return up to `max_tokens` new characters and merges in total.

    A character is added if it saves at least as many tokens as the next merge, or is part of one.
    """
    character_counts = _count_fallback_characters(tokenizer, words, training.min_frequency)
    bpe = _add_characters(Bpe.from_tokenizer(tokenizer), list(character_counts))
    token_strings = {*tokenizer.vocab, *character_counts}
    byte_tokens = (CHARACTERS.get_byte_token(byte, token_strings) for byte in range(256))
    fallback_tokens = {
        CHARACTERS.to_token_bytes(token) for token in byte_tokens if CHARACTERS.is_fallback(token)
    }
    encoded = bpe.encode(words, training.workers)
    min_frequency = training.min_frequency
    learner = MergeLearner(
        bpe.tokens, encoded.ids, encoded.offsets, words.counts, max_tokens, min_frequency
    )
    savings = {
        character: frequency * (len(character.encode()) - 1)
        for character, frequency in character_counts.items()
    }
    pending_characters = sorted(
        filter(savings.get, savings), key=lambda character: savings[character]
    )
    characters: dict[str, None] = {}
    merges: list[Merge] = []

    def can_merge(left: bytes, right: bytes) -> bool:
        return (
            left not in fallback_tokens and right not in fallback_tokens and is_allowed(left, right)
        )

    def iter_by_savings() -> Iterator[str | Merge]:
        for merge in learner.iter_merges(can_merge, progress):
            while pending_characters and savings[pending_characters[-1]] >= learner.last_pair_count:
                yield pending_characters.pop()
            yield from (part.decode() for part in merge if part.decode() in character_counts)
            yield merge
        yield from reversed(pending_characters)

    for token in iter_by_savings():
        if isinstance(token, str):
            characters[token] = None
        else:
            merges.append(token)
        if len(characters) + len(merges) == max_tokens:
            break
    return list(characters), merges


def _count_fallback_characters(
    tokenizer: LoadedTokenizer, words: WordCounts, min_frequency: int
) -> dict[str, int]:
    data = words.data[: words.offsets[-1]]
    code_points = np.frombuffer(data.tobytes().decode().encode("utf-32-le"), "<u4")
    weights = np.repeat(words.counts, np.diff(words.offsets))[(data & 0xC0) != 0x80]
    totals = np.bincount(code_points, weights)
    character_counts = {
        chr(code_point): int(totals[code_point])
        for code_point in np.flatnonzero(totals >= max(min_frequency, 1))
    }
    # SentencePiece rejects a token that contains NUL.
    excluded = {"\0", " ", *tokenizer.vocab}
    return {
        character: frequency
        for character, frequency in character_counts.items()
        if character not in excluded
    }


def _add_characters(bpe: Bpe, characters: list[str]) -> Bpe:
    byte_to_id = list(bpe.byte_to_id)
    code_point_to_id = dict(bpe.code_point_to_id)
    for id_, character in enumerate(characters, len(bpe.tokens)):
        (byte_to_id if character.isascii() else code_point_to_id)[ord(character)] = id_
    tokens = [*bpe.tokens, *(character.encode() for character in characters)]
    return replace(bpe, tokens=tokens, byte_to_id=byte_to_id, code_point_to_id=code_point_to_id)
