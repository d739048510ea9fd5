"""Compute the word counts of a config's sources."""

import logging
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path

from codetok.artefact.directory import OutputDirectory
from codetok.artefact.lineage import Lineage
from codetok.artefact.manifest import DROP_LOG_FILE, SourceRecord
from codetok.artefact.provenance import Provenance
from codetok.common.concurrency import run_in_background
from codetok.common.progress import ProgressCallback
from codetok.common.text import format_bytes
from codetok.config import Config
from codetok.corpus.holdout import Reservoir, SplitStats
from codetok.corpus.read import Corpus
from codetok.counts.checkpoint import (
    Checkpoint,
    CountJob,
    compute_checkpoint_key,
    evict_old_checkpoints,
)
from codetok.counts.file import WordSelection, is_within_limits, read_counts, select_most_frequent
from codetok.counts.mixture import compute_scale_factors, mix_counts
from codetok.counts.rules import WordRules
from codetok.counts.tasks import count_source
from codetok.counts.word_lists import add_word_lists
from codetok.engine.filtering import create_source_filters, write_filter_log
from codetok.engine.plan import hash_listing
from codetok.engine.sources import (
    build_source_record,
    create_lineage,
    log_download_size,
    open_source,
)
from codetok.hub import Hub

logger = logging.getLogger(__name__)


@dataclass
class CountedCorpus:
    selection: WordSelection
    provenance: Provenance
    sample: list[bytes]  # training documents; empty unless `keep_sample` is set


def count_corpus(
    config: Config,
    rules: WordRules,
    output: OutputDirectory,
    hub: Hub,
    progress: ProgressCallback,
    *,
    keep_sample: bool,
    lineage: Lineage | None = None,
) -> CountedCorpus:
    """Count the sources of `config`, reusing any saved counts in `output`.

    `lineage` is the base tokenizer's lineage, if there is a base tokenizer.
    """
    training = config.training
    sample_bytes = training.superword_sample_bytes if keep_sample else 0

    if isinstance(rules.split_plan, str):
        logger.warning(
            "The pre-tokenizer has %s, which the fast path does not support. Falling back to "
            "`tokenizers`, which uses one core and is about 100 times slower.",
            rules.split_plan,
        )
    corpora: list[Corpus] = []

    def create_job(corpus: Corpus) -> CountJob:
        directory = (
            output.work_directory
            / "counts"
            / compute_checkpoint_key(corpus, rules, sample_bytes, corpora)
        )
        empty_stats = SplitStats.from_source(corpus.source, sample_bytes)
        checkpoint = Checkpoint(
            directory, corpus.source, empty_stats, training, hash_listing(corpus, corpora)
        )
        # CSV header detection is heuristic, and may have been wrong for the saved counts.
        if not checkpoint.is_finished or corpus.listing.files[0].format == "csv":
            corpus.check_fields()
        corpora.append(corpus)
        return CountJob(corpus, rules, training, checkpoint)

    # Open all sources before reading any, so that an invalid source fails early.
    opened_sources = [
        open_source(source, hub, create_job, rules.size_limit, use_kernel=True, lineage=lineage)
        for source in config.sources
    ]
    source_filters = create_source_filters(
        corpora, [job.checkpoint.directory for job, _ in opened_sources]
    )
    jobs = [
        job._replace(source_filter=source_filter)
        for (job, _), source_filter in zip(opened_sources, source_filters, strict=True)
    ]
    fallback_reason = opened_sources[0][1]
    evict_old_checkpoints(output.work_directory, [job.checkpoint.directory for job in jobs])
    count_sources = _count_single_source if len(jobs) == 1 else _count_mixture
    selection, counts_file, records = count_sources(jobs, progress)
    if isinstance(counts_file, Future):
        output.pending_writes.append(counts_file)
    if selection.words.distinct_count < selection.distinct_count:
        logger.warning(
            "Merges are learned from the %s most frequent of %s words (training.max_words). "
            "The excluded words are %.3g%% of all occurrences.",
            f"{selection.words.distinct_count:,}",
            f"{selection.distinct_count:,}",
            100 * selection.dropped_fraction,
        )
    held_out = {}
    sample = []
    for job, record in zip(jobs, records, strict=True):
        held_out[record.name] = job.checkpoint.split_stats.held_out.get_languages_by_text()
        reservoir = job.checkpoint.split_stats.sample
        sample += Reservoir(
            round(reservoir.max_bytes * record.share), texts_by_hash=reservoir.texts_by_hash
        ).get_texts()
    _, distinct_count, dropped_fraction = selection
    provenance = Provenance(
        records, held_out, fallback_reason, counts_file, distinct_count, dropped_fraction
    )
    provenance.lineage = create_lineage(corpora, [job.checkpoint.split_stats for job in jobs])
    if any(source_filters):
        provenance.drop_log_file = output.work_directory / DROP_LOG_FILE
        write_filter_log(provenance.drop_log_file, source_filters)
    if len(jobs) > 1 and any(record.weight for record in records):
        provenance.unscaled_counts_file = output.work_directory / "unscaled.parquet"
        mix_counts(jobs, [1] * len(jobs), provenance.unscaled_counts_file)
    return CountedCorpus(selection, provenance, sample)


_CountResult = tuple[WordSelection, Path | Future[Path], list[SourceRecord]]


def _count_single_source(jobs: list[CountJob], progress: ProgressCallback) -> _CountResult:
    (job,) = jobs
    checkpoint = job.checkpoint
    max_words = job.training.max_words
    path = job.checkpoint.words_file
    records = [_read_source(job, "Counting", progress)]
    if not checkpoint.is_finished:
        is_in_memory = not checkpoint.accumulator.runs
        groups = checkpoint.accumulator.iter_totals()
        if is_in_memory:
            only_group = next(groups)
            groups = iter([only_group])
            words = only_group[0]
            if is_within_limits(words, max_words):
                # Merging is single-threaded, so save the counts concurrently.
                save_future = run_in_background(checkpoint.finish, groups, job.rules)
                return WordSelection(words, words.distinct_count), save_future, records
        checkpoint.finish(groups, job.rules)
    return select_most_frequent(read_counts(path), max_words), path, records


def _count_mixture(jobs: list[CountJob], progress: ProgressCallback) -> _CountResult:
    records = []
    for job in jobs:
        records.append(_read_source(job, f"Counting {job.corpus.source.label}", progress))
        if not job.checkpoint.is_finished:
            job.checkpoint.finish(job.checkpoint.accumulator.iter_totals(), job.rules)
    weights = [job.corpus.source.weight for job in jobs]
    factors = compute_scale_factors(weights, [record.bytes_trained for record in records])
    path = jobs[0].checkpoint.directory.parents[1] / "mixture.parquet"
    for record, weight, fraction in zip(
        records, weights, mix_counts(jobs, factors, path), strict=True
    ):
        record.weight = weight and weight / sum(filter(None, weights))
        record.share = fraction
    return select_most_frequent(read_counts(path), jobs[0].training.max_words), path, records


def _read_source(job: CountJob, stage: str, progress: ProgressCallback) -> SourceRecord:
    corpus = job.corpus
    checkpoint = job.checkpoint
    reused_size = format_bytes(checkpoint.bytes_reused)
    if job.source_filter:
        job.source_filter.resume(checkpoint.resume_state.filter_journal_bytes)
    if checkpoint.is_finished:
        logger.info("Using the saved counts of %s (%s).", corpus.source.label, reused_size)
    elif corpus.source.kind == "counts":
        add_word_lists(job)
    else:
        if checkpoint.bytes_reused:
            logger.info("Resuming %s after %s.", corpus.source.label, reused_size)
        log_download_size(corpus)
        count_source(job, stage, progress)
    return build_source_record(
        corpus, checkpoint.split_stats, job.source_filter, checkpoint.bytes_reused
    )
