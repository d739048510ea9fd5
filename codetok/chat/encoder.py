"""Rendering and encoding examples as a trainer does, for the scanner and the batch iterator."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from tokenizers import AddedToken, Tokenizer

from codetok.chat.reader import ExampleReader
from codetok.chat.templating import TemplateSelector
from codetok.chat.truncation import ContentTokenRange
from codetok.common.concurrency import run_in_background
from codetok.common.text import format_count
from codetok.corpus.rows import RecordLocation
from codetok.corpus.stats import SkipStats
from codetok.encoding.encoder import Encoder, encode_flat
from codetok.encoding.ids import FlatIds
from codetok.engine.streams import SourceRow
from codetok.errors import wrap_as_input_error
from codetok.kernels.arrays import Int64s
from codetok.messages.schemas.examples import Example
from codetok.messages.schemas.turns import InvalidRowError
from codetok.messages.templates.sentinels import RenderedText, compile_alternation
from codetok.train.editor import is_editor_tokenizer

MEDIA_SKIP_REASON = "refers to an image, audio or file that the model wouldn't receive"
_CHUNK_CHARACTERS = 1_000_000
_CHUNK_ROWS = 1000
_FIRST_ALIAS_CODE_POINT = 0x100000  # Unicode plane 16, a private use area.


class RenderedRow(NamedTuple):
    """A rendered row. `parts` is a chat's text, or a preference's prompt and each response."""

    record: SourceRow
    example: Example
    parts: list[RenderedText]
    # The stop token to append to a chat, or "". None if one is needed but the tokenizer has none.
    missing_stop: str | None

    @property
    def location(self) -> RecordLocation:
        return self.record.location

    @property
    def dropped(self) -> set[str]:
        return {category for part in self.parts for category in part.dropped}

    @property
    def content_loss_error(self) -> str:
        """The skip reason if content that training needs is missing from the text, or ""."""
        errors = [part.content_loss_error for part in self.parts if part.content_loss_error]
        return MEDIA_SKIP_REASON if self.example.has_media else next(iter(errors), "")


class _IdsWithOffsets(NamedTuple):
    ids: list[int]
    end_offsets: list[int]  # The end character offset of each token.


@dataclass
class EncodedChunk:
    """Rows whose parts are encoded separately and then concatenated."""

    rows: list[RenderedRow]
    tokens: FlatIds  # One sequence per part.
    end_offsets: Int64s  # The end character offset of each token.
    part_offsets: list[int]  # The start character offset of each part.

    def find_token_ranges(self, starts: ArrayLike, stops: ArrayLike) -> tuple[Int64s, Int64s]:
        """Map character ranges to the ranges of the tokens that overlap them."""
        first = np.searchsorted(self.end_offsets, starts, "right")
        # A token can extend past the range, and a character can span several tokens.
        last = np.maximum(
            np.searchsorted(self.end_offsets, stops, "left") + 1,
            np.searchsorted(self.end_offsets, stops, "right"),
        )
        return first, np.where(np.less(starts, stops), last, first)

    def build_mask(self, part_index: int, ranges: list[tuple[int, int]]) -> NDArray[np.bool_]:
        """Return a mask of the part's tokens that overlap the character `ranges`."""
        mask = np.zeros(self.tokens.lengths[part_index], bool)
        starts, stops = np.array(ranges, int).reshape(-1, 2).T + self.part_offsets[part_index]
        token_ranges = (
            np.array(self.find_token_ranges(starts, stops)) - self.tokens.offsets[part_index]
        )
        for first, last in token_ranges.clip(min=0).T:
            mask[first:last] = True
        return mask

    def find_content_ranges(
        self, part_index: int, rendered: RenderedText
    ) -> list[ContentTokenRange]:
        """Return the token ranges of a part's truncatable message content and tool definitions."""
        spans = [
            s for s in rendered.spans if (s.is_truncatable or s.turn_index < 0) and s.start < s.stop
        ]
        ranges = (
            np.array([span[:2] for span in spans], int).reshape(-1, 2).T
            + self.part_offsets[part_index]
        )
        first, last = self.find_token_ranges(*ranges)
        last = np.minimum(
            last, self.tokens.offsets[part_index + 1]
        )  # A tokenizer may drop characters.
        inner_starts = first + (np.where(first > 0, self.end_offsets[first - 1], 0) < ranges[0])
        inner_stops = last - (self.end_offsets[last - 1] > ranges[1])
        bounds = (
            np.array([first, last, inner_starts, inner_stops]).T - self.tokens.offsets[part_index]
        )
        return [
            ContentTokenRange._make(
                [*span_bounds, span.turn_index, rendered.roles[span.turn_index]]
            )
            for span_bounds, span in zip(bounds.tolist(), spans, strict=True)
        ]


class ChatEncoder:
    """Render and encode one dataset. Without `template`, the first example determines it."""

    def __init__(
        self,
        encoder: Encoder,
        template: str | Path | None,
        template_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        self.tokenizer = encoder.tokenizer
        self._encoder = encoder
        self.template_selector = TemplateSelector(self.tokenizer, template, template_kwargs)
        self._aliases: dict[str, str] = {}
        self._ids_by_alias_id: dict[int, int] = {}

    @property
    def template_name(self) -> str:
        return self.template_selector.name

    @property
    def warnings(self) -> list[str]:
        return self.template_selector.warnings

    def encode_records(
        self, records: Iterable[SourceRow], reader: ExampleReader
    ) -> Iterator[EncodedChunk]:
        yield from self.encode_in_chunks(reader.read(records), reader.skipped)
        reader.check()

    def encode_in_chunks(
        self, examples: Iterable[tuple[SourceRow, Example]], skipped: SkipStats
    ) -> Iterator[EncodedChunk]:
        """Yield chunks, each encoded on all cores while the next is read and rendered."""
        future = None
        for rows in self._render_batches(examples, skipped):
            chunk = future.result() if future else None
            future = run_in_background(self._encode, rows)
            if chunk:
                yield chunk
        if future:
            yield future.result()

    def _render_batches(
        self, examples: Iterable[tuple[SourceRow, Example]], skipped: SkipStats
    ) -> Iterator[list[RenderedRow]]:
        rows = []
        character_count = 0
        for record, example in examples:
            try:
                row = RenderedRow(record, example, *self.template_selector.render(example))
            except InvalidRowError as error:
                skipped.record(record.location, str(error))
                continue
            rows.append(row)
            character_count += sum(len(part.text) for part in row.parts)
            if character_count >= _CHUNK_CHARACTERS or len(rows) >= _CHUNK_ROWS:
                yield rows
                rows = []
                character_count = 0
        if rows:
            yield rows

    def _encode(self, rows: list[RenderedRow]) -> EncodedChunk:
        texts = [part.text for row in rows for part in row.parts]
        offsets = np.cumsum([0, *map(len, texts)])
        is_plain = not any(
            p.literal_offsets or self._find_split_offsets(p) for row in rows for p in row.parts
        )
        if self.tokenizer.alphabet and is_plain:
            # Fast path: compute the offsets from the ids, since `tokenizers` is slow to return
            # them.
            tokens = encode_flat(self._encoder, texts, parse_special=True)
            ends = np.cumsum(self._character_counts[tokens.ids])
            if np.array_equal(np.append(0, ends)[tokens.offsets], offsets):
                return EncodedChunk(rows, tokens, ends, offsets.tolist())
        error_prefix = f"{self.tokenizer.name} cannot encode rows of {rows[0].location.file.name}"
        with wrap_as_input_error(error_prefix, "Run `codetok verify` on it."):
            encoded = self._encode_rows_with_offsets(rows)
        tokens = FlatIds.from_lists([ids for ids, _ in encoded])
        ends = FlatIds.from_lists([ends for _, ends in encoded]).ids + np.repeat(
            offsets[:-1], tokens.lengths
        )
        return EncodedChunk(rows, tokens, np.maximum.accumulate(ends), offsets.tolist())

    def _encode_rows_with_offsets(self, rows: list[RenderedRow]) -> list[_IdsWithOffsets]:
        """Encode each part, without adding a prefix space to a response.

        Some tokenizers prepend a space to every text. A response therefore takes its ids from the
        encoding of prompt plus response, unless tokens merge across that boundary.
        """
        separate_encodings = iter(
            self._encode_split_parts([part for row in rows for part in row.parts])
        )
        joined_parts = [row.parts[0].concatenate(part) for row in rows for part in row.parts[1:]]
        joined_encodings = iter(self._encode_split_parts(joined_parts))
        encoded = []
        for row in rows:
            prompt = next(separate_encodings)
            encoded.append(prompt)
            prompt_token_count = len(prompt.ids)
            prompt_character_count = len(row.parts[0].text)
            for _ in row.parts[1:]:
                response = next(separate_encodings)
                joined = next(joined_encodings)
                if joined.ids[:prompt_token_count] == prompt.ids:
                    ends = [
                        end - prompt_character_count
                        for end in joined.end_offsets[prompt_token_count:]
                    ]
                    response = _IdsWithOffsets(joined.ids[prompt_token_count:], ends)
                encoded.append(response)
        return encoded

    def _find_split_offsets(self, part: RenderedText) -> list[int]:
        """Return the reply starts at which to split the text, for the `editor` pre-tokenizer.

        It would merge the header's newline with a reply's indentation. At inference the prompt ends
        with only that newline, so the model must learn to generate the indentation.
        """
        starts = [start for start, _ in part.reply_ranges if part.text[start : start + 1].isspace()]
        return starts if starts and self._uses_editor_pretokenizer else []

    @cached_property
    def _uses_editor_pretokenizer(self) -> bool:
        return is_editor_tokenizer(self.tokenizer)

    def _encode_split_parts(self, parts: list[RenderedText]) -> list[_IdsWithOffsets]:
        spans = [
            list(pairwise([0, *self._find_split_offsets(part), len(part.text)])) for part in parts
        ]
        segments = [
            p.slice(*span)
            for p, part_spans in zip(parts, spans, strict=True)
            for span in part_spans
        ]
        encoded_segments = iter(self._encode_with_offsets(segments))
        encoded = [_IdsWithOffsets([], []) for _ in parts]
        for encoded_part, part_spans in zip(encoded, spans, strict=True):
            for (start, _), segment in zip(part_spans, encoded_segments, strict=False):
                encoded_part.ids.extend(segment.ids)
                encoded_part.end_offsets.extend(start + end for end in segment.end_offsets)
        return encoded

    def _encode_with_offsets(self, parts: list[RenderedText]) -> list[_IdsWithOffsets]:
        plain_texts = ["" if part.literal_offsets else part.text for part in parts]
        encodings = self.tokenizer.backend.encode_batch(plain_texts, add_special_tokens=False)
        encoded = []
        for part, encoding in zip(parts, encodings, strict=True):
            encoding = self._encode_with_literals(part) if part.literal_offsets else encoding
            ids = encoding.ids
            ids = (
                [self._ids_by_alias_id.get(id_, id_) for id_ in ids]
                if part.literal_offsets
                else ids
            )
            encoded.append(_IdsWithOffsets(ids, [end for _, end in encoding.offsets]))
        return encoded

    def _encode_with_literals(self, part: RenderedText) -> Any:
        """Encode special-token literals as text, replacing the template's tokens with aliases.

        Encoding the segments between markers separately would change the ids if the tokenizer has
        special handling for the start of a text or for whitespace next to a marker.
        """
        literals = set(part.literal_offsets)
        text = self._control_token_pattern.sub(
            lambda match: (
                match[0] if match.start() in literals else self._get_or_add_alias(match[0])
            ),
            part.text,
        )
        return self._alias_backend.encode(text, add_special_tokens=False)

    def _get_or_add_alias(self, literal: str) -> str:
        if literal not in self._aliases:
            alias = self._aliases[literal] = chr(
                _FIRST_ALIAS_CODE_POINT + len(self._aliases)
            ) * len(literal)
            id_ = self.tokenizer.control_tokens[literal]
            backend = self._alias_backend
            added_token = self.tokenizer.backend.get_added_tokens_decoder()[id_]
            flags = {key: getattr(added_token, key) for key in ("lstrip", "rstrip", "normalized")}
            backend.add_tokens([AddedToken(alias, **flags)])
            self._ids_by_alias_id[backend.token_to_id(alias) or 0] = id_
        return self._aliases[literal]

    @cached_property
    def _alias_backend(self) -> Tokenizer:
        return self.tokenizer.create_backend(as_text=True)

    @cached_property
    def _control_token_pattern(self) -> re.Pattern[str]:
        return compile_alternation(self.tokenizer.control_tokens)

    @cached_property
    def _character_counts(self) -> Int64s:
        """The number of characters that start in each token."""
        continuation_bytes = bytes(range(0x80, 0xC0))
        return np.array(
            [len(t.translate(None, continuation_bytes)) for t in self.tokenizer.token_bytes]
        )


def format_dropped_warnings(dropped: SkipStats) -> list[str]:
    return [
        f"The template drops {entry.reason} in {format_count(entry.rows, 'row')}, first at "
        f"{entry.places[0]}. That text is missing from the model's input."
        for entry in dropped.list_by_frequency()
    ]
