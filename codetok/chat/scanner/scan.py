"""Measuring the sequence lengths of a chat or preference dataset after templating."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from codetok.chat.data import DataInput, open_datasets
from codetok.chat.encoder import ChatEncoder, format_dropped_warnings
from codetok.chat.reader import DatasetKindValidator, ExampleReader
from codetok.chat.scanner.lengths import (
    add_headroom,
    compute_histogram,
    compute_length_stats,
    measure_common_contexts,
    measure_truncation,
)
from codetok.chat.scanner.result import Scan
from codetok.chat.scanner.totals import ScanAccumulator
from codetok.chat.truncation import LengthLimits
from codetok.common.progress import ProgressOption, to_progress_callback
from codetok.common.text import format_count
from codetok.corpus.read import find_corpus
from codetok.corpus.size_estimate import SizeEstimate, estimate_population_size
from codetok.corpus.stats import SkipStats
from codetok.encoding.encoder import Encoder
from codetok.errors import InputError
from codetok.hub import Hub
from codetok.messages.schemas.detection import SchemaReader
from codetok.tokenizer.load import TokenizerLike

logger = logging.getLogger(__name__)

DEFAULT_BUDGET = 2048  # A heuristic for LoRA fine-tuning on an 8 GB GPU.


def scan(
    data: DataInput,
    tokenizer: TokenizerLike,
    *,
    template: str | Path | None = None,
    template_kwargs: Mapping[str, Any] | None = None,
    budget: int = DEFAULT_BUDGET,
    max_length: int | None = 512,
    max_prompt_length: int | None = 128,
    columns: Mapping[str, str] | None = None,
    roles: Mapping[str, str] | None = None,
    responses: Sequence[str] = (),
    hub: Hub | None = None,
    progress: ProgressOption = None,
) -> Scan:
    """Stream chat or preference data, and measure each row's length in tokens.

    Args:
        data: A file, directory, glob, URL, Hub dataset or in-memory rows, or a list of them. A
            `Source` can also select a subset, a split or a sample.
        tokenizer: A loaded tokenizer, or any input that `load_tokenizer` accepts.
        template: A built-in template's name or a Jinja file. By default, `hh` for HH transcripts,
            and otherwise the tokenizer's template, or a built-in one if it has none.
        template_kwargs: Template variables. A row's `chat_template_kwargs` override them.
        budget: Warn if a row has more tokens than this.
        max_length: The sequence length limit for the preference truncation statistics.
        max_prompt_length: The prompt length limit for the preference truncation statistics.
        columns: Maps a field name, such as `messages`, to the dataset's column name.
        roles: Maps a role name in the dataset to a standard role.
        responses: Names of additional response columns.
        hub: The Hugging Face Hub client.
        progress: A callback for progress updates. None or False disables them.

    Returns:
        The length statistics, the skipped rows and the warnings, which are also logged.

    Raises:
        InputError: An option or the template is invalid, a dataset has no usable row, or the
            datasets mix chat and preference data.
    """
    progress = to_progress_callback(progress)
    hub = hub or Hub()
    if budget < 1:
        raise InputError(f"budget must be at least 1 token, got {budget}.")
    text_encoder = Encoder(tokenizer, hub=hub)
    totals = ScanAccumulator(text_encoder, LengthLimits(max_length, max_prompt_length))
    kind_validator = DatasetKindValidator()
    readers = []
    encoders = []
    dataset_sizes = []
    is_sample = False
    for label, records, source in open_datasets(data, hub, progress):
        previous_row_count = len(totals.lengths)
        reader = ExampleReader(label, SchemaReader(columns, roles, responses))
        readers.append(reader)
        encoder = ChatEncoder(text_encoder, template, template_kwargs)
        encoders.append(encoder)
        for chunk in encoder.encode_records(records, reader):
            kind_validator.check(chunk.rows[0].example, label)
            totals.add(chunk)
        row_count = len(totals.lengths) - previous_row_count + reader.skipped.total
        population_size = None
        if source and source.is_limited:
            population_size = estimate_population_size(
                find_corpus(source, hub, as_records=True), row_count
            )
        is_sample |= population_size is not None
        dataset_sizes.append(population_size or SizeEstimate(row_count, True))
    result = _build_result(
        totals, readers, encoders, budget, SizeEstimate.from_parts(dataset_sizes), is_sample
    )
    template_warnings = dict.fromkeys(
        warning for chat_encoder in encoders for warning in chat_encoder.warnings
    )
    result.warnings = [
        *template_warnings,
        *format_dropped_warnings(totals.dropped),
        *_build_warnings(result),
    ]
    for warning in result.warnings:
        logger.warning("%s", warning)
    return result


def _build_result(
    totals: ScanAccumulator,
    readers: list[ExampleReader],
    encoders: list[ChatEncoder],
    budget: int,
    population_size: SizeEstimate,
    is_sample: bool,
) -> Scan:
    skipped = SkipStats()
    for reader in readers:
        skipped.merge_skips(reader.skipped)
    lengths = totals.lengths
    longest = totals.get_longest_row()
    tokens = compute_length_stats(lengths)
    alternative = (
        measure_truncation(lengths, add_headroom(tokens.p99)) if tokens.max > budget else None
    )
    return Scan(
        dataset=", ".join(reader.label for reader in readers),
        tokenizer=encoders[0].tokenizer.name,
        template=", ".join(dict.fromkeys(encoder.template_name for encoder in encoders)),
        kind="chat" if totals.is_chat else "preference",
        rows=len(lengths),
        skipped=skipped.total,
        skipped_by_reason=skipped.list_by_frequency(),
        max_characters=longest.characters,
        tokens=tokens,
        histogram=compute_histogram(lengths),
        tokens_by_role=dict(totals.tokens_by_role.most_common()),
        template_tokens=tokens.total - totals.tokens_by_role.total(),
        budget=budget,
        recommended_max_seq_length=None if is_sample else add_headroom(tokens.max),
        p99_alternative=alternative,
        contexts=measure_common_contexts(lengths),
        longest=longest,
        boundary_merges=totals.boundary_merges,
        rows_spelling_special_tokens=totals.literal_row_count,
        preference=None if totals.is_chat else totals.pairs.compute_stats(),
        unused_columns=list(dict.fromkeys(name for r in readers for name in r.unused_columns)),
        notes=totals.notes.list_by_frequency(),
        warnings=[],
        is_sample=is_sample,
        total_rows=population_size.documents,
        total_is_exact=population_size.is_exact,
    )


def _build_warnings(result: Scan) -> list[str]:
    warnings = []
    if result.skipped:
        warnings.append(
            f"{result.skipped:,} of {format_count(result.rows + result.skipped, 'row')} skipped. "
            f"The most common reason: {result.skipped_by_reason[0].reason}."
        )
    alternative = result.p99_alternative
    if alternative:
        budget_note = ", which exceeds it too," if alternative.size > result.budget else ""
        size = result.recommended_max_seq_length
        subject = f"MAX_SEQ_LENGTH = {size}" if size else "The sample's longest row"
        warnings.append(
            f"{subject} exceeds the budget of {result.budget:,} tokens. The p99 alternative, "
            f"{alternative.size}{budget_note or ','} truncates "
            f"{format_count(alternative.rows_cut, 'row')}."
        )
    if result.preference and (stats := result.preference.truncation).emptied + stats.made_identical:
        prompt_limit = (
            f"up to {stats.max_prompt_length}" if stats.max_prompt_length else "any length"
        )
        warnings.append(
            f"A max length of {stats.max_length} with prompts of {prompt_limit} leaves no "
            f"response tokens in {format_count(stats.emptied, 'pair')} and makes "
            f"{stats.made_identical:,} identical. Increase --max-length, or decrease "
            "--max-prompt-length."
        )
    return warnings
