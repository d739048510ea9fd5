"""Iterate over a config's documents as training reads them."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from codetok.config import Config, load_config
from codetok.corpus.holdout import SplitStats
from codetok.corpus.read import Corpus
from codetok.engine.filter_summary import format_drop_warning, format_filter_summary
from codetok.engine.filtering import SourceFilter, create_source_filters
from codetok.engine.sources import open_documents
from codetok.engine.streams import read_split_rows
from codetok.errors import InputError
from codetok.hub import Hub

logger = logging.getLogger(__name__)


class SourceDocument(NamedTuple):
    text: str  # For a conversation, the message contents without a chat template.
    source: str
    path: str  # the file that contains the document


def documents(
    config: Config | str | Path | None = None, *, split: str = "train", hub: Hub | None = None
) -> Iterator[SourceDocument]:
    """Iterate over each source's documents in order, within the source's limits.

    Mixture weights are ignored. Skipped and dropped documents are logged.

    Args:
        config: A config or the path of one. None loads the default config.
        split: "train", "validation" (the entire hold-out) or "all".
        hub: The Hub client.

    Returns:
        An iterator of (text, source, path) named tuples.

    Raises:
        InputError: `split` or the config is invalid.
    """
    if split not in ("train", "validation", "all"):
        raise InputError(f"split must be train, validation or all, not '{split}'.")
    config = config if isinstance(config, Config) else load_config(config)
    hub = hub or Hub()
    corpora = [open_documents(source, hub, allow_fallback=False)[0] for source in config.sources]
    workers = config.training.workers
    return (
        document
        for corpus, source_filter in zip(
            corpora, create_source_filters(corpora, [None] * len(corpora)), strict=True
        )
        for document in _iter_corpus_documents(corpus, source_filter, split, workers)
    )


def _iter_corpus_documents(
    corpus: Corpus, source_filter: SourceFilter | None, split: str, workers: int | None
) -> Iterator[SourceDocument]:
    source = corpus.source
    split_stats = SplitStats.create_counts_only(None if split == "all" else source)
    for training, held_out in read_split_rows(corpus, split_stats, workers, source_filter):
        rows = held_out if split == "validation" else training
        for text, location in zip(rows.values, rows.locations, strict=True):
            yield SourceDocument(text.decode(), source.label, location.file.name)
    if source_filter:
        filter_summary = source_filter.summarize(split_stats.stats)
        logger.info("%s: %s", source.label, " ".join(format_filter_summary(filter_summary)))
        warning = format_drop_warning(source.label, filter_summary)
        if warning:
            logger.warning("%s", warning)
    split_stats.stats.merge(corpus.listing.skip_stats)
    if split_stats.stats.total:
        logger.warning("%s: skipped %s.", source.label, split_stats.stats.describe_skips())
