"""Save an evaluation as eval.json and report.html. The report uses only eval.json's data."""

import logging
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import msgspec
from markupsafe import Markup

from codetok.artefact.directory import back_up_files
from codetok.artefact.ownership import check_outputs
from codetok.common.files import write_atomically, write_json
from codetok.common.text import escape_unprintable
from codetok.eval.datasets.data import get_short_name
from codetok.eval.metrics.fim import LINE_CURSORS
from codetok.eval.metrics.superwords import SUPERWORDS_CAVEAT
from codetok.eval.result import EVAL_JSON, OWN_LABEL, Evaluation, Nsl
from codetok.reports.charts import (
    Bar,
    ChartLine,
    render_bar_chart,
    render_interval_chart,
    render_legend_key,
    render_line_chart,
)
from codetok.reports.summary import EvaluationSummary
from codetok.reports.tables import MetricRow, format_dataset_size
from codetok.viz.rendering import render_page

logger = logging.getLogger(__name__)

REPORT_HTML = "report.html"
_COMMAND = re.compile(r"`((?:codetok |python |--|training\.|dataset\.|template|thresholds)[^`]*)`")
_SHADE_COUNT = 4  # must match tokens.css
_TOKEN_MAP_PROBES = ("4 spaces", "tabs", "CRLF", "identifiers", "numbers", "comments")


def save_evaluation(evaluation: Evaluation, folder: str | Path) -> tuple[Path, Path]:
    """Write eval.json and report.html.

    An existing evaluation of other datasets or tokenizers is backed up under `previous`.

    Args:
        evaluation: The result of `evaluate`.
        folder: The output directory.

    Returns:
        The paths of eval.json and report.html.

    Raises:
        InputError: An output path cannot be written or must not be overwritten.
    """
    folder = Path(folder)
    json_path, html_path = check_report_directory(folder)
    if contains_different_evaluation(folder, evaluation):
        backup_directory = back_up_files(folder, (EVAL_JSON, REPORT_HTML))
        logger.info(
            "%s contained a different evaluation, which was backed up to %s.",
            folder,
            backup_directory,
        )
    write_json(json_path, evaluation)
    write_atomically(html_path, render_report(evaluation))
    return json_path, html_path


def check_report_directory(directory: Path, input_paths: Iterable[Path] = ()) -> tuple[Path, Path]:
    """Check that eval.json and report.html can be written, and return their paths."""
    paths = directory / EVAL_JSON, directory / REPORT_HTML
    check_outputs(paths, input_paths=input_paths, fix="choose another directory with --out")
    return paths


class _NamedEntry(msgspec.Struct):
    name: str
    sha256: str = ""


class _EvaluationScope(msgspec.Struct):
    """The tokenizers and datasets of a saved evaluation."""

    tokenizers: list[_NamedEntry]
    datasets: list[_NamedEntry]


def contains_different_evaluation(directory: Path, evaluation: Evaluation) -> bool:
    """Return whether the saved eval.json has a dataset or tokenizer that `evaluation` lacks."""
    try:
        saved = msgspec.json.decode((directory / EVAL_JSON).read_bytes(), type=_EvaluationScope)
    except FileNotFoundError:
        return False
    except msgspec.DecodeError:
        return True
    if [entry.sha256 for entry in saved.tokenizers[:1]] != [evaluation.tokenizers[0].sha256]:
        return True
    evaluated_names = {entry.name for entry in evaluation.tokenizers[1:]}
    evaluated_names |= {entry.name for entry in evaluation.datasets}
    return not evaluated_names.issuperset(
        entry.name for entry in (*saved.tokenizers[1:], *saved.datasets)
    )


def render_report(evaluation: Evaluation) -> str:
    label = evaluation.tokenizers[0].label
    return render_page(
        "report.html",
        title=f"Evaluation of {'your tokenizer' if label == OWN_LABEL else label}",
        styles=("charts.css", "report.css"),
        evaluation=evaluation,
        tables=EvaluationSummary(evaluation),
        charts=_ReportCharts(evaluation),
        format_dataset_size=format_dataset_size,
        token_map_probes=_TOKEN_MAP_PROBES,
        superwords_caveat=SUPERWORDS_CAVEAT,
        render_legend_key=render_legend_key,
        render_inline_code=render_inline_code,
        get_short_name=get_short_name,
        line_cursors=LINE_CURSORS,
        shade_count=_SHADE_COUNT,
    )


def render_inline_code(message: str) -> Markup:
    """Wrap the commands and settings in `message` in <code>. Backticks in tokens are preserved."""
    parts = enumerate(_COMMAND.split(escape_unprintable(message)))
    return Markup().join(
        Markup("<code>{}</code>").format(part) if index % 2 else part for index, part in parts
    )


def _get_interval(row: Nsl) -> tuple[float, float]:
    return row.low or row.nsl, row.high or row.nsl


@dataclass
class _ReportCharts:
    """The report's charts. Each tokenizer has the same colour and letter in all of them."""

    evaluation: Evaluation

    def render_bars(self, row: MetricRow, *, show_vocab_sizes: bool = False) -> Markup:
        bars = []
        for series, info in enumerate(self.evaluation.tokenizers):
            cell = row.cells[series]
            note = f"{info.vocab_size:,} tokens" if show_vocab_sizes else ""
            bars.append(Bar(info.label, cell.value or 0, cell.text, series, note))
        return render_bar_chart(bars, row.label)

    def render_nsl(self, dataset: str) -> Markup:
        rows = {row.baseline: row for row in self.evaluation.nsl if row.dataset == dataset}
        intervals = []
        for info in self.evaluation.tokenizers:
            row = rows.get(info.name)
            if row:
                label = f"{self.evaluation.tokenizers[0].label} ÷ {info.label}"
                interval_text = f"{row.low:.3f} to {row.high:.3f}" if row.low else ""
                intervals.append(
                    Bar(label, row.nsl, f"{row.nsl:.3f}", 0, interval_text, _get_interval(row))
                )
        return render_interval_chart(intervals, f"NSL on {dataset}")

    def render_baseline_comparisons(self) -> Markup:
        """Render the evaluated tokenizer's NSL against the best baseline, in its own colour."""
        intervals = []
        for comparison in self.evaluation.verdict.standings:
            row = comparison.best
            text = f"{abs(row.nsl - 1):.0%} {comparison.outcome}"
            text = "about as many" if comparison.outcome == "unclear" else text
            note = f"against {self.evaluation.info(row.baseline).label}"
            intervals.append(Bar(row.dataset, row.nsl, text, 0, note, _get_interval(row)))
        return render_interval_chart(intervals, "Tokens against the best baseline")

    def render_coverage(self) -> Markup:
        pairs = zip(self.evaluation.tokenizers, self.evaluation.vocabulary, strict=True)
        return render_line_chart(
            [ChartLine(info.label, vocabulary.coverage) for info, vocabulary in pairs],
            x_label="Most frequent tokens",
            y_label="Fraction of all tokens in the evaluated text",
            log_x=True,
            y_format=".0%",
        )
