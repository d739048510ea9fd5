"""The read step: read and summarise a task's next batch, on any thread or worker."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from codetok.common.concurrency import map_in_threads
from codetok.corpus.blocks import Block, LineRange, TreeFiles
from codetok.corpus.rows import FieldSelection, RowChunk
from codetok.engine.chunk_filters import apply_filters, compute_chunk_keys
from codetok.engine.ordered_filter import ChunkKeys
from codetok.engine.plan import ReadPosition
from codetok.filters.base import Redactions
from codetok.kernels.arrays import Int64s

_CONNECTIONS_PER_TASK = 4


class ChunkRange(NamedTuple):
    """The block and the row range of one chunk of a batch."""

    block: int
    first_row: int
    row_count: int
    line_count: int  # lines that start in the block, if it is a `LineRange`
    is_file_start: bool


class BatchSummary(NamedTuple):
    """The batch metadata that the select step uses. Row indices are relative to the batch."""

    start: ReadPosition
    end: ReadPosition | None  # None after the task's last batch
    chunk_ranges: list[ChunkRange]
    text_bytes: int
    sizes: Int64s | None  # bytes per row, negative if skipped; None unless `needs_sizes`
    sketches: list[ChunkKeys]  # one per chunk; empty without deduplication

    @property
    def row_count(self) -> int:
        return sum(chunk_range.row_count for chunk_range in self.chunk_ranges)


class ReadOptions(NamedTuple):
    """The read options that all tasks of a source share."""

    fields: FieldSelection
    batch_bytes: int
    max_rows: int
    needs_sizes: bool


class _FilteredChunk(NamedTuple):
    rows: RowChunk
    chunk_range: ChunkRange
    end: ReadPosition
    redactions: Redactions


@dataclass(repr=False)  # Dask logs the arguments of a task that fails.
class ReadCursor:
    """A position in a task. Without a cached open iterator, the block is re-read up to it."""

    blocks: Sequence[Block]  # `blocks[0]` contains `position`.
    position: ReadPosition
    options: ReadOptions
    open_iterators: list[Iterator[_FilteredChunk]] = field(default_factory=list)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"open_iterators": []}

    def take_chunks(self) -> Iterator[_FilteredChunk]:
        try:
            return self.open_iterators.pop()
        except IndexError:
            return _iter_chunks(self.blocks, self.position, self.options)


@dataclass(repr=False)
class RowBatch:
    chunks: list[RowChunk]
    nbytes: int
    next_cursor: ReadCursor | None
    redactions: list[Redactions]  # one per chunk


def read_batch(cursor: ReadCursor) -> tuple[BatchSummary, RowBatch]:
    options = cursor.options
    task_end = ReadPosition(cursor.position.block + len(cursor.blocks))
    chunks = cursor.take_chunks()
    batch_chunks: list[_FilteredChunk] = []
    text_bytes = row_count = 0
    next_cursor = None
    for chunk in chunks:
        batch_chunks.append(chunk)
        text_bytes += chunk.rows.text_bytes
        row_count += chunk.chunk_range.row_count
        is_full = row_count >= options.max_rows or (row_count and text_bytes >= options.batch_bytes)
        if is_full and chunk.end != task_end:
            blocks = cursor.blocks[chunk.end.block - cursor.position.block :]
            next_cursor = ReadCursor(blocks, chunk.end, options, [chunks])
            break
    sizes = None
    if options.needs_sizes:
        sizes = np.concatenate(
            [np.empty(0, np.int64), *(chunk.rows.compute_sizes() for chunk in batch_chunks)]
        )
    chunk_ranges = [chunk.chunk_range for chunk in batch_chunks]
    end = next_cursor.position if next_cursor else None
    summary = BatchSummary(
        cursor.position, end, chunk_ranges, text_bytes, sizes, _compute_keys(batch_chunks, options)
    )
    redactions = [chunk.redactions for chunk in batch_chunks]
    return summary, RowBatch(
        [chunk.rows for chunk in batch_chunks], text_bytes, next_cursor, redactions
    )


def _compute_keys(chunks: list[_FilteredChunk], options: ReadOptions) -> list[ChunkKeys]:
    ordered_filter = options.fields.filters.ordered_filter
    return (
        [compute_chunk_keys(chunk.rows, ordered_filter) for chunk in chunks]
        if ordered_filter
        else []
    )


def read_next_batch(batch: RowBatch) -> tuple[BatchSummary, RowBatch]:
    assert batch.next_cursor
    return read_batch(batch.next_cursor)


def _iter_chunks(
    blocks: Sequence[Block], start: ReadPosition, options: ReadOptions
) -> Iterator[_FilteredChunk]:
    block_readers = zip(blocks, _read_blocks(blocks, options.fields), strict=True)
    for block_index, (block, chunks) in enumerate(block_readers, start.block):
        block_start = start if block_index == start.block else ReadPosition(block_index)
        yield from _iter_block_chunks(block, chunks, block_start, options)


def _read_blocks(blocks: Sequence[Block], fields: FieldSelection) -> Iterator[Iterable[RowChunk]]:
    if all(isinstance(block, LineRange) and block.file.is_remote for block in blocks):
        connection_count = min(len(blocks), _CONNECTIONS_PER_TASK)
        return map_in_threads(lambda block: list(block.read(fields)), blocks, connection_count)
    return (block.read(fields) for block in blocks)


def _iter_block_chunks(
    block: Block, chunks: Iterable[RowChunk], start: ReadPosition, options: ReadOptions
) -> Iterator[_FilteredChunk]:
    """Yield the block's chunks from `start`, split at `options.max_rows` rows and filtered."""
    max_rows = options.max_rows
    is_one_chunk = isinstance(block, LineRange | TreeFiles)
    is_file_start = not (isinstance(block, LineRange) and block.start)
    next_row = complete_chunk_count = 0
    for rows in chunks:
        first_row = next_row
        row_count = len(rows.values)
        next_row += row_count
        is_consumed = complete_chunk_count < start.chunk or (start.row and next_row <= start.row)
        complete_chunk_count += not rows.is_partial
        if is_consumed:
            continue
        for offset in range(max(start.row - first_row, 0), max(row_count, 1), max_rows):
            stop = min(offset + max_rows, row_count)
            part = rows
            if stop - offset < row_count:
                part = replace(
                    rows.take(range(offset, stop)), stored_bytes=0 if offset else rows.stored_bytes
                )
            end = ReadPosition(start.block, first_row + stop)
            if is_one_chunk and stop == row_count:
                end = ReadPosition(start.block + 1)
            chunk_range = ChunkRange(
                start.block, first_row + offset, stop - offset, rows.line_count, is_file_start
            )
            part, redactions = apply_filters(part, options.fields.filters)
            yield _FilteredChunk(part, chunk_range, end, redactions)
