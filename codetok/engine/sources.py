"""Open a run's sources, falling back if necessary, and build their manifest records."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from xxhash import xxh3_64_intdigest

from codetok.artefact.lineage import Lineage, read_lineage
from codetok.artefact.manifest import COUNTS_FILE, UNSCALED_COUNTS_FILE, CleaningStats, SourceRecord
from codetok.common.retry import NonRetryableError
from codetok.common.text import format_bytes
from codetok.config import Source
from codetok.corpus.discovery.locate import INSTALLED_PYTHON, list_installed_python
from codetok.corpus.holdout import SplitStats
from codetok.corpus.read import Corpus, find_corpus
from codetok.corpus.rows import FieldSelection, SizeLimit
from codetok.corpus.stats import ReadStats
from codetok.engine.filter_summary import format_drop_warning
from codetok.engine.filtering import SourceFilter
from codetok.errors import InputError, UnavailableError, UnreachableError
from codetok.hub import Hub
from codetok.kernels.arrays import MIN_BYTES_FOR_KERNELS

logger = logging.getLogger(__name__)

DEFAULT_DATASET = "tokyotech-llm/swallow-code-v2"


def open_source[T](
    source: Source,
    hub: Hub,
    prepare: Callable[[Corpus], T],
    size_limit: SizeLimit | None,
    *,
    use_kernel: bool = False,
    lineage: Lineage | None = None,
) -> tuple[T, str | None]:
    """Return `prepare(corpus)` and the fallback reason, which is None if `source` was opened."""
    if source.kind == "counts":
        counts_files = {path: Path(path, COUNTS_FILE).expanduser() for path in source.paths}
        paths = tuple(str(file) if file.is_file() else path for path, file in counts_files.items())
        source = source.model_copy(update={"path": paths or None})
        return prepare(find_corpus(source, hub, as_records=True)), None
    try:
        corpus = find_corpus(
            source,
            hub,
            use_kernel=use_kernel,
            size_limit=size_limit,
            for_training=True,
            lineage=lineage,
        )
        return prepare(corpus), None
    except UnavailableError as error:
        if source.fallback != INSTALLED_PYTHON or not _should_fall_back(error, source):
            raise
        logger.warning(
            "%s is unreachable. Falling back to the installed Python source.", source.label
        )
        fallback_source, listing = list_installed_python(source)
        if size_limit:  # The user did not choose these files, so a large one is not an error.
            listing.drop_files(lambda file: "too large" if file.size > size_limit.max_bytes else "")
        fields = FieldSelection(
            fallback_source.text_fields,
            fallback_source.holdout_by,
            filters=fallback_source.create_filters(is_tree=True),
        )
        return prepare(Corpus(fallback_source, listing, fields)), str(error)


def open_documents(
    source: Source, hub: Hub, *, allow_fallback: bool, lineage: Lineage | None = None
) -> tuple[Corpus, str | None]:
    """Return the corpus and the fallback reason (or None) for a job that needs document text."""
    if source.kind == "counts":
        raise InputError(
            f"{source.label} contains word counts, not text. Specify the original documents."
        )

    def prepare_corpus(corpus: Corpus) -> Corpus:
        corpus.check_fields()
        is_large = corpus.stored_bytes >= MIN_BYTES_FOR_KERNELS
        fields = replace(corpus.fields, use_kernel=is_large, keeps_records=corpus.fields.chat)
        return replace(corpus, fields=fields)

    if not allow_fallback:
        source = source.model_copy(update={"fallback": None})
    return open_source(source, hub, prepare_corpus, None, lineage=lineage)


def _should_fall_back(error: UnavailableError, source: Source) -> bool:
    """Return whether to fall back. An error response usually means user error, such as a typo.

    The default dataset's name is known to be valid, so a rejection of it is attributed to a proxy
    or a mirror.
    """
    if isinstance(error, NonRetryableError) and source.hf_path == DEFAULT_DATASET:
        return error.status not in (402, 429) and not (error.status == 401 and error.had_token)
    return isinstance(error, UnreachableError)


def log_download_size(corpus: Corpus) -> None:
    source = corpus.source
    if not any(file.is_remote and "::" not in file.location for file in corpus.listing.files):
        return
    size = corpus.estimate_download_bytes()
    total_size = format_bytes(corpus.stored_bytes)
    if size:
        total_suffix = f" of the {total_size}" if size < corpus.stored_bytes else ""
        size_text = f"about {format_bytes(size)}{total_suffix}"
    else:
        size_text = f"part of the {total_size}" if corpus.stored_bytes else "documents"
    limit_keys = [key for key in ("max_samples", "max_bytes") if getattr(source, key)]
    fix = (
        f"lower dataset.{limit_keys[0]}"
        if limit_keys
        else "set dataset.max_samples or dataset.max_bytes"
    )
    logger.info("Downloading %s of %s. To download less, %s.", size_text, source.label, fix)


def check_has_training_data(
    source: Source, stats: ReadStats, bytes_trained: int, cleaning: CleaningStats | None
) -> None:
    stats.check_malformed_fraction(source.label, source.max_bad_share, finished=True)
    if bytes_trained:
        return
    if cleaning and cleaning.left_out and not stats.rows:
        raise InputError(
            f"There is nothing to train on. {format_drop_warning(source.label, cleaning)}"
        )
    if stats.rows:
        problem = "every document is in the hold-out. Set dataset.holdout to 0"
    elif stats.skipped:
        problem = f"every document was skipped ({stats.describe_skips()}). Check the source"
    elif source.max_bytes:
        problem = "it is empty, or its first document exceeds dataset.max_bytes. Check both"
    else:
        problem = "it is empty. Specify a source that contains documents"
    raise InputError(f"There is nothing to train on in {source.label}: {problem}.")


def build_source_record(
    corpus: Corpus,
    split_stats: SplitStats,
    source_filter: SourceFilter | None,
    bytes_reused: int = 0,
) -> SourceRecord:
    """Build a source's manifest record. Raise InputError if it has no training data."""
    cleaning = source_filter.summarize(split_stats.stats) if source_filter else None
    check_has_training_data(corpus.source, split_stats.stats, split_stats.bytes_trained, cleaning)
    warning = format_drop_warning(corpus.source.label, cleaning)
    if warning:
        logger.warning("%s", warning)
    stats = ReadStats()
    stats.merge(split_stats.stats)
    stats.merge(corpus.listing.skip_stats)
    if split_stats.stats.malformed_rows:
        logger.warning("%s: skipped %s.", corpus.source.label, split_stats.stats.describe_skips())
    extensions_by_size = sorted(stats.bytes_by_extension.items(), key=lambda item: -item[1])
    return SourceRecord(
        name=corpus.source.label,
        identity=corpus.source.identity,
        hf_path=corpus.source.hf_path,
        revision=corpus.listing.revision,
        files=len(corpus.listing.files),
        rows_read=stats.rows,
        rows_skipped=split_stats.stats.total,
        rows_held_out=split_stats.rows_held_out,
        bytes_read=stats.text_bytes - bytes_reused,
        bytes_reused=bytes_reused,
        bytes_skipped=split_stats.stats.skipped_bytes,
        bytes_held_out=split_stats.bytes_held_out,
        bytes_trained=split_stats.bytes_trained,
        cleaning=cleaning,
        groups_held_out=split_stats.groups_held_out,
        skipped=stats.skipped,
        skipped_places=stats.locations,
        by_extension={
            extension: {"files": stats.files_by_extension[extension], "bytes": size}
            for extension, size in extensions_by_size
        },
    )


def create_lineage(corpora: Sequence[Corpus], source_stats: Sequence[SplitStats]) -> Lineage:
    """Return the lineage of a job that read `corpora`, including that of any saved counts."""
    lineage = Lineage()
    records = []
    hashes: list[int] = []
    for corpus, split_stats in zip(corpora, source_stats, strict=True):
        if corpus.source.kind == "counts":
            for path in (Path(file.location) for file in corpus.listing.files):
                if path.name in (COUNTS_FILE, UNSCALED_COUNTS_FILE):
                    lineage = lineage.concatenate(read_lineage(path.parent))
        elif record := corpus.lineage_record:
            record.holds_out_by_text = not split_stats.uses_file_fractions
            records.append(record)
            hashes += (
                map(xxh3_64_intdigest, split_stats.held_out.get_texts()) if corpus.is_tree else ()
            )
    return lineage.concatenate(Lineage(jobs=[records], held_out_hashes=hashes))
