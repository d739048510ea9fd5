"""Evaluate a tokenizer and its baselines on a suite's datasets."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from pathlib import Path

import numpy as np

from codetok.artefact.manifest import COUNTS_FILE, Manifest, read_manifest
from codetok.common.concurrency import map_in_threads
from codetok.common.progress import ProgressOption, to_progress_callback
from codetok.common.version import VERSION
from codetok.diagnostics import Policy
from codetok.encoding.ids import FlatIds
from codetok.errors import InputError, UnavailableError, translate_panics
from codetok.eval.conclusion import build_conclusion
from codetok.eval.datasets.data import (
    EvalDataset,
    describe_corpus,
    get_short_name,
    list_source_names,
    make_names_unique,
)
from codetok.eval.datasets.gather import load_datasets
from codetok.eval.encoded_dataset import (
    EvalProgress,
    EvaluatedTokenizer,
    encode_dataset,
    encode_with_round_trip,
)
from codetok.eval.metrics.bigram import measure_prediction
from codetok.eval.metrics.code import lex_documents
from codetok.eval.metrics.compression import measure_compression, measure_languages, measure_parity
from codetok.eval.metrics.conversations import encode_conversations, find_chat_only_special_tokens
from codetok.eval.metrics.fim import measure_fim, sample_excerpts
from codetok.eval.metrics.probes import EDGE_CASE_DATASET, EDGE_CASE_TEXTS, measure_probes
from codetok.eval.metrics.rare import (
    count_token_occurrences,
    find_rare_ids,
    measure_rare_tokens,
    read_training_counts,
)
from codetok.eval.metrics.statistics import compute_ratio, compute_ratio_interval
from codetok.eval.metrics.superwords import (
    WITHOUT_SUPERWORDS,
    compare_superwords,
    remove_superwords,
)
from codetok.eval.metrics.vocabulary import build_token_examples, measure_vocabulary
from codetok.eval.result import (
    OWN_LABEL,
    BigramMetrics,
    CleanedSource,
    MixtureFraction,
    Nsl,
    RoundTrip,
    SkippedMetric,
    TokenizerInfo,
    TokenizerRole,
)
from codetok.eval.suite import BASELINES, DEFAULT_SUITE, Suite, load_suite
from codetok.eval.thresholds import check_thresholds
from codetok.hub import Hub
from codetok.kernels.arrays import Int64s
from codetok.reports.notebook import Evaluation
from codetok.tokenizer.load import TokenizerLike, load_tokenizer
from codetok.tokenizer.loaded import LoadedTokenizer

# Each encoding takes about 20 times the dataset's size in memory.
_MAX_CONCURRENT_DATASET_BYTES = 20_000_000


@translate_panics()
def evaluate(
    tokenizer: TokenizerLike,
    suite: str | Path | Suite = DEFAULT_SUITE,
    *,
    data: Sequence[str | Path] = (),
    baselines: Sequence[str] | None = None,
    strict: bool = False,
    allow: Sequence[str] = (),
    hub: Hub | None = None,
    progress: ProgressOption = None,
) -> Evaluation:
    """Measure a tokenizer and compare it with its baselines.

    Args:
        tokenizer: The tokenizer to evaluate.
        suite: A suite, or the name or path of one.
        data: Paths that replace the suite's datasets.
        baselines: Tokenizers that replace the suite's baselines.
        strict: Fail on any defect or warning, as well as on a missed threshold.
        allow: Diagnostic codes to downgrade to notes.
        hub: The Hub client.
        progress: How to report progress.

    Returns:
        The metrics and diagnostics. A failed evaluation sets `passed` to False and does not raise.

    Raises:
        InputError: The suite, a dataset or a code in `allow` is invalid.
    """
    policy = Policy.from_options(strict, allow)
    progress = to_progress_callback(progress)
    hub = hub or Hub()
    suite = load_suite(suite, data=data, baselines=baselines)
    loaded = load_tokenizer(tokenizer, hub=hub)
    manifest = read_manifest(loaded.directory)
    result = Evaluation(
        codetok_version=VERSION,
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        suite=suite.name or "unnamed",
        seed=suite.seed,
        trained_on=describe_corpus(manifest) if manifest else "",
    )
    with ThreadPoolExecutor(1) as pool:
        # Counting runs in a kernel, so it can overlap with loading and lexing, which hold the GIL.
        training_counts = pool.submit(_count_training_occurrences, loaded, manifest)
        datasets, dataset_thresholds = load_datasets(suite, loaded, hub, result.not_measured)
        tokenizers = _load_compared_tokenizers(result, loaded, manifest, suite, hub)
        code_datasets = [data for data in datasets if data.kind == "code"]
        code_datasets = [
            data for data in code_datasets if data.origin == "held-out"
        ] or code_datasets
        eval_progress = EvalProgress(
            progress, len(tokenizers) * sum(data.info.bytes for data in datasets)
        )
        for dataset in datasets:
            _measure_dataset(
                result, tokenizers, dataset, eval_progress, measures_code=dataset in code_datasets
            )
        _measure_code(result, tokenizers, code_datasets)
    _measure_vocabularies(result, tokenizers, manifest, training_counts.result())

    if manifest and manifest.superwords:
        result.superwords = compare_superwords(result, manifest.superwords)
    if manifest:
        result.mixture = _describe_mixture(manifest, datasets)
        result.cleaned = _list_cleaned_sources(manifest)
        result.groups_held_out = [g for source in manifest.sources for g in source.groups_held_out]
    result.thresholds = check_thresholds(result, suite.thresholds, dataset_thresholds)
    result.verdict = build_conclusion(result, loaded, manifest, policy)
    return result


def _load_compared_tokenizers(
    result: Evaluation, loaded: LoadedTokenizer, manifest: Manifest | None, suite: Suite, hub: Hub
) -> list[EvaluatedTokenizer]:
    entries: list[tuple[LoadedTokenizer, TokenizerRole]] = [(loaded, "ours")]
    if manifest and manifest.superwords:
        entries.append((remove_superwords(loaded, manifest.superwords), WITHOUT_SUPERWORDS))
    for name in dict.fromkeys(suite.baselines):
        try:
            if name != loaded.name:
                entries.append((load_tokenizer(name, hub=hub), "baseline"))
        except UnavailableError as error:
            result.not_measured.append(SkippedMetric(f"baseline {name}", str(error)))
    labels = [BASELINES.get(t.name) or get_short_name(t.name) for t, _ in entries]
    if manifest:
        labels[0] = OWN_LABEL
    for (tokenizer, role), label in zip(entries, make_names_unique(labels), strict=True):
        info = TokenizerInfo(tokenizer.name, label, role, tokenizer.vocab_size, tokenizer.sha256)
        result.tokenizers.append(info)
    return [EvaluatedTokenizer(tokenizer) for tokenizer, _ in entries]


def _measure_dataset(
    result: Evaluation,
    tokenizers: list[EvaluatedTokenizer],
    dataset: EvalDataset,
    eval_progress: EvalProgress,
    *,
    measures_code: bool,
) -> None:
    name = dataset.name
    lexed = lex_documents(dataset.texts, dataset.document_languages) if measures_code else None
    result.datasets.append(dataset.info)
    lengths: list[Int64s] = []

    def encode(evaluated: EvaluatedTokenizer) -> tuple[EvaluatedTokenizer, FlatIds]:
        if dataset.messages:
            encoded, round_trip = encode_conversations(result, evaluated, dataset, eval_progress)
        else:
            encoded, round_trip = encode_dataset(evaluated, dataset, eval_progress)
        tokenizer = evaluated.tokenizer
        lengths.append(encoded.lengths)
        result.round_trip.append(round_trip)
        result.compression.append(measure_compression(tokenizer, dataset, encoded))
        result.languages += measure_languages(tokenizer, dataset, encoded)
        if dataset.parallel_languages:
            result.parity.append(measure_parity(tokenizer, dataset, encoded))
        return evaluated, encoded

    def accumulate_statistics(encoding: tuple[EvaluatedTokenizer, FlatIds]) -> BigramMetrics | None:
        """Accumulate statistics. This is mostly NumPy, so two tokenizers can run concurrently."""
        evaluated, encoded = encoding
        tokenizer = evaluated.tokenizer
        if lexed:
            evaluated.code_totals.add(lexed, tokenizer, encoded)
        evaluated.token_counts += np.bincount(encoded.ids, minlength=tokenizer.vocab_size)
        return (
            None
            if dataset.parallel_languages
            else measure_prediction(tokenizer, dataset, encoded, result.seed)
        )

    thread_count = 2 if dataset.info.bytes <= _MAX_CONCURRENT_DATASET_BYTES else 1
    result.prediction += filter(
        None, map_in_threads(accumulate_statistics, map(encode, tokenizers), thread_count)
    )
    for evaluated, baseline_lengths in zip(tokenizers[1:], lengths[1:], strict=True):
        nsl = compute_ratio(int(lengths[0].sum()), int(baseline_lengths.sum()))
        interval = compute_ratio_interval(lengths[0], baseline_lengths, result.seed) or (None, None)
        result.nsl.append(Nsl(evaluated.tokenizer.name, name, nsl, *interval))
    if len(dataset.texts) < 2:
        reason = "These metrics require at least two documents, and the dataset has one."
        result.not_measured.append(
            SkippedMetric(f"bigram bits per byte and intervals on {name}", reason)
        )


def _measure_code(
    result: Evaluation, tokenizers: list[EvaluatedTokenizer], code_datasets: list[EvalDataset]
) -> None:
    names = [dataset.name for dataset in code_datasets]
    excerpts = sample_excerpts(
        [text for dataset in code_datasets for text in dataset.texts], result.seed
    )
    for evaluated in tokenizers:
        tokenizer = evaluated.tokenizer
        result.probes.append(measure_probes(evaluated.encoder))
        result.fim.append(measure_fim(evaluated.encoder, excerpts, names))
        round_trip = RoundTrip(tokenizer.name, EDGE_CASE_DATASET)
        encode_with_round_trip(evaluated.encoder, EDGE_CASE_TEXTS, round_trip)
        result.round_trip.append(round_trip)
        if evaluated.code_totals.lexical_token_count:
            result.code.append(evaluated.code_totals.to_metrics(tokenizer.name, names))
    if not code_datasets:
        result.not_measured.append(
            SkippedMetric("code and cursor measures", "No dataset contains code.")
        )
    elif not result.code:
        reason = "The code is neither Python nor a language with C-style braces and comments."
        result.not_measured.append(SkippedMetric("code measures", reason))


def _measure_vocabularies(
    result: Evaluation,
    tokenizers: list[EvaluatedTokenizer],
    manifest: Manifest | None,
    training_counts: Int64s | str,
) -> None:
    total_bytes = sum(info.bytes for info in result.datasets)
    result.vocabulary = [
        measure_vocabulary(s.encoder, s.token_counts, total_bytes) for s in tokenizers
    ]
    primary = tokenizers[0]
    metrics = result.vocabulary[0]
    tokenizer = primary.tokenizer
    metrics.chat_only_special = find_chat_only_special_tokens(tokenizer, primary.chat_ids)
    if not tokenizer.alphabet:
        reason = "The tokenizer is neither byte-level BPE nor BPE with byte fallback."
        result.not_measured.append(SkippedMetric("unreachable tokens", reason))
    if isinstance(training_counts, str):
        result.not_measured.append(SkippedMetric("rare tokens", training_counts))
        return
    superword_count = manifest.superwords if manifest else 0
    metrics.rare = measure_rare_tokens(tokenizer, training_counts, superword_count)
    rare_ids = find_rare_ids(tokenizer, training_counts, superword_count)
    metrics.chat_only_rare = build_token_examples(
        tokenizer, [id_ for id_ in rare_ids if id_ in primary.chat_ids]
    )


def _count_training_occurrences(
    tokenizer: LoadedTokenizer, manifest: Manifest | None
) -> Int64s | str:
    """Return each id's occurrence count in the training corpus, or the reason it is unknown."""
    if not (manifest and tokenizer.directory):
        return f"The tokenizer has no {COUNTS_FILE} from training."
    if manifest.origin == "extend":
        return (
            "The base tokenizer's tokens were trained on a different corpus than the counted one."
        )
    try:
        return count_token_occurrences(
            tokenizer, read_training_counts(tokenizer.directory, manifest)
        )
    except InputError as error:
        return str(error)


def _list_cleaned_sources(manifest: Manifest) -> list[CleanedSource]:
    pairs = zip(list_source_names(manifest), manifest.sources, strict=True)
    return [CleanedSource(name, source.cleaning) for name, source in pairs if source.cleaning]


def _describe_mixture(manifest: Manifest, datasets: list[EvalDataset]) -> list[MixtureFraction]:
    if len(manifest.sources) < 2:
        return []
    held_out = {dataset.held_out_from: dataset.name for dataset in datasets}
    total_weight = sum(source.weight or 0 for source in manifest.sources)
    names = list_source_names(manifest)
    return [
        MixtureFraction(name, s.weight and s.weight / total_weight, s.share, held_out.get(s.name))
        for name, s in zip(names, manifest.sources, strict=True)
    ]
