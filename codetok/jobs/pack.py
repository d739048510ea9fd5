"""Encode each source into fixed-length sequences, then shuffle the sequences into shards."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack
from math import ceil
from pathlib import Path
from typing import NamedTuple

import msgspec
from xxhash import xxh3_128_hexdigest

from codetok.artefact.directory import OutputDirectory
from codetok.artefact.lineage import read_lineage
from codetok.artefact.manifest import DROP_LOG_FILE, read_manifest
from codetok.common.files import compute_sha256
from codetok.common.progress import (
    ProgressCallback,
    ProgressOption,
    ProgressUpdate,
    to_progress_callback,
)
from codetok.common.text import escape_non_utf8, format_bytes
from codetok.config import Config, load_config
from codetok.corpus.read import Corpus
from codetok.corpus.sampling import get_plan_settings
from codetok.counts.mixture import compute_scale_factors
from codetok.engine import plan as planning
from codetok.engine.cluster import get_software_fingerprint, open_executor
from codetok.engine.executor import Executor, TaskHandle, ThreadExecutor
from codetok.engine.filtering import create_source_filters, write_filter_log
from codetok.engine.plan import ReadPlan, compute_fingerprint, hash_listing
from codetok.engine.runner import JobRunner
from codetok.engine.sources import check_has_training_data, log_download_size, open_documents
from codetok.errors import InputError
from codetok.hub import Hub
from codetok.packing.directory import JOB_SENTINEL_FILE, ShardDirectory
from codetok.packing.formats.npy import encode_npy
from codetok.packing.headers import get_absolute_roots, get_file_header, supports_file_headers
from codetok.packing.index import (
    INDEX_FILE,
    SPLITS,
    TOKEN_BYTES_FILE,
    Packed,
    PackSettings,
    Shard,
    get_record_layout,
)
from codetok.packing.parts import SourceParts
from codetok.packing.shards import PlannedShard, get_staging_directory, write_file, write_shards
from codetok.packing.shuffling import SourcePasses, plan_shards
from codetok.packing.summary import (
    compute_token_text_bytes,
    describe_source,
    describe_tokenizer,
    format_fallback_warning,
    iter_source_warnings,
)
from codetok.packing.tasks import Packer, PackTaskOptions, make_packer
from codetok.tokenizer.load import TokenizerLike, load_tokenizer
from codetok.tokenizer.loaded import LoadedTokenizer

logger = logging.getLogger(__name__)

# Each variant rereads its source. Passes beyond this limit reuse the variants.
MAX_FIM_VARIANTS = 64


def pack(
    tokenizer: TokenizerLike | None,
    out: str | Path,
    config: Config | str | Path | None = None,
    *,
    seq_len: int = 2048,
    fim_rate: float = 0.5,
    spm_rate: float = 0.5,
    spm_layout: str = "spm-joined",
    repository: bool = False,
    format: str = "npy",
    shard_bytes: int = 64_000_000,
    seed: int | None = None,
    hub: Hub | None = None,
    progress: ProgressOption = None,
) -> Packed:
    """Pack the config's corpus into shuffled shards of token ids, resuming an interrupted run.

    Args:
        tokenizer: The tokenizer. None loads the one in the config's output directory.
        out: The directory for the shards.
        config: A config or the path of one. None loads the default config.
        seq_len: The sequence length, in tokens.
        fim_rate: The probability of applying fill-in-the-middle (FIM).
        spm_rate: The fraction of FIM examples in suffix-prefix-middle (SPM) order.
        spm_layout: The layout of SPM examples.
        repository: Add repository and file path headers to the documents.
        format: The shard file format.
        shard_bytes: The maximum size of a shard's token ids, in bytes.
        seed: The random seed for FIM spans and shuffling. None uses the first source's seed.
        hub: The Hub client.
        progress: How to report progress.

    Returns:
        The shard index, as saved in index.json.

    Raises:
        InputError: A setting is invalid, or the tokenizer lacks a required special token.
    """
    progress = to_progress_callback(progress)
    config = config if isinstance(config, Config) else load_config(config)
    hub = hub or Hub()
    settings = PackSettings(
        seq_len=seq_len,
        fim_rate=float(fim_rate),
        spm_rate=float(spm_rate),
        spm_layout=spm_layout.lower(),
        repository=repository,
        seed=config.sources[0].seed % 2**63 if seed is None else seed,
        format=format.lower(),
        shard_bytes=shard_bytes,
    )
    settings.validate()
    loaded = load_tokenizer(config.output.directory if tokenizer is None else tokenizer, hub=hub)
    shard_directory = ShardDirectory(Path(out).expanduser())
    shard_directory.check_contents()
    job = _PackJob(config, loaded, settings, shard_directory, progress)
    manifest = read_manifest(loaded.directory)
    allow_fallback = (
        bool(manifest and manifest.demonstration) and not shard_directory.has_non_fallback_output()
    )
    lineage = read_lineage(loaded.directory)
    opened = [
        open_documents(source, hub, allow_fallback=allow_fallback, lineage=lineage)
        for source in config.sources
    ]
    corpora = [corpus for corpus, _ in opened]
    if repository and not any(map(supports_file_headers, corpora)):
        raise InputError(
            "--repository requires a source tree, or data with the fields `repo_name` and `path`. "
            "Remove the flag."
        )
    fallback_reason = opened[0][1]
    with OutputDirectory(shard_directory.path, saves_tokenizer=False) as output:
        shard_directory.check_contents()  # Check again: entering completed any interrupted move.
        key = job.compute_key(corpora)
        packed = shard_directory.find_completed_index(key)
        if packed:
            logger.info("%s already contains these shards.", shard_directory.path)
            shard_directory.remove_work_directories(key)  # A killed run may have left them.
        else:
            work_directory = shard_directory.start_job(key, is_fallback=bool(fallback_reason))
            packed = job.run(corpora, key, work_directory, fallback_reason)
            shard_directory.replace_shards(output, get_staging_directory(work_directory), packed)
            shard_directory.remove_work_directories()
    for warning in packed.warnings:
        logger.warning("%s", warning)
    return packed


class _WorkerPool(NamedTuple):
    executor: Executor
    packer: TaskHandle
    can_write: bool


class _PackJob:
    def __init__(
        self,
        config: Config,
        tokenizer: LoadedTokenizer,
        settings: PackSettings,
        shard_directory: ShardDirectory,
        progress: ProgressCallback,
    ) -> None:
        self.config = config
        self.tokenizer = tokenizer
        self.settings = settings
        self.shard_directory = shard_directory
        self.progress = progress
        self.tokenizer_info = describe_tokenizer(tokenizer)
        self.layout = get_record_layout(settings, self.tokenizer_info)
        # Fail early if the tokenizer lacks a required special token.
        Packer(tokenizer, self.tokenizer_info, settings)

    def compute_key(self, corpora: list[Corpus]) -> str:
        """Hash everything that determines the shards' bytes, however the paths are written."""
        sources = [
            compute_fingerprint(c, c.source.weight, hash_listing(c), self._describe_headers(c))
            for c in corpora
        ]
        tokenizer_info = msgspec.structs.replace(self.tokenizer_info, name="")
        tokenizer = [tokenizer_info, self.tokenizer.templates, self.tokenizer.named_tokens]
        software_settings = [
            get_software_fingerprint(),
            get_plan_settings(),
            planning.TASK_BYTES,
            planning.MAX_ROWS_PER_BATCH,
        ]
        return xxh3_128_hexdigest(
            msgspec.json.encode([sources, tokenizer, self.settings, software_settings])
        )

    def _describe_headers(self, corpus: Corpus) -> str:
        """Serialise a tree's file headers, which depend on which directories are repositories."""
        if not (self.settings.repository and corpus.is_tree):
            return ""
        roots = get_absolute_roots(corpus.source)
        return ascii([get_file_header(f, roots, corpus.source.label) for f in corpus.listing.files])

    def run(
        self, corpora: list[Corpus], key: str, work_directory: Path, fallback_reason: str | None
    ) -> Packed:
        """Write the shards and their index under `work_directory`."""
        sources = [
            SourceParts(c, work_directory / str(n), self.layout.record_bytes)
            for n, c in enumerate(corpora)
        ]
        source_filters = create_source_filters(corpora, [source.directory for source in sources])
        for source, source_filter in zip(sources, source_filters, strict=True):
            source.source_filter = source_filter
        with ExitStack() as stack:
            executor = stack.enter_context(open_executor(self.config.training))
            packer = executor.submit(
                make_packer, self.tokenizer, self.tokenizer_info, self.settings
            )
            packer.get_result()  # The next check needs a running worker.
            is_shared = executor.can_write_to_parent(work_directory / JOB_SENTINEL_FILE)
            if not is_shared:
                logger.info(
                    "Not every worker can write to %s, so this machine writes the files.",
                    work_directory,
                )
            workers = _WorkerPool(executor, packer, is_shared)
            for index, parts in enumerate(sources):
                self._encode_source(parts, str(index), sources[:index], workers)
            sizes = [source.totals["train"].bytes for source in sources]
            passes = compute_scale_factors([corpus.source.weight for corpus in corpora], sizes)
            variants = [
                [parts, *self._iter_fim_variants(sources[: index + 1], passes[index], workers)]
                for index, parts in enumerate(sources)
            ]
            if not is_shared:
                executor = stack.enter_context(ThreadExecutor(self.config.training.workers))
            shards = self._shuffle_into_shards(variants, passes, work_directory, executor)
        total_bytes = sum(pass_count * size for pass_count, size in zip(passes, sizes, strict=True))
        records = [
            describe_source(*pair, total_bytes) for pair in zip(sources, passes, strict=True)
        ]
        warnings = [format_fallback_warning(fallback_reason)] if fallback_reason else []
        for source, record in zip(sources, records, strict=True):
            warnings += iter_source_warnings(source, record)
        token_bytes = encode_npy(compute_token_text_bytes(self.tokenizer))
        packed = Packed(
            key=key,
            tokenizer=self.tokenizer_info,
            settings=self.settings,
            dtype=self.tokenizer_info.dtype.name,
            sources=records,
            shards=shards,
            warnings=list(map(escape_non_utf8, warnings)),
            demonstration=bool(fallback_reason),
            token_bytes_sha256=write_file(
                get_staging_directory(work_directory) / TOKEN_BYTES_FILE, token_bytes
            ),
        )
        if any(source_filters):
            write_filter_log(get_staging_directory(work_directory) / DROP_LOG_FILE, source_filters)
            packed.left_out_sha256 = compute_sha256(
                get_staging_directory(work_directory) / DROP_LOG_FILE
            )
        index_json = msgspec.json.format(msgspec.json.encode(packed))
        write_file(get_staging_directory(work_directory) / INDEX_FILE, [index_json, b"\n"])
        return packed

    def _encode_source(
        self,
        parts: SourceParts,
        name: str,
        earlier_sources: list[SourceParts],
        workers: _WorkerPool,
    ) -> None:
        """Encode one source into `parts`. `name` is unique per source and variant, for seeding."""
        corpus = parts.corpus
        source = corpus.source
        if parts.source_filter:
            parts.source_filter.resume(parts.resume_state.filter_journal_bytes)
        if parts.part_count:
            size = format_bytes(parts.split_stats.stats.text_bytes)
            logger.info("Reusing the saved rows of %s (%s).", source.label, size)
        if not parts.resume_state.is_finished:
            log_download_size(corpus)
        options = PackTaskOptions(
            source.label,
            source.kind == "chat",
            get_absolute_roots(source),
            has_headers=self.settings.repository and supports_file_headers(corpus),
            seed=f"{self.settings.seed} {name}",
            directory=parts.directory if workers.can_write else None,
        )
        parts.task = (Packer.run, workers.packer, options)
        stage = "Packing" if len(self.config.sources) == 1 else f"Packing {source.label}"
        progress = self._with_disk_space_check(
            parts, sum(other.stored_bytes for other in earlier_sources)
        )
        plan = ReadPlan.from_corpus(corpus, planning.TASK_BYTES)
        # Each part ends with a partly padded sequence, so small parts waste tokens.
        min_task_bytes = planning.TASK_BYTES // 4
        JobRunner(
            plan, workers.executor, parts, parts.source_filter, stage, progress, min_task_bytes
        ).run()
        check_has_training_data(
            source, parts.split_stats.stats, parts.totals["train"].bytes, parts.cleaning
        )

    def _iter_fim_variants(
        self, sources: list[SourceParts], passes: float, workers: _WorkerPool
    ) -> Iterator[SourceParts]:
        """Re-encode the last of `sources` with new FIM spans for each pass after the first."""
        *earlier_sources, first_variant = sources
        if not first_variant.totals["train"].fim_examples:
            return
        for variant_index in range(1, min(ceil(passes), MAX_FIM_VARIANTS)):
            directory = first_variant.directory.with_name(
                f"{first_variant.directory.name}-{variant_index}"
            )
            parts = SourceParts(first_variant.corpus, directory, self.layout.record_bytes)
            # A variant must drop the same duplicates, whose originals may be in an earlier source.
            variant_sources = [*earlier_sources, parts]
            *source_filters, parts.source_filter = create_source_filters(
                [s.corpus for s in variant_sources], [s.directory for s in variant_sources]
            )
            for source, source_filter in zip(earlier_sources, source_filters, strict=True):
                if source_filter and first_variant.corpus.drops_duplicates:
                    source_filter.resume(source.resume_state.filter_journal_bytes)
            self._encode_source(parts, directory.name, sources, workers)
            yield parts

    def _with_disk_space_check(self, parts: SourceParts, earlier_bytes: int) -> ProgressCallback:
        """Wrap `progress` to check the disk space early, by extrapolating from one part."""
        start = parts.corpus.estimate_progress("", parts.split_stats.stats)
        fraction_before = start.done / (start.total or float("inf"))
        text_bytes_before = start.done
        stored_bytes_before = parts.stored_bytes
        is_checked = False

        def report_progress(update: ProgressUpdate) -> None:
            nonlocal fraction_before, text_bytes_before, stored_bytes_before, is_checked
            self.progress(update)
            fraction = update.done / (update.total or float("inf"))
            # A very large document makes its part unrepresentative, so the next part is used.
            is_typical = update.done - text_bytes_before <= 2 * planning.TASK_BYTES
            if is_typical and not is_checked and fraction_before < fraction < 1:
                is_checked = True
                rate = (parts.stored_bytes - stored_bytes_before) / (fraction - fraction_before)
                required_bytes = parts.stored_bytes + 2 * rate * (1 - fraction) + earlier_bytes
                self.shard_directory.check_disk_space(
                    required_bytes, "Every sequence is stored twice until packing finishes."
                )
            fraction_before, text_bytes_before = fraction, update.done
            stored_bytes_before = parts.stored_bytes

        return report_progress

    def _shuffle_into_shards(
        self,
        variants: list[list[SourceParts]],
        passes: list[float],
        work_directory: Path,
        executor: Executor,
    ) -> list[Shard]:
        sources_by_split = {
            "train": [
                SourcePasses(
                    [parts.list_stored_sequences("train") for parts in source_variants], pass_count
                )
                for source_variants, pass_count in zip(variants, passes, strict=True)
            ],
            "validation": [
                SourcePasses([source_variants[0].list_stored_sequences("validation")], 1)
                for source_variants in variants
            ],
        }
        row_bytes = self.layout.id_bytes
        total_bytes = row_bytes * sum(
            source.sequence_count for split in SPLITS for source in sources_by_split[split]
        )
        staged_bytes = sum(
            path.stat().st_size for path in get_staging_directory(work_directory).rglob("*")
        )
        reason = f"The most repeated source has {max(passes):.3g} passes."
        mask_bytes = (
            total_bytes
            // self.layout.dtype.itemsize
            * self.settings.shard_format.extra_bytes_per_id
        )
        self.shard_directory.check_disk_space(total_bytes + mask_bytes - staged_bytes, reason)
        planned = []
        max_rows = self.settings.shard_bytes // row_bytes
        for split_index, split in enumerate(SPLITS):
            plans = plan_shards(
                sources_by_split[split], max_rows, (self.settings.seed, split_index)
            )
            planned += [
                PlannedShard(split, shard_index, plan) for shard_index, plan in enumerate(plans)
            ]
        shards = []
        written_bytes = 0
        for shard in write_shards(
            planned, work_directory, self.tokenizer_info, self.settings, executor
        ):
            shards.append(shard)
            written_bytes += shard.rows * row_bytes
            self.progress(ProgressUpdate("Shuffling", written_bytes, total_bytes))
        return shards
