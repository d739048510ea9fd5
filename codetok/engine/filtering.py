"""Cleaning in the select step: deduplication, and the log of drops and redactions."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from pathlib import Path

import msgspec

from codetok.artefact.manifest import CleaningStats, DocumentTotals
from codetok.common.files import replace_atomically
from codetok.common.paths import get_glob_root
from codetok.common.text import escape_non_utf8
from codetok.corpus.read import Corpus
from codetok.corpus.rows import RowChunk, Skip
from codetok.corpus.stats import ReadStats
from codetok.engine.journal import Journal
from codetok.engine.ordered_filter import ChunkKeys, KeptDocumentIndex, KeptDocuments, Origins
from codetok.filters.base import Redactions
from codetok.kernels.arrays import Int64s, UInt64s

JOURNAL_FILE_NAME = "screened"
REDACTED = "redacted"
_MAX_REPORTED_DIRECTORIES = 5
_DIRECTORY_DEPTH = 2


class FilterLogEntry(msgspec.Struct, omit_defaults=True):
    """A line of left_out.jsonl: a dropped document or a redacted secret."""

    path: str
    reason: str
    bytes: int  # dropped bytes; 0 for a redaction
    twin: str = ""
    similarity: float = 0
    secret: str = ""  # the secret's type, never its value
    line: int = 0


class FilterJournalRecord(msgspec.Struct):
    """The log entries and the kept documents' keys for one group of batches."""

    log_entries: list[FilterLogEntry] = msgspec.field(name="left_out")
    originals: list[KeptDocuments]


def iter_filter_log_entries(
    rows: RowChunk, redactions: Redactions, selected_indices: Int64s | None
) -> Iterator[FilterLogEntry]:
    """Yield the drops and redactions of `rows` at `selected_indices` (all rows if None)."""
    affected_indices = {*rows.skipped_indices, *redactions}
    for row in sorted(
        affected_indices
        if selected_indices is None
        else affected_indices.intersection(selected_indices.tolist())
    ):
        value = rows.values[row]
        path = str(rows.locations[row])
        if not isinstance(value, Skip):
            for secret_type, line in redactions[row]:
                yield FilterLogEntry(path, REDACTED, 0, secret=secret_type, line=line)
        elif value.is_filtered:
            yield FilterLogEntry(path, value.reason, value.size, *value.duplicate_of or ())


def measure_valid_journal_bytes(directory: Path) -> int:
    """Return the size of the journal's valid prefix. A resume state beyond it is unusable."""
    journal = Journal(directory / JOURNAL_FILE_NAME, msgspec.Raw)
    for _ in journal.replay():
        pass
    return journal.size


class SourceFilter:
    """One source's cleaning state. Sources that share an index must be filtered sequentially."""

    def __init__(
        self, corpus: Corpus, index: KeptDocumentIndex | None, directory: Path | None
    ) -> None:
        """Keep only totals, and no journal, if `directory` is None."""
        self._corpus = corpus
        self._index = index if corpus.drops_duplicates else None
        self._journal = (
            Journal(directory / JOURNAL_FILE_NAME, FilterJournalRecord) if directory else None
        )
        self._dropped_by_reason: dict[str, DocumentTotals] = {}
        self._dropped_bytes_by_directory = Counter[str]()
        self._redaction_count = self._redacted_document_count = 0
        self._committed_count = 0  # index size before the current batch
        self._roots = [_to_path_prefix(path) for path in corpus.source.paths]

    def resume(self, journal_bytes: int) -> None:
        """Restore the totals and the index from the first `journal_bytes` bytes of the journal."""
        for record in self._journal.replay(journal_bytes) if self._journal else ():
            self._accumulate_totals(record.log_entries)
            for kept_documents in record.originals:
                assert self._index
                self._index.add(kept_documents)

    def find_duplicates(
        self,
        chunks: Sequence[ChunkKeys],
        first_lines: list[int],
        row_indices: Int64s,
        sizes: Int64s,
    ) -> dict[int, Skip]:
        """Return a Skip for each duplicate in `row_indices`. Call `commit_kept_rows` next."""
        assert self._index
        self._committed_count = self._index.count
        skips = {}
        for first_row, keys, origins, local_indices in _group_by_chunk(
            chunks, first_lines, row_indices
        ):
            for index, match in self._index.find_matches(keys, origins).items():
                row = first_row + local_indices.item(index)
                skips[row] = Skip.from_filter(self._index.drop_reason, sizes.item(row), match)
        return skips

    def commit_kept_rows(
        self, chunks: Sequence[ChunkKeys], first_lines: list[int], kept_indices: Int64s
    ) -> list[KeptDocuments]:
        """Retain only `kept_indices`, the batch's sampled non-duplicates, in the index."""
        assert self._index
        kept_by_chunk = [
            KeptDocuments(keys.tobytes(), origins)
            for _, keys, origins, _ in _group_by_chunk(chunks, first_lines, kept_indices)
        ]
        if self._index.count != self._committed_count + len(kept_indices):
            self._index.truncate(self._committed_count)
            for kept_documents in kept_by_chunk:
                self._index.add(kept_documents)
        return kept_by_chunk

    def record(self, record: FilterJournalRecord) -> int:
        """Add `record` to the totals and the journal, and return the journal's size in bytes."""
        self._accumulate_totals(record.log_entries)
        if not self._journal:
            return 0
        self._journal.append(record)
        return self._journal.size

    def iter_log_entries(self) -> Iterator[FilterLogEntry]:
        assert self._journal
        for record in Journal(self._journal.path, FilterJournalRecord).replay(self._journal.size):
            yield from record.log_entries

    def _accumulate_totals(self, entries: Iterable[FilterLogEntry]) -> None:
        last_redacted = None
        for entry in entries:
            if entry.reason == REDACTED:
                self._redaction_count += 1
                self._redacted_document_count += entry.path != last_redacted
                last_redacted = entry.path
                continue
            totals = self._dropped_by_reason.setdefault(entry.reason, DocumentTotals())
            totals.documents += 1
            totals.bytes += entry.bytes
            if self._corpus.is_tree:
                self._dropped_bytes_by_directory[self._get_directory_label(entry.path)] += (
                    entry.bytes
                )

    def _get_directory_label(self, path: str) -> str:
        """Return the leading directories of `path`, with its root's name if there are several."""
        root = next(filter(path.startswith, self._roots), "")
        components = path.removeprefix(root).split("/")[:-1]
        if len(self._roots) > 1:
            components.insert(0, Path(root).name)
        return "/".join(components[:_DIRECTORY_DEPTH]) or "."

    def summarize(self, stats: ReadStats) -> CleaningStats:
        reasons_by_size = sorted(
            self._dropped_by_reason.items(), key=lambda item: (-item[1].bytes, item[0])
        )
        directories_by_size = sorted(
            self._dropped_bytes_by_directory.items(), key=lambda item: (-item[1], item[0])
        )
        return CleaningStats(
            rules=self._corpus.fields.filters.names,
            kept=DocumentTotals(stats.rows, stats.text_bytes),
            left_out=dict(reasons_by_size),
            folders=dict(directories_by_size[:_MAX_REPORTED_DIRECTORIES]),
            redactions=self._redaction_count,
            redacted_documents=self._redacted_document_count,
        )


def create_source_filters(
    corpora: Sequence[Corpus], directories: Sequence[Path | None]
) -> list[SourceFilter | None]:
    """Return a filter per corpus, or None if it is not cleaned. All share one duplicate index."""
    ordered_filter = next(
        filter(None, (corpus.fields.filters.ordered_filter for corpus in corpora)), None
    )
    index = KeptDocumentIndex(ordered_filter) if ordered_filter else None
    pairs = zip(corpora, directories, strict=True)
    return [
        SourceFilter(corpus, index, directory) if corpus.fields.filters else None
        for corpus, directory in pairs
    ]


def write_filter_log(path: Path, source_filters: Iterable[SourceFilter | None]) -> None:
    with replace_atomically(path) as temp_path, temp_path.open("wb") as file:
        for source_filter in filter(None, source_filters):
            file.writelines(
                msgspec.json.encode(entry) + b"\n" for entry in source_filter.iter_log_entries()
            )


def _to_path_prefix(location: str) -> str:
    """Return the common prefix of the names of the files at `location`."""
    path = Path(location).expanduser()
    return (
        escape_non_utf8(str(path if path.is_dir() else get_glob_root(str(path)))).rstrip("/") + "/"
    )


def _group_by_chunk(
    chunks: Sequence[ChunkKeys], first_lines: list[int], row_indices: Int64s
) -> Iterator[tuple[int, UInt64s, Origins, Int64s]]:
    """Yield (first row, keys, origins, chunk-relative indices) of `row_indices` per chunk."""
    first_rows = accumulate((len(chunk.keys) for chunk in chunks), initial=0)
    for chunk, first_line, first_row in zip(chunks, first_lines, first_rows, strict=False):
        local_indices = (
            row_indices[(first_row <= row_indices) & (row_indices < first_row + len(chunk.keys))]
            - first_row
        )
        if len(local_indices):
            yield (
                first_row,
                chunk.keys[local_indices],
                chunk.resolve_origins(first_line).take(local_indices),
                local_indices,
            )
