"""Statistics of the rows that were read, and of those that were skipped, by reason."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field

import msgspec

from codetok.common.paths import get_suffix
from codetok.common.text import escape_line_breaks, escape_non_utf8, format_count
from codetok.corpus.rows import RecordLocation, RowChunk, Skip
from codetok.corpus.storage.datafile import DataFile
from codetok.errors import InputError
from codetok.kernels.texts import compute_sizes

MAX_LOCATIONS_PER_REASON = 5
_MAX_REASONS = 50


class ReasonCount(msgspec.Struct):
    """The number of rows with one reason, and the locations of the first few."""

    reason: str
    rows: int
    places: list[str]


class SkipStats(msgspec.Struct):
    """The count and first locations of skipped rows, or parts of rows, for each reason."""

    skipped: dict[str, int] = {}
    locations: dict[str, list[str]] = msgspec.field(default_factory=dict, name="places")

    def record(self, location: RecordLocation | str, *reasons: str) -> None:
        for reason in map(escape_line_breaks, sorted(reasons)):
            if reason not in self.skipped and len(self.skipped) >= _MAX_REASONS:
                reason = "other reasons"
            self.skipped[reason] = self.skipped.get(reason, 0) + 1
            locations = self.locations.setdefault(reason, [])
            if len(locations) < MAX_LOCATIONS_PER_REASON:
                locations.append(escape_line_breaks(escape_non_utf8(str(location))))

    def merge_skips(self, other: SkipStats, *, in_order: bool = True) -> None:
        """Add the skips of `other`. Unless `in_order`, sort them for a deterministic result."""
        _add_counts(self.skipped, other.skipped)
        for reason, other_locations in other.locations.items():
            locations = self.locations.get(reason, []) + other_locations
            if not in_order:
                locations.sort(key=_to_natural_sort_key)
            self.locations[reason] = locations[:MAX_LOCATIONS_PER_REASON]
        if other.skipped and not in_order:
            self.skipped = dict(sorted(self.skipped.items()))
            self.locations = dict(sorted(self.locations.items()))

    @property
    def total(self) -> int:
        return sum(self.skipped.values())

    def list_by_frequency(self) -> list[ReasonCount]:
        by_count = sorted(self.skipped.items(), key=lambda item: -item[1])
        return [
            ReasonCount(reason, row_count, self.locations[reason]) for reason, row_count in by_count
        ]

    def describe(self) -> str:
        return "; ".join(
            f"{entry.reason} ({format_count(entry.rows, 'row')}, first at {entry.places[0]})"
            for entry in self.list_by_frequency()[:5]
        )


class ReadStats(SkipStats):
    """Counts of the rows read and skipped, which can be merged across blocks and workers."""

    rows: int = 0
    text_bytes: int = 0
    stored_bytes: int = 0
    malformed_rows: int = msgspec.field(default=0, name="damaged_rows")
    skipped_bytes: int = 0
    files_by_extension: dict[str, int] = {}
    bytes_by_extension: dict[str, int] = {}

    def count_rows(self, rows: RowChunk) -> None:
        self.stored_bytes += rows.stored_bytes
        for index in rows.skipped_indices:
            if not rows.values[index].is_filtered:
                self.record_skip(rows.values[index], rows.locations[index])
        locations = rows.usable.locations
        sizes = compute_sizes(rows.usable.values)
        self.rows += len(sizes)
        self.text_bytes += int(sizes.sum())
        if rows.is_file_per_row:
            file_counts = self.files_by_extension
            byte_counts = self.bytes_by_extension
            for location, size in zip(locations, sizes.tolist(), strict=True):
                extension = get_suffix(location.file.name) or "(none)"
                file_counts[extension] = file_counts.get(extension, 0) + 1
                byte_counts[extension] = byte_counts.get(extension, 0) + size

    def record_skip(self, skip: Skip, location: RecordLocation | str) -> None:
        self.record(location, skip.reason)
        self.malformed_rows += skip.is_malformed
        self.skipped_bytes += skip.size

    def merge(self, other: ReadStats, *, in_order: bool = True) -> None:
        for name in ("rows", "text_bytes", "stored_bytes", "malformed_rows", "skipped_bytes"):
            setattr(self, name, getattr(self, name) + getattr(other, name))
        for name in ("files_by_extension", "bytes_by_extension"):
            _add_counts(getattr(self, name), getattr(other, name))
        self.merge_skips(other, in_order=in_order)

    def describe_skips(self) -> str:
        """Summarise the skips without the word "rows", since they may be files or directories."""
        return "; ".join(
            f"{reason}: {count:,} ({', and '.join(self.locations[reason][:2])})"
            for reason, count in self.skipped.items()
        )

    def check_malformed_fraction(self, label: str, max_fraction: float, *, finished: bool) -> None:
        """Raise `InputError` if the fraction of malformed rows exceeds `max_fraction`.

        Before the source is `finished`, over 90% of at least 10,000 rows must also be malformed. At
        the end, up to 10 malformed rows are accepted if they are no more than half of the rows.
        """
        row_count = self.rows + self.malformed_rows
        fraction = self.malformed_rows / max(row_count, 1)
        if finished:
            exceeds_limit = fraction > max_fraction and (self.malformed_rows > 10 or fraction > 0.5)
        else:
            exceeds_limit = row_count >= 10_000 and fraction > max(max_fraction, 0.9)
        if exceeds_limit:
            raise InputError(
                f"{label}: {self.malformed_rows:,} of {format_count(row_count, 'record')} can't "
                f"be read, more than the {max_fraction:.0%} that dataset.max_bad_share allows. "
                f"{self.describe_skips()}. Fix them (UTF-8, one record per line), or increase "
                "dataset.max_bad_share."
            )


@dataclass
class FileListing:
    """A source's files, and the statistics of the files that were skipped."""

    files: list[DataFile]
    revision: str | None = None
    skip_stats: ReadStats = field(default_factory=ReadStats)

    def drop_files(self, get_reason: Callable[[DataFile], str]) -> None:
        """Remove and count each file for which `get_reason` returns a non-empty reason."""
        kept = []
        for file in self.files:
            if reason := get_reason(file):
                self.skip_stats.record_skip(Skip(reason, file.size, is_malformed=False), file.name)
            else:
                kept.append(file)
        self.files = kept


def _add_counts(totals: dict[str, int], counts: dict[str, int]) -> None:
    for key, count in counts.items():
        totals[key] = totals.get(key, 0) + count


def _to_natural_sort_key(location: str) -> list[str | int]:
    """Return a sort key that compares digit runs as integers, so line 9 precedes line 10."""
    return [
        int(part) if index % 2 else part
        for index, part in enumerate(re.split("([0-9]+)", location))
    ]
