"""Build metric rows with one cell per tokenizer, for the report, terminal and notebooks."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, NamedTuple

from codetok.common.text import format_bytes, format_count
from codetok.eval.metrics.fim import CURSORS
from codetok.eval.metrics.lexer import CONSTRUCTS, INDENTATION
from codetok.eval.metrics.probes import INDENTATION_PROBES
from codetok.eval.result import (
    CodeMetrics,
    DatasetInfo,
    Evaluation,
    FimToken,
    RoundTrip,
    TokenExamples,
)

NOT_MEASURED = "–"
_SAMPLE_MAXIMUM_NOTE = "codetok scan finds the dataset's maximum"
BestSelector = Callable[[Iterable[float]], float]


class MetricCell(NamedTuple):
    text: str
    value: float | None = None
    is_best: bool = False


class MetricRow(NamedTuple):
    label: str
    cells: list[MetricCell]
    note: str = ""
    better: str = ""  # "higher" or "lower", if the metric has a preferred direction
    description: str = ""  # short explanation of the metric


def _clear_best(row: MetricRow) -> MetricRow:
    return row._replace(cells=[cell._replace(is_best=False) for cell in row.cells])


def format_dataset_size(dataset: DatasetInfo) -> str:
    return f"{format_bytes(dataset.bytes)}, {dataset.count_description}"


@dataclass
class MetricTables:
    evaluation: Evaluation

    def build_row(
        self,
        label: str,
        results: Iterable[Any],
        get_value: Callable[[Any], Any],
        format_spec: str = ",",
        select_best: BestSelector | None = None,
        note: str = "",
    ) -> MetricRow:
        """Build a row from `get_value(result)`, which returns a number, a string or None."""
        values_by_tokenizer = {result.tokenizer: get_value(result) for result in results}
        values = [values_by_tokenizer.get(info.name) for info in self.evaluation.tokenizers]
        cells = [_build_cell(value, format_spec) for value in values]
        numbers = [cell.value for cell in cells if cell.value is not None]
        if select_best and len({format(number, format_spec) for number in numbers}) > 1:
            best_text = format(select_best(numbers), format_spec)
            cells = [cell._replace(is_best=cell.text == best_text) for cell in cells]
        return MetricRow(
            label,
            cells,
            note,
            "" if not select_best else "higher" if select_best is max else "lower",
        )

    def get_results(self, table: str, dataset: str) -> list[Any]:
        return [row for row in getattr(self.evaluation, table) if row.dataset == dataset]

    def build_compression_rows(self, dataset: str) -> list[MetricRow]:
        rows = self.get_results("compression", dataset)
        table = [
            self.build_row("Bytes per token", rows, lambda r: r.bytes_per_token, ".2f", max),
            self.build_row(
                "Characters per token", rows, lambda r: r.characters_per_token, ".2f", max
            ),
            self.build_row("Fertility", rows, lambda r: r.fertility, ".2f", min, "tokens per word"),
            self.build_row("Tokens", rows, lambda r: r.tokens, ",", min),
        ]
        return [self._clear_best_if_lossy(row, dataset) for row in table]

    def build_language_rows(self, dataset: str) -> list[MetricRow]:
        results = self.get_results("languages", dataset)
        table = []
        for name in dict.fromkeys(row.language for row in results):
            rows = [row for row in results if row.language == name]
            note = f"{format_bytes(rows[0].bytes)}, {format_count(rows[0].documents, 'document')}"
            table.append(self.build_row(name, rows, lambda r: r.bytes_per_token, ".2f", max, note))
        return [self._clear_best_if_lossy(row, dataset) for row in table]

    def _clear_best_if_lossy(self, row: MetricRow, dataset: str) -> MetricRow:
        """Unmark the best cell if its tokenizer is lossy on `dataset`, and so not comparable."""
        pairs = zip(self.evaluation.tokenizers, row.cells, strict=True)
        if any(cell.is_best and self.evaluation.changes_text(t.name, dataset) for t, cell in pairs):
            return _clear_best(row)
        return row

    def build_prediction_row(self, dataset: str) -> MetricRow:
        rows = self.get_results("prediction", dataset)
        sizes = (
            f"fitted on {format_bytes(r.fitted_bytes)}, scored on {format_bytes(r.scored_bytes)}"
            for r in rows
        )
        row = self.build_row(dataset, rows, lambda r: r.bits_per_byte, ".3f", min, next(sizes, ""))
        return self._clear_best_if_lossy(row, dataset)

    def has_comparable_lengths(self, dataset: str) -> bool:
        """Return whether all templates have equal counts of rejected rows and dropped content."""
        rows = self.get_results("lengths", dataset)
        return all((row.refused, row.dropped) == (rows[0].refused, rows[0].dropped) for row in rows)

    def build_length_rows(self, dataset: str) -> list[MetricRow]:
        rows = self.get_results("lengths", dataset)
        select_best = min if self.has_comparable_lengths(dataset) else None
        return [
            self.build_row("Template", rows, lambda r: r.template.removeprefix("the tokenizer's ")),
            self.build_row("Rows rendered", rows, lambda r: r.rows),
            self.build_row("Mean", rows, lambda r: r.mean, ",.1f", select_best),
            self.build_row("p50", rows, lambda r: r.p50, ",.0f", select_best),
            self.build_row("p95", rows, lambda r: r.p95, ",.0f", select_best),
            self.build_row("p99", rows, lambda r: r.p99, ",.0f", select_best),
            *self._iter_max_length_rows(rows, select_best),
            *(self._iter_preference_rows(rows) if rows[0].preference else ()),
        ]

    def _iter_max_length_rows(
        self, rows: list[Any], select_best: BestSelector | None
    ) -> Iterator[MetricRow]:
        if rows[0].is_sample:
            yield self.build_row(
                "Longest in this sample", rows, lambda r: r.max, note=_SAMPLE_MAXIMUM_NOTE
            )
            return
        yield self.build_row("Max", rows, lambda r: r.max, ",", select_best)
        yield self.build_row(
            "Recommended MAX_SEQ_LENGTH", rows, lambda r: r.recommended_max_seq_length
        )

    def _iter_preference_rows(self, rows: list[Any]) -> Iterator[MetricRow]:
        get_identical_count = attrgetter("preference.truncation.already_identical")
        yield self.build_row(
            "Pairs already identical", rows, get_identical_count, note="before truncation"
        )
        truncation = rows[0].preference.truncation
        note = f"at {truncation.max_length} tokens, {truncation.max_prompt_length} for the prompt"
        labels = {"cut": "truncated", "emptied": "emptied", "made_identical": "made identical"}
        for name, label in labels.items():
            get_value = attrgetter(f"preference.truncation.{name}")
            yield self.build_row(f"Pairs {label}", rows, get_value, note=note)
        yield self.build_row(
            "Chosen is longer", rows, lambda r: r.preference.chosen_longer_share, ".1%"
        )

    def build_length_detail_rows(self, dataset: str) -> list[MetricRow]:
        # An older eval.json may have none of these fields.
        rows = [row for row in self.get_results("lengths", dataset) if row.boundary_merges]

        def build_role_row(name: str) -> MetricRow:
            label = f"Tokens of {name.replace('_', ' ')}"
            return self.build_row(label, rows, lambda r: r.tokens_by_role.get(name, 0))

        def build_context_row(size: int) -> MetricRow:
            label = f"Rows truncated at context length {size:,}"
            return self.build_row(
                label, rows, lambda r: sum(c.rows_cut for c in r.contexts if c.size == size)
            )

        return [
            self.build_row(
                "Rows rejected by the template", rows, lambda r: sum(r.refused.values())
            ),
            *map(
                build_role_row, dict.fromkeys(name for row in rows for name in row.tokens_by_role)
            ),
            self.build_row("Tokens of the template", rows, lambda r: r.template_tokens),
            *map(
                build_context_row,
                sorted({context.size for row in rows for context in row.contexts}),
            ),
            self.build_row(
                "Replies that merge with the prompt", rows, lambda r: r.boundary_merges.merged
            ),
            self.build_row(
                "Rows containing a special-token literal",
                rows,
                lambda r: r.rows_spelling_special_tokens,
            ),
        ]

    def build_alignment_row(self) -> MetricRow:
        code = self.evaluation.code
        note = format_bytes(code[0].bytes) + " of code" if code else ""
        return self.build_row(
            "Lexer alignment", code, lambda r: r.lexer_alignment, ".1%", max, note
        )

    def build_indentation_rows(self, names: Iterable[str] = INDENTATION) -> list[MetricRow]:
        return [self._build_cost_row(name, "indentation", "line") for name in names]

    def build_construct_rows(self) -> list[MetricRow]:
        return [self._build_cost_row(name, "constructs", "occurrence") for name in CONSTRUCTS]

    def _build_cost_row(self, name: str, group: str, noun: str) -> MetricRow:
        def get_value(code: CodeMetrics) -> float | None:
            return getattr(getattr(code, group).get(name), "tokens_each", None)

        code = self.evaluation.code
        cost = getattr(code[0], group).get(name) if code else None
        note = format_count(cost.count, noun) if cost else "none in this code"
        return self.build_row(name, code, get_value, ".2f", min, note)

    def build_probe_rows(self) -> list[MetricRow]:
        rows = self.evaluation.probes
        keyword_count = self.evaluation.probes[0].keywords

        def build_token_count_row(name: str) -> MetricRow:
            return self.build_row(name, rows, lambda r: len(r.tokens[name]), ",", min, "tokens")

        def build_keyword_row(label: str, field: str) -> MetricRow:
            note = f"single tokens, of {keyword_count}"
            return self.build_row(
                label, rows, lambda r: keyword_count - len(getattr(r, field)), ",", max, note
            )

        return [
            *map(build_token_count_row, INDENTATION_PROBES),
            build_keyword_row("Keywords, bare", "split_keywords"),
            build_keyword_row("Keywords after a space", "split_keywords_after_space"),
        ]

    def build_fim_token_rows(self) -> list[MetricRow]:
        def build_role_row(index: int, name: str) -> MetricRow:
            return self.build_row(
                name, self.evaluation.fim, lambda r: _describe_fim_token(r.tokens[index])
            )

        return [
            build_role_row(index, token.role)
            for index, token in enumerate(self.evaluation.fim[0].tokens)
        ]

    def build_cursor_rows(self, positions: Mapping[str, str] = CURSORS) -> list[MetricRow]:
        rows = self.evaluation.fim
        table = [
            self.build_row(name, rows, attrgetter(key), ".1%", min)
            for key, name in positions.items()
        ]
        # If even the best value exceeds 50%, highlighting it would suggest a good result.
        return [
            _clear_best(row) if any(c.is_best and (c.value or 0) > 0.5 for c in row.cells) else row
            for row in table
        ]

    def build_layout_rows(self) -> list[MetricRow]:
        def build_layout_row(name: str) -> MetricRow:
            rows = self.evaluation.fim
            return self.build_row(f"{name} layout", rows, lambda r: r.extra_tokens[name], ".2f")

        return [build_layout_row(name) for name in self.evaluation.fim[0].extra_tokens]

    def build_vocabulary_rows(self) -> list[MetricRow]:
        rows = self.evaluation.vocabulary
        note = f"on {format_bytes(rows[0].bytes)}"
        return [
            self.build_row("Utilisation", rows, lambda r: r.utilisation, ".1%", None, note),
            self.build_row(
                "Rényi efficiency", rows, lambda r: r.renyi_efficiency, ".3f", None, note
            ),
            self.build_row("Unreachable tokens", rows, lambda r: _get_token_count(r.unreachable)),
            self.build_row(
                "Partial UTF-8 tokens", rows, lambda r: _get_token_count(r.partial_utf8)
            ),
            self.build_row("Bytes with no token", rows, lambda r: r.missing_bytes),
            self.build_row("Longest token", rows, lambda r: r.longest_bytes, note="bytes"),
            self.build_row("Secret-like tokens", rows, lambda r: _get_token_count(r.secret_like)),
            self.build_row("Rare in training", rows, lambda r: r.rare and r.rare.share, ".1%"),
        ]

    def build_round_trip_rows(self) -> list[MetricRow]:
        names = dict.fromkeys(row.dataset for row in self.evaluation.round_trip)
        groups = {name: self.get_results("round_trip", name) for name in names}
        return [
            self.build_row(
                name, rows, _describe_round_trip, note=format_count(rows[0].documents, "text")
            )
            for name, rows in groups.items()
        ]

    def build_parity_rows(self, dataset: str) -> list[MetricRow]:
        rows = self.get_results("parity", dataset)

        def build_language_row(name: str) -> MetricRow:
            return self.build_row(name, rows, lambda r: r.ratios[name], ".2f", min)

        gini = self.build_row(
            "Gini coefficient", rows, lambda r: r.gini, ".3f", min, "0 is equal cost"
        )
        return [*map(build_language_row, rows[0].ratios), gini]


def _build_cell(value: float | str | None, format_spec: str) -> MetricCell:
    if value is None or isinstance(value, str):
        return MetricCell(value or NOT_MEASURED)
    return MetricCell(format(value, format_spec), value)


def _get_token_count(tokens: TokenExamples | None) -> int | None:
    return tokens.count if tokens else None


def _describe_fim_token(token: FimToken) -> str:
    return "absent" if not token.token else token.token if token.atomic else "not atomic"


def _describe_round_trip(row: RoundTrip) -> str:
    return f"{row.changed:,} changed" if row.changed else "exact"
