"""Compare a tokenizer with and without its superwords."""

from dataclasses import replace
from typing import Final

from codetok.common.pretokenizers import QWEN2
from codetok.eval.result import Evaluation, SuperwordMetrics
from codetok.tokenizer.edits import drop_last_merges
from codetok.tokenizer.loaded import LoadedTokenizer

WITHOUT_SUPERWORDS: Final = "without superwords"
SUPERWORDS_CAVEAT = "The effect of superwords on a code model's quality is unproven."


def remove_superwords(tokenizer: LoadedTokenizer, count: int) -> LoadedTokenizer:
    return replace(drop_last_merges(tokenizer, count, QWEN2), name=WITHOUT_SUPERWORDS)


def compare_superwords(evaluation: Evaluation, count: int) -> SuperwordMetrics:
    names = [dataset.name for dataset in evaluation.deciding_sets]
    dataset = names[0]

    def get_metric_pair(table: str, field: str) -> tuple[float, float] | None:
        values = {
            row.tokenizer: getattr(row, field)
            for row in getattr(evaluation, table)
            if getattr(row, "dataset", dataset) == dataset
        }
        with_value = values.get(evaluation.tokenizers[0].name)
        without_value = values.get(WITHOUT_SUPERWORDS)
        return None if with_value is None or without_value is None else (with_value, without_value)

    rows = (
        row for row in evaluation.nsl if row.baseline == WITHOUT_SUPERWORDS and row.dataset in names
    )
    savings = {row.dataset: 1 - row.nsl for row in rows}
    return SuperwordMetrics(
        count=count,
        dataset=dataset,
        saving=savings[dataset],
        savings=savings,
        bits_per_byte=get_metric_pair("prediction", "bits_per_byte"),
        lexer_alignment=get_metric_pair("code", "lexer_alignment"),
        cursor_anywhere=get_metric_pair("fim", "cursor_anywhere"),
        cursor_at_line_end=get_metric_pair("fim", "cursor_at_line_end"),
        cursor_at_line_start=get_metric_pair("fim", "cursor_at_line_start"),
        cursor_after_indent=get_metric_pair("fim", "cursor_after_indent"),
        vocab_sizes=(evaluation.tokenizers[0].vocab_size, evaluation.tokenizers[1].vocab_size),
    )
