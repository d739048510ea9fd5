"""The Python wrapper of the kernel that extracts one text field from JSON lines."""

from typing import NamedTuple

import numpy as np

from codetok.kernels.arrays import PADDING, Bytes, Int64s, join_with_padding
from codetok.kernels.json import extract_field

_LINES_PER_CALL = 4096


class ExtractedField(NamedTuple):
    """The kernel's output. Line i ends at `line_ends[i]`.

    Its text is `text_buffer[offsets[i] : offsets[i + 1]]`, which is empty if the kernel can't parse
    the line.
    """

    line_ends: Int64s
    text_buffer: Bytes  # Its capacity is enough for the texts of all the lines.
    offsets: Int64s


def extract_text_field(data: bytes, start: int, end: int, field: str) -> ExtractedField:
    is_padded = end + PADDING <= len(data) and data[end] == ord("\n")
    buffer = (
        np.frombuffer(data, np.uint8) if is_padded else join_with_padding([memoryview(data)[:end]])
    )
    key = np.frombuffer(field.encode(), np.uint8)
    text_buffer = np.empty(end - start + PADDING, np.uint8)
    batches = [np.array([[start - 1, 0]], np.int64)]
    while (line_start := int(batches[-1][-1, 0]) + 1) < end:
        lines = np.empty((_LINES_PER_CALL, 2), np.int64)
        written_bytes = int(batches[-1][-1, 1])
        batches.append(
            lines[: extract_field(buffer, line_start, end, key, text_buffer, written_bytes, lines)]
        )
    line_ends, offsets = np.concatenate(batches).T.copy()
    return ExtractedField(line_ends[1:], text_buffer, offsets)
