"""The reference engine: `tokenizers`' BpeTrainer, run on the same documents as the fast engine."""

from collections.abc import Iterator
from pathlib import Path

from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from codetok.artefact.manifest import DROP_LOG_FILE
from codetok.artefact.provenance import Provenance
from codetok.common.progress import ProgressCallback
from codetok.config import Config, Training
from codetok.corpus.holdout import SplitStats
from codetok.corpus.read import Corpus
from codetok.corpus.rows import SizeLimit
from codetok.counts.rules import MAX_REGEX_BYTES, WordRules
from codetok.engine.filtering import SourceFilter, create_source_filters, write_filter_log
from codetok.engine.sources import (
    build_source_record,
    create_lineage,
    log_download_size,
    open_source,
)
from codetok.engine.streams import read_split_rows
from codetok.errors import InputError
from codetok.hub import Hub
from codetok.tokenizer.build import Merge, create_normalizer, extract_merges
from codetok.tokenizer.special_tokens import PROMOTED_LITERALS

# A pair count cannot exceed the byte count, so BpeTrainer's 32-bit counts cannot overflow below
# this.
MAX_BYTES = 2**31 - 1
_FAST_ENGINE_KEYS = ("superwords", "scheduler", "checkpoint_seconds", "memory_limit", "max_words")
_SIZE_LIMIT = SizeLimit(MAX_REGEX_BYTES, "for the reference engine")
_USE_FAST_ENGINE_HINT = "Set training.engine to fast."


def check_reference_config(config: Config) -> None:
    training = config.training
    defaults = Training()
    unsupported = [
        f"training.{key}"
        for key in _FAST_ENGINE_KEYS
        if getattr(training, key) != getattr(defaults, key)
    ]
    if len(config.sources) > 1 or config.sources[0].kind == "counts":
        unsupported.append("mixtures and count tables")
    if training.uses_editor_pretokenizer:
        unsupported.append("`splitter: editor`")
    if unsupported:
        raise InputError(
            f"The reference engine does not support {', '.join(unsupported)}. "
            f"{_USE_FAST_ENGINE_HINT}"
        )


def train_reference(
    config: Config, work_directory: Path, hub: Hub, progress: ProgressCallback
) -> tuple[list[Merge], Provenance]:
    training = config.training
    corpus, fallback_reason = open_source(config.sources[0], hub, _validate_corpus, _SIZE_LIMIT)
    log_download_size(corpus)
    split_stats = SplitStats.from_source(corpus.source)
    rules = WordRules.from_training(training)
    [source_filter] = create_source_filters([corpus], [work_directory])
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer = create_normalizer(training.normalizer)
    tokenizer.pre_tokenizer = training.pretokenizer.to_hf_pretokenizer()
    trainer = trainers.BpeTrainer(
        vocab_size=training.vocab_size,
        min_frequency=training.min_frequency,
        special_tokens=list(rules.special_tokens),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        # BpeTrainer's limit is exclusive, and `training.max_token_length` is inclusive.
        max_token_length=training.max_token_length and training.max_token_length + 1,
        show_progress=False,
    )
    tokenizer.train_from_iterator(
        _iter_segments(corpus, split_stats, source_filter, rules, progress), trainer
    )
    record = build_source_record(corpus, split_stats, source_filter)
    merges = extract_merges(tokenizer)
    blocked = {*PROMOTED_LITERALS, *rules.special_tokens}
    learned_literals = blocked & {b"".join(merge).decode(errors="replace") for merge in merges}
    if learned_literals:
        raise InputError(
            f"The reference engine learned {min(learned_literals)}, which runtimes treat as a "
            f"special token, and it cannot exclude tokens. {_USE_FAST_ENGINE_HINT}"
        )
    held_out = {record.name: split_stats.held_out.get_languages_by_text()}
    provenance = Provenance(
        [record], held_out, fallback_reason, lineage=create_lineage([corpus], [split_stats])
    )
    if source_filter:
        provenance.drop_log_file = work_directory / DROP_LOG_FILE
        write_filter_log(provenance.drop_log_file, [source_filter])
    return merges, provenance


def _validate_corpus(corpus: Corpus) -> Corpus:
    corpus.check_fields()
    return corpus


def _iter_segments(
    corpus: Corpus,
    split_stats: SplitStats,
    source_filter: SourceFilter | None,
    rules: WordRules,
    progress: ProgressCallback,
) -> Iterator[str]:
    for documents, _ in read_split_rows(corpus, split_stats, source_filter=source_filter):
        if split_stats.bytes_trained > MAX_BYTES:
            raise InputError(
                "The training text exceeds 2.1 GB, so the reference engine's counts can overflow. "
                f"{_USE_FAST_ENGINE_HINT}"
            )
        progress(corpus.estimate_progress("Counting", split_stats.stats))
        for document in documents.values:
            yield from map(bytes.decode, rules.split_at_special_tokens(document))
