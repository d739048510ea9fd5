"""Render an evaluation summary in a notebook, using the notebook's theme and no JavaScript."""

from collections.abc import Iterable
from typing import Any

from markupsafe import Markup

from codetok.common.text import escape_unprintable
from codetok.eval import result
from codetok.reports.summary import EvaluationSummary
from codetok.reports.tables import MetricRow

# These classes stop Jupyter from typesetting text between dollar signs with MathJax.
_SUMMARY_TEMPLATE = Markup(
    '<div class="tex2jax_ignore mathjax_ignore"><h3>{}</h3>{}'
    "<table><thead><tr><th></th>{}</tr></thead><tbody>{}</tbody></table>{}<ul>{}</ul></div>"
)


class Evaluation(result.Evaluation, kw_only=True):
    """The result of `evaluate`: the fields of eval.json, displayed as a summary in notebooks."""

    def _repr_html_(self) -> str:
        return _render_summary(self)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """Print the conclusion in IPython instead of the full repr of every table."""
        printer.text(
            escape_unprintable(
                "\n".join([self.verdict.headline, *EvaluationSummary(self).iter_conclusion_lines()])
            )
        )


def _render_summary(evaluation: Evaluation) -> str:
    summary = EvaluationSummary(evaluation)
    conclusion = evaluation.verdict
    diagnostic_template = Markup("<li><b>{}</b>: {}</li>")
    return str(
        _SUMMARY_TEMPLATE.format(
            escape_unprintable(conclusion.headline),
            _render_elements("p", summary.iter_conclusion_lines()),
            _render_elements(
                "th", (f"{t.label} ({t.vocab_size:,})" for t in evaluation.tokenizers)
            ),
            Markup().join(map(_render_row, summary.iter_summary_rows())),
            _render_elements("p", summary.iter_footnotes()),
            Markup().join(
                diagnostic_template.format(*map(escape_unprintable, pair))
                for pair in summary.iter_diagnostic_lines()
            ),
        )
    )


def _render_elements(tag: str, texts: Iterable[str]) -> Markup:
    return Markup().join(
        Markup("<{0}>{1}</{0}>").format(tag, escape_unprintable(text)) for text in texts
    )


def _render_row(row: MetricRow) -> Markup:
    cells = (
        Markup("<td><b>{}</b></td>" if cell.is_best else "<td>{}</td>").format(
            escape_unprintable(cell.text)
        )
        for cell in row.cells
    )
    return Markup(
        '<tr><td style="text-align:left;white-space:pre-wrap">{} <small>{}</small></td>{}</tr>'
    ).format(escape_unprintable(row.label), escape_unprintable(row.note), Markup().join(cells))
