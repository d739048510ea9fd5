"""Sentinels around each segment of a conversation, to locate it in a template's output.

Sentinels are lone surrogates. Valid text never contains one, so they cannot collide with data.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, pairwise
from typing import Any, NamedTuple

from codetok.messages.schemas.examples import Message, ToolCall, ToolDefinition
from codetok.messages.templates.sandbox import GENERATION_END, GENERATION_START, to_json

_SEGMENT_START = "\ud802"
_SEGMENT_INDEX_END = "\ud803"
_SEGMENT_END = "\ud804"
# Follows the first character of a special-token literal that came from the data.
LITERAL_SENTINEL = "\ud805"
_SENTINEL_PATTERN = re.compile(
    f"([{GENERATION_START}{GENERATION_END}{_SEGMENT_END}{LITERAL_SENTINEL}]|{_SEGMENT_START}\\d+{_SEGMENT_INDEX_END})"
)
# A quoted tag that is passed to a method or tested with `in`, as in `content.split('</think>')`.
_CONTENT_TAG_PATTERN = re.compile(r"""["']([<\[/][^"'\s\\]{2,40})["']\s*(?:[),]|(?:not\s+)?in\b)""")

TOOL_DEFINITIONS = "tool_definitions"
REASONING_START = "<think>"
REASONING_END = "</think>"
_INLINE_REASONING = re.compile(rf"(\s*{REASONING_START})(.*?)({REASONING_END})(.*)", re.DOTALL)
TOOL_CALLS = "tool calls"


class ContentSpan(NamedTuple):
    """A character range that came from the data, not from the template."""

    start: int
    stop: int
    turn_index: int  # -1 for tool definitions
    is_truncatable: bool = True  # False for calls and definitions, which truncation would corrupt.


@dataclass(slots=True)
class RenderedText:
    text: str
    spans: list[ContentSpan] = field(default_factory=list)
    reply_ranges: list[tuple[int, int]] = field(default_factory=list)  # Include the end token.
    # The offsets of special-token literals to encode as plain text.
    literal_offsets: list[int] = field(default_factory=list)
    roles: list[str] = field(default_factory=list)  # One per turn, then TOOL_DEFINITIONS.
    dropped: set[str] = field(default_factory=set)  # Categories that the template dropped.
    segment_ranges: dict[int, tuple[int, int]] = field(default_factory=dict)  # By segment index.
    loss_mask_error: str = ""  # Set if the replies could not be located reliably.
    # Set if the template dropped content without which the example is wrong to train on.
    content_loss_error: str = ""

    def slice(self, start: int, stop: int) -> RenderedText:
        spans = [
            span._replace(start=max(span.start, start) - start, stop=min(span.stop, stop) - start)
            for span in self.spans
            if span.stop > start and span.start < stop
        ]
        literals = [offset - start for offset in self.literal_offsets if start <= offset < stop]
        replies = [
            (max(first - start, 0), last - start)
            for first, last in self.reply_ranges
            if start < last <= stop
        ]
        text = self.text[start:stop]
        return RenderedText(
            text,
            spans,
            replies,
            literals,
            self.roles,
            self.dropped,
            content_loss_error=self.content_loss_error,
        )

    def concatenate(self, other: RenderedText) -> RenderedText:
        """Return the concatenated text, with only the fields that encoding needs."""
        literals = [
            *self.literal_offsets,
            *(len(self.text) + offset for offset in other.literal_offsets),
        ]
        return RenderedText(self.text + other.text, literal_offsets=literals)


class MessageSegment(NamedTuple):
    turn_index: int
    category: str  # Named in the warning if the template drops the segment.
    text: str


def compile_alternation(literals: Collection[str]) -> re.Pattern[str]:
    longest_first = sorted(literals, key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


def escape_special_tokens(value: Any, special_pattern: re.Pattern[str]) -> Any:
    """Copy messages or tools, inserting `LITERAL_SENTINEL` into each special-token literal."""
    if isinstance(value, str):
        # The lookahead also matches overlapping literals.
        return re.sub(
            f"(?={special_pattern.pattern})(?s:.)", lambda match: match[0] + LITERAL_SENTINEL, value
        )
    if isinstance(value, Message) and value.role == "assistant" and REASONING_END in value.content:
        # The tags around a reply's inline reasoning stay unescaped, because templates parse them.
        inline = _INLINE_REASONING.fullmatch(value.content)
        if inline:
            start_tag, inline_reasoning, end_tag, answer = inline.groups()
            content = (
                start_tag
                + escape_special_tokens(inline_reasoning, special_pattern)
                + end_tag
                + escape_special_tokens(answer, special_pattern)
            )
            return replace(
                escape_special_tokens(replace(value, content=""), special_pattern), content=content
            )
    if isinstance(value, Message | ToolCall):
        return type(value)(
            *(
                escape_special_tokens(getattr(value, key), special_pattern)
                for key in value.__slots__
            )
        )
    if isinstance(value, dict):
        return {
            escape_special_tokens(key, special_pattern): escape_special_tokens(
                item, special_pattern
            )
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return type(value)(escape_special_tokens(item, special_pattern) for item in value)
    return value


def compile_content_tags(source: str) -> re.Pattern[str]:
    """Return a pattern for the tags that a template parses in content. Sentinels exclude them."""
    tags = [tag for tag in {*_CONTENT_TAG_PATTERN.findall(source), REASONING_END} if tag in source]
    return re.compile(f"({compile_alternation(tags).pattern})")


class InstrumentedChat:
    """A copy of a conversation in which numbered sentinels enclose each text segment."""

    def __init__(self, messages: Sequence[Message], tags: re.Pattern[str]) -> None:
        self.segments: list[MessageSegment] = []
        self._tags = tags
        self.messages = [
            self._instrument_message(message, turn) for turn, message in enumerate(messages)
        ]

    def _instrument_message(self, message: Message, turn: int) -> Message:
        reasoning = self._instrument_text(message.reasoning, turn, "reasoning")
        inline_reasoning = ""
        end_tag = ""
        answer = message.content
        if message.role == "assistant" and self._tags.fullmatch(REASONING_END):
            inline_reasoning, end_tag, answer = answer.rpartition(REASONING_END)
        content = self._instrument_text(inline_reasoning, turn, "reasoning") + end_tag
        content += self._instrument_text(answer, turn, f"{message.role} turns")
        calls = tuple(
            replace(c, name=self._add_segment(c.name, turn, TOOL_CALLS)) for c in message.calls
        )
        return replace(message, reasoning=reasoning, content=content, calls=calls)

    def _instrument_text(self, text: str, turn: int, category: str) -> str:
        parts = self._tags.split(text)
        parts[::2] = [self._add_segment(part, turn, category) for part in parts[::2]]
        return "".join(parts)

    def _add_segment(self, text: str, turn: int, category: str) -> str:
        """Insert sentinels inside the leading and trailing whitespace, which templates may trim."""
        stripped = text.strip()
        if not stripped:
            return text
        self.segments.append(MessageSegment(turn, category, stripped.replace(LITERAL_SENTINEL, "")))
        return text.replace(
            stripped,
            f"{_SEGMENT_START}{len(self.segments) - 1}{_SEGMENT_INDEX_END}{stripped}{_SEGMENT_END}",
            1,
        )

    def locate_segments(self, rendered: RenderedText) -> tuple[list[ContentSpan], set[str]]:
        """Return the segments' spans and the dropped categories, and set `content_loss_error`."""
        spans = []
        dropped = set()
        offset = 0
        for index, (turn, category, text) in enumerate(self.segments):
            segment_range = rendered.segment_ranges.get(index)
            is_truncatable = category != TOOL_CALLS
            # Fall back to a text search if the template changed the sentinels, or they changed its
            # output.
            if not rendered.segment_ranges and (start := rendered.text.find(text, offset)) >= 0:
                segment_range = start, start + len(text)
                # If the text occurs more than once, this match could be template text.
                is_truncatable = is_truncatable and rendered.text.count(text) == 1
            if segment_range:
                spans.append(ContentSpan(*segment_range, turn, is_truncatable))
                offset = segment_range[1]
            elif text != REASONING_START:
                dropped.add(category)
        rendered_turns = {span.turn_index for span in spans}
        nonempty_turns = {
            segment.turn_index for segment in self.segments if segment.text != REASONING_START
        }
        dropped_roles = (
            {self.messages[turn].role for turn in nonempty_turns - rendered_turns}
            if rendered.segment_ranges
            else set()
        )
        if "assistant" in dropped_roles:
            rendered.content_loss_error = "the template empties a reply"
        elif TOOL_CALLS in dropped:
            rendered.content_loss_error = "the template drops a tool call"
        elif dropped_roles & {"user", "tool"}:
            rendered.content_loss_error = "the template drops a turn that a reply answers"
        return sorted(spans), dropped


def parse_sentinels(output: str) -> RenderedText:
    """Remove the sentinels from `output`, and record their offsets.

    A segment that occurs twice, such as a function name, gets the range of its first occurrence.
    """
    parts = _SENTINEL_PATTERN.split(output)
    rendered = RenderedText("".join(parts[::2]))
    offset = 0
    reply_start = 0
    start = 0
    segment_index = None
    for index in range(1, len(parts), 2):
        offset += len(parts[index - 1])
        sentinel = parts[index]
        if sentinel == _SEGMENT_END:
            if segment_index is not None:
                rendered.segment_ranges.setdefault(segment_index, (start, offset))
            segment_index = None
        elif sentinel == GENERATION_START:
            reply_start = offset
        elif sentinel == GENERATION_END:
            if reply_start < offset:
                rendered.reply_ranges.append((reply_start, offset))
        elif sentinel == LITERAL_SENTINEL:
            rendered.literal_offsets.append(offset - 1)
        else:
            start = offset
            segment_index = int(sentinel[1:-1])
    return rendered


def find_argument_spans(
    text: str, spans: list[ContentSpan], messages: Sequence[Message]
) -> list[ContentSpan]:
    """Return the span of each call's arguments, searching between its name and the next span."""
    argument_spans = []
    for span, limit in zip(spans, [*(s.start for s in spans[1:]), len(text)], strict=False):
        for call in messages[span.turn_index].calls:
            if call.name.strip() == text[span.start : span.stop]:
                candidates = _iter_serializations(call.arguments)
                arguments = _find_first_span(text, candidates, span.stop, span.turn_index, limit)
                if arguments:
                    argument_spans.append(arguments)
                    break
    return argument_spans


def find_tool_spans(
    text: str, spans: list[ContentSpan], tools: Sequence[ToolDefinition]
) -> list[ContentSpan]:
    """Locate each tool outside `spans`, by its serialisation or else its description or name."""
    if not tools:
        return []
    boundaries = [0, *(boundary for span in sorted(spans) for boundary in span[:2]), len(text)]
    masked_text = "".join(
        "\0" * (stop - start) if index % 2 else text[start:stop]
        for index, (start, stop) in enumerate(pairwise(boundaries))
    )
    tool_spans = []
    offset = 0
    for tool in tools:
        function = tool["function"] if isinstance(tool.get("function"), dict) else tool
        metadata = [str(function.get(key) or "") for key in ("description", "name")]
        candidates = chain(_iter_serializations(tool), _iter_serializations(function), metadata)
        span = _find_first_span(masked_text, candidates, offset, -1)
        if not span:
            break
        tool_spans.append(span)
        offset = span.stop
    return tool_spans


def _iter_serializations(value: object) -> Iterator[str]:
    yield to_json(value)
    yield str(value)
    yield from (to_json(value, indent=indent) for indent in (4, 2))


def _find_first_span(
    text: str, candidates: Iterable[str], start: int, turn: int, stop: int | None = None
) -> ContentSpan | None:
    for candidate in filter(
        None, (candidate.replace(LITERAL_SENTINEL, "") for candidate in candidates)
    ):
        offset = text.find(candidate, start, stop)
        if offset >= 0:
            return ContentSpan(offset, offset + len(candidate), turn, is_truncatable=False)
    return None
