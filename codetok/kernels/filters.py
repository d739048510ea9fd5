"""Kernels for the cleaning rules: byte statistics of documents, and a prefilter for secrets."""

from typing import NamedTuple

import numpy as np

from codetok.kernels.arrays import VECTOR_BYTES, Bytes, Int64s
from codetok.kernels.jit import inlined, kernel
from codetok.kernels.simd import (
    bit_count,
    bit_length,
    count_trailing_zeros,
    load_uint64,
    match_ignoring_case,
    match_letters,
    match_range,
)

DIGITS, SPACES, LINE_FEEDS, NON_ASCII, ENCODED, IN_LONG_LINES = METRICS = range(6)  # in bytes
LONG_LINE_BYTES = 1000

_TAB, _LF, _CR, _SPACE, _PLUS, _SLASH, _HYPHEN, _UNDERSCORE, _AT = b"\t\n\r +/-_@"
_URL_KEYWORD = int.from_bytes(b"://", "little")
_MAX_USERINFO_BYTES = 210
_ZERO, _NINE = b"09"
_HALF_WINDOW_BITS = 32
_HALF_WINDOW_MASK = (1 << _HALF_WINDOW_BITS) - 1
_WINDOW_BITS = 62  # Keeps the sign bit clear, so that right shifts fill with zeros.
_WINDOW_STEP = 42  # Windows overlap, so that a long value is entirely inside one of them.
_MAX_KEYWORD_DISTANCE = 60
_LOWER_CASE_BITS = 0x2020202020202020
_PREFIX_HASH_BITS = 14


@inlined
def _match_base64(data: Bytes, position: int) -> int:
    mask: int = match_range(data, position, _SLASH, _NINE) | match_range(
        data, position, _PLUS, _PLUS
    )
    return mask | match_letters(data, position)


@inlined
def _count_encoded_bytes(base64: int, digit: int, letter: int) -> int:
    """Count the bytes in half windows that are all base64 or hex, with both digits and letters."""
    total = 0
    for shift in (0, _HALF_WINDOW_BITS):
        is_all_base64 = (base64 >> shift) & _HALF_WINDOW_MASK == _HALF_WINDOW_MASK
        if (
            is_all_base64
            and (digit >> shift) & _HALF_WINDOW_MASK
            and (letter >> shift) & _HALF_WINDOW_MASK
        ):
            total += _HALF_WINDOW_BITS
    return total


@kernel
def measure_documents(data: Bytes, spans: Int64s, out: Int64s) -> None:
    """Fill one row of `out` with the METRICS of each document."""
    for document in range(len(spans)):
        start, end = spans[document, 0], spans[document, 1]
        digits = spaces = line_feeds = non_ascii = encoded = in_long_lines = 0
        line_start = start
        for position in range(start, end, VECTOR_BYTES):
            valid_mask = -1 if end - position >= VECTOR_BYTES else (1 << (end - position)) - 1
            digit = match_range(data, position, _ZERO, _NINE) & valid_mask
            space = match_range(data, position, _TAB, _CR) | match_range(
                data, position, _SPACE, _SPACE
            )
            digits += bit_count(digit)
            spaces += bit_count(space & valid_mask)
            line_feeds += bit_count(match_range(data, position, _LF, _LF) & valid_mask)
            non_ascii += bit_count(match_range(data, position, 0x80, 0xFF) & valid_mask)
            encoded += _count_encoded_bytes(
                _match_base64(data, position) & valid_mask, digit, match_letters(data, position)
            )
            breaks = (
                match_range(data, position, _LF, _LF) | match_range(data, position, _CR, _CR)
            ) & valid_mask
            if breaks:
                length = position + count_trailing_zeros(breaks) - line_start
                in_long_lines += length if length > LONG_LINE_BYTES else 0
                line_start = position + bit_length(breaks)
        in_long_lines += end - line_start if end - line_start > LONG_LINE_BYTES else 0
        out[document, DIGITS] = digits
        out[document, SPACES] = spaces
        out[document, LINE_FEEDS] = line_feeds
        out[document, NON_ASCII] = non_ascii
        out[document, ENCODED] = encoded
        out[document, IN_LONG_LINES] = in_long_lines


class KeywordTable(NamedTuple):
    """Keywords of three to seven bytes, matched case-insensitively."""

    keywords: Int64s  # as little-endian integers, in lower case
    masks: Int64s
    # This many leading keywords match anywhere; the others match only before a long value.
    standalone_count: int
    prefix_filter: Bytes  # 1 at the hash of the first three bytes of each non-standalone keyword
    trigrams: Int64s  # the distinct first three bytes of the standalone keywords


def build_keyword_table(
    standalone_keywords: list[bytes], value_keywords: list[bytes]
) -> KeywordTable:
    keywords = [*standalone_keywords, *value_keywords]
    masks = [(1 << 8 * len(text)) - 1 for text in keywords]
    packed_keywords = [int.from_bytes(text, "little") | _LOWER_CASE_BITS for text in keywords]
    folded = [packed & mask for packed, mask in zip(packed_keywords, masks, strict=True)]
    prefix_filter = np.zeros(1 << _PREFIX_HASH_BITS, np.uint8)
    for packed in folded[len(standalone_keywords) :]:
        prefix_filter[_hash_prefix(packed)] = 1
    trigrams = np.array(
        sorted({packed & 0xFFFFFF for packed in folded[: len(standalone_keywords)]}), np.int64
    )
    return KeywordTable(
        np.array(folded, np.int64),
        np.array(masks, np.int64),
        len(standalone_keywords),
        prefix_filter,
        trigrams,
    )


@inlined
def _hash_prefix(folded: int) -> int:
    return (((folded & 0xFFFFFF) * 0x9E3779B1) & 0xFFFFFFFF) >> (32 - _PREFIX_HASH_BITS)


@inlined
def _load_case_folded(data: Bytes, position: int) -> int:
    return int(np.int64(load_uint64(data, position)) | _LOWER_CASE_BITS)


@inlined
def _match_trigram(data: Bytes, position: int, trigram: int) -> int:
    """Return a mask with bit i set if `trigram` occurs at `position + i`."""
    first_two = match_ignoring_case(data, position, trigram) & match_ignoring_case(
        data, position + 1, trigram >> 8
    )
    return int(first_two & match_ignoring_case(data, position + 2, trigram >> 16))


@inlined
def _has_userinfo(data: Bytes, position: int, end: int) -> bool:
    """Return whether the URL at `position` has an `@`, without which it contains no password."""
    end = min(end, position + _MAX_USERINFO_BYTES)
    while position < end and data[position] > _SPACE and data[position] != _AT:
        position += 1
    return bool(position < end and data[position] == _AT)


@inlined
def _find_runs_of_twelve(mask: int) -> int:
    runs_of_two = mask & (mask >> 1)
    runs_of_four = runs_of_two & (runs_of_two >> 2)
    return runs_of_four & (runs_of_four >> 4) & (runs_of_four >> 8)


@inlined
def _find_long_values(data: Bytes, position: int, end: int) -> int:
    """Return a mask of the offsets where a long value starts.

    A long value is 20 base64 characters, or 12 that include a digit. Those 12 may also contain `-`
    and `_`, as access tokens do.
    """
    valid_mask = (1 << min(end - position, _WINDOW_BITS)) - 1
    base64 = _match_base64(data, position) & valid_mask
    separators = match_range(data, position, _HYPHEN, _HYPHEN) | match_range(
        data, position, _UNDERSCORE, _UNDERSCORE
    )
    # Bit i of `near_digit` is set if any of the 12 bytes from offset i is a digit.
    near_digit = match_range(data, position, _ZERO, _NINE) & valid_mask
    near_digit |= near_digit >> 1
    near_digit |= near_digit >> 2
    near_digit |= (near_digit >> 4) | (near_digit >> 8)
    runs_of_twelve = _find_runs_of_twelve(base64)
    return int(
        (runs_of_twelve & (runs_of_twelve >> 8))
        | (_find_runs_of_twelve(base64 | (separators & valid_mask)) & near_digit)
    )


@inlined
def _record_match(out: Int64s, count: int, document: int, position: int, keyword_index: int) -> int:
    if count < len(out):
        out[count, 0] = document
        out[count, 1] = position
        out[count, 2] = keyword_index
    return count + 1


@kernel
def find_keywords(data: Bytes, spans: Int64s, keyword_table: KeywordTable, out: Int64s) -> int:
    """Fill `out` with rows of (document, offset, keyword index).

    Return the match count, which may exceed `len(out)`.
    """
    count = 0
    keywords, masks, standalone_count, prefix_filter, trigrams = keyword_table
    for document in range(len(spans)):
        start, end = spans[document, 0], spans[document, 1]
        for window in range(start, end - 2, VECTOR_BYTES):
            match_mask = 0
            for trigram in trigrams:
                match_mask |= _match_trigram(data, window, trigram)
            while match_mask:
                position = window + count_trailing_zeros(match_mask)
                match_mask &= match_mask - 1
                for keyword_index in range(standalone_count):
                    is_match = (
                        position < end
                        and _load_case_folded(data, position) & masks[keyword_index]
                        == keywords[keyword_index]
                    )
                    if is_match and (
                        keywords[keyword_index] != _URL_KEYWORD
                        or _has_userinfo(data, position, end)
                    ):
                        count = _record_match(out, count, document, position, keyword_index)
        search_end = start
        for window in range(
            start, end if standalone_count < len(keywords) else start, _WINDOW_STEP
        ):
            values = _find_long_values(data, window, end)
            if not values:
                continue
            search_start = max(
                search_end, window + count_trailing_zeros(values) - _MAX_KEYWORD_DISTANCE
            )
            search_end = max(search_end, window + bit_length(values))
            for position in range(search_start, search_end):
                folded = _load_case_folded(data, position)
                if prefix_filter[np.uint64(_hash_prefix(folded))]:
                    for keyword_index in range(standalone_count, len(keywords)):
                        if folded & masks[keyword_index] == keywords[keyword_index]:
                            count = _record_match(out, count, document, position, keyword_index)
    return count
