"""Shrink a text on which two tokenizers disagree to a short counterexample."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from codetok.tokenizer.formatting import format_token
from codetok.tokenizer.loaded import LoadedTokenizer

BatchEncodeFunction = Callable[[Sequence[str]], list[list[int]]]
MismatchPredicate = Callable[[Sequence[str]], list[bool]]

# Each round is one batch, because llama.cpp loads its vocabulary on every call.
_MAX_SHRINK_ROUNDS = 6
_MAX_EXHAUSTIVE_LENGTH = 40


@dataclass(frozen=True)
class Tokenization:
    """One tokenization of a text. `by` names the tokenizer or runtime that produced it."""

    by: str
    pieces: list[str]
    ids: list[int] | None = None  # None if `pieces` are pre-tokenized words or decoded text


@dataclass(frozen=True)
class Mismatch:
    text: str
    expected: Tokenization
    found: Tokenization


def build_tokenization(label: str, ids: list[int], tokenizer: LoadedTokenizer) -> Tokenization:
    return Tokenization(label, [format_token(id_, tokenizer) for id_ in ids], ids)


def make_mismatch_predicate(
    encode_first: Callable[[Sequence[str]], Sequence[object]],
    encode_second: Callable[[Sequence[str]], Sequence[object]],
) -> MismatchPredicate:
    return lambda texts: [
        a != b for a, b in zip(encode_first(texts), encode_second(texts), strict=True)
    ]


def find_shortest_mismatch(texts: Sequence[str], predicate: MismatchPredicate) -> str | None:
    mismatches = (
        text for text, differing in zip(texts, predicate(texts), strict=True) if differing
    )
    return min(mismatches, key=len, default=None)


def find_and_shrink(texts: Sequence[str], predicate: MismatchPredicate) -> str | None:
    text = find_shortest_mismatch(texts, predicate)
    return None if text is None else shrink_text(text, predicate)


def shrink_text(text: str, predicate: MismatchPredicate) -> str:
    for _ in range(_MAX_SHRINK_ROUNDS):
        if (
            len(text) <= 1
            or (shorter := find_shortest_mismatch(_generate_shrink_candidates(text), predicate))
            is None
        ):
            break
        text = shorter
    return text


def _generate_shrink_candidates(text: str) -> list[str]:
    length = len(text)
    if length <= _MAX_EXHAUSTIVE_LENGTH:
        spans = [(start, end) for start in range(length) for end in range(start + 1, length + 1)]
    else:
        widths = {
            _MAX_EXHAUSTIVE_LENGTH // 2,
            max(length // 16, _MAX_EXHAUSTIVE_LENGTH // 2),
            length // 2,
            length * 3 // 4,
        }
        spans = [(s, s + width) for width in sorted(widths) for s in range(0, length, width // 2)]
    candidates = [text[start:end] for start, end in spans]
    candidates += [
        text[:start] + text[end:]
        for start, end in spans
        if (end - start) * _MAX_EXHAUSTIVE_LENGTH >= length
    ]
    return [candidate for candidate in dict.fromkeys(candidates) if 0 < len(candidate) < length]
