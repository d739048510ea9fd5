"""Estimating the total document count of a source when only a sample was read."""

from dataclasses import replace
from itertools import islice
from typing import NamedTuple

from codetok.corpus.blocks import list_row_groups
from codetok.corpus.read import Corpus
from codetok.corpus.rows import FieldSelection

_MAX_EXACT_COUNT_BYTES = 100_000_000
_MAX_FOOTERS_READ = 8
_CHUNKS_PER_ESTIMATE = 2


class SizeEstimate(NamedTuple):
    documents: int | None  # None if it can't be estimated without reading the entire source
    is_exact: bool

    @classmethod
    def from_parts(cls, parts: list[SizeEstimate]) -> SizeEstimate:
        counts = [part.documents for part in parts if part.documents is not None]
        if len(counts) < len(parts):
            return cls(None, False)
        return cls(sum(counts), all(part.is_exact for part in parts))


def estimate_population_size(corpus: Corpus, sampled_count: int) -> SizeEstimate | None:
    """Return the source's document count, or None if `sampled_count` covers the entire source."""
    if not corpus.source.is_limited:
        return None
    estimate = _estimate_corpus_size(corpus)
    if estimate.is_exact:
        return estimate if (estimate.documents or 0) > sampled_count else None
    is_exhausted = not corpus.source.max_bytes and sampled_count < (corpus.source.max_samples or 0)
    if is_exhausted:
        return None
    return estimate if (estimate.documents or 0) > sampled_count else SizeEstimate(None, False)


def _estimate_corpus_size(corpus: Corpus) -> SizeEstimate:
    files = corpus.listing.files
    if corpus.is_tree:
        return SizeEstimate(len(files), True)
    if files[0].format == "datasets":
        return SizeEstimate(None, False)
    if all(file.format == "parquet" for file in files):
        probed_files = files[:_MAX_FOOTERS_READ]
        count = sum(group.row_count for file in probed_files for group in list_row_groups(file))
        return _extrapolate_count(count, sum(file.size for file in probed_files), corpus)
    unlimited_source = corpus.source.model_copy(update={"max_samples": None, "max_bytes": None})
    blocks = replace(corpus, source=unlimited_source).iter_blocks()
    chunks = (rows for block in blocks for rows in block.read(FieldSelection()))
    if not corpus.is_remote and corpus.stored_bytes <= _MAX_EXACT_COUNT_BYTES:
        return SizeEstimate(sum(len(rows.values) for rows in chunks), True)
    first_chunks = list(islice(chunks, _CHUNKS_PER_ESTIMATE))
    count = sum(len(rows.values) for rows in first_chunks)
    return _extrapolate_count(count, sum(rows.stored_bytes for rows in first_chunks), corpus)


def _extrapolate_count(count: int, stored_bytes: int, corpus: Corpus) -> SizeEstimate:
    if stored_bytes >= corpus.stored_bytes:
        return SizeEstimate(count, True)
    if not stored_bytes:
        return SizeEstimate(None, False)
    estimate = count * corpus.stored_bytes / stored_bytes
    return SizeEstimate(int(float(f"{estimate:.2g}")), False)
