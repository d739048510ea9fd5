"""Render a sweep as table columns and as an HTML page of charts."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from codetok.common.text import format_bytes, format_count
from codetok.eval.datasets.data import get_short_name, get_source_name, make_names_unique
from codetok.eval.metrics.fim import LINE_CURSORS
from codetok.eval.metrics.superwords import SUPERWORDS_CAVEAT
from codetok.eval.sweep.recommendation import iter_recommendations, iter_sweep_warnings
from codetok.eval.sweep.result import COST_MODEL_NOTES, Sweep, SweepPoint, SweepSeries
from codetok.reports.charts import ChartLine, render_line_chart
from codetok.reports.evaluation import render_inline_code
from codetok.viz.rendering import render_page


class SweepColumn(NamedTuple):
    title: str
    get_value: Callable[[SweepPoint], float | None]
    format_spec: str
    better: str = ""  # "higher" or "lower"; if set, the column gets a chart

    def format_value(self, point: SweepPoint) -> str:
        value = self.get_value(point)
        return "" if value is None else format(value, self.format_spec)


def _to_millions(number: float | None) -> float | None:
    return number and number / 1e6


def iter_metric_columns(sweep: Sweep) -> Iterator[SweepColumn]:
    def create_source_getter(name: str) -> Callable[[SweepPoint], float | None]:
        return lambda point: point.bytes_per_token_by_source.get(name)

    yield SweepColumn("Bytes per token", lambda point: point.bytes_per_token, ".3f", "higher")
    sources = sweep.series[0].points[0].bytes_per_token_by_source
    if len(sources) > 1:
        for name, label in zip(
            sources, make_names_unique(map(get_source_name, sources)), strict=True
        ):
            yield SweepColumn(f"on {label}", create_source_getter(name), ".3f")
    yield SweepColumn("Bigram bits per byte", lambda point: point.bits_per_byte, ".3f", "lower")
    yield SweepColumn("Rare tokens", lambda point: point.rare_share, ".1%", "lower")
    if sweep.model:
        yield SweepColumn(
            "Embedding parameters (M)", lambda p: _to_millions(p.embedding_parameters), ",.1f"
        )
        yield SweepColumn(
            "MFLOPs per byte", lambda p: _to_millions(p.flops_per_byte), ",.2f", "lower"
        )


def build_cursor_columns(sweep: Sweep) -> list[SweepColumn]:
    def create_column(key: str, position: str) -> SweepColumn:
        return SweepColumn(position.capitalize(), lambda point: point.cursors.get(key), ".0%")

    measured = sweep.series[0].points[0].cursors
    return [
        create_column(key, position) for key, position in LINE_CURSORS.items() if key in measured
    ]


def iter_method_notes(sweep: Sweep) -> Iterator[str]:
    thresholds = sorted({point.rare_below for series in sweep.series for point in series.points})
    threshold_text = f"{thresholds[0]:,}" + (
        f" to {thresholds[-1]:,}" if len(thresholds) > 1 else ""
    )
    yield (
        f"Trained on {sweep.corpus}, and measured on {format_bytes(sweep.held_out_bytes)} of "
        f"held-out text. A learned token is rare if it occurs fewer than {threshold_text} times "
        "in that corpus."
    )
    yield from COST_MODEL_NOTES if sweep.model else ()
    if sweep.superwords:
        superwords = format_count(sweep.superwords, "superword")
        yield f"Each size includes up to {superwords}. {SUPERWORDS_CAVEAT}"
    if sweep.note:
        yield sweep.note.partition("\n")[0]


def render_sweep_page(sweep: Sweep) -> str:
    columns = list(iter_metric_columns(sweep))
    charts = [(column, _render_chart(sweep, column)) for column in columns if column.better]
    return render_page(
        "sweep.html",
        title="Vocabulary sweep",
        styles=("charts.css", "report.css"),
        sweep=sweep,
        columns=columns,
        charts=[(column, chart) for column, chart in charts if chart],
        cursor_columns=build_cursor_columns(sweep),
        directory=f"{get_short_name(str(sweep.folder.parent))}/{sweep.folder.name}",
        recommendations=list(iter_recommendations(sweep)),
        warnings=list(map(render_inline_code, iter_sweep_warnings(sweep))),
        notes=list(iter_method_notes(sweep)),
    )


def _render_chart(sweep: Sweep, column: SweepColumn) -> str:
    def create_line(series: SweepSeries) -> ChartLine:
        points = [
            (p.vocab_size, y) for p in series.points if (y := column.get_value(p)) is not None
        ]
        is_recommended = sweep.recommended and sweep.recommended[0] is series
        return ChartLine(series.label, points, series.recommended_size if is_recommended else None)

    return render_line_chart(
        list(map(create_line, sweep.series)),
        x_label="Vocabulary size",
        y_label=column.title,
        log_x=True,
        y_format=column.format_spec if "%" in column.format_spec else ",.12g",
        marker_label="recommended",
    )
