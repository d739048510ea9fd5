"""A source's packed sequences, stored in one part file per task until shuffled into shards."""

from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from codetok.artefact.manifest import CleaningStats
from codetok.common.files import compute_xxh3, sync_to_disk, translate_write_errors
from codetok.corpus.holdout import SplitStats
from codetok.corpus.read import Corpus
from codetok.corpus.stats import SkipStats
from codetok.engine.filtering import SourceFilter, measure_valid_journal_bytes
from codetok.engine.journal import Journal
from codetok.engine.plan import ReadPosition, ResumeState
from codetok.engine.runner import TaskResult
from codetok.packing.index import SPLITS, PackTotals, Split
from codetok.packing.tasks import (
    PartResult,
    PartTotals,
    get_part_path,
    save_part,
)


class StoredSequences(NamedTuple):
    path: Path
    offset: int
    sequence_count: int


class _PartJournalEntry(msgspec.Struct):
    start: ReadPosition
    resume_state: ResumeState = msgspec.field(name="bookmark")
    split_stats: SplitStats = msgspec.field(name="tally")
    totals: PartTotals
    checksum: str


class SourceParts:
    """The engine job that packs one source. Its journal lists the parts synced to disk."""

    task: tuple[Any, ...]
    source_filter: SourceFilter | None = None
    should_checkpoint = False  # `record_result` saves each part.

    def __init__(self, corpus: Corpus, directory: Path, record_bytes: int) -> None:
        self.corpus = corpus
        self.directory = directory
        self.split_stats = SplitStats.create_counts_only(corpus.source)
        self.resume_state = ResumeState()
        self.totals = {split: PackTotals() for split in SPLITS}
        self.not_rendered = SkipStats()
        self.dropped = SkipStats()
        self.warnings: set[str] = set()
        self._record_bytes = record_bytes
        self._sequence_counts_by_start: dict[ReadPosition, tuple[int, int]] = {}
        self._journal = Journal(directory / "journal", _PartJournalEntry)
        filter_journal_bytes = measure_valid_journal_bytes(directory)
        for entry in self._journal.replay():
            if (
                not self._is_part_intact(entry)
                or entry.resume_state.filter_journal_bytes > filter_journal_bytes
            ):
                break  # This part and all later parts are rebuilt.
            self.split_stats.merge(entry.split_stats, in_order=corpus.is_read_in_order)
            self.resume_state = entry.resume_state
            self._add_entry(entry)

    @property
    def part_count(self) -> int:
        return len(self._sequence_counts_by_start)

    @property
    def cleaning(self) -> CleaningStats | None:
        return self.source_filter.summarize(self.split_stats.stats) if self.source_filter else None

    @property
    def stored_bytes(self) -> int:
        return self._record_bytes * sum(totals.rows for totals in self.totals.values())

    def list_stored_sequences(self, split: Split) -> list[StoredSequences]:
        """List the parts' sequences of `split` in source order, regardless of completion order."""
        stored = []
        for start, (train_count, validation_count) in sorted(
            self._sequence_counts_by_start.items()
        ):
            path = get_part_path(self.directory, start)
            if split == "train":
                stored.append(StoredSequences(path, 0, train_count))
            else:
                stored.append(
                    StoredSequences(path, train_count * self._record_bytes, validation_count)
                )
        return stored

    def record_result(self, result: TaskResult) -> None:
        part: PartResult = result.value
        path = get_part_path(self.directory, result.start)
        checksum = save_part(path, part.unsaved_records) if part.unsaved_records else part.checksum
        with translate_write_errors(path):
            sync_to_disk(path)
        entry = _PartJournalEntry(
            result.start, result.resume_state, result.split_stats, part.totals, checksum
        )
        self._journal.append(entry)
        self._add_entry(entry)

    def save(self) -> None:
        """Do nothing: `record_result` has already saved every part."""

    def _is_part_intact(self, entry: _PartJournalEntry) -> bool:
        path = get_part_path(self.directory, entry.start)
        return path.is_file() and compute_xxh3(path) == entry.checksum

    def _add_entry(self, entry: _PartJournalEntry) -> None:
        part_totals = entry.totals
        self._sequence_counts_by_start[entry.start] = (
            part_totals.train.rows,
            part_totals.validation.rows,
        )
        self.totals["train"].add(part_totals.train)
        self.totals["validation"].add(part_totals.validation)
        self.not_rendered.merge_skips(
            part_totals.not_rendered, in_order=self.corpus.is_read_in_order
        )
        self.dropped.merge_skips(part_totals.dropped, in_order=self.corpus.is_read_in_order)
        self.warnings.update(part_totals.warnings)
