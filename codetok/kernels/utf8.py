"""UTF-8 validation without the GIL. The other kernels assume that their input is valid."""

import numpy as np

from codetok.kernels.arrays import VECTOR_BYTES, Bytes, Int64s
from codetok.kernels.jit import inlined, kernel
from codetok.kernels.simd import count_trailing_zeros, match_range


@inlined
def decode_code_point(data: Bytes, position: int) -> tuple[int, int]:
    """Return the code point at `position` and the next character's offset."""
    code_point = int(np.int64(data[position]))
    if code_point < 0x80:
        return code_point, position + 1
    size = 2 if code_point < 0xE0 else 3 if code_point < 0xF0 else 4
    code_point &= 0x7F >> size
    for index in range(position + 1, position + size):
        code_point = (code_point << 6) | (data[index] & 0x3F)
    return code_point, position + size


@inlined
def is_utf8(data: Bytes, position: int, end: int) -> bool:
    """Return whether Python's strict decoder accepts `data[position:end]`."""
    while position < end:
        lead_byte = data[position]
        if lead_byte < 0x80:
            position += min(
                count_trailing_zeros(match_range(data, position, 0x80, 0xFF)), VECTOR_BYTES
            )
            continue
        size = 2 if lead_byte < 0xE0 else 3 if lead_byte < 0xF0 else 4
        # The second byte's range excludes overlong forms, surrogates and values above U+10FFFF.
        min_second_byte = 0xA0 if lead_byte == 0xE0 else 0x90 if lead_byte == 0xF0 else 0x80
        max_second_byte = 0x9F if lead_byte == 0xED else 0x8F if lead_byte == 0xF4 else 0xBF
        if (
            lead_byte < 0xC2
            or lead_byte > 0xF4
            or position + size > end
            or not min_second_byte <= data[position + 1] <= max_second_byte
        ):
            return False
        for index in range(position + 2, position + size):
            if (data[index] & 0xC0) != 0x80:
                return False
        position += size
    return True


@kernel
def is_utf8_batch(data: Bytes, offsets: Int64s) -> bool:
    # Kernels cannot use generators, so this cannot be `all(...)`.
    for text_index in range(len(offsets) - 1):
        if not is_utf8(data, offsets[text_index], offsets[text_index + 1]):
            return False
    return True
