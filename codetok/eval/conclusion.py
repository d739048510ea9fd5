"""Summarise an evaluation: baseline comparisons, diagnostics and the recommended next step."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import get_args

from codetok.artefact.manifest import Manifest
from codetok.artefact.provenance import FALLBACK_NOTICE, OWN_DATA_HINT
from codetok.common.text import format_bytes, format_count, join_with_and
from codetok.diagnostics import MEASURE_YOURS, Diagnostic, Policy, create_note
from codetok.eval.data_diagnostics import diagnose_datasets, is_too_small, iter_caveats
from codetok.eval.datasets.data import get_short_name
from codetok.eval.metrics.rare import MAX_RARE_FRACTION
from codetok.eval.result import (
    BaselineComparison,
    ComparisonOutcome,
    Conclusion,
    DatasetInfo,
    Evaluation,
    Nsl,
)
from codetok.eval.tokenizer_diagnostics import diagnose_tokenizer
from codetok.tokenizer.loaded import LoadedTokenizer

_LEVEL_ORDER = ("defect", "warning", "note")
_MAX_DATASETS_DESCRIBED = 6
HOLDOUT_BIAS_CAVEAT = (
    "Held-out text comes from the same source as the training text, which favours this tokenizer."
)


def build_conclusion(
    evaluation: Evaluation, tokenizer: LoadedTokenizer, manifest: Manifest | None, policy: Policy
) -> Conclusion:
    datasets = evaluation.deciding_sets
    comparisons = list(_iter_baseline_comparisons(evaluation, datasets))
    tokenizer_diagnostics = list(diagnose_tokenizer(evaluation, tokenizer))
    caveats = list(iter_caveats(datasets, manifest))
    fallback_notes = list(_iter_fallback_run_notes(manifest))
    diagnostics = [
        *fallback_notes,
        *caveats,
        *tokenizer_diagnostics,
        *_diagnose_worse_compression(evaluation, comparisons, manifest),
    ]
    diagnostics += diagnose_datasets(evaluation, datasets)
    diagnostics = [
        _downgrade_if_allowed(diagnostic, policy).to_report_form() for diagnostic in diagnostics
    ]
    diagnostics.sort(key=lambda diagnostic: _LEVEL_ORDER.index(diagnostic.level))
    headline = _format_headline(evaluation, datasets, comparisons) + _format_headline_caveat(
        datasets
    )
    if any(evaluation.changes_text(tokenizer.name, dataset.name) for dataset in datasets):
        headline += ", but the encoding is lossy"
    detail = [
        _describe_origin(evaluation, manifest),
        *_iter_detail_lines(evaluation, datasets, comparisons),
    ]
    problems = [diagnostic for diagnostic in diagnostics if diagnostic.level != "note"]
    secret_diagnostics = [
        diagnostic for diagnostic in problems if diagnostic.code == "secret_like_tokens"
    ]
    failures = [
        diagnostic.code
        for diagnostic in problems
        if policy.strict or diagnostic.code == "threshold"
    ]
    return Conclusion(
        headline=headline,
        detail="\n".join(detail),
        dataset=datasets[0].name,
        findings=diagnostics,
        standings=comparisons,
        doubts=[caveat.description for caveat in (*fallback_notes, *secret_diagnostics, *caveats)],
        next_step=_select_next_step(evaluation, [*fallback_notes, *secret_diagnostics, *problems]),
        failures=list(dict.fromkeys(failures)),
    )


def _downgrade_if_allowed(diagnostic: Diagnostic, policy: Policy) -> Diagnostic:
    if diagnostic.harm and diagnostic.code in policy.allowed:
        return replace(diagnostic, level="note", message=f"Allowed: {diagnostic.message}")
    return diagnostic


def _iter_fallback_run_notes(manifest: Manifest | None) -> Iterator[Diagnostic]:
    if manifest and manifest.demonstration:
        reason = (manifest.note or FALLBACK_NOTICE).partition("\n")[0]
        yield create_note("demonstration", reason, OWN_DATA_HINT)


def _format_headline_caveat(datasets: list[DatasetInfo]) -> str:
    for flags, caveat in (
        ([dataset.was_trained_on for dataset in datasets], "its own training data"),
        (list(map(is_too_small, datasets)), "too little data to be reliable"),
    ):
        if any(flags):
            return f", but on {caveat}" if all(flags) else f", but partly on {caveat}"
    return ""


def _select_next_step(evaluation: Evaluation, urgent_diagnostics: list[Diagnostic]) -> str:
    if urgent_diagnostics:
        return urgent_diagnostics[0].fix
    if all(dataset.origin == "held-out" for dataset in evaluation.deciding_sets):
        return MEASURE_YOURS
    return "`codetok verify TOKENIZER` checks that every runtime returns the same ids."


def _describe_origin(evaluation: Evaluation, manifest: Manifest | None) -> str:
    size = f"This tokenizer has a vocabulary of {evaluation.tokenizers[0].vocab_size:,}"
    corpus = evaluation.trained_on
    if not (manifest and corpus):
        return f"{size}."
    base = get_short_name(manifest.base or "")
    if manifest.origin == "extend":
        return f"{size}. It extends {base}, and only the added tokens were trained on {corpus}."
    if manifest.origin == "prune":
        return f"{size}. It was pruned from {base} using {corpus}."
    return f"{size} and was trained on {corpus}."


def _iter_baseline_comparisons(
    evaluation: Evaluation, datasets: list[DatasetInfo]
) -> Iterator[BaselineComparison]:
    for dataset in datasets:
        best = max(
            _get_baseline_nsl_rows(evaluation, dataset), key=lambda row: row.nsl, default=None
        )
        if best:
            yield BaselineComparison(
                best,
                _classify_outcome(best),
                len(_find_outperformed_baselines(evaluation, dataset)),
            )


def _get_baseline_nsl_rows(evaluation: Evaluation, dataset: DatasetInfo) -> list[Nsl]:
    baselines = {info.name for info in evaluation.tokenizers if info.role == "baseline"}
    return [r for r in evaluation.nsl if r.dataset == dataset.name and r.baseline in baselines]


def _classify_outcome(row: Nsl) -> ComparisonOutcome:
    if (row.low or row.nsl) <= 1 <= (row.high or row.nsl):
        return "unclear"
    return "fewer" if row.nsl < 1 else "more"


def _describe_difference(evaluation: Evaluation, comparison: BaselineComparison) -> str:
    baseline_label = evaluation.info(comparison.best.baseline).label
    if comparison.outcome == "unclear":
        return f"about as many tokens as {baseline_label}"
    return f"{abs(1 - comparison.best.nsl):.1%} {comparison.outcome} tokens than {baseline_label}"


def _find_outperformed_baselines(evaluation: Evaluation, dataset: DatasetInfo) -> list[Nsl]:
    return [
        row
        for row in _get_baseline_nsl_rows(evaluation, dataset)
        if _classify_outcome(row) == "fewer"
    ]


def _describe_interval(row: Nsl) -> str:
    if row.low is None or row.high is None:
        return "A confidence interval needs at least two documents."
    return f"The 95% confidence interval is {row.low - 1:+.1%} to {row.high - 1:+.1%} tokens."


def _get_bytes_per_token(evaluation: Evaluation, dataset: DatasetInfo) -> float:
    return next(r.bytes_per_token for r in evaluation.compression if r.dataset == dataset.name)


def _format_headline(
    evaluation: Evaluation, datasets: list[DatasetInfo], comparisons: list[BaselineComparison]
) -> str:
    if not comparisons:
        rates = [_get_bytes_per_token(evaluation, dataset) for dataset in datasets]
        if len(datasets) == 1:
            return f"{rates[0]:.2f} bytes per token on {datasets[0].name}"
        return f"{min(rates):.2f} to {max(rates):.2f} bytes per token on {len(datasets)} datasets"
    baselines = [info.label for info in evaluation.tokenizers if info.role == "baseline"]
    if len(datasets) == 1:
        text = _describe_difference(evaluation, comparisons[0])
        text += f", the best of {len(baselines)} baselines" if len(baselines) > 1 else ""
    else:
        baseline_label = "the best baseline" if len(baselines) > 1 else baselines[0]
        counts = Counter(comparison.outcome for comparison in comparisons)
        first_outcome, *other_outcomes = (
            outcome for outcome in get_args(ComparisonOutcome) if counts[outcome]
        )
        phrases = {"fewer": "fewer tokens", "more": "more tokens", "unclear": "no clear difference"}
        preposition = "from" if first_outcome == "unclear" else "than"
        text = f"{phrases[first_outcome]} {preposition} {baseline_label} on "
        text += f"{counts[first_outcome]} of {len(datasets)} datasets"
        text += "".join(f", {phrases[outcome]} on {counts[outcome]}" for outcome in other_outcomes)
    return text[0].upper() + text[1:]


def _iter_detail_lines(
    evaluation: Evaluation, datasets: list[DatasetInfo], comparisons: list[BaselineComparison]
) -> Iterator[str]:
    by_dataset = {comparison.best.dataset: comparison for comparison in comparisons}
    for dataset in datasets[:_MAX_DATASETS_DESCRIBED]:
        size = f"{format_bytes(dataset.bytes)}, {dataset.count_description}"
        rate = _get_bytes_per_token(evaluation, dataset)
        prefix = f"On {dataset.name} ({size}), it averages {rate:.2f} bytes per token"
        comparison = by_dataset.get(dataset.name)
        if not comparison:
            yield f"{prefix}."
            continue
        baseline = evaluation.info(comparison.best.baseline)
        difference = _describe_difference(evaluation, comparison)
        line = f"{prefix}: {difference} (vocabulary {baseline.vocab_size:,})"
        outperformed = [
            evaluation.info(row.baseline).label
            for row in _find_outperformed_baselines(evaluation, dataset)
        ]
        if outperformed and comparison.outcome != "fewer":
            line += f", and fewer than {join_with_and(outperformed)}"
        yield f"{line}. {_describe_interval(comparison.best)}"
        if evaluation.changes_text(baseline.name, dataset.name):
            yield f"{baseline.label} is lossy on this dataset, which can inflate its compression."
    if len(datasets) > _MAX_DATASETS_DESCRIBED:
        omitted = format_count(len(datasets) - _MAX_DATASETS_DESCRIBED, "more dataset")
        yield f"See the tables for {omitted}."
    if not comparisons:
        yield "There is no baseline to compare with."
    elif any(dataset.origin == "held-out" for dataset in datasets):
        yield HOLDOUT_BIAS_CAVEAT


def _diagnose_worse_compression(
    evaluation: Evaluation, comparisons: list[BaselineComparison], manifest: Manifest | None
) -> Iterator[Diagnostic]:
    names = [comparison.best.dataset for comparison in comparisons if comparison.outcome == "more"]
    if names:
        fix = "train on more data of that kind"
        rare = evaluation.vocabulary[0].rare
        if not manifest or manifest.origin in ("extend", "prune"):
            fix = "`codetok extend TOKENIZER --add 1000 --data TEXT` learns tokens for it"
        elif rare and rare.share <= MAX_RARE_FRACTION:
            fix += ", or raise `training.vocab_size`"
        message = f"A baseline needs fewer tokens on {', '.join(names)}. To reduce the gap, {fix}."
        yield create_note("more-tokens", message)
