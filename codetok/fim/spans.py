"""Span sampling: selecting the middle of a FIM example."""

from random import Random
from typing import NamedTuple, Protocol


class FimParts(NamedTuple):
    prefix: str
    middle: str
    suffix: str


class SpanSampler(Protocol):
    def sample(self, text: str, random: Random) -> FimParts:
        """Split `text` into three parts, using only `random` as a source of randomness."""


class CharacterSpanSampler:
    """Split at two uniformly random character offsets. Any part may be empty."""

    def sample(self, text: str, random: Random) -> FimParts:
        start, stop = sorted(random.randint(0, len(text)) for _ in range(2))
        return FimParts(text[:start], text[start:stop], text[stop:])
