"""Check a suite's thresholds against the measured metrics."""

from collections.abc import Iterator, Mapping

from codetok.eval.metrics.fim import find_unusable_fim_tokens
from codetok.eval.result import Evaluation, ThresholdCheck
from codetok.eval.suite import DatasetThresholds, Thresholds

_KINDS_BY_THRESHOLD = {
    "max_p99_tokens": ("chat", "preference"),
    "max_parity_gini": ("parallel",),
}
_NON_PARALLEL_KINDS = ("code", "text", "chat", "preference")
# Threshold key -> (prefixes of the `SkippedMetric.what` that explains it, default explanation).
_UNMEASURED_REASONS = {
    "max_nsl": (("baseline ",), "There is no baseline."),
    "max_bits_per_byte": (("bigram",), "The metric needs at least two documents."),
    "max_p99_tokens": (("sequence lengths",), "Over 1% of the rows were skipped or rejected."),
    "max_unreachable_tokens": (("unreachable",), "The vocabulary can't be audited."),
    "max_rare_share": (("rare",), "The tokenizer has no word counts from training."),
    "min_lexer_alignment": (("code",), "No code could be lexed."),
}
# Above this fraction, the unmeasured rows could include every row longer than the p99.
_MAX_UNMEASURED_FRACTION = 0.01


def check_thresholds(
    evaluation: Evaluation,
    suite_thresholds: Thresholds | None,
    by_dataset: Mapping[str, DatasetThresholds],
) -> list[ThresholdCheck]:
    """Check all thresholds. Those of an unreadable dataset in `by_dataset` count as missed."""
    limits = suite_thresholds.model_dump(exclude_none=True) if suite_thresholds else {}
    dataset_limits = {
        name: thresholds.model_dump(exclude_none=True) for name, thresholds in by_dataset.items()
    }
    checks: list[ThresholdCheck] = []
    for key, value in _collect_overall_values(evaluation).items():
        if key in limits:
            checks.append(_check_threshold(key, None, limits[key], value))
    for key in DatasetThresholds.model_fields:
        for name, limit in _iter_dataset_limits(evaluation, key, limits.get(key), dataset_limits):
            checks.append(
                _check_threshold(key, name, limit, _collect_dataset_values(evaluation, name)[key])
            )
    for check in checks:
        if check.value is None:
            check.why_not_measured = _explain_unmeasured(evaluation, check)
    return checks


def _explain_unmeasured(evaluation: Evaluation, check: ThresholdCheck) -> str:
    skip_reasons = {skipped.what: skipped.reason for skipped in evaluation.not_measured}
    info = next((info for info in evaluation.datasets if info.name == check.dataset), None)
    if check.dataset in skip_reasons:
        return skip_reasons[check.dataset]
    kinds = _KINDS_BY_THRESHOLD.get(check.key, _NON_PARALLEL_KINDS)
    if check.key in DatasetThresholds.model_fields and not (info and info.kind in kinds):
        return f"The metric needs a dataset of kind {' or '.join(kinds)}."
    prefixes, default_reason = _UNMEASURED_REASONS.get(
        check.key, ((), "The metric was not computed.")
    )
    for metric, reason in skip_reasons.items():
        matches_dataset = (
            check.key == "max_nsl" or not check.dataset or f" {check.dataset} " in f"{metric} "
        )
        if metric.startswith(prefixes) and matches_dataset:
            return f"{metric[0].upper()}{metric[1:]}: {reason}"
    return default_reason


def _check_threshold(
    key: str, dataset: str | None, limit: float, value: float | None
) -> ThresholdCheck:
    met = value is not None and (value >= limit if key.startswith("min_") else value <= limit)
    return ThresholdCheck(key, dataset, limit, value, met)


def _iter_dataset_limits(
    evaluation: Evaluation,
    key: str,
    suite_limit: float | None,
    dataset_limits: Mapping[str, Mapping[str, float]],
) -> Iterator[tuple[str | None, float]]:
    limits: dict[str | None, float] = {}
    if suite_limit is not None:
        kinds = _KINDS_BY_THRESHOLD.get(key, _NON_PARALLEL_KINDS)
        datasets = [dataset for dataset in evaluation.datasets if dataset.kind in kinds]
        if key == "max_p99_tokens":  # Held-out chat is plain message text without turns.
            datasets = [dataset for dataset in datasets if dataset.origin != "held-out"]
        # A fallback sample cannot satisfy a threshold on the dataset that it replaces.
        names = [name for dataset in datasets for name in dataset.stands_in_for or [dataset.name]]
        limits = dict.fromkeys(names, suite_limit) if names else {None: suite_limit}
    limits.update(
        {name: thresholds[key] for name, thresholds in dataset_limits.items() if key in thresholds}
    )
    yield from limits.items()


def _collect_overall_values(evaluation: Evaluation) -> dict[str, float | None]:
    tokenizer_name = evaluation.tokenizers[0].name
    vocabulary = evaluation.vocabulary[0]
    changed_count = sum(
        row.changed for row in evaluation.round_trip if row.tokenizer == tokenizer_name
    )
    return {
        "max_round_trip_failures": changed_count,
        "max_missing_fim_tokens": len(find_unusable_fim_tokens(evaluation.fim[0])),
        "max_unreachable_tokens": vocabulary.unreachable.count if vocabulary.unreachable else None,
        "max_secret_like_tokens": vocabulary.secret_like.count,
        "max_rare_share": vocabulary.rare.share if vocabulary.rare else None,
        "min_lexer_alignment": evaluation.code[0].lexer_alignment if evaluation.code else None,
    }


def _collect_dataset_values(evaluation: Evaluation, dataset: str | None) -> dict[str, float | None]:
    def get_metric(table: str, field: str) -> float | None:
        key = (evaluation.tokenizers[0].name, dataset)
        matches = (r for r in getattr(evaluation, table) if (r.tokenizer, r.dataset) == key)
        return getattr(next(matches, None), field, None)

    baselines = {info.name for info in evaluation.tokenizers if info.role == "baseline"}
    nsl = [r.nsl for r in evaluation.nsl if r.dataset == dataset and r.baseline in baselines]
    row_count = sum(
        d.documents + sum(d.skipped.values()) for d in evaluation.datasets if d.name == dataset
    )
    is_incomplete = (get_metric("lengths", "rows") or 0) < row_count * (
        1 - _MAX_UNMEASURED_FRACTION
    )
    are_baselines_loaded = not any(
        skipped.what.startswith("baseline ") for skipped in evaluation.not_measured
    )
    return {
        "min_bytes_per_token": get_metric("compression", "bytes_per_token"),
        "max_nsl": max(nsl) if nsl and are_baselines_loaded else None,
        "max_bits_per_byte": get_metric("prediction", "bits_per_byte"),
        "max_p99_tokens": None if is_incomplete else get_metric("lengths", "p99"),
        "max_parity_gini": get_metric("parity", "gini"),
    }
