"""Replacing detected secrets, and every other occurrence of their values, with a placeholder."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from codetok.filters.base import Redaction
from codetok.filters.secrets.detection import Secret
from codetok.filters.secrets.randomness import is_likely_random

PLACEHOLDER = b"<REDACTED>"
_PREFIX_BYTES = 8  # the shortest value that is searched for
_OFFSETS_PER_CHUNK = 1 << 16
_LETTER_AND_DIGIT = re.compile(rb"[A-Za-z][^A-Za-z0-9]*+[0-9]|[0-9][^A-Za-z0-9]*+[A-Za-z]")


def collect_values(text: bytes, secrets: Iterable[Secret]) -> dict[bytes, str]:
    """Return the kind of each secret's value, for the values that cannot be ordinary words."""
    kinds = {text[start:stop]: kind for start, stop, kind in secrets}
    return {
        value: kind
        for value, kind in kinds.items()
        if len(value) >= _PREFIX_BYTES
        and (_LETTER_AND_DIGIT.search(value) or is_likely_random(value))
    }


class ValueSearcher:
    """Finds every occurrence of any number of values, in one pass over a text."""

    def __init__(self, kinds_by_value: Mapping[bytes, str]) -> None:
        self._kinds_by_value = kinds_by_value
        self._lengths_by_prefix: dict[bytes, set[int]] = defaultdict(set)
        for value in kinds_by_value:
            self._lengths_by_prefix[value[:_PREFIX_BYTES]].add(len(value))
        self._prefixes = np.sort(np.frombuffer(b"".join(self._lengths_by_prefix), np.uint64))
        self._is_first_pair = np.zeros(1 << 16, bool)  # a prefilter on the first two bytes
        self._is_first_pair[self._prefixes.view(np.uint16)[::4]] = True

    def find_all(self, text: bytes) -> Iterator[Secret]:
        offset_count = len(text) - _PREFIX_BYTES + 1 if self._kinds_by_value else 0
        for chunk_start in range(0, offset_count, _OFFSETS_PER_CHUNK):
            count = min(_OFFSETS_PER_CHUNK, offset_count - chunk_start)
            pairs = np.ndarray(count, np.uint16, text, offset=chunk_start, strides=1)
            offsets = np.flatnonzero(self._is_first_pair.take(pairs))
            windows = np.ndarray(count, np.uint64, text, offset=chunk_start, strides=1)[offsets]
            nearest = self._prefixes.take(self._prefixes.searchsorted(windows), mode="clip")
            for start in (chunk_start + offsets[nearest == windows]).tolist():
                for length in self._lengths_by_prefix[text[start : start + _PREFIX_BYTES]]:
                    if kind := self._kinds_by_value.get(text[start : start + length]):
                        yield Secret(start, start + length, kind)


def redact(text: bytes, secrets: Iterable[Secret]) -> tuple[bytes, list[Redaction]]:
    """Replace each secret with PLACEHOLDER. Overlapping secrets become one."""
    parts = []
    redactions = []
    copied_offset = counted_offset = 0
    line = 1
    for start, stop, kind in sorted(secrets, key=lambda span: (span.start, -span.stop, span.kind)):
        if start >= copied_offset:
            line += text.count(b"\n", counted_offset, start)
            counted_offset = start
            parts += [text[copied_offset:start], PLACEHOLDER]
            redactions.append(Redaction(kind, line))
        copied_offset = max(copied_offset, stop)
    return b"".join([*parts, text[copied_offset:]]), redactions
