"""The output of the readers: chunks of rows with their source locations."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from codetok.common.languages import METADATA_COLUMNS, detect_file_language, detect_row_language
from codetok.common.text import format_bytes
from codetok.corpus.storage.datafile import DataFile
from codetok.errors import InputError
from codetok.filters.registry import FilterChain
from codetok.kernels.arrays import Int64s
from codetok.kernels.texts import TextBatch, compute_sizes, take_items
lazy from codetok.messages.schemas.detection import extract_record_texts

MAX_ROW_BYTES = 256_000_000
MAX_CHUNK_ROWS = 4096  # of a Parquet or Arrow file


class RecordLocation(NamedTuple):
    file: DataFile
    unit: str = "file"  # or "byte", "line", "row"
    number: int = 0
    line: int = 0  # for unit "byte": the line number, or 0 if it is not known

    def __str__(self) -> str:
        if self.line:
            return format_location(self.file.name, "line", self.line)
        return format_location(self.file.name, self.unit, self.number)


def format_location(name: str, unit: str, number: int) -> str:
    if unit == "file":
        return name
    return f"{name}, {'byte offset' if unit == 'byte' else unit} {number}"


class DuplicateMatch(NamedTuple):
    location: str
    similarity: float


class Skip(NamedTuple):
    """A row that can't be used. Only malformed rows count towards `max_bad_share`."""

    reason: str
    size: int = 0
    is_malformed: bool = True
    is_filtered: bool = False  # A filter dropped it. Filters have their own statistics.
    duplicate_of: DuplicateMatch | None = None  # the kept document that it duplicates

    @classmethod
    def from_filter(
        cls, reason: str, size: int, duplicate_of: DuplicateMatch | None = None
    ) -> Skip:
        return cls(reason, size, is_malformed=False, is_filtered=True, duplicate_of=duplicate_of)


class SizeLimit(NamedTuple):
    """A limit on the size of a document."""

    max_bytes: int
    context: str  # for the error message, such as "for one document"

    def check_rows(self, rows: RowChunk) -> None:
        sizes = compute_sizes(rows.usable.values)
        if sizes.max(initial=0) > self.max_bytes:
            location = rows.usable.locations[int(sizes.argmax())]
            raise InputError(
                f"{location}: a document of {format_bytes(int(sizes.max()))} "
                f"exceeds {format_bytes(self.max_bytes)}, the most allowed {self.context}. "
                "Split it, or exclude it."
            )


@dataclass(frozen=True)
class FieldSelection:
    """What to extract from each row: the `text` fields, concatenated, or else the full record."""

    text: tuple[str, ...] | None = None
    group: str | None = None
    chat: bool = False  # Extract the text of a conversation's messages.
    use_kernel: bool = False  # Parse to `TextBatch` with a kernel, for large corpora.
    notebook_cells: bool = True
    size_limit: SizeLimit | None = None
    keeps_records: bool = False  # Fill `RowChunk.records` too.
    filters: FilterChain = field(default_factory=FilterChain)
    held_out_hashes: frozenset[int] = frozenset()  # of texts that an earlier job held out
    connections: int = 1  # for each remote file that is read sequentially

    @property
    def columns(self) -> tuple[str, ...] | None:
        return self.text and (*self.text, *([self.group] if self.group else []))

    @property
    def kernel_field(self) -> str | None:
        """The field for a kernel to extract, or None unless `use_kernel` is set with one column."""
        columns = self.columns or ()
        return columns[0] if self.use_kernel and len(columns) == 1 else None


@dataclass(frozen=True, eq=False)
class RecordLocations(Sequence[RecordLocation]):
    """Locations in one file, stored as arrays. Each `RecordLocation` is created on access."""

    file: DataFile
    unit: str
    numbers: Int64s
    # For unit "byte": each row's 0-based line index in its range, and the range's first line
    # number.
    lines: Int64s | None = None
    first_line: int = 0

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, index: Any) -> Any:
        is_known = self.first_line and self.lines is not None
        line = self.first_line + int(self.lines[index]) if is_known else 0  # type: ignore[index]
        return RecordLocation(self.file, self.unit, int(self.numbers[index]), line)

    def __iter__(self) -> Iterator[RecordLocation]:
        lines: Iterable[int] = repeat(0)
        if self.first_line and self.lines is not None:
            lines = (self.first_line + self.lines).tolist()
        return map(
            RecordLocation, repeat(self.file), repeat(self.unit), self.numbers.tolist(), lines
        )

    def take(self, indices: ArrayLike) -> RecordLocations:
        indices = np.asarray(indices, np.int64)
        lines = None if self.lines is None else self.lines[indices]
        return RecordLocations(self.file, self.unit, self.numbers[indices], lines, self.first_line)


@dataclass
class RowChunk:
    """Part of a block. A value is UTF-8 text, a record or a Skip."""

    values: Sequence[Any] = ()
    locations: Sequence[RecordLocation] = ()
    groups: Sequence[str | None] = ()  # may be empty if no row has a group
    stored_bytes: int = 0  # the number of source bytes that this chunk covers
    line_count: int = 0  # for a `LineRange` block: the number of lines that start in it
    is_partial: bool = False  # The chunk is too large for memory, and continues in the next part.
    records: dict[int, dict[str, Any]] = field(default_factory=dict)  # by `RecordLocation.number`
    # Each row's language, repository and path fields, by `RecordLocation.number`. A fast reader
    # doesn't parse them, and sets `load_metadata`, which parses one row on demand.
    metadata: dict[int, dict[str, Any]] = field(default_factory=dict)
    load_metadata: Callable[[int], dict[str, Any]] | None = None

    def get_language(self, location: RecordLocation) -> str:
        if location.unit == "file":
            return detect_file_language(location.file.name)
        return detect_row_language(self.get_metadata(location))

    def get_metadata(self, location: RecordLocation) -> dict[str, Any]:
        if self.load_metadata:
            return self.load_metadata(location.number)
        return self.metadata.get(location.number, {})

    @cached_property
    def skipped_indices(self) -> list[int]:
        """The indices of the values that are a `Skip`, in ascending order."""
        if isinstance(self.values, TextBatch):
            return sorted(self.values.skips)
        return [index for index, value in enumerate(self.values) if isinstance(value, Skip)]

    @property
    def is_file_per_row(self) -> bool:
        """Whether each row is an entire file, as in a source tree."""
        return bool(self.locations) and self.locations[0].unit == "file"

    @property
    def usable(self) -> RowChunk:
        # Caching `self` would create a reference cycle, which delays freeing the text.
        return self._without_skipped if self.skipped_indices else self

    @cached_property
    def _without_skipped(self) -> RowChunk:
        return self.take(np.delete(np.arange(len(self.values)), self.skipped_indices))

    @property
    def text_bytes(self) -> int:
        return int(compute_sizes(self.usable.values).sum())

    def compute_sizes(self) -> Int64s:
        """Return the size that each row counts towards `max_bytes`, or -1 for a skipped row."""
        values = self.values
        if not isinstance(values, TextBatch):
            values = [str(value) if isinstance(value, dict) else value for value in values]
        sizes = compute_sizes(values)
        sizes[self.skipped_indices] = -1
        return sizes

    def take(self, indices: ArrayLike) -> RowChunk:
        return replace(
            self,
            values=take_items(self.values, indices),
            locations=take_items(self.locations, indices),
            groups=take_items(self.groups, indices) if self.groups else (),
        )

    def with_skips(self, skips: Mapping[int, Skip]) -> RowChunk:
        if not skips:
            return self
        if isinstance(self.values, TextBatch):
            return replace(self, values=replace(self.values, skips={**self.values.skips, **skips}))
        return replace(
            self, values=[skips.get(index, value) for index, value in enumerate(self.values)]
        )

    def with_first_line(self, first_line: int) -> RowChunk:
        """Return the chunk with line numbers in its locations. Its block starts at `first_line`."""
        if not (
            first_line
            and isinstance(self.locations, RecordLocations)
            and self.locations.unit == "byte"
        ):
            return self
        return replace(self, locations=replace(self.locations, first_line=first_line))


@dataclass
class RowChunkBuilder(RowChunk):
    """A mutable `RowChunk` that a reader appends rows to."""

    values: list[Any] = field(default_factory=list)
    locations: list[RecordLocation] = field(default_factory=list)
    groups: list[str | None] = field(default_factory=list)

    def add(self, location: RecordLocation, value: Any, group: str | None = None) -> None:
        self.locations.append(location)
        self.values.append(value)
        self.groups.append(group)

    def add_record(self, location: RecordLocation, record: object, fields: FieldSelection) -> None:
        if isinstance(record, Skip):
            self.add(location, record)
        elif not isinstance(record, dict):
            self.add(location, Skip("not an object with fields"))
        elif fields.text is None and not fields.chat:
            self.add(location, record)
        elif fields.group and get_field(record, fields.group) in (None, ""):
            self.add(location, Skip(f"no {fields.group}"))
        else:
            group = str(get_field(record, fields.group)) if fields.group else None
            self.add(location, _extract_text(record, fields), group)
            metadata_names = METADATA_COLUMNS.intersection(record)
            if metadata_names:
                self.metadata[location.number] = {name: record[name] for name in metadata_names}
            if fields.keeps_records:
                self.records[location.number] = record


def match_field_name(field_name: str, names: Iterable[str]) -> str | None:
    """Return `field_name` if it is in `names`, or else its unique match, or else None.

    Matching ignores letter case and surrounding whitespace.
    """
    matches = [name for name in names if name.strip().lower() == field_name.strip().lower()]
    return field_name if field_name in matches else matches[0] if len(matches) == 1 else None


def get_field(record: dict[str, Any], name: str) -> Any:
    return record[name] if name in record else record.get(match_field_name(name, record) or name)


def _extract_text(record: dict[str, Any], fields: FieldSelection) -> bytes | Skip:
    if fields.chat:
        texts = extract_record_texts(record)
        if texts is None:
            return Skip("not a conversation")
        try:
            return "\n".join(texts).encode() or EMPTY_SKIP
        except UnicodeError:
            return Skip(NOT_UTF8, sum(map(len, texts)))
    parts = [get_field(record, name) for name in fields.text or ()]
    for name, part in zip(fields.text or (), parts, strict=True):
        if part is None:
            return create_missing_field_skip(name)
        if not isinstance(part, str | bytes):
            return Skip(f"{name} is not text")
    try:
        text = "".join(part if isinstance(part, str) else part.decode() for part in parts)
        return text.encode() or EMPTY_SKIP
    except UnicodeError:
        return Skip(NOT_UTF8, sum(map(len, parts)))


def create_missing_field_skip(name: str) -> Skip:
    return Skip(f"{name} is null or missing")


EMPTY_SKIP = Skip("empty", is_malformed=False)
NOT_UTF8 = "not valid UTF-8"
