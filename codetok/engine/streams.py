"""Sequential, in-process iterators over a source's rows, records and documents."""

import logging
from collections.abc import Iterator
from typing import Any, NamedTuple

from codetok.common.progress import ProgressCallback, ProgressUpdate, ignore_progress
from codetok.config import Source
from codetok.corpus.discovery.tree import CODETOK_OUTPUT
from codetok.corpus.holdout import SplitStats
from codetok.corpus.read import Corpus, find_corpus
from codetok.corpus.rows import RecordLocation, RowChunk, SizeLimit, Skip
from codetok.corpus.stats import ReadStats
from codetok.engine.executor import ThreadExecutor
from codetok.engine.filtering import FilterJournalRecord, SourceFilter
from codetok.engine.plan import ReadPlan, ResumeState
from codetok.engine.selection import iter_selected_batches
from codetok.hub import Hub

logger = logging.getLogger(__name__)


class SourceRow(NamedTuple):
    location: RecordLocation
    value: dict[str, Any] | Skip


class LocatedDocument(NamedTuple):
    text: str
    location: RecordLocation
    language: str  # "" if unknown


def read_rows(
    corpus: Corpus, workers: int | None = 1, source_filter: SourceFilter | None = None
) -> Iterator[RowChunk]:
    """Yield every chunk of the sample, including its skipped rows."""
    with ThreadExecutor(workers) as executor:
        plan = ReadPlan.from_corpus(corpus, keep_order=True)
        for selected in iter_selected_batches(
            plan, executor, ResumeState(), ReadStats(), source_filter
        ):
            chunks, log_entries = selected.selection.apply(
                selected.batch.get_payload(), corpus.fields
            )
            if source_filter:
                source_filter.record(FilterJournalRecord(log_entries, selected.originals))
            yield from chunks


def read_split_rows(
    corpus: Corpus,
    split_stats: SplitStats,
    workers: int | None = 1,
    source_filter: SourceFilter | None = None,
) -> Iterator[tuple[RowChunk, RowChunk]]:
    """Yield each chunk's (training, held-out) rows, and count all rows in `split_stats`."""
    source = corpus.source
    for rows in read_rows(corpus, workers, source_filter):
        splits = split_stats.split_rows(rows, corpus.fields.held_out_hashes)
        split_stats.stats.check_malformed_fraction(
            source.label, source.max_bad_share, finished=False
        )
        yield splits
    split_stats.stats.check_malformed_fraction(source.label, source.max_bad_share, finished=True)


def read_records(
    source: Source, hub: Hub | None = None, *, progress: ProgressCallback = ignore_progress
) -> Iterator[SourceRow]:
    """Yield every row of the sample, including rows that cannot be parsed."""
    yield from iter_records(find_corpus(source, hub, as_records=True), progress)


def iter_records(
    corpus: Corpus, progress: ProgressCallback = ignore_progress
) -> Iterator[SourceRow]:
    source = corpus.source
    output_paths = corpus.listing.skip_stats.locations.get(CODETOK_OUTPUT)
    if output_paths:
        logger.warning(
            "Skipped codetok's own output: %s. To read one of these, pass its path explicitly.",
            ", ".join(output_paths),
        )
    row_count = stored_bytes = 0
    for rows in read_rows(corpus):
        row_count += len(rows.values)
        stored_bytes += rows.stored_bytes
        estimated_rows = (
            round(row_count * corpus.stored_bytes / stored_bytes) if stored_bytes else None
        )
        row_limits = list(filter(None, (estimated_rows, source.max_samples)))
        progress(
            ProgressUpdate(
                "Reading",
                row_count,
                max(row_count, min(row_limits)) if row_limits else None,
                "rows",
            )
        )
        yield from map(SourceRow, rows.locations, rows.values, strict=True)


def read_documents(
    source: Source,
    hub: Hub | None = None,
    *,
    stats: ReadStats | None = None,
    size_limit: SizeLimit | None = None,
) -> Iterator[LocatedDocument]:
    """Yield every document of the sample, with no hold-out. Skips are counted in `stats`."""
    yield from iter_documents(find_corpus(source, hub, size_limit=size_limit), stats)


def iter_documents(corpus: Corpus, stats: ReadStats | None = None) -> Iterator[LocatedDocument]:
    corpus.check_fields()
    split_stats = SplitStats.create_counts_only()
    if stats is not None:
        split_stats.stats = stats
    split_stats.stats.merge(corpus.listing.skip_stats)
    for rows, _ in read_split_rows(corpus, split_stats):
        for text, location in zip(rows.values, rows.locations, strict=True):
            yield LocatedDocument(text.decode(), location, rows.get_language(location))
