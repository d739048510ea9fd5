"""Split text that has no short words: with the superword pre-tokenizer, or with no pre-tokenizer.

Text is split wherever no merge could join the two sides. This changes no id, and produces short
segments that recur.

With no pre-tokenizer, the two bytes around an offset are nearly always sufficient. Superwords join
many such byte pairs, so they use junctions: up to four trailing bytes of a merge's left token with
up to two leading bytes of its right token. Each junction sets one bit of a hash filter. A false
positive only loses a boundary.
"""

from collections.abc import Sequence

import numpy as np

from codetok.kernels.arrays import VECTOR_BYTES, Bytes, Int64s
from codetok.kernels.automaton import read_symbol
from codetok.kernels.jit import inlined
from codetok.kernels.simd import count_trailing_zeros, load_uint64, match_letters, match_range

_LEFT_BYTES, _RIGHT_BYTES = 4, 2
_FILTER_BITS = 22
_HASH_MULTIPLIER, _HASH_SHIFT = np.uint64(0x9E3779B97F4A7C15), np.uint64(64 - _FILTER_BITS)
_BYTE_PAIR_MASK = np.uint64(0xFFFF)
_BIT_INDEX_MASK, _BYTE_INDEX_SHIFT = np.uint64(7), np.uint64(3)
# For each (left size, right size), the mask of a junction's bytes in the six around a boundary.
_MASK_BYTES = [
    b"\0" * (_LEFT_BYTES - left_size) + b"\xff" * (left_size + right_size)
    for left_size in range(1, _LEFT_BYTES + 1)
    for right_size in range(1, _RIGHT_BYTES + 1)
]
_MASKS = np.array([int.from_bytes(mask_bytes, "little") for mask_bytes in _MASK_BYTES], np.uint64)
_ZERO, _NINE, _SPACE = b"09 "


def build_junction_filter(merges: Sequence[tuple[bytes, bytes]] | None) -> Bytes:
    """Build the filter of the junctions in `merges`. None sets every bit, so nothing is split."""
    bits = np.full(1 << _FILTER_BITS, merges is None)
    keys = (
        left[-_LEFT_BYTES:].rjust(_LEFT_BYTES, b"\0") + right[:_RIGHT_BYTES]
        for left, right in merges or ()
    )
    bits[
        (np.array([int.from_bytes(key, "little") for key in keys], np.uint64) * _HASH_MULTIPLIER)
        >> _HASH_SHIFT
    ] = True
    return np.packbits(bits, bitorder="little")


def build_mergeable_pair_table(
    merges: Sequence[tuple[bytes, bytes]] | None, splits_at_spaces: bool
) -> Bytes:
    """Build a table that is 1 at `(right << 8) | left` if a merge may join those two bytes.

    If `merges` is None, any pair may be joined.
    """
    pairs = np.full((256, 256), merges is None, np.uint8)
    for left, right in merges or ():
        pairs[right[0], left[-1]] = 1
    if splits_at_spaces:
        pairs[_SPACE] = 0
    return pairs.ravel()


@inlined
def _find_candidate_boundaries(data: Bytes, window: int, end: int) -> int:
    """Return a mask of the offsets in the window to test.

    Offsets between letters or after a space are excluded, because a merge nearly always joins them.
    """
    inside_word = match_letters(data, window - 1) & match_letters(data, window)
    after_space = match_range(data, window - 1, _SPACE, _SPACE)
    return ~(
        inside_word | after_space | match_range(data, window, 0x80, 0xBF)
    ) & _compute_valid_mask(window, end)


@inlined
def _compute_valid_mask(window: int, end: int) -> int:
    return (1 << (end - window)) - 1 if end - window < VECTOR_BYTES else -1


@inlined
def split_at_unmergeable_pairs(
    data: Bytes, position: int, end: int, pairs: Bytes, bounds: Int64s
) -> int:
    """Fill `bounds` like `split_words`, using `pairs` from `build_mergeable_pair_table`."""
    bounds[0], word_count = position, 0
    splits_at_spaces = pairs[(_SPACE << 8) | _SPACE] == 0
    for window in range(position + 1, end, VECTOR_BYTES):
        if word_count + VECTOR_BYTES + 2 >= len(bounds):
            return word_count
        candidates = _find_candidate_boundaries(data, window, end)
        if splits_at_spaces:
            candidates |= match_range(data, window, _SPACE, _SPACE) & _compute_valid_mask(
                window, end
            )
        while candidates:
            bounds[np.uint64(word_count + 1)] = boundary = window + count_trailing_zeros(candidates)
            word_count += 1 - int(pairs[load_uint64(data, boundary - 1) & _BYTE_PAIR_MASK])
            candidates &= candidates - 1
    bounds[word_count + 1] = end
    return word_count + 1


@inlined
def _can_merge_across(data: Bytes, position: int, junctions: Bytes) -> bool:
    context, filter_bits = load_uint64(data, position - _LEFT_BYTES), np.uint64(0)
    for index in range(len(_MASKS)):
        bit = ((context & _MASKS[index]) * _HASH_MULTIPLIER) >> _HASH_SHIFT
        filter_bits |= junctions[bit >> _BYTE_INDEX_SHIFT] >> (bit & _BIT_INDEX_MASK)
    return bool(filter_bits & np.uint64(1))


@inlined
def _check_numeric_character(
    data: Bytes, position: int, end: int, numeric_table: Bytes
) -> tuple[bool, int]:
    """Return whether the character at `position` is numeric, and the next character's offset."""
    if position >= end:
        return False, position
    is_number, next_position = read_symbol(data, position, numeric_table)
    return is_number != 0, next_position


@inlined
def _find_next_number(data: Bytes, position: int, end: int, numeric_table: Bytes) -> int:
    while position < end:
        skipped_bytes: int = count_trailing_zeros(
            match_range(data, position, _ZERO, _NINE) | match_range(data, position, 0x80, 0xFF)
        )
        position += skipped_bytes
        if skipped_bytes < VECTOR_BYTES:
            is_number, next_position = _check_numeric_character(data, position, end, numeric_table)
            if is_number:
                return position
            position = next_position
    return end


@inlined
def _split_segment(
    data: Bytes, position: int, end: int, junctions: Bytes, bounds: Int64s, word_count: int
) -> int:
    """Split text without numeric characters until `end`, or until `bounds` is nearly full."""
    for window in range(max(position + 1, _LEFT_BYTES), end, VECTOR_BYTES):
        if word_count + VECTOR_BYTES + 2 >= len(bounds):
            return word_count
        candidates = _find_candidate_boundaries(data, window, end)
        while candidates:
            bounds[word_count + 1] = boundary = window + count_trailing_zeros(candidates)
            word_count += not _can_merge_across(data, boundary, junctions)
            candidates &= candidates - 1
    bounds[word_count + 1] = end
    return word_count + 1


@inlined
def split_at_numbers(
    data: Bytes,
    position: int,
    end: int,
    numeric_table: Bytes,
    junctions: Bytes,
    bounds: Int64s,
    run_end: int,
) -> tuple[int, int]:
    """Fill `bounds` like `split_words`, grouping digits in threes from the right.

    `run_end` is the end of the last scanned run of digits or of non-numeric text. It is returned
    with the word count, so that a long run is scanned only once.
    """
    bounds[0], word_count = position, 0
    while position < end and word_count + VECTOR_BYTES + 2 < len(bounds):
        is_number, next_position = _check_numeric_character(data, position, end, numeric_table)
        if not is_number:
            run_end = (
                run_end
                if run_end > position
                else _find_next_number(data, position, end, numeric_table)
            )
            word_count = _split_segment(data, position, run_end, junctions, bounds, word_count)
            position = bounds[word_count]
            continue
        while is_number:
            position = next_position
            is_number, next_position = _check_numeric_character(data, position, end, numeric_table)
            run_end = max(run_end, position)
            while is_number and run_end < end and _ZERO <= data[run_end] <= _NINE:
                run_end += 1
            if run_end > position and (run_end - position) % 3 == 0:
                break
        word_count += 1
        bounds[word_count] = position
    return word_count, run_end
