"""Readers for JSON lines, by byte range or sequentially, and for JSON arrays."""

import codecs
import io
import json
import re
from collections.abc import Iterator
from functools import cache, partial
from typing import IO, Any

import msgspec
import numpy as np

from codetok.common.languages import METADATA_COLUMNS
from codetok.common.text import format_bytes
from codetok.corpus.rows import (
    EMPTY_SKIP,
    MAX_ROW_BYTES,
    NOT_UTF8,
    FieldSelection,
    RecordLocation,
    RecordLocations,
    RowChunk,
    RowChunkBuilder,
    Skip,
)
from codetok.corpus.storage.datafile import HEAD_BYTES, DataFile, SeekableFile
from codetok.errors import InputError
from codetok.kernels.texts import TextBatch
lazy from codetok.corpus.readers.json_field import extract_text_field

CHUNK_BYTES = 4 << 20
# Read past a range's end, so that one request nearly always completes its last line.
TAIL_BYTES = 128 << 10
_VALUE_SEPARATOR = re.compile(r"[\s,]*")
_METADATA_DECODER = msgspec.json.Decoder(
    msgspec.defstruct("Description", [(name, Any, None) for name in METADATA_COLUMNS])
)


def is_json_lines(file: DataFile) -> bool:
    """Return whether a JSON file has one record per line, and not an array or indented objects."""
    head = SeekableFile(file).open_decompressed(HEAD_BYTES).read(HEAD_BYTES)
    first_line, _, next_lines = head.removeprefix(codecs.BOM_UTF8).lstrip().partition(b"\n")
    if first_line.startswith(b"["):
        return next_lines.startswith(b"{") and first_line.rstrip().endswith(b"]")
    if re.search(rb"\}\s*\r\s*\{", first_line):  # Lines that end in a bare CR look like one line.
        return False
    spans_lines = first_line.startswith(b"{") and not first_line.rstrip().endswith(b"}")
    return not (
        spans_lines and next_lines.strip() and not next_lines.lstrip(b"\r\n").startswith(b"{")
    )


def read_line_range(file: DataFile, start: int, end: int, fields: FieldSelection) -> RowChunk:
    """Read the lines that start in [start, end), so that each line belongs to exactly one range."""
    data_offset = max(start - 1, 0)
    data = file.read(data_offset, end + min(TAIL_BYTES, 4096 + end - start))
    first_start = data.find(b"\n", 0, end - data_offset - 1) + 1 if start else 0
    if start and not first_start:
        return RowChunk()
    # Only the last line can extend past the range, and so exceed the limit.
    last_start = data.rfind(b"\n", 0, end - data_offset - 1) + 1
    search_start = end - data_offset - 1
    while (last_newline := data.find(b"\n", search_start)) < 0 and data_offset + len(
        data
    ) < file.size:
        _check_row_size(
            len(data) - last_start, RecordLocation(file, "byte", data_offset + last_start)
        )
        search_start = len(data)
        new_size = len(data) + 3 * (data_offset + len(data) - end) + TAIL_BYTES
        extra_data = file.read(
            data_offset + len(data), data_offset + min(new_size, last_start + MAX_ROW_BYTES + 1)
        )
        data = b"".join([data, extra_data])  # Unlike +, this releases the GIL.
    stop = len(data) if last_newline < 0 else last_newline
    _check_row_size(stop - last_start, RecordLocation(file, "byte", data_offset + last_start))
    rows, line_count = _parse_lines(
        data, first_start, stop, RecordLocation(file, "byte", data_offset), fields
    )
    has_final_blank_line = last_newline >= 0 and (
        last_newline == first_start or data[last_newline - 1] == ord("\n")
    )
    rows.line_count = line_count + has_final_blank_line
    rows.stored_bytes = min(stop + 1, len(data)) - first_start
    return rows


def read_line_stream(
    file: DataFile, stream: IO[bytes], fields: FieldSelection
) -> Iterator[RowChunk]:
    line_number = 1
    while data := stream.read(CHUNK_BYTES):
        line_tail = b"" if data.endswith(b"\n") else stream.readline(MAX_ROW_BYTES + 1)
        data += line_tail
        if len(data) > MAX_ROW_BYTES:  # Only the last line can be that long.
            last_start = data.rfind(b"\n", 0, -1) + 1
            location = RecordLocation(file, "line", line_number + data.count(b"\n", 0, last_start))
            _check_row_size(len(data) - last_start - data.endswith(b"\n"), location)
        rows, line_count = _parse_lines(
            data, 0, len(data), RecordLocation(file, "line", line_number), fields
        )
        line_number += line_count
        yield rows


def _parse_lines(
    data: bytes, start: int, end: int, origin: RecordLocation, fields: FieldSelection
) -> tuple[RowChunk, int]:
    """Return the parsed rows and the line count. `origin` is the location of `data[0]`."""
    if fields.kernel_field:
        return _parse_with_kernel(data, start, end, origin, fields)
    rows = RowChunkBuilder()
    view = memoryview(data)
    starts = list[int]()
    while start < end:
        newline = data.find(b"\n", start, end)
        stop = newline if newline >= 0 else end
        number = origin.number + (start if origin.unit == "byte" else len(starts))
        _add_line(rows, RecordLocation(origin.file, origin.unit, number), view[start:stop], fields)
        starts.append(start)
        start = stop + 1
    rows.load_metadata = partial(_parse_row_metadata, data, origin, starts)
    if origin.unit == "line":
        return rows, len(starts)
    offsets = np.array([location.number for location in rows.locations], np.int64)
    locations = RecordLocations(
        origin.file, "byte", offsets, np.searchsorted(starts, offsets - origin.number)
    )
    chunk_fields: dict[str, Any] = vars(rows) | {"locations": locations}
    return RowChunk(**chunk_fields), len(starts)


def _parse_row_metadata(
    data: bytes, origin: RecordLocation, starts: Any, number: int
) -> dict[str, Any]:
    """Parse the metadata fields of the row at location `number`. `starts` has the line offsets."""
    start = number - origin.number if origin.unit == "byte" else starts[number - origin.number]
    stop = data.find(b"\n", start)
    line = data[start : stop if stop >= 0 else None].removeprefix(codecs.BOM_UTF8)
    try:
        return msgspec.structs.asdict(_METADATA_DECODER.decode(line))
    except ValueError, RecursionError:
        return {}


def _parse_with_kernel(
    data: bytes, start: int, end: int, origin: RecordLocation, fields: FieldSelection
) -> tuple[RowChunk, int]:
    line_ends, text_buffer, offsets = extract_text_field(data, start, end, str(fields.kernel_field))
    line_starts = np.append(start, line_ends + 1)[:-1]
    lines = np.arange(len(line_ends))
    numbers = line_starts if origin.unit == "byte" else lines
    locations = RecordLocations(origin.file, origin.unit, origin.number + numbers, lines)
    texts = TextBatch(text_buffer, offsets[:-1].copy(), offsets[1:].copy())
    written_bytes = offsets[-1]
    blank_lines = []
    for line in np.flatnonzero(texts.starts == texts.ends).tolist():
        row = RowChunkBuilder()
        _add_line(
            row, locations[line], memoryview(data)[line_starts[line] : line_ends[line]], fields
        )
        if not row.values:
            blank_lines.append(line)
        elif isinstance(text := row.values[0], Skip):
            texts.skips[line] = text
        else:
            texts.starts[line] = written_bytes
            texts.ends[line] = written_bytes + len(text)
            text_buffer.data[written_bytes : written_bytes + len(text)] = text
            written_bytes += len(text)
    rows = RowChunk(
        texts, locations, load_metadata=partial(_parse_row_metadata, data, origin, line_starts)
    )
    return rows.take(np.delete(np.arange(len(texts)), blank_lines)) if blank_lines else rows, len(
        texts
    )


@cache
def _get_decoder(text_field: str | None) -> msgspec.json.Decoder[Any]:
    if text_field is None:
        return msgspec.json.Decoder(dict)
    # With a one-field struct, the decoder skips the other fields without checking their types.
    row_type = msgspec.defstruct("Row", [("text", str)], rename={"text": text_field}, gc=False)
    return msgspec.json.Decoder(row_type)


def _add_line(
    rows: RowChunkBuilder, location: RecordLocation, line: memoryview, fields: FieldSelection
) -> None:
    columns = fields.columns
    try:
        if columns and len(columns) == 1:
            rows.add(location, _get_decoder(columns[0]).decode(line).text.encode() or EMPTY_SKIP)
        else:
            rows.add_record(location, _get_decoder(None).decode(line), fields)
    except msgspec.DecodeError, ValueError, RecursionError:
        # The lenient parser accepts a NaN or invalid UTF-8 in an unused field.
        text = str(line, "utf-8-sig", "surrogateescape").strip()
        if text:
            rows.add_record(location, _parse_leniently(text, fields), fields)


def _parse_leniently(text: str, fields: FieldSelection) -> object:
    try:
        return _validate_record(json.loads(text), fields)
    except RecursionError:
        return Skip("nested too deeply", len(text))
    except ValueError:
        return Skip(NOT_UTF8 if "\0" in text else "broken JSON", len(text))


def _validate_record(record: object, fields: FieldSelection) -> object:
    """Return `record`, or a `Skip` if it is read in full and contains a lone surrogate.

    No tokenizer accepts lone surrogates.
    """
    if fields.text is None:
        try:
            msgspec.json.encode(record)
        except UnicodeError:
            return Skip(NOT_UTF8)
    return record


def read_json_values(
    file: DataFile, stream: IO[bytes], fields: FieldSelection
) -> Iterator[RowChunk]:
    """Incrementally parse the items of a JSON array, or concatenated JSON objects.

    `ijson` is unsuitable: it silently replaces a lone surrogate with "?", and rejects the entire
    file for a NaN or an invalid byte in an unused field.
    """
    text_stream = io.TextIOWrapper(stream, "utf-8-sig", "surrogateescape", newline="")
    buffer = text_stream.read(CHUNK_BYTES)
    in_array = buffer.lstrip().startswith("[")
    position = buffer.index("[") + 1 if in_array else 0
    decoder = json.JSONDecoder()
    rows = RowChunkBuilder()
    row_number = 1
    lines_before = 0
    while True:
        position = _VALUE_SEPARATOR.match(buffer, position).end()  # type: ignore[union-attr]
        if in_array and buffer.startswith("]", position):
            in_array = False
            position += 1
            continue
        location = RecordLocation(file, "row", row_number)
        try:
            record, stop = decoder.raw_decode(buffer, position)
            _check_row_size(stop - position, location)
            position = stop
            rows.add_record(location, _validate_record(record, fields), fields)
            row_number += 1
        except RecursionError:
            raise InputError(f"{location} is nested too deeply. Remove that record.") from None
        except ValueError as error:
            yield rows
            error_offset = getattr(error, "pos", position)
            # A truncated value fails near the end of the buffer, or in an unterminated string.
            may_be_truncated = len(buffer) - error_offset < 16 or "Unterminated" in str(error)
            _check_row_size(len(buffer) - position, location)
            extra_text = (
                text_stream.read(max(CHUNK_BYTES, len(buffer) - position))
                if may_be_truncated
                else ""
            )
            if not extra_text and position == len(buffer) and not in_array:
                return
            if not extra_text:
                line = lines_before + buffer.count("\n", 0, error_offset) + 1
                raise InputError(
                    f"{file.name}, line {line}: invalid or truncated JSON in record {row_number} "
                    f"({getattr(error, 'msg', error)}). Fix it, or save one record per line."
                ) from None
            lines_before += buffer.count("\n", 0, position)
            buffer = buffer[position:] + extra_text
            position = 0
            rows = RowChunkBuilder()


def _check_row_size(size: int, location: RecordLocation) -> None:
    if size > MAX_ROW_BYTES:
        raise InputError(
            f"{location}: a record exceeds {format_bytes(MAX_ROW_BYTES)}. "
            "Save one record per line, and split documents of that size."
        )
