"""The evaluation summary shared by the HTML report, the terminal and notebooks."""

from collections.abc import Iterator

from codetok.common.text import format_bytes, format_count, join_with_and
from codetok.diagnostics import Diagnostic
from codetok.eval.metrics.fim import LINE_CURSORS, find_unusable_fim_tokens
from codetok.eval.metrics.lexer import ALL_INDENTATION
from codetok.reports.tables import NOT_MEASURED, MetricRow, MetricTables

_MAX_LANGUAGES_SHOWN = 12
_METRIC_DESCRIPTIONS = {
    "Bigram bits per byte": "Cross-entropy of a bigram model. Only a large difference matters",
    "Lexer alignment": "Lexical tokens aligned with token boundaries. No known effect on quality",
    "Tokens per indent": "Tokens for a line break and its indentation. About 1 is optimal",
    "FIM tokens": "Required for fill-in-the-middle training",
    "Round trip": "Whether decoding reproduces the input text",
}


class EvaluationSummary(MetricTables):
    def get_status(self) -> tuple[str, str]:
        """Return a level and a label. The level is "passed" only if the headline has no caveat."""
        conclusion = self.evaluation.verdict
        levels = [diagnostic.level for diagnostic in conclusion.findings]
        if "defect" in levels:
            return "defect", format_count(levels.count("defect"), "defect")
        if "warning" in levels:
            return "warning", format_count(levels.count("warning"), "warning")
        allowed_count = sum(bool(diagnostic.harm) for diagnostic in conclusion.findings)
        if allowed_count:
            return "note", format_count(allowed_count, "allowed diagnostic")
        if self.evaluation.is_a_demonstration:
            return "note", "Not trained on your code"
        return "passed", "No defect found"

    def build_overview_rows(self) -> list[MetricRow]:
        dataset = self.evaluation.verdict.dataset
        rows = [
            *self._build_check_rows(),
            self.build_indentation_rows([ALL_INDENTATION])[0]._replace(label="Tokens per indent"),
            self.build_prediction_row(dataset)._replace(label="Bigram bits per byte", note=dataset),
            self.build_alignment_row(),
        ]
        measured = (row for row in rows if row.cells[0].text != NOT_MEASURED)
        return [row._replace(description=_METRIC_DESCRIPTIONS[row.label]) for row in measured]

    def _build_check_rows(self) -> list[MetricRow]:
        lossy = {row.tokenizer for row in self.evaluation.round_trip if row.changed}
        fim = self.evaluation.fim
        return [
            self.build_row(
                "FIM tokens", fim, lambda r: "missing" if find_unusable_fim_tokens(r) else "yes"
            ),
            self.build_row(
                "Round trip", fim, lambda r: "lossy" if r.tokenizer in lossy else "exact"
            ),
        ]

    def iter_summary_rows(self) -> Iterator[MetricRow]:
        """Yield the rows of the terminal and notebook table. A row without cells is a header."""
        yield MetricRow("Bytes per token", [], "higher is better")
        for dataset in self.evaluation.datasets:
            cells = self.build_compression_rows(dataset.name)[0].cells
            sample_suffix = ", a sample" if dataset.is_sample else ""
            yield MetricRow(f"  {dataset.name}", cells, format_bytes(dataset.bytes) + sample_suffix)
            languages = self.build_language_rows(dataset.name)
            for row in languages[:_MAX_LANGUAGES_SHOWN]:
                yield MetricRow(f"    {row.label}", row.cells, row.note.partition(",")[0])
            omitted_rows = languages[_MAX_LANGUAGES_SHOWN:]
            if omitted_rows:
                yield MetricRow(f"    and {len(omitted_rows)} more in the report", [])
        if self.evaluation.fim[0].excerpts:
            yield MetricRow(
                "Cursors that change earlier tokens", [], "in an editor, lower is better"
            )
            yield from (
                r._replace(label=f"  {r.label}") for r in self.build_cursor_rows(LINE_CURSORS)
            )
        yield from self._build_check_rows()

    def iter_footnotes(self) -> Iterator[str]:
        """Yield the lines shown below the summary table."""
        evaluation = self.evaluation
        non_fallback_datasets = {
            info.name: info for info in evaluation.datasets if not info.stands_in_for
        }
        for row in evaluation.lengths:
            if (
                row.tokenizer == evaluation.tokenizers[0].name
                and row.dataset in non_fallback_datasets
            ):
                row_count_text = (
                    non_fallback_datasets[row.dataset].count_description
                    if row.is_sample
                    else format_count(row.rows, "row")
                )
                max_text = "" if row.is_sample else f"max {row.max:,}, "
                yield (
                    f"Tokens per row of {row.dataset} ({row_count_text}): {max_text}"
                    f"mean {row.mean:,.1f}, p95 {row.p95:,.0f}, p99 {row.p99:,.0f}"
                )
        if evaluation.mixture:
            fractions = (
                f"{entry.source} {entry.reached:.1%}"
                + (f" ({entry.asked:.1%} requested)" if entry.asked else "")
                for entry in evaluation.mixture
            )
            yield f"Mixture: {', '.join(fractions)}"
        checks = evaluation.thresholds
        if checks:
            yield f"Thresholds met: {sum(check.met for check in checks)} of {len(checks)}"

    def list_remaining_diagnostics(self) -> list[Diagnostic]:
        """Return the diagnostics not already shown as a caveat and next step."""
        conclusion = self.evaluation.verdict
        already_shown = {(caveat, conclusion.next_step) for caveat in conclusion.doubts}
        return [
            diagnostic
            for diagnostic in conclusion.findings
            if (diagnostic.description, diagnostic.fix) not in already_shown
        ]

    def format_skipped_metrics(self) -> str:
        return join_with_and([skipped.what for skipped in self.evaluation.not_measured])

    def iter_diagnostic_lines(self) -> Iterator[tuple[str, str]]:
        """Yield (level, message) for each diagnostic and skipped metric.

        For a fallback run, notes are omitted and the skipped metrics are merged into one line.
        """
        evaluation = self.evaluation
        level, status = self.get_status()
        if level == "passed":
            yield "ok", f"{status}."
        for diagnostic in self.list_remaining_diagnostics():
            if diagnostic.level != "note" or not evaluation.is_a_demonstration:
                yield diagnostic.level, f"{diagnostic.tag} {diagnostic.message}".lstrip()
        if not evaluation.is_a_demonstration:
            yield from (
                ("not measured", f"{skipped.what}: {skipped.reason}")
                for skipped in evaluation.not_measured
            )
        elif evaluation.not_measured:
            yield (
                "not measured",
                f"{self.format_skipped_metrics()}. See the report for the reasons.",
            )

    def iter_conclusion_lines(self) -> Iterator[str]:
        """Yield the lines after the headline: caveats, details, failures and the next step."""
        conclusion = self.evaluation.verdict
        yield from conclusion.doubts
        yield from conclusion.detail.split("\n")
        if conclusion.failures:
            codes = [code.replace("_", "-") for code in conclusion.failures]
            yield f"FAILED for {join_with_and(codes)}."
        yield f"{self.format_next_step_header(with_code=True)} {conclusion.next_step}"

    def format_next_step_header(self, *, with_code: bool = False) -> str:
        """Return a header that names the impact, because the diagnostic may be off screen."""
        conclusion = self.evaluation.verdict
        for diagnostic in conclusion.findings:
            if diagnostic.level != "note" and diagnostic.fix == conclusion.next_step:
                code = f" {diagnostic.tag}" if with_code else ""
                return f"Next, since {diagnostic.harm}{code}:"
        return "Next:"
