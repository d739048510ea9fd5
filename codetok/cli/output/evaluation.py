"""Terminal summary of an evaluation."""

from collections.abc import Sequence

from rich import box
from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from codetok.common.text import escape_unprintable
from codetok.eval.result import Evaluation
from codetok.reports.summary import EvaluationSummary

_STYLES = {
    "ok": "green",
    "defect": "bold red",
    "warning": "yellow",
    "note": "dim",
    "not measured": "dim",
}


def render_evaluation_summary(
    evaluation: Evaluation, saved_file_lines: Sequence[str] = ()
) -> list[RenderableType]:
    """Render the summary, with the conclusion last. User text is escaped, never read as markup."""
    summary = EvaluationSummary(evaluation)
    return [
        _render_comparison_table(summary),
        *map(_render_text, summary.iter_footnotes()),
        _render_diagnostics_table(summary),
        *saved_file_lines,
        "",
        _render_text(evaluation.verdict.headline, "bold"),
        *summary.iter_conclusion_lines(),
    ]


def _render_text(text: str, style: str = "") -> Text:
    return Text(escape_unprintable(text), style)


def _render_comparison_table(summary: EvaluationSummary) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    table.add_column(overflow="fold")
    for info in summary.evaluation.tokenizers:
        header = _render_text(f"{info.label}\n") + Text(f"{info.vocab_size:,}", "not bold dim")
        table.add_column(header, justify="right", overflow="fold")
    for row in summary.iter_summary_rows():
        label = _render_text(row.label, "" if row.cells else "bold")
        label += _render_text(f" ({row.note})" if row.note else "", "not bold dim")
        table.add_row(
            label, *(_render_text(c.text, "bold green" if c.is_best else "") for c in row.cells)
        )
    return table


def _render_diagnostics_table(summary: EvaluationSummary) -> Table:
    grid = Table.grid(padding=(0, 2))
    grid.add_column(no_wrap=True)
    grid.add_column(overflow="fold")
    for level, message in summary.iter_diagnostic_lines():
        grid.add_row(Text(level, _STYLES[level]), _render_text(message))
    return grid
