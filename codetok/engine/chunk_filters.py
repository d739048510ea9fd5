"""Apply a source's filters to a chunk, on the thread or worker that read it."""

from dataclasses import replace

from codetok.corpus.rows import RowChunk, Skip
from codetok.engine.ordered_filter import ChunkKeys
from codetok.filters.base import DocumentBatch, DocumentFilter, Redactions
from codetok.filters.registry import FilterChain
from codetok.kernels.texts import TextBatch


def apply_filters(rows: RowChunk, filters: FilterChain) -> tuple[RowChunk, Redactions]:
    """Return `rows` with a Skip for each dropped document, and with the others redacted."""
    if not filters:
        return rows, {}
    if not isinstance(rows.values, TextBatch):
        skips = {index: rows.values[index] for index in rows.skipped_indices}
        texts = TextBatch.from_sequence(
            [b"" if isinstance(value, Skip) else value for value in rows.values]
        )
        rows = replace(rows, values=replace(texts, skips=skips))
    batch = _create_batch(rows)
    dropped: dict[int, Skip] = {}
    for document_filter in filters:
        for index, reason in document_filter.check_batch(batch).items():
            if not (rows.is_file_per_row and rows.locations[index].file.is_explicitly_included):
                dropped.setdefault(index, Skip.from_filter(reason, batch.sizes.item(index)))
    if dropped:
        rows = rows.with_skips(dropped)
        batch = _create_batch(rows)
    redactions: Redactions = {}
    for document_filter in filters:
        changed_texts, new_redactions = document_filter.redact_batch(batch)
        for index, entries in new_redactions.items():
            redactions.setdefault(index, []).extend(entries)
        if changed_texts:
            rows = replace(rows, values=batch.texts.replace_texts(changed_texts))
            batch = _create_batch(rows)
    return rows, redactions


def compute_chunk_keys(rows: RowChunk, ordered_filter: DocumentFilter) -> ChunkKeys:
    """Compute the keys of `rows`, a result of `apply_filters`. A skipped row's are undefined."""
    return ChunkKeys.from_rows(rows, ordered_filter.compute_keys(_create_batch(rows)))


def _create_batch(rows: RowChunk) -> DocumentBatch:
    texts = TextBatch.from_sequence(rows.values)
    locations = enumerate(rows.locations) if rows.records else ()
    return DocumentBatch(
        texts,
        lambda index: rows.get_language(rows.locations[index]),
        are_files=rows.is_file_per_row,
        records={
            index: rows.records[location.number]
            for index, location in locations
            if index not in texts.skips
        },
    )
