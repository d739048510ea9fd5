"""Encoding datasets as examples: truncated, unpadded token ids and labels."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

from codetok.chat.data import DataInput, open_datasets
from codetok.chat.encoder import ChatEncoder, EncodedChunk, RenderedRow, format_dropped_warnings
from codetok.chat.reader import DatasetKindValidator, ExampleReader
from codetok.chat.truncation import (
    ContentTokenRange,
    LengthLimits,
    TruncationMode,
    compute_prompt_keep_mask,
    get_default_truncation_mode,
)
from codetok.common.constants import IGNORE_INDEX
from codetok.common.progress import ProgressOption, to_progress_callback
from codetok.common.text import format_count
from codetok.corpus.stats import SkipStats
from codetok.encoding.encoder import Encoder
from codetok.errors import InputError
from codetok.hub import Hub
from codetok.kernels.arrays import Int32s
from codetok.messages.schemas.detection import SchemaReader
from codetok.messages.schemas.examples import Chat, Preference
from codetok.messages.schemas.preference import check_trainable
from codetok.messages.schemas.turns import InvalidRowError
from codetok.messages.templates.replies import select_trainable_replies
from codetok.tokenizer.load import TokenizerLike
from codetok.tokenizer.loaded import LoadedTokenizer

logger = logging.getLogger(__name__)

TrainingExample = dict[str, Any]


class _EncodedResponse(NamedTuple):
    ids: Int32s
    loss_mask: NDArray[np.bool_]
    text: str


class _EncodedPair(NamedTuple):
    """A preference row before truncation, which depends on the responses common to all rows."""

    prompt: Int32s
    responses: dict[str, _EncodedResponse]
    content_ranges: list[ContentTokenRange]  # The prompt's, if it may need truncation.
    truncation_mode: TruncationMode | None
    extra_fields: TrainingExample


def encode_examples(
    data: DataInput,
    tokenizer: TokenizerLike,
    *,
    template: str | Path | None = None,
    template_kwargs: Mapping[str, Any] | None = None,
    max_length: int | None = 512,
    max_prompt_length: int | None = 128,
    truncation_mode: TruncationMode | None = None,
    columns: Mapping[str, str] | None = None,
    roles: Mapping[str, str] | None = None,
    responses: Sequence[str] = (),
    silent: bool = False,
    hub: Hub | None = None,
    progress: ProgressOption = None,
) -> list[TrainingExample]:
    """Encode chat or preference data as unpadded examples, which `collate` batches.

    Skipped and truncated rows are logged as warnings.

    Args:
        data: One dataset or several, as for `scan`. All chat data, or all preference data.
        tokenizer: A loaded tokenizer, or any input that `load_tokenizer` accepts.
        template: A built-in template's name or a Jinja file. None selects it as `scan` does.
        template_kwargs: Template variables. A row's `chat_template_kwargs` override them.
        max_length: Maximum number of tokens per sequence. None means no limit.
        max_prompt_length: Number of tokens to which an overlong example's prompt is truncated.
        truncation_mode: The end of the prompt to keep: `keep_start` or `keep_end`. By default, the
            history before the last question is removed first; HH transcripts use `keep_end`.
        columns: Maps a field name, such as `messages`, to the dataset's column name.
        roles: Maps a role name in the dataset to a standard role.
        responses: Names of additional response columns.
        silent: Log only skipped rows and dropped response columns.
        hub: The Hugging Face Hub client.
        progress: A callback for progress updates. None or False disables them.

    Returns:
        One dict per usable row, in order. A chat has `input_ids` and `labels`. A preference has
        `prompt_input_ids`, and `NAME_input_ids` and `NAME_labels` for each response.

    Raises:
        InputError: An option or the template is invalid, a dataset has no usable row, or the
            datasets mix chat and preference data.
    """
    progress = to_progress_callback(progress)
    if truncation_mode not in (None, *get_args(TruncationMode)):
        raise InputError(
            f"truncation_mode must be keep_start or keep_end, got '{truncation_mode}'."
        )
    hub = hub or Hub()
    text_encoder = Encoder(tokenizer, hub=hub)
    builder = _ExampleBuilder(LengthLimits(max_length, max_prompt_length), truncation_mode, silent)
    for label, records, _ in open_datasets(data, hub, progress):
        reader = ExampleReader(label, SchemaReader(columns, roles, responses))
        encoder = ChatEncoder(text_encoder, template, template_kwargs)
        builder.add_dataset(encoder.encode_records(records, reader), reader, encoder)
    return builder.finish()


@dataclass
class _ExampleBuilder:
    limits: LengthLimits
    truncation_mode: TruncationMode | None
    silent: bool

    def __post_init__(self) -> None:
        self._chats: list[TrainingExample] = []
        self._pairs: list[_EncodedPair] = []
        self._kind_validator = DatasetKindValidator()
        self._truncated_count = 0

    def add_dataset(
        self, chunks: Iterator[EncodedChunk], reader: ExampleReader, encoder: ChatEncoder
    ) -> None:
        dropped = SkipStats()
        notes = SkipStats()
        for chunk in chunks:
            part_index = 0
            for row in chunk.rows:
                self._kind_validator.check(row.example, reader.label)
                if row.missing_stop is None:
                    raise InputError(
                        f"The chat template writes no end token and {encoder.tokenizer.name} has "
                        "no eos_token, so a model cannot learn to stop. Set eos_token in its "
                        "tokenizer_config.json."
                    )
                try:
                    if row.content_loss_error:
                        raise InvalidRowError(row.content_loss_error)
                    if isinstance(row.example, Chat):
                        self._add_chat(chunk, part_index, row, row.example, encoder.tokenizer)
                    else:
                        self._add_pair(chunk, part_index, row, row.example)
                except InvalidRowError as error:
                    reader.skipped.record(row.location, str(error))
                else:
                    dropped.record(row.location, *row.dropped)
                    notes.record(row.location, *row.example.notes)
                part_index += len(row.parts)
        if reader.skipped.total:
            skipped_rows = format_count(reader.skipped.total, "row")
            logger.warning(
                "%s: skipped %s: %s.", reader.label, skipped_rows, reader.skipped.describe()
            )
        note_warnings = [f"{notes.describe()}."] if notes.total else []
        for warning in [*encoder.warnings, *format_dropped_warnings(dropped), *note_warnings]:
            self._warn(f"{reader.label}: {warning}")

    def _add_chat(
        self,
        chunk: EncodedChunk,
        part_index: int,
        row: RenderedRow,
        chat: Chat,
        tokenizer: LoadedTokenizer,
    ) -> None:
        """Add a chat, truncated at its end. If no label would remain, truncate the prompt first."""
        ids, loss_mask = _build_ids_and_loss_mask(chunk, part_index, row, chat, tokenizer)
        prompt_length = int(loss_mask.argmax())
        is_truncated = self.limits.is_exceeded_by(len(ids))
        if self.limits.is_exceeded_by(prompt_length + 1):
            content_ranges = [
                content_range
                for content_range in chunk.find_content_ranges(part_index, row.parts[0])
                if content_range.stop <= prompt_length
            ]
            truncation_mode = self.truncation_mode or get_default_truncation_mode(chat)
            keep_mask = self._compute_keep_mask(
                ids[:prompt_length], content_ranges, len(ids) - prompt_length, truncation_mode
            )
            keep_mask = np.append(keep_mask, np.ones(len(ids) - prompt_length, bool))
            ids = ids[keep_mask]
            loss_mask = loss_mask[keep_mask]
        ids = ids[: self.limits.max_length].copy()
        loss_mask = loss_mask[: self.limits.max_length]
        self._chats.append(
            {"input_ids": ids, "labels": np.where(loss_mask, ids, np.int32(IGNORE_INDEX))}
        )
        self._truncated_count += is_truncated

    def _add_pair(
        self, chunk: EncodedChunk, part_index: int, row: RenderedRow, example: Preference
    ) -> None:
        prompt, *response_ids = (
            chunk.tokens[part_index + index].copy() for index in range(len(row.parts))
        )
        if not all(map(len, response_ids)):
            raise InvalidRowError("the template drops a response")
        check_trainable(example)
        responses = {}
        for response_index, (name, ids) in enumerate(
            zip(example.responses, response_ids, strict=True), 1
        ):
            if row.parts[response_index].loss_mask_error:
                raise InvalidRowError(row.parts[response_index].loss_mask_error)
            loss_mask = chunk.build_mask(
                part_index + response_index, row.parts[response_index].reply_ranges
            )
            responses[name] = _EncodedResponse(ids, loss_mask, _get_response_text(example, name))
        truncation_mode = self.truncation_mode or get_default_truncation_mode(example)
        max_response_length = max(map(len, response_ids))
        is_too_long = self.limits.is_exceeded_by(len(prompt) + max_response_length)
        content_ranges = chunk.find_content_ranges(part_index, row.parts[0]) if is_too_long else []
        if self.limits.is_exceeded_by(len(prompt) + 1):
            # Called for its InvalidRowError, so that a prompt that cannot fit is skipped here.
            self._compute_keep_mask(prompt, content_ranges, max_response_length, truncation_mode)
        extra_fields: TrainingExample = {"prompt": example.prompt_text or row.parts[0].text}
        extra_fields |= {} if example.label is None else {"label": example.label}
        self._pairs.append(
            _EncodedPair(prompt, responses, content_ranges, truncation_mode, extra_fields)
        )

    def _compute_keep_mask(
        self,
        prompt: Int32s,
        content_ranges: list[ContentTokenRange],
        max_response_length: int,
        truncation_mode: TruncationMode | None,
    ) -> NDArray[np.bool_]:
        target_length = self.limits.compute_prompt_length(len(prompt), max_response_length)
        keep_mask = compute_prompt_keep_mask(prompt, content_ranges, target_length, truncation_mode)
        if self.limits.is_exceeded_by(int(keep_mask.sum()) + 1):
            raise InvalidRowError(
                f"the template's own text, the tools and the calls fill all "
                f"{self.limits.max_length:,} tokens before the reply; raise max_length"
            )
        return keep_mask

    def _truncate_pair(self, pair: _EncodedPair, names: list[str]) -> TrainingExample:
        prompt = pair.prompt
        max_response_length = max(len(pair.responses[name].ids) for name in names)
        if self.limits.is_exceeded_by(len(prompt) + max_response_length):
            self._truncated_count += 1
            prompt = prompt[
                self._compute_keep_mask(
                    prompt, pair.content_ranges, max_response_length, pair.truncation_mode
                )
            ]
        example = pair.extra_fields | {"prompt_input_ids": prompt}
        for name in names:
            response, loss_mask, text = pair.responses[name]
            ids = np.append(prompt, response[: self.limits.get_response_capacity(len(prompt))])
            loss_mask = np.append(np.zeros(len(prompt), bool), loss_mask)[: len(ids)]
            labels = np.where(loss_mask, ids, np.int32(IGNORE_INDEX))
            example |= {f"{name}_input_ids": ids, f"{name}_labels": labels}
            example[f"{name}_response_only"] = text
        return example

    def finish(self) -> list[TrainingExample]:
        names = self._find_common_responses() if self._pairs else []
        examples = self._chats or [self._truncate_pair(pair, names) for pair in self._pairs]
        if self._truncated_count:
            total = format_count(len(examples), "example")
            limit = self.limits.max_length
            self._warn(f"Truncated {self._truncated_count:,} of {total} to {limit:,} tokens.")
        return examples

    def _find_common_responses(self) -> list[str]:
        name_groups = dict.fromkeys(tuple(pair.responses) for pair in self._pairs)
        all_names = list(dict.fromkeys(name for group in name_groups for name in group))
        common_names = [name for name in all_names if all(name in group for group in name_groups)]
        missing_names = [name for name in all_names if name not in common_names]
        if not common_names or "chosen" in missing_names or "rejected" in missing_names:
            raise InputError(
                f"Only some rows have the responses {', '.join(missing_names)}, so the rows "
                "cannot be batched together. Add the missing responses, or use one iterator per "
                "dataset."
            )
        if missing_names:
            logger.warning("Dropped responses that some rows lack: %s.", ", ".join(missing_names))
        return common_names

    def _warn(self, message: str) -> None:
        if not self.silent:
            logger.warning("%s", message)


def _get_response_text(example: Preference, name: str) -> str:
    content = "\n".join(turn.content for turn in example.responses[name])
    return example.response_texts.get(name, content)


def _build_ids_and_loss_mask(
    chunk: EncodedChunk, part_index: int, row: RenderedRow, chat: Chat, tokenizer: LoadedTokenizer
) -> tuple[Int32s, NDArray[np.bool_]]:
    """Return a conversation's token ids and loss mask."""
    ids = chunk.tokens[part_index]
    loss_mask = chunk.build_mask(
        part_index, select_trainable_replies(row.parts[0], chat.messages_with_train_flags)
    )
    if not loss_mask.any():
        raise InvalidRowError("no assistant turn to train on")
    if row.missing_stop:
        ids = np.append(ids, np.int32(tokenizer.vocab[row.missing_stop]))
        loss_mask = np.append(loss_mask, chat.messages[-1].train is not False)
    return ids, loss_mask
