"""Terminal summary of a verification."""

from collections.abc import Iterator

from rich import box
from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from codetok.common.text import escape_unprintable, format_count
from codetok.diagnostics import Diagnostic
from codetok.verification.compare import Comparison
from codetok.verification.shrink import Mismatch
from codetok.verification.verify import Verification

_STYLES = {"passed": "green", "failed": "bold red"}
_HEADER_BY_LEVEL = {"allowed": "Allowed", "warning": "Warnings", "failure": "Failures"}


def render_verification_summary(result: Verification) -> list[RenderableType]:
    if not result.runtimes:  # A shard directory has no runtime checks.
        return [result.tokenizer, *format_status_lines(result)]
    return [
        result.tokenizer,
        _render_runtime_matrix(result),
        *_format_runtime_details(result),
        "",
        *format_status_lines(result),
    ]


def _render_runtime_matrix(result: Verification) -> Table:
    table = Table("Probes", "Texts", box=box.SIMPLE_HEAD, pad_edge=False)
    table.columns[1].justify = "right"
    for check in result.runtimes:
        table.add_column(check.runtime)
    for group, count in result.probes.items():
        mismatch_counts = [check.mismatches.get(group) for check in result.runtimes]
        cells = [
            "-" if n is None else Text(f"{n:,} differ", "red") if n else "same"
            for n in mismatch_counts
        ]
        table.add_row(group, f"{count:,}", *cells)
    statuses = (
        Text(check.status, _STYLES.get(check.status, "yellow")) for check in result.runtimes
    )
    table.add_row("Result", "", *statuses)
    return table


def _format_runtime_details(result: Verification) -> Iterator[str]:
    for check in (*result.runtimes, *result.gguf_files):
        detail = f" ({check.detail})" if check.detail else ""
        reason = f": {check.reason.rstrip('.')}." if check.reason else ""
        qualifier = ", except on rare text" if reason and check.status == "passed" else ""
        yield f"{check.runtime}{detail} {check.status}{qualifier}{reason}"
        yield from _format_mismatch(check.example)
        yield from (f"  limit, {limit}" for limit in check.limits)
    yield f"\nllama.cpp's name for this pre-tokenizer: {result.llama_cpp_name or 'none'}"
    if result.against:
        yield from _format_comparison(result.against)


def _format_comparison(comparison: Comparison) -> Iterator[str]:
    yield f"\nAgainst {comparison.other}" + ("" if comparison.differences else ": no difference")
    for difference in comparison.differences:
        effect = "CHANGES IDS" if difference.changes_ids else "same ids on every probe"
        yield f"{difference.part} ({effect}): {difference.summary}"
        yield from _format_mismatch(difference.example)


def _format_mismatch(example: Mismatch | None) -> Iterator[str]:
    if example is None:
        return
    sides = (example.expected, example.found)
    width = max(len("text"), *(len(escape_unprintable(side.by)) for side in sides))
    yield f"  {'text':{width}}  {example.text!r}"
    for side in sides:
        ids = "" if side.ids is None else f"  {side.ids}"
        yield f"  {side.by:{width}}  {' '.join(map(repr, side.pieces))}{ids}"


def format_status_lines(result: Verification) -> Iterator[str]:
    """Yield the diagnostics, then a status line with the most severe one and the coverage."""
    by_level = {level: [f for f in result.faults if f.level == level] for level in _HEADER_BY_LEVEL}
    for level, diagnostics in by_level.items():
        if diagnostics:
            yield _HEADER_BY_LEVEL[level]
            yield from (
                f"  - [{diagnostic.code}] {diagnostic.message}" for diagnostic in diagnostics
            )
    coverage = f"Compared: {', '.join(result.compared) or 'only its own round trip'}."
    if result.not_compared:
        coverage += f" Not compared: {', '.join(result.not_compared)}."
    if result.verdict == "NOT VERIFIED":
        yield f"NOT VERIFIED: no other runtime ran, so its ids weren't compared. {coverage}"
    elif result.verdict == "FAILED":
        most_severe, *other_failures = by_level["failure"]
        suffix = (
            f", and {format_count(len(other_failures), 'more failure')}" if other_failures else ""
        )
        yield f"FAILED: {most_severe.harm} [{most_severe.code}]{suffix}. {coverage}"
    else:
        texts = f" on {sum(result.probes.values()):,} texts" if result.probes else ""
        yield f"OK{texts}{_format_caveats(by_level['allowed'], result.warnings)}. {coverage}"


def _format_caveats(allowed: list[Diagnostic], warnings: list[Diagnostic]) -> str:
    codes = dict.fromkeys(diagnostic.code for diagnostic in allowed)
    text = f", allowing {', '.join(codes)}" if codes else ""
    if warnings:
        most_severe = warnings[0]
        text += (
            f", with {format_count(len(warnings), 'warning')}. "
            f"At worst, {most_severe.harm} [{most_severe.code}]"
        )
    return text
