"""Render charts without JavaScript. charts.css styles them, and every label is escaped.

Only the lines are SVG. The browser lays out the text, so labels stay legible at any width.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from string import ascii_uppercase
from typing import NamedTuple

from markupsafe import Markup

from codetok.common.text import escape_unprintable

_SECONDARY_COLOUR_COUNT = 5  # excludes the colour reserved for the first series
_MAX_TICKS = 6
_MAX_DOTS = 12


class Bar(NamedTuple):
    label: str
    value: float
    text: str
    series: int = 0
    note: str = ""  # shown below the label
    interval: tuple[float, float] = (0, 0)  # drawn by `render_interval_chart` only


class ChartLine(NamedTuple):
    label: str
    points: Sequence[tuple[float, float]]
    marked_x: float | None = None  # x of the point highlighted with a ring


def render_series_attributes(series: int) -> Markup:
    """Return the HTML attributes that set the colour and letter of `series` on an element."""
    colour = series and 1 + (series - 1) % _SECONDARY_COLOUR_COUNT
    letter = ascii_uppercase[series] if series < len(ascii_uppercase) else series + 1
    return Markup("""class="series-{}" style="--letter:'{}'\"""").format(colour, letter)


def render_legend_key(series: int, label: str) -> Markup:
    template = Markup('<span {}><span class="key">{}</span></span>')
    return template.format(render_series_attributes(series), escape_unprintable(label))


class _Dot(NamedTuple):
    x: float
    y: float
    title: str
    has_ring: bool


def render_bar_chart(bars: Sequence[Bar], description: str) -> Markup:
    """Render horizontal bars that start at zero."""
    max_value = max((bar.value for bar in bars), default=0) or 1
    template = Markup('<span class="bar" style="width:{:.2%}"></span>')
    return _render_chart_rows(
        ((bar, template.format(bar.value / max_value)) for bar in bars), description
    )


def render_interval_chart(intervals: Sequence[Bar], description: str) -> Markup:
    """Render ratios and their intervals on a shared scale, with a reference line at 1."""
    endpoints = [1, *(end for row in intervals for end in (row.value, *row.interval))]
    margin = (max(endpoints) - min(endpoints)) * 0.06
    scale = _create_scale(min(endpoints) - margin, max(endpoints) + margin)
    template = Markup(
        '<span class="reference" style="left:{:.2%}"></span>'
        '<span class="range" style="left:{:.2%};right:{:.2%}"></span>'
        '<span class="dot" style="left:{:.2%}"></span>'
    )
    rendered_rows = []
    for row in intervals:
        low, high = map(scale, row.interval)
        rendered_rows.append((row, template.format(scale(1), low, 1 - high, scale(row.value))))
    return _render_chart_rows(rendered_rows, description)


def render_line_chart(
    lines: Sequence[ChartLine],
    *,
    x_label: str,
    y_label: str,
    log_x: bool = False,
    x_format: str = ",.0f",
    y_format: str = ",g",
    marker_label: str = "",
) -> Markup:
    """Render one line per series, with axes and a legend.

    With `log_x`, every x must be positive. `marker_label` is the legend text for ringed points.
    """
    xs = sorted({x for line in lines for x, _ in line.points})
    ys = [y for line in lines for _, y in line.points]
    if not xs:
        return Markup("")
    y_ticks = compute_round_ticks(min(ys), max(ys))
    x_ticks = _select_data_ticks(xs, log_x)
    x_scale = _create_scale(xs[0], xs[-1], log_x)
    y_scale = _create_scale(y_ticks[0], y_ticks[-1])
    y_tick = Markup('<span class="y-tick" style="bottom:{:.2%}"><span>{}</span></span>')
    x_tick = Markup('<span class="x-tick" style="left:{:.2%}">{}</span>')
    parts = [y_tick.format(y_scale(y), format(y, y_format)) for y in y_ticks]
    parts += [x_tick.format(x_scale(x), format(x, x_format)) for x in x_ticks]
    for series, line in reversed(list(enumerate(lines))):  # The first is drawn on top.
        points = [
            _Dot(
                x_scale(x),
                y_scale(y),
                f"{line.label}: {y:{y_format}} at {x:{x_format}}",
                x == line.marked_x,
            )
            for x, y in sorted(line.points)
        ]
        parts.append(_render_polyline(points, series, is_lettered=len(lines) > 1))
    legend = [render_legend_key(series, line.label) for series, line in enumerate(lines)]
    if any(line.marked_x for line in lines):
        legend.append(Markup('<span class="ring-key">{}</span>').format(marker_label))
    return Markup(
        '<figure class="line-chart"><p class="axis">{y}</p>'
        '<div class="plot" role="img" aria-label="{y} by {x}">{plot}</div>'
        '<p class="axis x">{x}</p><figcaption class="legend">{legend}</figcaption></figure>'
    ).format(x=x_label, y=y_label, plot=Markup().join(parts), legend=Markup().join(legend))


def compute_round_ticks(low: float, high: float) -> list[float]:
    """Return ticks that span `low` to `high`, with a step of 1, 2 or 5 times a power of ten."""
    min_step = (high - low or abs(high) or 1) / (_MAX_TICKS - 1)
    power = 10 ** math.floor(math.log10(min_step))
    step = next(
        power * multiplier
        for multiplier in (1, 2, 5, 10)
        if power * multiplier >= min_step * (1 - 1e-9)
    )
    first = math.floor(low / step + 1e-9)
    last = math.ceil(high / step - 1e-9)
    return [round(count * step, 12) for count in range(first, max(last, first + 1) + 1)]


def _select_data_ticks(xs: Sequence[float], is_logarithmic: bool) -> list[float]:
    """Return values from `xs`, including both ends, spaced so that labels do not overlap."""
    scale = _create_scale(xs[0], xs[-1], is_logarithmic)
    ticks = [xs[0]]
    for x in xs:
        if min(scale(x) - scale(ticks[-1]), 1 - scale(x)) >= 1 / _MAX_TICKS + 0.02:
            ticks.append(x)
    return sorted({*ticks, xs[-1]})


def _create_scale(
    low: float, high: float, is_logarithmic: bool = False
) -> Callable[[float], float]:
    transform: Callable[[float], float] = math.log if is_logarithmic else float
    span = transform(high) - transform(low)
    return lambda value: (transform(value) - transform(low)) / span if span else 0.5


def _render_polyline(points: Sequence[_Dot], series: int, *, is_lettered: bool) -> Markup:
    path = " ".join(f"{100 * point.x:.2f},{100 * (1 - point.y):.2f}" for point in points)
    template = Markup('<span class="dot{}" style="left:{:.2%};top:{:.2%}" title="{}"></span>')
    dots = []
    for index, point in enumerate(points):
        # Stagger the letters across points, so that those of nearby lines do not overlap.
        has_letter = is_lettered and index == (len(points) // 3 + series) % len(points)
        if has_letter or point.has_ring or len(points) <= _MAX_DOTS or index == len(points) - 1:
            classes = " lettered" if has_letter else ""
            if point.has_ring:
                classes += " ringed"
            dots.append(
                template.format(classes, point.x, 1 - point.y, escape_unprintable(point.title))
            )
    return Markup(
        '<span {}><svg viewBox="0 0 100 100" preserveAspectRatio="none">'
        '<polyline points="{}"/></svg>{}</span>'
    ).format(render_series_attributes(series), path, Markup().join(dots))


def _render_chart_rows(rows: Iterable[tuple[Bar, Markup]], description: str) -> Markup:
    template = Markup(
        '<li {}><span class="label key">{}<small>{}</small></span>'
        '<span class="track">{}</span><span class="number">{}</span></li>'
    )
    items = (
        template.format(
            render_series_attributes(row.series),
            escape_unprintable(row.label),
            escape_unprintable(row.note),
            markup,
            row.text,
        )
        for row, markup in rows
    )
    chart = Markup('<ul class="row-chart" aria-label="{}">{}</ul>')
    return chart.format(escape_unprintable(description), Markup().join(items))
