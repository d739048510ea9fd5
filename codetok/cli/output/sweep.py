"""Terminal summary of `codetok sweep`."""

import shlex

from rich import box
from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from codetok.common.text import escape_unprintable
from codetok.eval.sweep.recommendation import iter_recommendations, iter_sweep_warnings
from codetok.eval.sweep.result import SWEEP_HTML, Sweep
from codetok.reports.sweep import (
    SweepColumn,
    build_cursor_columns,
    iter_method_notes,
    iter_metric_columns,
)


def _render_sweep_table(
    sweep: Sweep, columns: list[SweepColumn], table_title: str | None = None
) -> Table:
    table = Table("", title=table_title, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for title in ("Vocabulary", *(column.title for column in columns)):
        table.add_column(Text(escape_unprintable(title)), justify="right", overflow="fold")
    for series in sweep.series:
        for point in series.points:
            cells = [
                series.label,
                f"{point.vocab_size:,}",
                *(c.format_value(point) for c in columns),
            ]
            is_best = point.folder == sweep.recommended_folder
            table.add_row(*cells, style="bold" if is_best else None)
    return table


def render_sweep_summary(sweep: Sweep) -> list[RenderableType]:
    directory = sweep.recommended_folder or sweep.series[0].points[0].folder
    cursor_columns = build_cursor_columns(sweep)
    return [
        _render_sweep_table(sweep, list(iter_metric_columns(sweep))),
        *(
            [_render_sweep_table(sweep, cursor_columns, "Cursors that change earlier tokens")]
            if cursor_columns
            else ()
        ),
        *iter_method_notes(sweep),
        f"Saved in {sweep.folder}: one directory per tokenizer, and the charts in {SWEEP_HTML}.",
        "",
        *iter_recommendations(sweep),
        *(f"Warning: {warning}" for warning in iter_sweep_warnings(sweep)),
        f"Next: codetok eval {shlex.quote(str(directory))}",
    ]
