"""`prepare` and `read_examples`: trainer-ready rows, written to a file or streamed."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal

import msgspec

from codetok.artefact.ownership import check_output_file, record_ownership
from codetok.chat.data import DataInput, RecordDataset, open_datasets
from codetok.chat.preparation.output import check_output, write_rows
from codetok.chat.preparation.rows import (
    ArgumentFormat,
    TokenizationInfo,
    TrainerRow,
    TrainerRowBuilder,
)
from codetok.common.progress import ProgressOption, to_progress_callback
from codetok.common.text import format_count
from codetok.corpus.discovery.locate import list_files
from codetok.corpus.stats import ReasonCount
from codetok.hub import Hub
from codetok.messages.schemas.detection import SchemaReader
from codetok.tokenizer.load import TokenizerLike, load_tokenizer

logger = logging.getLogger(__name__)


class Prepared(msgspec.Struct, kw_only=True):
    """The result of `prepare`, which `codetok prepare --json` prints."""

    format_version: int = 1
    path: str
    kind: Literal["chat", "preference"]
    columns: list[str]
    rows: int
    left_out: int
    left_out_by_reason: list[ReasonCount]
    unused_columns: list[str]
    notes: list[ReasonCount]  # Caveats about rows that were written.
    warnings: list[str]
    measured: TokenizationInfo | None = None  # Set if a tokenizer was passed.
    has_masked_replies: bool = False  # Whether any reply was written with `weight: 0`.


def prepare(
    data: DataInput,
    out: str | Path,
    *,
    keep: Sequence[str] = (),
    arguments: ArgumentFormat | None = None,
    tokenizer: TokenizerLike | None = None,
    max_length: int | None = None,
    template: str | Path | None = None,
    template_kwargs: Mapping[str, Any] | None = None,
    columns: Mapping[str, str] | None = None,
    roles: Mapping[str, str] | None = None,
    responses: Sequence[str] = (),
    hub: Hub | None = None,
    progress: ProgressOption = None,
) -> Prepared:
    """Write the rows of `read_examples` atomically to a JSONL or Parquet file.

    Args:
        data: One dataset or several, as for `scan`. All chat data, or all preference data.
        out: The output path, with the extension `.jsonl` or `.parquet`.
        keep: Names of input columns to copy to the output.
        arguments: Format of tool call arguments: `objects` for TRL, or `text` for OpenAI.
        tokenizer: If set, adapt rows to its chat template, and skip those that it cannot render.
        max_length: Skip rows with more tokens than this. Requires `tokenizer`.
        template: A built-in template's name or a Jinja file. Requires `tokenizer`.
        template_kwargs: Defaults for each row's `chat_template_kwargs`.
        columns: Maps a field name, such as `messages`, to the dataset's column name.
        roles: Maps a role name in the dataset to a standard role.
        responses: Names of additional response columns.
        hub: The Hugging Face Hub client.
        progress: A callback for progress updates. None or False disables them.

    Returns:
        The output columns, the counts of written and skipped rows, and any warnings.

    Raises:
        InputError: An option is invalid, no row is usable, or `out` must not be overwritten.
    """
    progress = to_progress_callback(progress)
    hub = hub or Hub()
    path = Path(out).expanduser()
    check_output(path)
    create_schema_reader = partial(SchemaReader, columns, roles, responses)
    loaded = None if tokenizer is None else load_tokenizer(tokenizer, hub=hub)
    builder = TrainerRowBuilder(
        create_schema_reader, keep, arguments, loaded, max_length, template, template_kwargs
    )
    inputs = open_datasets(data, hub, progress)
    input_paths = _iter_input_files(inputs, hub) if path.exists() else ()
    check_output_file(path, "data file", input_paths=input_paths, fix="pass another path to --out")
    output_columns = write_rows(builder.iter_rows(inputs), path)
    record_ownership(path, "data file")
    return Prepared(
        path=str(path),
        kind="chat" if builder.kind_validator.is_chat else "preference",
        columns=output_columns,
        rows=builder.row_count,
        left_out=builder.skipped.total,
        left_out_by_reason=builder.skipped.list_by_frequency(),
        unused_columns=list(builder.unused_columns),
        notes=builder.notes.list_by_frequency(),
        warnings=_log_warnings(builder),
        measured=builder.measured,
        has_masked_replies=builder.has_masked_replies,
    )


def read_examples(
    data: DataInput,
    *,
    keep: Sequence[str] = (),
    arguments: ArgumentFormat | None = None,
    tokenizer: TokenizerLike | None = None,
    max_length: int | None = None,
    template: str | Path | None = None,
    template_kwargs: Mapping[str, Any] | None = None,
    columns: Mapping[str, str] | None = None,
    roles: Mapping[str, str] | None = None,
    responses: Sequence[str] = (),
    hub: Hub | None = None,
    progress: ProgressOption = None,
) -> Iterator[TrainerRow]:
    """Stream chat or preference data in the schema that trainers accept.

    Skipped rows are logged after the last row.

    Args:
        data: One dataset or several, as for `scan`. All chat data, or all preference data.
        keep: Names of input columns to copy to the output.
        arguments: Format of tool call arguments: `objects` for TRL, or `text` for OpenAI.
        tokenizer: If set, adapt rows to its chat template, and skip those that it cannot render.
        max_length: Skip rows with more tokens than this. Requires `tokenizer`.
        template: A built-in template's name or a Jinja file. Requires `tokenizer`.
        template_kwargs: Defaults for each row's `chat_template_kwargs`.
        columns: Maps a field name, such as `messages`, to the dataset's column name.
        roles: Maps a role name in the dataset to a standard role.
        responses: Names of additional response columns.
        hub: The Hugging Face Hub client.
        progress: A callback for progress updates. None or False disables them.

    Returns:
        An iterator over rows with `messages`, with `prompt` and `completion`, or with `prompt`,
        `chosen` and `rejected`. Rows also have `tools` if the input does.

    Raises:
        InputError: An option is invalid or, during iteration, no row is usable.
    """
    progress = to_progress_callback(progress)
    hub = hub or Hub()
    create_schema_reader = partial(SchemaReader, columns, roles, responses)
    loaded = None if tokenizer is None else load_tokenizer(tokenizer, hub=hub)
    builder = TrainerRowBuilder(
        create_schema_reader, keep, arguments, loaded, max_length, template, template_kwargs
    )
    inputs = open_datasets(data, hub, progress)

    def iter_rows() -> Iterator[TrainerRow]:
        yield from builder.iter_rows(inputs)
        _log_warnings(builder)
        if builder.notes.total:
            logger.warning("Notes on rows that were kept: %s.", builder.notes.describe())

    return iter_rows()


def _iter_input_files(inputs: list[RecordDataset], hub: Hub) -> Iterator[Path]:
    for source in (data.source for data in inputs if data.source and data.source.path):
        files = list_files(source, hub, needs_records=True).files
        yield from (Path(file.location) for file in files if not file.is_remote)


def _log_warnings(builder: TrainerRowBuilder) -> list[str]:
    warnings = list(builder.warnings)
    skipped = builder.skipped
    if skipped.total:
        total_rows = format_count(builder.row_count + skipped.total, "row")
        warnings.append(f"Skipped {skipped.total:,} of {total_rows}: {skipped.describe()}.")
    for warning in warnings:
        logger.warning("%s", warning)
    return warnings
