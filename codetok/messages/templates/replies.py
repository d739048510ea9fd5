"""Locating assistant replies for the loss mask, when a template has no `{% generation %}` tags.

Rendering the preceding turns with the generation prompt locates a reply's start. Rendering up to
and including the reply locates its end. Templates can rewrite earlier turns as a conversation
grows, so each prefix rendering is aligned with the full rendering at their last common segment.
"""

import re
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from codetok.messages.schemas.examples import Message, ToolCall
from codetok.messages.schemas.turns import InvalidRowError
from codetok.messages.templates.sentinels import REASONING_START, InstrumentedChat, RenderedText

PROBE_QUESTION = Message("user", "Question")
PROBE_ANSWER = Message("assistant", "Answer")
PROBE_TOOL_CALL = Message("assistant", calls=(ToolCall("lookup", {"a": "b"}, "a" * 9),))
_PROBE_REASONING = Message("assistant", "Answer", reasoning="Thought")
_PROBE_FOLLOW_UP = Message("user", "Follow-up")
_PROBE_TOOL_RESULT = Message("tool", "Result", name="lookup", call_id="a" * 9)
# Matches strings that resemble control tokens, whether or not the tokenizer has them.
MARKER_PATTERN = re.compile(
    r"<[|｜][^\s<>]+?[|｜]>|<\|\w+>|<\w+\|>|\[/?[A-Z][A-Z_]+\]|</?s>|<<?/?SYS>>?|<[be]os>"
    r"|<(?:start|end)_of_\w+>"
)
_GENERATION_TAG_HINT = "; use a template with {% generation %} tags"


class ReplyLayout:
    """A template's reply header and suffix, inferred by rendering probe conversations.

    `probe(messages, add_generation_prompt)` returns the rendered text, or "" if rendering fails.
    """

    def __init__(
        self,
        probe: Callable[[list[Message], bool], str],
        special_pattern: re.Pattern[str],
        bos: str,
        eos: str,
    ) -> None:
        self.special_pattern = special_pattern
        self.marker_pattern = re.compile(f"{special_pattern.pattern}|{MARKER_PATTERN.pattern}")
        self._lexeme_pattern = re.compile(rf"{self.marker_pattern.pattern}|<[^\s<>]+>|\w+|(?s:.)")
        with_follow_up = probe([PROBE_QUESTION, PROBE_ANSWER, _PROBE_FOLLOW_UP], False)
        with_answer = probe([PROBE_QUESTION, PROBE_ANSWER], False)
        after_question = _extract_between(probe([PROBE_QUESTION], False), PROBE_QUESTION)
        after_earlier_reply = _extract_between(with_follow_up, PROBE_ANSWER, _PROBE_FOLLOW_UP)
        self._infer_suffix(
            _extract_between(with_answer, PROBE_ANSWER), after_earlier_reply, after_question, eos
        )
        self._infer_header(
            probe,
            after_question,
            _extract_between(with_follow_up or with_answer, PROBE_QUESTION, PROBE_ANSWER),
        )
        self.final_trailer = "" if eos and self.trailer.strip() == eos else self.trailer
        with_call = probe([PROBE_QUESTION, PROBE_TOOL_CALL], False)
        after_call = with_call.removesuffix(self.trailer).rpartition(PROBE_TOOL_CALL.calls[0].name)[
            2
        ]
        self.has_unterminated_calls = after_call != with_call and self._has_trailing_text(
            after_call
        )
        # GLM's replies have no end token. The model stops at the header of the next turn's role.
        self.stop_after_text = self.stop_after_call = ""
        match = (
            None
            if self.reply_suffix
            else special_pattern.match(_extract_between(with_follow_up, PROBE_ANSWER).lstrip())
        )
        if match and match[0] != bos and match[0] not in self.header:
            tool_result = probe(
                [PROBE_QUESTION, PROBE_TOOL_CALL, _PROBE_TOOL_RESULT], False
            ).removeprefix(with_call)
            self.stop_after_text = match[0]
            self.stop_after_call = (special_pattern.match(tool_result.lstrip()) or match)[0]

    def _has_trailing_text(self, text: str) -> bool:
        ends = [match.end() for match in self.marker_pattern.finditer(text)]
        return bool(text[max(ends, default=0) :].strip())

    def _infer_header(
        self, probe: Callable[[list[Message], bool], str], after_question: str, before_answer: str
    ) -> None:
        prompt_suffix = _extract_between(probe([PROBE_QUESTION], True), PROBE_QUESTION)
        # The template always appends the next header.
        if prompt_suffix == after_question and self.trailer.strip():
            after_question = after_question.removesuffix(self.trailer)
        with_reasoning = (
            _extract_between(probe([PROBE_QUESTION, _PROBE_REASONING], False), PROBE_QUESTION)
            or before_answer
        )
        common_length = min(
            self.match_prefix_length(prompt_suffix, continuation, 0)
            for continuation in (before_answer, with_reasoning)
        )
        common_length = len(prompt_suffix[:common_length].removesuffix(REASONING_START))
        # Some templates have no generation prompt, but still write a header before each reply.
        unmatched = before_answer[self.match_prefix_length(prompt_suffix, before_answer, 0) :]
        self.unprompted_header = unmatched.rstrip(" ") if prompt_suffix == after_question else ""
        self.header = (
            prompt_suffix[
                self.match_prefix_length(after_question, before_answer, 0) : common_length
            ]
            + self.unprompted_header
        )
        # For example, a `<think>` that starts only a new reply.
        self.prefill = prompt_suffix[common_length:]
        self.prefilled_tag = next(iter(self._lexeme_pattern.findall(self.prefill.strip())), "")

    def _infer_suffix(
        self, after_last_reply: str, after_earlier_reply: str, after_question: str, eos: str
    ) -> None:
        """Infer the suffixes from the text after a final reply, an earlier reply and a question."""
        markers = list(self.marker_pattern.finditer(after_last_reply))
        is_stable = not after_earlier_reply or after_earlier_reply.startswith(
            after_last_reply.rstrip()
        )
        end = markers[-1 if is_stable else 0].end() if markers else 0
        # Of several tokens that follow every reply, the model stops at EOS or at the end of a turn.
        common_markers = [
            match
            for match in markers
            if after_earlier_reply.startswith(after_last_reply[: match.end()])
        ]
        for stop in () if is_stable else (eos, *self.marker_pattern.findall(after_question)[:1]):
            ends = [match.end() for match in common_markers if match[0] == stop]
            if ends:
                end = ends[0]
                break
        self.reply_suffix = after_last_reply[:end]
        # The trailer closes the conversation and not the reply, as Phi-3's EOS does.
        self.trailer = "" if is_stable else after_last_reply[end:]
        has_same_suffix = is_stable or after_earlier_reply.startswith(self.reply_suffix)
        other_marker = None if has_same_suffix else self.marker_pattern.search(after_earlier_reply)
        self.non_final_suffix = (
            after_earlier_reply[: other_marker.end()] if other_marker else self.reply_suffix
        ).strip()

    def find_last_reply_end(self, text: str, content_end: int) -> int:
        """Return the final reply's end offset. Its content is known to reach `content_end`."""
        trimmed = text.removesuffix(self.final_trailer)
        return max(content_end, len(trimmed.rstrip())) if self.reply_suffix else len(trimmed)

    def match_prefix_length(self, expected: str, text: str, start: int) -> int:
        """Return the length of the prefix of `expected` at `text[start:]`, in complete lexemes."""
        if text.startswith(expected, start):
            return len(expected)
        lexemes = self._lexeme_pattern.finditer(expected)
        return next(
            lexeme.start()
            for lexeme in lexemes
            if not text.startswith(lexeme[0], start + lexeme.start())
        )


def _extract_between(text: str, first: Message, second: Message | None = None) -> str:
    after = text.partition(first.content)[2]
    return after.partition(second.content)[0] if second else after


def _skip_newlines(text: str, offset: int) -> int:
    while text.startswith("\n", offset):
        offset += 1
    return offset


class _Alignment(NamedTuple):
    """A prefix rendering ends with `tail`, which starts at `offset` in the full rendering."""

    tail: str
    offset: int


@dataclass
class ReplyFinder:
    """Locate the replies in `rendered`, the output of `render` for `chat`.

    Methods raise `InvalidRowError` if a reply's boundaries are ambiguous.
    """

    layout: ReplyLayout
    render: Callable[[list[Message], bool], RenderedText]
    chat: InstrumentedChat
    rendered: RenderedText

    def __post_init__(self) -> None:
        self._ranges_by_turn: list[list[tuple[int, int]]] = [[] for _ in self.chat.messages]
        for segment_index, segment_range in self.rendered.segment_ranges.items():
            self._ranges_by_turn[self.chat.segments[segment_index].turn_index].append(segment_range)
        self._segment_starts = sorted(start for start, _ in self.rendered.segment_ranges.values())

    def find_replies(self) -> list[tuple[int, int]]:
        reply_ranges: list[tuple[int, int]] = []
        for turn, message in enumerate(self.chat.messages):
            if message.role != "assistant":
                continue
            start = self.find_start(turn)
            stop = self._find_stop(turn, start)
            turn_ranges = self._ranges_by_turn[turn]
            enclosed_count = bisect_left(self._segment_starts, stop) - bisect_left(
                self._segment_starts, start
            )
            if (
                not (reply_ranges[-1][1] if reply_ranges else 0) <= start <= stop
                or any(not start < last <= stop for _, last in turn_ranges)
                or enclosed_count != sum(start <= first for first, _ in turn_ranges)
            ):
                raise InvalidRowError(
                    f"the template mixes a reply with other turns{_GENERATION_TAG_HINT}"
                )
            reply_ranges.append((start, stop))
        return reply_ranges

    def find_start(self, turn: int) -> int:
        r"""Return the offset at which the model starts to generate `turn`, shown as ^ in ChatML:

            <|im_start|>user\nQuestion<|im_end|>\n<|im_start|>assistant\n^Answer<|im_end|>\n

        Render the preceding turns as a prompt, and align its end with the full rendering.
        """
        layout = self.layout
        text = self.rendered.text
        content_start = min((start for start, _ in self._ranges_by_turn[turn]), default=None)
        aligned = self._align_prefix(turn, as_prompt=True) if turn else None
        if not aligned and content_start is not None and layout.header:
            # No prompt can be rendered, for example when the first turn is the assistant's.
            offset = text.rfind(
                layout.header, self._find_previous_segment(content_start), content_start
            )
            aligned = _Alignment(layout.header + layout.prefill, offset)
        elif not turn and layout.header:  # The first turn is an empty assistant turn.
            offset = text.find(layout.header, 0, self._find_next_segment(0))
            aligned = _Alignment(layout.header + layout.prefill, offset)
        if not aligned or aligned.offset < 0:
            raise InvalidRowError(f"can't locate the start of a reply{_GENERATION_TAG_HINT}")
        prompt_tail, offset = aligned
        prompt_tail += (
            "" if prompt_tail.endswith(layout.unprompted_header) else layout.unprompted_header
        )
        header_offset = prompt_tail.rfind(layout.header) if layout.header else -1
        if header_offset >= 0 and layout.match_prefix_length(
            prompt_tail, text, offset
        ) < header_offset + len(layout.header):
            # The previous turn has a different suffix when it is not the final turn.
            limit = self._find_next_segment(offset) if content_start is None else content_start
            match_offset = text.find(layout.header, offset, limit)
            if match_offset >= 0:
                prompt_tail = prompt_tail[header_offset:]
                offset = match_offset
                header_offset = 0
        match_length = layout.match_prefix_length(prompt_tail, text, offset)
        if match_length == len(prompt_tail):
            if prompt_tail.endswith(f"{REASONING_START}\n"):
                # After empty reasoning, this newline merges with the prompt's into one token, so it
                # is loss-masked.
                return _skip_newlines(text, offset + match_length)
            # After a tool result, some generation prompts omit the header that the reply has.
            is_unprompted = header_offset < 0 and text.startswith(
                layout.header, offset + match_length
            )
            return offset + match_length + (len(layout.header) if is_unprompted else 0)
        if header_offset >= 0 and match_length >= header_offset + len(layout.header):
            # The reply lacks the generation prompt's prefill, so it starts right after the header.
            return offset + header_offset + len(layout.header)
        if (
            offset + match_length == content_start
            or prompt_tail[match_length:].strip() in layout.prefill
        ):
            return offset + match_length
        raise InvalidRowError(f"can't locate the start of a reply{_GENERATION_TAG_HINT}")

    def _find_stop(self, turn: int, start: int) -> int:
        layout = self.layout
        text = self.rendered.text
        if turn == len(self.chat.messages) - 1:
            content_end = max((stop for _, stop in self._ranges_by_turn[turn]), default=start)
            return layout.find_last_reply_end(text, content_end)
        aligned = self._align_prefix(turn + 1, as_prompt=False)
        if aligned:
            tail = aligned.tail.removesuffix(layout.trailer).rstrip()
            offset = aligned.offset
            match_length = layout.match_prefix_length(tail, text, offset)
            if match_length == len(tail):
                return self._include_stop_token(max(offset + match_length, start))
            # The last reply ends with one token, and earlier replies with another.
            other_marker = layout.marker_pattern.match(text, offset + match_length)
            if other_marker and layout.marker_pattern.fullmatch(tail, match_length):
                return other_marker.end()
        content_end = max((stop for _, stop in self._ranges_by_turn[turn]), default=start)
        if layout.non_final_suffix and self.rendered.segment_ranges:
            suffix_offset = text.find(
                layout.non_final_suffix, content_end, self._find_next_segment(content_end)
            )
            if suffix_offset >= 0 and not self.chat.messages[turn].calls:
                return suffix_offset + len(layout.non_final_suffix)
        raise InvalidRowError(f"can't locate the end of a reply{_GENERATION_TAG_HINT}")

    def _include_stop_token(self, stop: int) -> int:
        if not self.layout.stop_after_text:
            return stop
        match = self.layout.special_pattern.search(
            self.rendered.text, stop, self._find_next_segment(stop)
        )
        return (
            match.end() if match and not self.rendered.text[stop : match.start()].strip() else stop
        )

    def _find_previous_segment(self, offset: int) -> int:
        index = bisect_left(self._segment_starts, offset)
        return self._segment_starts[index - 1] if index else 0

    def _find_next_segment(self, offset: int) -> int:
        index = bisect_left(self._segment_starts, offset)
        return (
            self._segment_starts[index]
            if index < len(self._segment_starts)
            else len(self.rendered.text)
        )

    def _align_prefix(self, stop: int, *, as_prompt: bool) -> _Alignment | None:
        """Render the turns before `stop`, and align the result with the full rendering."""
        for messages, contiguous_start in self._iter_prefixes(stop):
            with suppress(InvalidRowError):
                prefix = self.render(messages, as_prompt)
                common_segments = [
                    segment
                    for segment in prefix.segment_ranges
                    if segment in self.rendered.segment_ranges
                ]
                last_segment = max(
                    common_segments, key=prefix.segment_ranges.__getitem__, default=None
                )
                if (
                    last_segment is not None
                    and self.chat.segments[last_segment].turn_index >= contiguous_start
                ):
                    return _Alignment(
                        prefix.text[prefix.segment_ranges[last_segment][1] :],
                        self.rendered.segment_ranges[last_segment][1],
                    )
                if not contiguous_start:
                    return _Alignment(prefix.text, 0)
        return None

    def _iter_prefixes(self, stop: int) -> Iterator[tuple[list[Message], int]]:
        """Yield candidate prefixes before `stop`, each with the turn from which it is contiguous.

        Rendering every earlier turn for each reply would take quadratic time, so the first
        candidate has only the system turn, the last question, and the latest calls with their
        results.
        """
        messages = self.chat.messages
        question_index = next((t for t in reversed(range(stop)) if messages[t].role == "user"), 0)
        reply_indices = (
            t for t in reversed(range(question_index, stop - 1)) if messages[t].role == "assistant"
        )
        recent_start = next(reply_indices, question_index + 1)
        if question_index > 1 or recent_start > question_index + 1:
            system = messages[:1] if question_index and messages[0].role == "system" else []
            contiguous_start = (
                question_index if recent_start == question_index + 1 else recent_start
            )
            yield (
                [*system, messages[question_index], *messages[recent_start:stop]],
                contiguous_start,
            )
        yield messages[:stop], 0


def select_trainable_replies(
    rendered: RenderedText, messages: Sequence[Message]
) -> list[tuple[int, int]]:
    """Return the reply ranges that are in the loss, excluding turns with `train=False`.

    Raises:
        InvalidRowError: The replies were not located, or one range covers both a trained and a
            loss-masked turn.
    """
    if rendered.loss_mask_error:
        raise InvalidRowError(rendered.loss_mask_error)
    if all(message.train is not False for message in messages):
        return rendered.reply_ranges
    spans = [span for span in rendered.spans if span.turn_index >= 0]
    starts = [span.start for span in spans]
    trainable_ranges = []
    turn = -1
    last_stop = -1
    for start, stop in rendered.reply_ranges:
        first = bisect_left(starts, start)
        last = bisect_left(starts, stop)
        turns = {span.turn_index for span in spans[max(first - 1, 0) : last] if span.stop > start}
        if len({messages[t].train is False for t in turns}) > 1:
            raise InvalidRowError("the template joins a reply to one that isn't to be trained on")
        if turns:
            turn = max(turns)
        elif start != last_stop:  # Otherwise this range continues a reply with several tags.
            previous_turn = max(turn, spans[first - 1].turn_index if first else -1)
            later_turns = range(previous_turn + 1, len(messages))
            turn = next((t for t in later_turns if messages[t].role == "assistant"), turn)
        if messages[turn].train is not False:
            trainable_ranges.append((start, stop))
        last_stop = stop
    return trainable_ranges
