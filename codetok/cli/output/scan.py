"""Terminal summaries of `codetok scan` and `codetok prepare`."""

from collections.abc import Iterable, Iterator, Sequence

from rich import box
from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from codetok.chat.preparation.prepare import Prepared
from codetok.chat.preparation.trainers import format_trainer_settings
from codetok.chat.scanner.lengths import LengthStats
from codetok.chat.scanner.pairs import PreferenceStats
from codetok.chat.scanner.result import Scan
from codetok.common.text import (
    escape_line_breaks,
    escape_unprintable,
    format_count,
    format_sample_size,
)
from codetok.corpus.stats import ReasonCount

_BAR_WIDTH = 40
_SAMPLE_CAVEAT = "A sample may miss the longest row. For a MAX_SEQ_LENGTH, remove --max-samples."


def render_scan_summary(scan: Scan) -> list[RenderableType]:
    """Render the summary as strings and `rich` objects, with the recommendation last."""
    longest = scan.longest
    return [
        Text(escape_unprintable(f"{scan.dataset}: {_format_row_count(scan)}"), "bold"),
        f"Tokenizer: {scan.tokenizer}. Template: {scan.template}. Skipped: {scan.skipped:,}.",
        *_format_notes(scan),
        _render_length_table(scan),
        _render_histogram(scan),
        _render_context_table(scan),
        *_format_token_breakdown(scan),
        *(_format_pair_stats(scan.preference) if scan.preference else ()),
        f"\nLongest entry: {longest.place}, {format_count(longest.tokens, 'token')}, "
        f"{format_count(longest.characters, 'character')}",
        "\n".join(f"  | {line}" for line in longest.preview.split("\n")) + "\n",
        *_render_recommendation(scan),
    ]


def _format_row_count(scan: Scan) -> str:
    unit = f"{scan.kind} row"
    if not scan.is_sample:
        return format_count(scan.rows, unit)
    return format_sample_size(scan.rows, unit, scan.total_rows, is_exact=scan.total_is_exact)


def format_preparation_summary(prepared: Prepared) -> Iterator[str]:
    yield f"Wrote {format_count(prepared.rows, f'{prepared.kind} row')} to {prepared.path}"
    yield f"Columns: {', '.join(prepared.columns)}"
    yield from _format_reason_counts("Skipped", prepared.left_out_by_reason)
    yield from _format_reason_counts("Noted in", prepared.notes)
    if prepared.unused_columns:
        unused = escape_line_breaks(", ".join(prepared.unused_columns))
        yield f"Unused columns: {unused} (--keep COLUMN keeps one)"
    yield ""
    yield from format_trainer_settings(prepared)


def _format_reason_counts(label: str, counts: list[ReasonCount]) -> Iterator[str]:
    for reason_count in counts:
        ellipsis = "; ..." if reason_count.rows > len(reason_count.places) else ""
        yield f"{label} {format_count(reason_count.rows, 'row')}: {reason_count.reason}"
        yield f"  at {'; '.join(reason_count.places)}{ellipsis}"


def _format_notes(scan: Scan) -> Iterator[str]:
    yield from _format_reason_counts("Skipped", scan.skipped_by_reason)
    yield from _format_reason_counts("Noted in", scan.notes)
    if scan.unused_columns:
        hint = " (--response COLUMN measures one as a response)" if scan.preference else ""
        yield f"Unused columns: {escape_line_breaks(', '.join(scan.unused_columns))}{hint}"


def _build_table(
    headers: Sequence[str], rows: Iterable[Sequence[str]], left_aligned_index: int = 0
) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, title=" ")
    for index, header in enumerate(headers):
        table.add_column(
            header, justify="left" if index == left_aligned_index else "right", overflow="fold"
        )
    for row in rows:
        table.add_row(*(Text(escape_unprintable(cell)) for cell in row))
    return table


def _render_length_table(scan: Scan) -> Table:
    distributions: list[tuple[str, LengthStats]] = [("conversation", scan.tokens)]
    pairs = scan.preference
    if pairs:
        distributions = [("prompt + longest response", scan.tokens), ("prompt", pairs.prompt)]
        distributions += pairs.responses.items()
    rows = [
        (
            name,
            f"{stats.max:,}",
            *(f"{value:,.1f}" for value in (stats.mean, stats.p50, stats.p95, stats.p99)),
        )
        for name, stats in distributions
    ]
    return _build_table(("Tokens", "max", "mean", "p50", "p95", "p99"), rows)


def _render_histogram(scan: Scan) -> Table:
    max_row_count = max(bin_.rows for bin_ in scan.histogram)
    rows = [
        (
            f"{b.first:,} to {b.last:,}",
            f"{b.rows:,}",
            "█" * -(-b.rows * _BAR_WIDTH // max_row_count),
        )
        for b in scan.histogram
    ]
    return _build_table(("Tokens", "Rows", ""), rows, left_aligned_index=2)


def _render_context_table(scan: Scan) -> Table:
    rows = [
        (
            f"{c.size:,}",
            _format_count_with_percentage(c.rows_cut, scan.rows),
            _format_count_with_percentage(c.tokens_lost, scan.tokens.total),
        )
        for c in scan.contexts
    ]
    return _build_table(("Context", "Rows truncated", "Tokens lost"), rows, left_aligned_index=-1)


def _format_count_with_percentage(count: int, total: int) -> str:
    return f"{count:,} ({count / total:.1%})" if count else "0"


def _format_token_breakdown(scan: Scan) -> Iterator[str]:
    total = max(scan.tokens.total, 1)
    merges = scan.boundary_merges
    fractions = (
        f"{role.replace('_', ' ')} {n / total:.1%}" for role, n in scan.tokens_by_role.items()
    )
    yield f"\nTokens by role: {', '.join(fractions)}"
    yield (
        f"Template overhead: {scan.template_tokens / total:.1%}, "
        f"{scan.template_tokens / scan.rows:,.1f} tokens per row"
    )
    if merges.merged:
        behaviour = "are encoded separately, but would merge" if scan.preference else "merge"
        yield (
            f"Boundary merges: {merges.merged:,} of {merges.replies:,} replies ({merges.rate:.1%}) "
            f"{behaviour} with the end of the prompt"
        )
    if scan.rows_spelling_special_tokens:
        rows = format_count(scan.rows_spelling_special_tokens, "row")
        yield f"Special-token literals in messages, encoded as text: {rows}"


def _format_pair_stats(pairs: PreferenceStats) -> Iterator[str]:
    truncation = pairs.truncation
    difference = pairs.chosen_minus_rejected
    if difference is not None:
        yield (
            f"Chosen minus rejected: {difference.mean:+,.1f} tokens on average (median "
            f"{difference.p50:+,.1f}); chosen is longer in {pairs.chosen_longer_share:.1%} of pairs"
        )
    yield (
        f"At --max-length {truncation.max_length} and --max-prompt-length "
        f"{truncation.max_prompt_length}: "
        f"{format_count(truncation.cut, 'pair')} truncated "
        f"({truncation.prompts_cut:,} in the prompt, "
        f"{truncation.responses_cut:,} in a response), {truncation.emptied:,} emptied, "
        f"{truncation.made_identical:,} made identical"
    )
    if truncation.prompts_filling_max_length:
        count = format_count(truncation.prompts_filling_max_length, "pair")
        yield f"A trainer that truncates only from the end would leave {count} with no response"
    if truncation.already_identical:
        yield f"Identical before truncation: {format_count(truncation.already_identical, 'pair')}"


def _render_recommendation(scan: Scan) -> Iterator[RenderableType]:
    size = scan.recommended_max_seq_length
    if size is None:
        yield Text(_SAMPLE_CAVEAT, "bold")
        return
    yield Text(f"Recommended: MAX_SEQ_LENGTH = {size}", "bold")
    alternative = scan.p99_alternative
    if alternative:
        yield (
            f"That exceeds the budget of {scan.budget:,}. From p99: MAX_SEQ_LENGTH = "
            f"{alternative.size}, "
            f"which truncates {format_count(alternative.rows_cut, 'row')} and "
            f"{format_count(alternative.tokens_lost, 'token')}."
        )
    elif size > scan.budget:
        yield (
            f"The budget of {scan.budget:,} already fits every row: the longest has "
            f"{format_count(scan.tokens.max, 'token')}, and the rest of the recommendation "
            "is headroom."
        )
