"""Blocks: the parts of a source that any thread or machine can read independently."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, Protocol

from codetok.corpus.readers import csv, json
from codetok.corpus.readers.document import read_document
from codetok.corpus.rows import FieldSelection, RecordLocation, RowChunk, RowChunkBuilder
from codetok.corpus.storage.compression import DECOMPRESSION_ERRORS
from codetok.corpus.storage.datafile import DataFile, PrefetchingFile, SeekableFile
from codetok.errors import InputError, summarize_error
lazy from codetok.corpus.readers.arrow import read_arrow, read_parquet_footer, read_row_group

_READ_ERRORS: tuple[type[Exception], ...] = (*DECOMPRESSION_ERRORS, NotImplementedError)


class Block(Protocol):
    @property
    def size(self) -> int:
        """The size in stored bytes."""

    def read(self, fields: FieldSelection) -> Iterator[RowChunk]:
        """Yield the block's rows. The rows and the chunk boundaries are deterministic."""


@contextmanager
def translate_read_errors(file: DataFile) -> Iterator[None]:
    """Convert a decompression or Arrow error to an `InputError` that names `file`."""
    try:
        yield
    except _READ_ERRORS as error:
        raise InputError(
            f"{file.name} can't be read as {file.compression or file.format}: "
            f"{summarize_error(error)}. If it is truncated, download it again. If it has another "
            "format, set dataset.format."
        ) from error


@dataclass(frozen=True)
class LineRange:
    file: DataFile
    start: int
    size: int

    def read(self, fields: FieldSelection) -> Iterator[RowChunk]:
        yield json.read_line_range(self.file, self.start, self.start + self.size, fields)


@dataclass(frozen=True)
class TreeFiles:
    """A block of files that are one document each."""

    files: tuple[DataFile, ...]

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    def read(self, fields: FieldSelection) -> Iterator[RowChunk]:
        rows = RowChunkBuilder(stored_bytes=self.size)
        for file in self.files:
            rows.add(
                RecordLocation(file),
                read_document(file, fields),
                file.top_level_directory if fields.group else None,
            )
        yield rows


@dataclass(frozen=True)
class StreamedFile:
    """A block for a file without random access, which is read sequentially."""

    file: DataFile

    @property
    def size(self) -> int:
        return self.file.size

    def read(self, fields: FieldSelection) -> Iterator[RowChunk]:
        if self.file.format == "arrow":
            reader = read_arrow
        else:
            reader = {
                "jsonl": json.read_line_stream,
                "json": json.read_json_values,
                "csv": csv.read_csv,
            }[self.file.format]
        is_remote = self.file.is_remote
        raw_file = (
            PrefetchingFile(self.file, fields.connections) if is_remote else SeekableFile(self.file)
        )
        reported_bytes = 0
        with translate_read_errors(self.file):
            for rows in reader(self.file, raw_file.open_decompressed(), fields):
                rows.stored_bytes = raw_file.position - reported_bytes
                reported_bytes = raw_file.position
                yield rows


@dataclass(frozen=True)
class RowGroup:
    file: DataFile
    footer: Any
    index: int
    first_row: int
    row_count: int
    file_row_count: int

    def __getstate__(self) -> dict[str, Any]:
        """Omit the footer, which can take megabytes and contains row values. Workers reload it."""
        return self.__dict__ | {"footer": None}

    @property
    def size(self) -> int:
        return self._estimate_stored_bytes(self.row_count)

    def _estimate_stored_bytes(self, row_count: int) -> int:
        return self.file.size * row_count // max(self.file_row_count, 1)

    def read(self, fields: FieldSelection) -> Iterator[RowChunk]:
        with translate_read_errors(self.file):
            footer = self.footer or _load_cached_footer(self.file)
            for rows in read_row_group(self.file, footer, self.index, self.first_row, fields):
                rows.stored_bytes = self._estimate_stored_bytes(len(rows.values))
                yield rows


@lru_cache(maxsize=16)
def _load_cached_footer(file: DataFile) -> Any:
    return read_parquet_footer(file)


def map_block_files(block: Any, transform: Callable[[DataFile], DataFile]) -> Block:
    """Return a copy of `block` with `transform` applied to each of its files."""
    if isinstance(block, TreeFiles):
        return TreeFiles(tuple(map(transform, block.files)))
    mapped_block: Block = replace(block, file=transform(block.file))
    return mapped_block


def list_row_groups(file: DataFile) -> list[RowGroup]:
    with translate_read_errors(file):
        footer = read_parquet_footer(file)
    groups = []
    first_row = 0
    for index in range(footer.num_row_groups):
        row_count = footer.row_group(index).num_rows
        groups.append(RowGroup(file, footer, index, first_row, row_count, footer.num_rows))
        first_row += row_count
    return groups
