"""Run an ordered filter in the driver, and track the location of each kept document."""

from bisect import bisect_right
from typing import NamedTuple

import msgspec
import numpy as np

from codetok.corpus.rows import DuplicateMatch, RecordLocations, RowChunk, format_location
from codetok.filters.base import DocumentFilter
from codetok.kernels.arrays import Int64s, UInt64s


class Origins(msgspec.Struct):
    """Document locations: one file per document, or one file for all of them."""

    names: list[str]
    unit: str
    numbers: bytes  # int64

    def take(self, row_indices: Int64s) -> Origins:
        names = (
            [self.names[row] for row in row_indices.tolist()] if self.unit == "file" else self.names
        )
        return Origins(
            names, self.unit, np.frombuffer(self.numbers, np.int64)[row_indices].tobytes()
        )

    def format_location(self, row: int) -> str:
        number = np.frombuffer(self.numbers, np.int64).item(row)
        return format_location(self.names[row if self.unit == "file" else 0], self.unit, number)


class ChunkKeys(NamedTuple):
    """A chunk's filter keys, which the driver compares with those of all earlier rows."""

    keys: UInt64s
    origins: Origins
    lines: Int64s | None  # each row's line offset within its block

    @classmethod
    def from_rows(cls, rows: RowChunk, keys: UInt64s) -> ChunkKeys:
        locations = rows.locations
        if isinstance(locations, RecordLocations):
            origins = Origins([locations.file.name], locations.unit, locations.numbers.tobytes())
            return cls(keys, origins, locations.lines if locations.unit == "byte" else None)
        names = [
            location.file.name
            for location in (locations if rows.is_file_per_row else locations[:1])
        ]
        numbers = np.array([location.number for location in locations], np.int64)
        unit = locations[0].unit if locations else "file"
        return cls(keys, Origins(names, unit, numbers.tobytes()), None)

    def resolve_origins(self, first_line: int) -> Origins:
        """Return `origins` with line numbers, if `first_line` of the range is known (non-zero)."""
        if not first_line or self.lines is None:
            return self.origins
        return Origins(self.origins.names, "line", (first_line + self.lines).tobytes())


class KeptDocuments(msgspec.Struct):
    """The keys and locations of kept documents, as the journal stores them."""

    keys: bytes
    origins: Origins


class KeptDocumentIndex:
    """An ordered filter's state, with the location of each document in it."""

    def __init__(self, ordered_filter: DocumentFilter) -> None:
        self.drop_reason = ordered_filter.drop_reasons[0]
        self._state = ordered_filter.create_ordered_state()
        self._origins: list[Origins] = []
        self._first_indices: list[int] = []  # the first document index of each item of `_origins`

    @property
    def count(self) -> int:
        return self._state.count

    def find_matches(self, keys: UInt64s, origins: Origins) -> dict[int, DuplicateMatch]:
        """Return the kept document that each row matches, if any. Every other row is kept."""
        first_index = self.count
        matches = self._state.find_matches(keys)
        kept_rows = np.delete(np.arange(len(keys)), list(matches))
        self._record_origins(first_index, origins.take(kept_rows))
        return {
            row: DuplicateMatch(self._format_location(document_index), similarity)
            for row, (document_index, similarity) in matches.items()
        }

    def add(self, kept: KeptDocuments) -> None:
        first_index = self.count
        count = len(np.frombuffer(kept.origins.numbers, np.int64))
        self._state.add(np.frombuffer(kept.keys, np.uint64).reshape(count, -1))
        self._record_origins(first_index, kept.origins)

    def truncate(self, count: int) -> None:
        while self._first_indices and self._first_indices[-1] >= count:
            self._first_indices.pop()
            self._origins.pop()
        self._state.truncate(count)

    def _record_origins(self, first_index: int, origins: Origins) -> None:
        if self.count > first_index:
            self._first_indices.append(first_index)
            self._origins.append(origins)

    def _format_location(self, document_index: int) -> str:
        group_index = bisect_right(self._first_indices, document_index) - 1
        return self._origins[group_index].format_location(
            document_index - self._first_indices[group_index]
        )
