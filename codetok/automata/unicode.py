"""Character sets as `tokenizers` defines them.

Python's `unicodedata` and `regex` each differ from it on thousands of code points, and a single
difference can change a merge.
"""

from collections.abc import Collection
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import tokenizers
from numpy.typing import NDArray

from codetok.kernels.arrays import Bytes, Int64s, find_unique_rows

Ranges = tuple[tuple[int, int], ...]  # half-open (start, stop) ranges of code points

CODE_POINT_COUNT = 0x110000
_SURROGATES = (0xD800, 0xE000)
_PLANE_2_START = 0x20000  # Only ideographs, tags and private use come after it.


@cache
def get_all_characters() -> str:
    code_points = np.delete(np.arange(CODE_POINT_COUNT, dtype="<u4"), slice(*_SURROGATES))
    return code_points.tobytes().decode("utf-32-le")


@cache
def find_matching_ranges(pattern: str) -> Ranges:
    """Return the code points that the single-character `pattern` matches."""
    # Deleting the matches and inspecting the remainder is much faster than listing them.
    deleter = tokenizers.decoders.Replace(tokenizers.Regex(f"(?:{pattern})+"), "")
    mask = ~_build_membership_mask(deleter.decode([get_all_characters()]))
    mask[slice(*_SURROGATES)] = False
    return convert_mask_to_ranges(mask)


@cache
def get_numeric_ranges() -> Ranges:
    """Return the code points that `Digits` isolates. Its Rust Unicode tables can be newer."""
    return _find_isolated_ranges(tokenizers.pre_tokenizers.Digits(individual_digits=True))


@cache
def get_punctuation_ranges() -> Ranges:
    return _find_isolated_ranges(tokenizers.pre_tokenizers.Punctuation())


@cache
def get_multichar_foldings() -> str:
    """Return the characters that case-fold to several characters, as ß does to ss."""
    return "".join(
        character for character in get_all_characters()[:0x10000] if len(character.casefold()) > 1
    )


def _find_isolated_ranges(step: Any) -> Ranges:
    segments = step.pre_tokenize_str("aa".join(get_all_characters()[:_PLANE_2_START]))
    return convert_mask_to_ranges(
        _build_membership_mask("".join(segment for segment, _ in segments if len(segment) == 1))
    )


def _build_membership_mask(characters: str) -> NDArray[np.bool_]:
    mask = np.zeros(CODE_POINT_COUNT, bool)
    mask[np.frombuffer(characters.encode("utf-32-le"), "<u4")] = True
    return mask


def convert_mask_to_ranges(mask: NDArray[np.bool_]) -> Ranges:
    bounds = np.flatnonzero(np.diff(mask, prepend=False, append=False)).tolist()
    return tuple(zip(bounds[::2], bounds[1::2], strict=True))


def _is_in_ranges(code_points: Int64s, ranges: Ranges) -> NDArray[np.bool_]:
    """Return a mask of the `code_points` in `ranges`, which may overlap and be unsorted."""
    starts, stops = np.sort(np.array(ranges, np.int64).reshape(-1, 2), axis=0).T
    return np.asarray(
        starts.searchsorted(code_points, "right") > stops.searchsorted(code_points, "right")
    )


def _collect_range_edges(*character_sets: Ranges) -> Int64s:
    bounds = {0, *(bound for ranges in character_sets for pair in ranges for bound in pair)}
    return np.array(sorted(bounds - {CODE_POINT_COUNT}))


class Alphabet(NamedTuple):
    """Character equivalence classes of a pre-tokenizer, as symbols numbered from 0."""

    starts: Int64s  # of each run of code points with one symbol
    symbols: Int64s

    @classmethod
    def from_character_sets(cls, character_sets: Collection[Ranges]) -> Alphabet:
        starts = _collect_range_edges(*character_sets, (_SURROGATES,))
        starts = starts[starts != _SURROGATES[0]]  # Surrogates never occur in valid text.
        memberships = np.array([_is_in_ranges(starts, ranges) for ranges in character_sets]).T
        return cls(starts, find_unique_rows(memberships)[1])

    @property
    def size(self) -> int:
        return int(self.symbols.max()) + 1

    def lookup_symbol(self, code_points: Any) -> Any:
        return self.symbols[self.starts.searchsorted(code_points, "right") - 1]

    def find_symbols(self, ranges: Ranges) -> frozenset[int]:
        return frozenset(self.symbols[_is_in_ranges(self.starts, ranges)].tolist())

    def merge_symbols(self, symbol_classes: Int64s) -> Alphabet:
        symbols = symbol_classes[self.symbols]
        is_new = np.diff(symbols, prepend=-1) != 0
        return Alphabet(self.starts[is_new], symbols[is_new])

    def build_symbol_table(self) -> Bytes:
        return np.repeat(
            self.symbols.astype(np.uint8), np.diff(self.starts, append=CODE_POINT_COUNT)
        )

    def find_representatives(
        self, other: Alphabet, ignoring: Ranges = ()
    ) -> dict[tuple[int, int], str]:
        """Map each pair of symbols in this alphabet and `other` to a character that has both.

        Printable ASCII is preferred, and the characters in `ignoring` are excluded.
        """
        excluded = (*ignoring, _SURROGATES)
        preferred = [ord(character) for character in "a1. \n"]
        code_points = np.union1d(
            np.union1d(self.starts, other.starts), _collect_range_edges(excluded)
        )
        code_points = np.concatenate([preferred, np.arange(ord("!"), ord("~")), code_points])
        code_points = code_points[~_is_in_ranges(code_points, excluded)]
        pairs = zip(
            self.lookup_symbol(code_points).tolist(),
            other.lookup_symbol(code_points).tolist(),
            strict=True,
        )
        representatives: dict[tuple[int, int], str] = {}
        for pair, code_point in zip(pairs, code_points.tolist(), strict=True):
            representatives.setdefault(pair, chr(code_point))
        return representatives
