"""Select a sweep's recommended tokenizer, and format the rationale and warnings."""

from collections.abc import Iterator, Sequence

from codetok.common.text import format_count, join_with_and
from codetok.diagnostics import HOLD_OUT_MORE
from codetok.eval.data_diagnostics import MIN_EVAL_DOCUMENTS
from codetok.eval.metrics.fim import LINE_CURSORS
from codetok.eval.metrics.rare import MAX_RARE_FRACTION
from codetok.eval.sweep.result import COST_TOLERANCE, Sweep, SweepPoint, SweepSeries

_MAX_UNSTABLE_CURSOR_FRACTION = 0.1  # per cursor position


def set_recommendation(sweep: Sweep) -> None:
    """Set each series' `recommended_size` and the sweep's `recommended_folder`."""
    if not sweep.model:
        return
    for series in sweep.series:
        series.recommended_size = _select_lowest_cost_point(
            _list_eligible_points(series)
        ).vocab_size
    # Mixtures target different domains, so cost is compared only within the first mixture.
    candidate_series = [
        series for series in sweep.series if series.weights == sweep.series[0].weights
    ]
    best_points = [series.recommended for series in candidate_series if series.recommended]
    eligible_points = [point for point in best_points if not _has_too_many_rare_tokens(point)]
    sweep.recommended_folder = _select_lowest_cost_point(eligible_points or best_points).folder


def _has_too_many_rare_tokens(point: SweepPoint) -> bool:
    return round(point.rare_share, 3) > MAX_RARE_FRACTION  # rounded as in the table


def _list_eligible_points(series: SweepSeries) -> list[SweepPoint]:
    return [
        point for point in series.points if not _has_too_many_rare_tokens(point)
    ] or series.points[:1]


def _select_lowest_cost_point(points: Sequence[SweepPoint]) -> SweepPoint:
    min_cost = min(point.flops_per_byte or 0 for point in points)
    return next(p for p in points if (p.flops_per_byte or 0) <= min_cost * (1 + COST_TOLERANCE))


def iter_recommendations(sweep: Sweep) -> Iterator[str]:
    """Yield the recommendation, then its comparison with each other pre-tokenizer."""
    if sweep.model and sweep.recommended:
        series, point = sweep.recommended
        yield (
            f"Recommended: {series.label} with {point.vocab_size:,} tokens, at width "
            f"{sweep.model.width:,} and depth {sweep.model.depth:,}. "
            f"{_explain_recommendation(series, point)}"
        )
    else:
        series = sweep.series[0]
        point = _list_eligible_points(series)[-1]
        yield "For a recommendation, pass the model's dimensions, as in --width 2048 --depth 24."
    for other_series in sweep.series:
        if other_series is not series and other_series.weights == series.weights:
            yield _describe_comparison(series, point, other_series)
    if any(other_series.weights != series.weights for other_series in sweep.series):
        yield "Mixtures are not ranked by cost: compare their bytes per token on each source."


def _explain_recommendation(series: SweepSeries, point: SweepPoint) -> str:
    if len(series.points) == 1:
        return "It is the only size that was measured."
    if _has_too_many_rare_tokens(point):
        return "Every size has too many rare tokens, and this is the smallest."
    reason = (
        f"It is the smallest size whose compute per byte is within {COST_TOLERANCE:.0%} of "
        "the minimum"
    )
    if _list_eligible_points(series) != series.points:
        reason += f" among sizes with at most {MAX_RARE_FRACTION:.0%} rare tokens."
        is_capped = point is _list_eligible_points(series)[-1]
        return f"{reason} A larger size needs more training data." if is_capped else reason
    if point is series.points[0]:
        return f"{reason}. That is the smallest size tried, so try smaller ones too."
    if point is not series.points[-1]:
        return f"{reason}."
    if series.sizes_not_reached:
        return f"{reason}. That is the largest size that this corpus supports."
    return f"{reason}. That is the largest size tried, so a larger one may cost less."


def _describe_comparison(series: SweepSeries, point: SweepPoint, other_series: SweepSeries) -> str:
    other_point = min(
        other_series.points, key=lambda candidate: abs(candidate.vocab_size - point.vocab_size)
    )
    change = point.bytes_per_token / other_point.bytes_per_token - 1
    text = (
        f"At {other_point.vocab_size:,} tokens, {other_series.label} needs {abs(change):.1%} "
        f"{'more' if change > 0 else 'fewer'} tokens than {series.label}."
    )
    if not other_point.cursors:
        return text
    stability = f"Its tokens are stable {_describe_stable_cursors(other_point)}"
    return f"{text} {stability}; those of {series.label} are {_describe_stable_cursors(point)}."


def _describe_stable_cursors(point: SweepPoint) -> str:
    positions = [
        p
        for key, p in LINE_CURSORS.items()
        if point.cursors.get(key, 1) <= _MAX_UNSTABLE_CURSOR_FRACTION
    ]
    return join_with_and(positions) or "at no cursor position"


def iter_sweep_warnings(sweep: Sweep) -> Iterator[str]:
    for series in sweep.series:
        unreached_sizes = "; ".join(f"{size:,}" for size in series.sizes_not_reached)
        if unreached_sizes:
            yield (
                f"The corpus ran out of merges at {series.points[-1].vocab_size:,} tokens for "
                f"{series.label}, short of {unreached_sizes}. Larger sizes need more training data."
            )
    series, point = sweep.recommended or (sweep.series[0], sweep.series[0].points[-1])
    if _has_too_many_rare_tokens(point):
        yield _format_rare_token_warning(series, point)
    if sweep.held_out_documents < MIN_EVAL_DOCUMENTS:
        count = format_count(sweep.held_out_documents, "document")
        yield f"The hold-out has {count}, too few for reliable metrics. {HOLD_OUT_MORE}."


def _format_rare_token_warning(series: SweepSeries, point: SweepPoint) -> str:
    largest = _list_eligible_points(series)[-1]
    alternative = f"{largest.vocab_size:,}, the largest size with at most {MAX_RARE_FRACTION:.0%}"
    if _has_too_many_rare_tokens(largest):
        alternative = "a size smaller than any tried"
    return (
        f"At {point.vocab_size:,} tokens, {point.rare_share:.0%} of the learned tokens of "
        f"{series.label} are rare in this corpus, and would be under-trained. Use more "
        f"training data, or use {alternative}."
    )
