"""Extract one string field from JSON lines without the GIL, so that parsing scales with cores.

The kernel accepts only lines that are unambiguously valid. Any other line yields no text and falls
back to the corpus reader's general parser. Parsing never passes the end of a line, because a
newline is invalid everywhere inside one.
"""

import numpy as np

from codetok.kernels.arrays import VECTOR_BYTES, Bytes, Int64s
from codetok.kernels.jit import inlined, kernel
from codetok.kernels.simd import copy_vector, count_trailing_zeros, match_range
from codetok.kernels.utf8 import is_utf8

UNPARSED = -1
_QUOTE, _BACKSLASH, _COLON, _COMMA, _U, _LF = b'"\\:,u\n'
_OPEN_OBJECT, _OPEN_ARRAY, _CLOSE_OBJECT, _CLOSE_ARRAY = b"{[}]"
_MINUS, _PLUS, _POINT, _ZERO, _NINE, _LOWER_E = b"-+.09e"
_TRUE, _FALSE, _NULL = (np.frombuffer(word, np.uint8) for word in (b"true", b"false", b"null"))
_MAX_NESTING_DEPTH = 60

_UNESCAPED = np.zeros(256, np.uint8)
_UNESCAPED[list(b'"\\/bfnrt')] = list(b'"\\/\b\f\n\r\t')
_HEX_VALUE = np.full(256, -1 << 16, np.int64)  # A non-hex byte makes the code unit negative.
_HEX_VALUE[list(b"0123456789abcdefABCDEF")] = [*range(16), *range(10, 16)]
_IS_WHITESPACE = np.isin(np.arange(256), list(b" \t\r"))


@inlined
def _skip_whitespace(data: Bytes, position: int) -> int:
    while _IS_WHITESPACE[data[position]]:
        position += 1
    return position


@inlined
def _matches_literal(data: Bytes, position: int, literal: Bytes) -> bool:
    for offset in range(len(literal)):  # noqa: SIM110  Kernels cannot use generators.
        if data[position + offset] != literal[offset]:
            return False
    return True


@inlined
def _parse_code_unit(data: Bytes, position: int) -> int:
    """Return the value of the \\uXXXX escape at `position`, or a negative number if invalid."""
    unit = 0 if data[position] == _BACKSLASH and data[position + 1] == _U else -1
    for digit in range(position + 2, position + 6):
        unit = (unit << 4) | _HEX_VALUE[data[digit]]
    return unit


@inlined
def _copy_code_point(data: Bytes, position: int, out: Bytes, out_position: int) -> tuple[int, int]:
    code_point, position = _parse_code_unit(data, position), position + 6
    # Combine a surrogate pair.
    if 0xD800 <= code_point < 0xDC00 and 0xDC00 <= _parse_code_unit(data, position) < 0xE000:
        code_point, position = (
            0x10000 + (((code_point & 0x3FF) << 10) | (_parse_code_unit(data, position) & 0x3FF)),
            position + 6,
        )
    if code_point < 0 or 0xD800 <= code_point < 0xE000:
        return UNPARSED, out_position
    continuation_count = (code_point >= 0x80) + (code_point >= 0x800) + (code_point >= 0x10000)
    # The UTF-8 lead byte prefix: 0xC0, 0xE0 or 0xF0.
    length_bits = (0xF80 >> continuation_count) if continuation_count else 0
    out[out_position] = length_bits | (code_point >> (6 * continuation_count))
    for index in range(continuation_count):
        out[out_position + continuation_count - index] = 0x80 | ((code_point >> (6 * index)) & 0x3F)
    return position, out_position + continuation_count + 1


@inlined
def _copy_string(data: Bytes, position: int, out: Bytes, out_position: int) -> tuple[int, int]:
    """Unescape the string body at `position`, and return its end offsets in `data` and `out`."""
    while position != UNPARSED:
        copy_vector(out, out_position, data, position)
        delimiters = match_range(data, position, _QUOTE, _QUOTE) | match_range(
            data, position, _BACKSLASH, _BACKSLASH
        )
        plain_length = count_trailing_zeros(delimiters | match_range(data, position, 0x00, 0x1F))
        position, out_position = position + plain_length, out_position + plain_length
        if plain_length == VECTOR_BYTES:
            continue
        if data[position] != _BACKSLASH:
            return position + 1 if data[position] == _QUOTE else UNPARSED, out_position
        if _UNESCAPED[data[position + 1]]:
            out[out_position] = _UNESCAPED[data[position + 1]]
            position, out_position = position + 2, out_position + 1
        else:
            position, out_position = _copy_code_point(data, position, out, out_position)
    return UNPARSED, out_position


@inlined
def _skip_digits(data: Bytes, start: int) -> int:
    position = start
    while _ZERO <= data[position] <= _NINE:
        position += 1
    return position if position > start else UNPARSED


@inlined
def _skip_literal(data: Bytes, position: int) -> int:
    """Return the end offset of a number, true, false or null, or UNPARSED."""
    if _matches_literal(data, position, _TRUE) or _matches_literal(data, position, _NULL):
        return position + 4
    if _matches_literal(data, position, _FALSE):
        return position + 5
    position += data[position] == _MINUS
    position = position + 1 if data[position] == _ZERO else _skip_digits(data, position)
    if position != UNPARSED and data[position] == _POINT:
        position = _skip_digits(data, position + 1)
    if position != UNPARSED and (data[position] | 0x20) == _LOWER_E:
        position = _skip_digits(
            data, position + 1 + (data[position + 1] == _PLUS or data[position + 1] == _MINUS)
        )
    return position


@inlined
def _parse_object(
    data: Bytes, position: int, key: Bytes, out: Bytes, out_position: int
) -> tuple[int, int]:
    """Copy the string under `key` to `out`, and return the ends of the object and the string."""
    # `nesting` is a stack of bits under a leading 1: set for an object, clear for an array.
    nesting, text_end, is_key, is_target = 1, UNPARSED, False, False
    while True:
        position = _skip_whitespace(data, position)
        byte = data[position]
        if byte == _QUOTE:
            # Other strings are copied too, and then overwritten.
            start = max(out_position, text_end)
            position, end = _copy_string(data, position + 1, out, start)
            if is_target:
                text_end = end
            is_target = is_key and nesting == 0b11 and end - start == len(key)
            is_target = is_target and _matches_literal(out, start, key)
        elif is_key or is_target or nesting >> _MAX_NESTING_DEPTH:
            return UNPARSED, UNPARSED
        elif byte == _OPEN_OBJECT or byte == _OPEN_ARRAY:
            is_key = byte == _OPEN_OBJECT
            nesting, position = (nesting << 1) | is_key, _skip_whitespace(data, position + 1)
            if data[position] != (_CLOSE_OBJECT if is_key else _CLOSE_ARRAY):
                continue
            is_key = False
        else:
            position = _skip_literal(data, position)
        # Invalid, or a duplicate key.
        if position == UNPARSED or (is_target and text_end != UNPARSED):
            return UNPARSED, UNPARSED
        position = _skip_whitespace(data, position)
        while (
            not is_key
            and nesting > 1
            and data[position] == (_CLOSE_OBJECT if nesting & 1 else _CLOSE_ARRAY)
        ):
            nesting, position = nesting >> 1, _skip_whitespace(data, position + 1)
        if nesting == 1:
            return position, text_end
        if data[position] != (_COLON if is_key else _COMMA):
            return UNPARSED, UNPARSED
        position, is_key = position + 1, not is_key and (nesting & 1) == 1


@kernel
def extract_field(
    data: Bytes, position: int, end: int, key: Bytes, out: Bytes, out_position: int, lines: Int64s
) -> int:
    """Fill `lines` with (line end, end of its text in `out`) rows, and return the row count."""
    count = 0
    while position < end and count < len(lines):
        stop, text_end = _parse_object(data, position, key, out, out_position)
        if (
            stop == UNPARSED
            or (stop < end and data[stop] != _LF)
            or not is_utf8(out, out_position, text_end)
        ):
            stop, text_end = position, UNPARSED
            while stop < end and data[stop] != _LF:
                stop += count_trailing_zeros(match_range(data, stop, _LF, _LF))
        out_position = max(out_position, text_end)
        lines[count, 0], lines[count, 1] = min(stop, end), out_position
        count, position = count + 1, stop + 1
    return count
