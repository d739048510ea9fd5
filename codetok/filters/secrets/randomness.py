"""A heuristic that distinguishes random strings, such as keys, from identifiers made of words."""

import re
from string import ascii_lowercase, ascii_uppercase, digits

_WORD = re.compile(rb"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[0-9]+")
_HEXADECIMAL = re.compile(rb"[0-9a-f-]+|[0-9A-F-]+")
_CONSONANT_CLUSTER = re.compile(rb"[b-df-hj-np-tv-xz]{5}")
_MULTIGRAPH = re.compile(rb"ght|[cst]h|ck")
_RARE_LETTER = re.compile(rb"[jkqvwxz]")
_SEQUENTIAL_RUNS = "|".join(
    sequence[start : start + 5]
    for sequence in (digits, ascii_lowercase, ascii_uppercase, "qwertyuiop")
    for start in range(len(sequence) - 4)
)
_NON_RANDOM_RUN = re.compile(rb"%b|(.)\1{4}" % _SEQUENTIAL_RUNS.encode())
_MIN_DISTINCT_BYTES = 7
_MIN_RUN_LENGTH = 16
# Identifiers average at least four letters per word, and random mixed-case text under three.
_MAX_RANDOM_MEAN_WORD_LENGTH = 2.9
_MIN_IDENTIFIER_MEAN_WORD_LENGTH = 3.7


def is_likely_random(value: bytes) -> bool:
    is_short = len(value) < 2 * _MIN_RUN_LENGTH
    max_non_random_runs = 0 if is_short else 1
    if (
        len(set(value)) < _MIN_DISTINCT_BYTES
        or len(_NON_RANDOM_RUN.findall(value)) > max_non_random_runs
    ):
        return False
    words = _WORD.findall(value)
    if _HEXADECIMAL.fullmatch(value):
        return len(words) > 3
    if len(words) > 3 and sum(map(len, words)) <= _MAX_RANDOM_MEAN_WORD_LENGTH * len(words):
        # An identifier such as utf8_to_v2 also has short words, but separators between them.
        return 2 * len(re.findall(rb"[_./ -]", value)) < len(words) - 1
    if value.isalpha() and 2 < len(words) <= len(value) / _MIN_IDENTIFIER_MEAN_WORD_LENGTH:
        return False
    runs = re.findall(rb"[A-Za-z0-9]{%d,}" % _MIN_RUN_LENGTH, value)
    return any(map(_is_unpronounceable, runs))


def _is_unpronounceable(run: bytes) -> bool:
    """Score `run` by its rare letters, vowels and consonant clusters.

    Rare letters are about 25% of random text, and about 5% of words.
    """
    letters = run.lower()
    rare_fraction = len(_RARE_LETTER.findall(letters)) / len(letters)
    vowel_fraction = len(re.findall(rb"[aeiou]", letters)) / len(letters)
    has_cluster = _CONSONANT_CLUSTER.search(_MULTIGRAPH.sub(b"t", letters)) is not None
    return rare_fraction - vowel_fraction + (0.15 if has_cluster else 0) > -0.02
