"""Diagnose evaluation data that is too small, overlaps training, or is skipped or truncated."""

import math
from collections.abc import Iterator, Mapping

from codetok.artefact.manifest import Manifest
from codetok.common.text import format_bytes, format_count, join_with_and
from codetok.diagnostics import (
    HOLD_OUT_MORE,
    MEASURE_YOURS,
    Diagnostic,
    create_diagnostic,
    create_note,
)
from codetok.eval.datasets.data import OTHER_LANGUAGES
from codetok.eval.result import DatasetInfo, Evaluation, SequenceLengths

MIN_EVAL_DOCUMENTS = 100
# The hold-out is selected by hash, so its size is random: leave a margin over the minimum.
_TARGET_HOLDOUT_DOCUMENTS = 130
_MAX_HOLDOUT_PERCENT = 25
_SUFFICIENT_BYTES = 1_000_000  # sufficient regardless of the document count
_MIN_BYTES = 10_000  # required regardless of the document count
_MIN_DOCUMENTS_PER_LANGUAGE = 20
# A language below this fraction of a dataset's bytes is too minor to warn about.
_MIN_LANGUAGE_FRACTION = 0.05


def iter_caveats(datasets: list[DatasetInfo], manifest: Manifest | None) -> Iterator[Diagnostic]:
    """Yield the diagnostics that make a conclusion drawn from `datasets` unreliable."""
    overlapping_names = [dataset.name for dataset in datasets if dataset.was_trained_on]
    if overlapping_names:
        names = join_with_and(overlapping_names)
        message = f"The metrics are inflated: the training data overlaps {names}."
        yield create_diagnostic("training-data", message)
    for code, origins in (
        ("only-bundled", ["bundled"]),
        ("small-holdout", ["held-out"]),
        ("small-data", ["files", "hub"]),
    ):
        small_datasets = [
            _format_name_and_size(d) for d in datasets if d.origin in origins and is_too_small(d)
        ]
        if small_datasets:
            fix = _format_small_holdout_fix(manifest) if code == "small-holdout" else None
            message = f"Too little data for reliable metrics: {join_with_and(small_datasets)}."
            yield create_diagnostic(code, message, fix)


def _format_small_holdout_fix(manifest: Manifest | None) -> str | None:
    """Suggest a sufficient `dataset.holdout`, or other data if it exceeds the maximum."""
    if not manifest or len(manifest.sources) != 1:
        return None
    (source,) = manifest.sources
    # With `holdout_by` groups or a cap on saved bytes, the fraction does not determine the size.
    if source.groups_held_out or source.rows_held_out >= MIN_EVAL_DOCUMENTS:
        return None
    percent = math.ceil(100 * _TARGET_HOLDOUT_DOCUMENTS / max(source.rows_read, 1))
    if percent > _MAX_HOLDOUT_PERCENT:
        return MEASURE_YOURS
    return (
        f"Train with `--set dataset.holdout={percent / 100}`, or measure other code with `--data`."
    )


def _format_name_and_size(dataset: DatasetInfo) -> str:
    suffix = ", model-written" if dataset.origin == "bundled" else ""
    size = f"{format_count(dataset.documents, dataset.unit)}, {format_bytes(dataset.bytes)}"
    return f"{dataset.name} ({size}{suffix})"


def is_too_small(dataset: DatasetInfo) -> bool:
    if dataset.origin in ("held-out", "bundled"):
        return dataset.documents < MIN_EVAL_DOCUMENTS
    is_undersampled = dataset.documents < MIN_EVAL_DOCUMENTS and dataset.bytes < _SUFFICIENT_BYTES
    return is_undersampled or dataset.bytes < _MIN_BYTES


def diagnose_datasets(evaluation: Evaluation, datasets: list[DatasetInfo]) -> Iterator[Diagnostic]:
    """Yield diagnostics for every dataset. `datasets` are those used for the conclusion."""
    yield from _diagnose_fallback_samples(
        [d for d in evaluation.datasets if d.stands_in_for and d not in datasets]
    )
    for dataset in evaluation.datasets:
        if dataset.origin == "held-out" and dataset.documents >= MIN_EVAL_DOCUMENTS:
            yield from _diagnose_undersampled_languages(evaluation, dataset)
        if dataset.skipped:
            message = f"Skipped in {dataset.name}: {_format_counts(dataset.skipped)}."
            yield create_note("skipped-rows", f"{message} The metrics exclude them.")
    non_fallback_names = {
        dataset.name for dataset in evaluation.datasets if not dataset.stands_in_for
    }
    for row in evaluation.lengths:
        if row.tokenizer == evaluation.tokenizers[0].name:
            yield from _diagnose_template(row)
            if row.dataset in non_fallback_names:
                yield from _diagnose_rows(row)


def _diagnose_fallback_samples(samples: list[DatasetInfo]) -> Iterator[Diagnostic]:
    if samples:
        replaced_names = join_with_and(
            [name for sample in samples for name in sample.stands_in_for]
        )
        message = (
            f"Bundled samples replace {replaced_names}. "
            "They are model-written and too small to be reliable."
        )
        yield create_note("bundled-sample", message, "Pass your own data with `--data`.")


def _diagnose_undersampled_languages(
    evaluation: Evaluation, dataset: DatasetInfo
) -> Iterator[Diagnostic]:
    undersampled = {
        row.language: row.documents
        for row in evaluation.languages
        if row.dataset == dataset.name and row.language != OTHER_LANGUAGES
        if row.documents < _MIN_DOCUMENTS_PER_LANGUAGE
        and row.bytes >= _MIN_LANGUAGE_FRACTION * dataset.bytes
    }
    if undersampled:
        counts = join_with_and(
            [f"{format_count(n, 'document')} in {name}" for name, n in undersampled.items()]
        )
        message = f"The {dataset.name} has {counts}, too few for per-language metrics."
        yield create_diagnostic("small-holdout", message, f"{HOLD_OUT_MORE}.")


def _diagnose_template(row: SequenceLengths) -> Iterator[Diagnostic]:
    rejected_count = sum(row.refused.values())
    if rejected_count:
        message = (
            f"The chat template rejects {rejected_count:,} of "
            f"{format_count(rejected_count + row.rows, 'row')} of {row.dataset}: "
            f"{_format_counts(row.refused)}. Sequence lengths exclude them."
        )
        yield create_diagnostic("refused-rows", message)
    if row.dropped:
        counts = _format_counts(row.dropped)
        message = f"The chat template drops text from rows of {row.dataset}: {counts}."
        yield create_diagnostic("dropped-text", f"{message} The model never receives that text.")


def _diagnose_rows(row: SequenceLengths) -> Iterator[Diagnostic]:
    if row.notes:
        message = f"Notes on rows of {row.dataset}: {_format_counts(row.notes)}."
        yield create_note("noted-rows", message, "`codetok scan` shows their locations.")
    if not row.preference:
        return
    truncation = row.preference.truncation
    if truncation.already_identical:
        message = (
            f"In {truncation.already_identical:,} of {format_count(row.rows, 'pair')} of "
            f"{row.dataset}, the responses are identical before truncation, so they provide no "
            "training signal."
        )
        yield create_diagnostic("identical-pairs", message)
    if truncation.cut:
        diagnostic = create_diagnostic(
            "pairs-cut",
            f"A max length of {truncation.max_length} with prompts of up to "
            f"{truncation.max_prompt_length} truncates {truncation.cut:,} of "
            f"{format_count(row.rows, 'pair')} of {row.dataset}, empties "
            f"{truncation.emptied:,} and makes {truncation.made_identical:,} identical.",
        )
        has_impact = truncation.emptied or truncation.made_identical
        yield diagnostic if has_impact else diagnostic.to_note()


def _format_counts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{reason} ({count:,})" for reason, count in counts.items())
