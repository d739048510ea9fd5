"""Readers for Parquet, by row group and column, and for Arrow IPC files."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from codetok.common.languages import METADATA_COLUMNS
from codetok.corpus.readers import json
from codetok.corpus.rows import (
    EMPTY_SKIP,
    MAX_CHUNK_ROWS,
    NOT_UTF8,
    FieldSelection,
    RecordLocations,
    RowChunk,
    RowChunkBuilder,
    Skip,
    create_missing_field_skip,
    match_field_name,
)
from codetok.corpus.storage.datafile import STREAM_BUFFER_BYTES, DataFile, SeekableFile
from codetok.kernels.arrays import PADDING
from codetok.kernels.texts import TextBatch
lazy from codetok.kernels.utf8 import is_utf8_batch

# A dictionary stores a repeated text once, so a few stored bytes can decode to gigabytes.
MAX_DECODED_BYTES = 64_000_000
_PARTS_PER_BATCH = 8  # Each worker has several parts in memory, so they are smaller.
_MAX_UNPROBED_BATCHES = 200
_TEXT_TYPES = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())


def read_parquet_footer(file: DataFile) -> Any:
    return pq.read_metadata(SeekableFile(file))


def read_column_names(file: DataFile) -> list[str]:
    return list(read_parquet_footer(file).schema.to_arrow_schema().names)


def read_row_group(
    file: DataFile, footer: Any, group_index: int, first_row: int, fields: FieldSelection
) -> Iterator[RowChunk]:
    source = _CachingFile(file)
    group_metadata = footer.row_group(group_index)
    parquet = _open_parquet(source, footer, group_metadata)
    columns = _select_columns(parquet.schema_arrow.names, fields)
    chunk_rows = (
        json.CHUNK_BYTES * group_metadata.num_rows // max(group_metadata.total_byte_size, 1)
    )
    chunk_rows = min(max(chunk_rows, 1), MAX_CHUNK_ROWS)
    row_bytes = _estimate_max_row_bytes(source, footer, group_index, columns)
    source.is_caching = False
    batch_rows = min(chunk_rows, _count_rows_within(MAX_DECODED_BYTES, row_bytes))
    batches = parquet.iter_batches(batch_rows, [group_index], columns, use_threads=False)
    return _iter_chunks(file, batches, first_row, chunk_rows, fields)


class _CachingFile(SeekableFile):
    """Caches the ranges read while probing a dictionary page, so they are downloaded once."""

    def __init__(self, file: DataFile) -> None:
        super().__init__(file)
        self.is_caching = file.is_remote
        self._cached_ranges = dict[tuple[int, int], bytes]()

    def fetch(self, start: int, end: int) -> bytes:
        content = self._cached_ranges.pop((start, end), None) or super().fetch(start, end)
        if self.is_caching:
            self._cached_ranges[start, end] = content
        return content


def _open_parquet(source: SeekableFile, footer: Any, group_metadata: Any, **options: Any) -> Any:
    return pq.ParquetFile(
        source,
        metadata=footer,
        # Buffering costs a copy, so it is enabled only for a large row group.
        buffer_size=STREAM_BUFFER_BYTES * (group_metadata.total_byte_size > MAX_DECODED_BYTES),
        pre_buffer=False,
        page_checksum_verification=True,
        **options,
    )


def _estimate_max_row_bytes(
    source: SeekableFile, footer: Any, group_index: int, columns: list[str]
) -> int:
    """Return an upper bound on the decoded bytes of a row's dictionary or delta-encoded values."""
    group_metadata = footer.row_group(group_index)
    max_row_bytes = 0
    for column in map(group_metadata.column, range(group_metadata.num_columns)):
        path = column.path_in_schema
        size = column.total_uncompressed_size
        is_read = any(path == name or path.startswith(f"{name}.") for name in columns)
        if not is_read or column.physical_type != "BYTE_ARRAY":
            continue
        batch_count = group_metadata.num_rows // _count_rows_within(MAX_DECODED_BYTES, size)
        if column.has_dictionary_page and batch_count > _MAX_UNPROBED_BATCHES:
            # The column size is too loose a bound here, so inspect the dictionary.
            parquet = _open_parquet(source, footer, group_metadata, read_dictionary=[path])
            first_batch = next(parquet.iter_batches(1, [group_index], [path], use_threads=False))
            max_row_bytes += _measure_longest_entry(first_batch.column(0))
        elif column.has_dictionary_page or "DELTA_BYTE_ARRAY" in column.encodings:
            max_row_bytes += size
    return max_row_bytes


def _measure_longest_entry(array: Any) -> int:
    """Return the byte length of the longest dictionary entry, summed over nested fields."""
    if pa.types.is_dictionary(array.type):
        with suppress(pa.ArrowNotImplementedError):  # Its values aren't text.
            return int(pc.max(pc.binary_length(array.dictionary)).as_py() or 0)
    elif pa.types.is_struct(array.type):
        return sum(map(_measure_longest_entry, array.flatten()))
    elif pa.types.is_list(array.type) or pa.types.is_large_list(array.type):
        return _measure_longest_entry(array.values)
    return 0


def _count_rows_within(size: int, row_bytes: int) -> int:
    return max(size // max(row_bytes, 1), 1)


def read_arrow(file: DataFile, stream: Any, fields: FieldSelection) -> Iterator[RowChunk]:
    if stream.peek(6).startswith(b"ARROW1"):
        reader = pa.ipc.open_file(stream)
        batches = map(reader.get_batch, range(reader.num_record_batches))
    else:
        reader = batches = pa.ipc.open_stream(stream)
    columns = _select_columns(reader.schema.names, fields)
    first_row = 0
    for batch in batches:
        yield from _iter_chunks(file, [batch.select(columns)], first_row, MAX_CHUNK_ROWS, fields)
        first_row += batch.num_rows


def _select_columns(names: list[str], fields: FieldSelection) -> list[str]:
    if fields.columns is None:
        return names
    # If no selected column exists, read one column so that its rows are counted as skipped.
    matches = (match_field_name(column, names) for column in fields.columns)
    selected = list(filter(None, matches)) or names[:1]
    return list(dict.fromkeys([*selected, *(name for name in names if name in METADATA_COLUMNS)]))


def _iter_chunks(
    file: DataFile, batches: Iterable[Any], row_offset: int, chunk_rows: int, fields: FieldSelection
) -> Iterator[RowChunk]:
    """Yield chunks of `chunk_rows` rows, split into parts if they decode to too many bytes."""
    for slices, is_partial in _slice_batches(batches, chunk_rows):
        row_numbers = row_offset + 1 + np.arange(sum(part.num_rows for part in slices))
        locations = RecordLocations(file, "row", row_numbers)
        row_offset += len(row_numbers)
        texts = _extract_texts(slices, fields)
        if texts is not None:
            yield RowChunk(
                texts,
                locations,
                is_partial=is_partial,
                load_metadata=_create_metadata_loader(slices, row_numbers[0]),
            )
            continue
        rows = RowChunkBuilder(is_partial=is_partial)
        for location, record in zip(
            locations, chain.from_iterable(map(_to_records, slices)), strict=True
        ):
            rows.add_record(location, record, fields)
        yield rows


def _create_metadata_loader(
    slices: list[Any], first_row_number: int
) -> Callable[[int], dict[str, Any]]:
    columns = pa.Table.from_batches(slices).remove_column(0)

    def load_metadata(row_number: int) -> dict[str, Any]:
        [row] = (
            _to_records(columns.slice(row_number - first_row_number, 1))
            if columns.num_columns
            else [{}]
        )
        return row if isinstance(row, dict) else {}

    return load_metadata


def _slice_batches(batches: Iterable[Any], chunk_rows: int) -> Iterator[tuple[list[Any], bool]]:
    """Yield the batch slices of each part, and whether its chunk continues in the next part."""
    slices: list[Any] = []
    size = 0
    remaining_rows = chunk_rows
    part_bytes = MAX_DECODED_BYTES // _PARTS_PER_BATCH
    for batch in batches:
        row_bytes = sum(
            map(_measure_longest_entry, batch.columns)
        ) + batch.get_total_buffer_size() // max(batch.num_rows, 1)
        start = 0
        while start < batch.num_rows:
            if size >= part_bytes:
                yield slices, True
                slices = []
                size = 0
            slice_rows = min(remaining_rows, _count_rows_within(part_bytes, row_bytes))
            part = batch.slice(start, slice_rows) if start or slice_rows < len(batch) else batch
            slices.append(part)
            size += part.num_rows * row_bytes
            start += part.num_rows
            remaining_rows -= part.num_rows
            if not remaining_rows:
                yield slices, False
                slices = []
                size = 0
                remaining_rows = chunk_rows
    if slices:
        yield slices, False


def _extract_texts(slices: list[Any], fields: FieldSelection) -> TextBatch | None:
    """Copy the text column from Arrow's buffers, or return None if it needs per-row parsing."""
    name = fields.kernel_field
    if not name or slices[0].schema.names[0] != name or slices[0].schema[0].type not in _TEXT_TYPES:
        return None
    column = pa.concat_arrays([part.column(0) for part in slices]).cast(pa.large_binary())
    validity_bitmap, offsets, content = column.buffers()
    offsets = np.frombuffer(offsets, np.int64, len(column) + 1).copy()
    data = np.empty(offsets[-1] + PADDING, np.uint8)
    data[: offsets[-1]] = np.frombuffer(content or b"", np.uint8, offsets[-1])
    if not is_utf8_batch(data, offsets):
        return None
    skips = dict.fromkeys(np.flatnonzero(np.diff(offsets) == 0).tolist(), EMPTY_SKIP)
    if column.null_count:
        is_valid = np.unpackbits(
            np.frombuffer(validity_bitmap, np.uint8), count=len(column), bitorder="little"
        )
        skips |= dict.fromkeys(
            np.flatnonzero(is_valid == 0).tolist(), create_missing_field_skip(name)
        )
    return TextBatch(data, offsets[:-1], offsets[1:], skips)


def _to_records(batch: Any) -> list[Any]:
    try:
        return list(batch.to_pylist())
    except UnicodeDecodeError:
        if batch.num_rows == 1:
            return [Skip(NOT_UTF8)]
        return [
            record for row in range(batch.num_rows) for record in _to_records(batch.slice(row, 1))
        ]
