"""Converting datasets to the rows that TRL, axolotl and OpenAI-style trainers accept."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice, tee
from pathlib import Path
from typing import Any, Literal, get_args

import msgspec
import numpy as np

from codetok.chat.data import RecordDataset
from codetok.chat.encoder import (
    MEDIA_SKIP_REASON,
    ChatEncoder,
    RenderedRow,
    format_dropped_warnings,
)
from codetok.chat.reader import DatasetKindValidator, ExampleReader
from codetok.chat.templating import check_template_kwargs, validate_user_template_kwargs
from codetok.chat.truncation import LengthLimits
from codetok.corpus.rows import Skip, get_field, match_field_name
from codetok.corpus.stats import SkipStats
from codetok.encoding.encoder import Encoder
from codetok.engine.streams import SourceRow
from codetok.errors import InputError, format_suggestion, summarize_error
from codetok.kernels.arrays import Int32s
from codetok.messages.schemas.detection import SchemaReader
from codetok.messages.schemas.examples import Chat, Example, Message, Preference, ToolCall
from codetok.messages.schemas.preference import check_trainable
from codetok.messages.schemas.turns import InvalidRowError, iter_strings, parse_json_value
from codetok.messages.templates.forms import MessageAdapter
from codetok.messages.templates.render import ChatTemplate
from codetok.messages.templates.sandbox import to_json
from codetok.tokenizer.loaded import LoadedTokenizer
from codetok.tokenizer.roles import find_eos_token, get_padding_id

ArgumentFormat = Literal["objects", "text"]
TrainerRow = dict[str, Any]
_Examples = Iterable[tuple[SourceRow, Example]]
_MessageConverter = Callable[[Message], TrainerRow]

_LOOKAHEAD_ROW_COUNT = 100
TOOLS_COLUMN = "tools"
TEMPLATE_KWARGS_COLUMN = "chat_template_kwargs"
_PAIR_COLUMNS = ("chosen", "rejected")
# Trainers detect a row's schema from these columns, so `keep` cannot use these names.
_RESERVED_COLUMNS = (
    *(
        "messages",
        "prompt",
        *_PAIR_COLUMNS,
        "completion",
        "label",
        TOOLS_COLUMN,
        TEMPLATE_KWARGS_COLUMN,
    ),
    *("input_ids", "attention_mask", "labels", "position_ids", "seq_lengths"),
    *("completion_mask", "assistant_masks", "image", "images"),
)
_IDENTICAL_PAIR_REASON = "chosen and rejected are identical"


class TokenizationInfo(msgspec.Struct):
    """Tokenizer-dependent properties of the rows, from which the trainer settings are derived."""

    template: str
    is_the_tokenizers: bool
    has_generation_tags: bool
    pad_id: int
    end_ids: list[int] = []
    longest: int = 0
    # Newer transformers versions drop a null content, and the template then drops the call.
    needs_null_content: bool = False


@dataclass
class TrainerRowBuilder:
    """Build trainer rows, and track skipped rows, unused columns and warnings."""

    create_schema_reader: Callable[[], SchemaReader]
    keep_columns: Sequence[str]
    argument_format: ArgumentFormat | None
    tokenizer: LoadedTokenizer | None
    max_length: int | None
    template: str | Path | None
    template_kwargs: Mapping[str, Any] | None

    def __post_init__(self) -> None:
        self._limits = LengthLimits(self.max_length, None)
        self._template_kwargs = validate_user_template_kwargs(self.template_kwargs)
        self.keep_columns = (
            [self.keep_columns]
            if isinstance(self.keep_columns, str)
            else list(dict.fromkeys(self.keep_columns))
        )
        self._check_options()
        self._encoder = self.tokenizer and Encoder(self.tokenizer)
        self.kind_validator = DatasetKindValidator()
        self.row_count = 0
        self.skipped = SkipStats()
        self.notes = SkipStats()
        self.warnings: list[str] = []
        self.unused_columns: dict[str, None] = {}
        self.measured: TokenizationInfo | None = None
        self.has_masked_replies = False
        self._is_unpaired: bool | None = None
        self._has_completions = False

    def _check_options(self) -> None:
        if self.argument_format not in (None, *get_args(ArgumentFormat)):
            raise InputError(f"--arguments must be objects or text, got '{self.argument_format}'.")
        if self.tokenizer is None and (self.max_length or self.template):
            flag = "--max-length" if self.max_length else "--template"
            raise InputError(f"{flag} requires a tokenizer. Add --tokenizer.")
        reserved_columns = {*_RESERVED_COLUMNS, *self.create_schema_reader().custom_responses}
        for name in self.keep_columns:
            if name.strip().lower() in reserved_columns:
                raise InputError(
                    f"Cannot keep the column '{name}': trainers use that name to detect the "
                    "schema, and would misread the rows. Remove it from --keep."
                )

    def iter_rows(self, datasets: Sequence[RecordDataset]) -> Iterator[TrainerRow]:
        columns: dict[str, None] = {}
        datasets = list(datasets)
        self._has_completions = all(
            self._is_completion_dataset(datasets, index) for index in range(len(datasets))
        )
        for dataset in datasets:
            reader = ExampleReader(dataset.label, self.create_schema_reader())
            yield from self._iter_dataset_rows(dataset, reader)
            reader.check()
            self.skipped.merge_skips(reader.skipped)
            self.unused_columns |= dict.fromkeys(reader.unused_columns)
            columns |= reader.columns
        for name in self.keep_columns:
            column = match_field_name(name, columns)
            if not column:
                raise InputError(
                    f"There is no column '{name}' to keep.{format_suggestion(name, columns)} "
                    f"The columns are: {', '.join(list(columns)[:50])}."
                )
            self.unused_columns.pop(column, None)
        if not self.row_count:
            raise InputError(f"Every row was skipped: {self.skipped.describe()}.")

    def _is_completion_dataset(self, datasets: list[RecordDataset], index: int) -> bool:
        """Return whether the dataset starts with a prompt-completion row.

        Trainers detect the schema from a file's columns, so all rows must have the same schema.
        """
        schema_reader = self.create_schema_reader()
        records, lookahead = tee(datasets[index].records)
        datasets[index] = datasets[index]._replace(records=records)
        for _, example in ExampleReader("", schema_reader).read(
            islice(lookahead, _LOOKAHEAD_ROW_COUNT)
        ):
            return isinstance(example, Chat) and example.prompt_turn_count > 0
        return False

    def _iter_dataset_rows(
        self, dataset: RecordDataset, reader: ExampleReader
    ) -> Iterator[TrainerRow]:
        examples = self._normalize_examples(reader.read(dataset.records), dataset.label)
        if self._encoder:
            encoder = ChatEncoder(self._encoder, self.template, self._template_kwargs)
            usable = self._filter_by_template(examples, encoder, reader.skipped)
        else:
            usable = ((record, example, Message.as_dict) for record, example in examples)
        for record, example, convert_message in usable:
            assert not isinstance(record.value, Skip)
            kept_values = {name: get_field(record.value, name) for name in self.keep_columns}
            row = _build_row(example, convert_message) | kept_values
            reason = _find_serialization_error(row)
            if reason:
                self.skipped.record(record.location, reason)
                continue
            self.notes.record(record.location, *example.notes, *self._iter_notes(example))
            self.has_masked_replies |= _has_masked_reply(example)
            self.row_count += 1
            yield row

    def _normalize_examples(
        self, examples: _Examples, label: str
    ) -> Iterator[tuple[SourceRow, Example]]:
        for record, example in examples:
            self.kind_validator.check(example, label)
            try:
                if example.has_media:
                    raise InvalidRowError(MEDIA_SKIP_REASON)
                check_template_kwargs(example.template_kwargs)
                example.template_kwargs = self._template_kwargs | example.template_kwargs
                for message in example.all_messages if self.argument_format else ():
                    message.calls = tuple(map(self._convert_arguments, message.calls))
                normalized = (
                    self._normalize_chat(example)
                    if isinstance(example, Chat)
                    else self._normalize_preference(example)
                )
            except InvalidRowError as error:
                self.skipped.record(record.location, str(error))
            else:
                yield record, normalized

    def _normalize_chat(self, chat: Chat) -> Chat:
        reply_indices = [
            index for index, turn in enumerate(chat.messages) if turn.role == "assistant"
        ]
        flags = [chat.messages[index].train for index in reply_indices]
        if all(flag is False for flag in flags):
            raise InvalidRowError("no assistant turn to train on")
        # A tokenizer implies a trainer that renders templates, such as TRL. Text arguments imply
        # OpenAI's service, which supports weights.
        if False in flags and self.tokenizer and self.argument_format != "text":
            raise InvalidRowError(
                "a reply has weight 0, but TRL would include it in the loss; use codetok's batches"
            )
        if not self._has_completions:
            return replace(chat, prompt_turn_count=0)
        if not chat.prompt_turn_count and not 0 < reply_indices[0] == len(chat.messages) - 1:
            raise InvalidRowError(
                "a conversation among prompts and completions; give it its own file"
            )
        return replace(chat, prompt_turn_count=chat.prompt_turn_count or reply_indices[0])

    def _normalize_preference(self, example: Preference) -> Preference:
        """Validate `example` and drop its original strings, since a trainer receives only turns."""
        is_unpaired = example.label is not None
        self._is_unpaired = is_unpaired if self._is_unpaired is None else self._is_unpaired
        if is_unpaired != self._is_unpaired:
            raise InvalidRowError("pairs and unpaired (KTO) rows can't share a file")
        chosen, rejected = map(example.responses.get, _PAIR_COLUMNS)
        if chosen and chosen == rejected:
            raise InvalidRowError(_IDENTICAL_PAIR_REASON)
        check_trainable(example)
        return replace(example, prompt_text=None, response_texts={}, is_transcript=False)

    def _convert_arguments(self, call: ToolCall) -> ToolCall:
        if self.argument_format == "objects":
            return replace(call, arguments=parse_json_value(call.arguments, "a call's arguments"))
        if isinstance(call.arguments, str):
            return call
        list(iter_strings(call.arguments))  # Raises for a value that JSON cannot represent.
        return replace(call, arguments=to_json(call.arguments))

    def _filter_by_template(
        self, examples: _Examples, encoder: ChatEncoder, skipped: SkipStats
    ) -> Iterator[tuple[SourceRow, Example, _MessageConverter]]:
        """Yield the rows that render correctly, each with its template's message converter."""
        dropped = SkipStats()
        for chunk in encoder.encode_in_chunks(examples, skipped):
            parts = (chunk.tokens[part] for part in range(len(chunk.tokens.lengths)))
            for row in chunk.rows:
                ids = [next(parts) for _ in row.parts]
                length = len(ids[0]) + max(map(len, ids[1:]), default=0)
                template = encoder.template_selector.get_template(row.example)
                reason = self._find_skip_reason(row, ids[1:], length, template.adapter)
                if reason:
                    self.skipped.record(row.location, reason)
                    continue
                dropped.record(row.location, *row.dropped)
                self._record_measurements(row, length, encoder, template)
                yield row.record, row.example, template.adapter.adapt_message
        warnings = [*encoder.warnings, *format_dropped_warnings(dropped)]
        self.warnings += [warning for warning in warnings if warning not in self.warnings]

    def _find_skip_reason(
        self, row: RenderedRow, responses: list[Int32s], length: int, adapter: MessageAdapter
    ) -> str:
        example = row.example
        names = () if isinstance(example, Chat) else example.responses
        pair = [ids for name, ids in zip(names, responses, strict=True) if name in _PAIR_COLUMNS]
        if row.content_loss_error:
            return row.content_loss_error
        if any(part.literal_offsets for part in row.parts):
            return "contains a special token's literal, which a trainer would parse as that token"
        if self.argument_format and any(
            adapter.adapt_arguments(m) != m for m in example.all_messages
        ):
            return f"the template garbles arguments as {self.argument_format}; remove --arguments"
        if names and any(map(adapter.needs_null_content, example.all_messages)):
            return "its call needs a null content under this template, and transformers drops that"
        if self._limits.is_exceeded_by(length):
            return f"longer than {self.max_length:,} tokens"
        is_identical = len(pair) == 2 and np.array_equal(pair[0], pair[1])
        return f"{_IDENTICAL_PAIR_REASON} under the template" if is_identical else ""

    def _record_measurements(
        self, row: RenderedRow, length: int, encoder: ChatEncoder, template: ChatTemplate
    ) -> None:
        tokenizer = encoder.tokenizer
        if not self.measured:
            uses_tokenizer_template = encoder.template_selector.uses_tokenizer_template
            self.measured = TokenizationInfo(
                encoder.template_name, uses_tokenizer_template, True, get_padding_id(tokenizer)
            )
            reply_suffix = (
                template.reply_suffix or row.missing_stop or find_eos_token(tokenizer) or ""
            )
            self.measured.end_ids = tokenizer.encode(reply_suffix, parse_special=True)[-1:]
        self.measured.has_generation_tags &= template.has_generation_tags
        messages = row.example.all_messages
        self.measured.needs_null_content |= any(map(template.adapter.needs_null_content, messages))
        self.measured.longest = max(self.measured.longest, length + bool(row.missing_stop))

    def _iter_notes(self, example: Example) -> Iterator[str]:
        messages = example.all_messages
        calls = (call for message in messages for call in message.calls)
        has_text = any(isinstance(call.arguments, str) for call in calls)
        if has_text and not (self.argument_format or self.tokenizer):
            yield "a call's arguments are JSON text; for TRL, add --arguments objects"
        if _has_masked_reply(example):
            yield "a reply has weight 0, which TRL's trainers ignore"


def _has_masked_reply(example: Example) -> bool:
    return isinstance(example, Chat) and any(turn.train is False for turn in example.messages)


def _build_row(example: Example, convert_message: _MessageConverter) -> TrainerRow:
    def convert_turns(messages: list[Message]) -> list[TrainerRow]:
        """Convert `messages`, writing any training flag as OpenAI's `weight`."""
        return [
            convert_message(m) | ({} if m.train is None else {"weight": int(m.train)})
            for m in messages
        ]

    row: TrainerRow
    if isinstance(example, Preference):
        row = {"prompt": convert_turns(example.prompt)}
        row |= {name: convert_turns(response) for name, response in example.responses.items()}
        row |= {} if example.label is None else {"label": example.label}
    elif example.prompt_turn_count:
        row = {"prompt": convert_turns(example.messages[: example.prompt_turn_count])}
        row["completion"] = convert_turns(example.messages[example.prompt_turn_count :])
    else:
        row = {"messages": convert_turns(example.messages)}
    optional_columns = {
        TOOLS_COLUMN: example.tools,
        TEMPLATE_KWARGS_COLUMN: example.template_kwargs,
    }
    return row | {name: value for name, value in optional_columns.items() if value}


def _find_serialization_error(row: TrainerRow) -> str:
    try:
        msgspec.json.encode(row)
    except UnicodeEncodeError:
        return "not valid UTF-8"
    except (TypeError, OverflowError, RecursionError) as error:
        return f"a value can't be written as JSON: {summarize_error(error)}"
    return ""
