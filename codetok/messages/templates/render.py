"""Rendering a chat template for one tokenizer, and mapping the output back to turns."""

import re
from bisect import bisect_left
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import accumulate
from typing import Any

from codetok.errors import InputError, summarize_error
from codetok.messages.schemas.examples import Message, Preference, ToolDefinition
from codetok.messages.schemas.preference import find_transcript_ranges, is_transcript
from codetok.messages.schemas.turns import InvalidRowError, is_valid_text, iter_strings
from codetok.messages.templates import sentinels
from codetok.messages.templates.built_in import BUILT_IN_TEMPLATES
from codetok.messages.templates.forms import MessageAdapter, TurnDict
from codetok.messages.templates.metering import TemplateLimitError
from codetok.messages.templates.replies import (
    MARKER_PATTERN,
    PROBE_ANSWER,
    PROBE_QUESTION,
    ReplyFinder,
    ReplyLayout,
)
from codetok.messages.templates.sandbox import compile_template
from codetok.messages.templates.sentinels import (
    LITERAL_SENTINEL,
    TOOL_DEFINITIONS,
    ContentSpan,
    InstrumentedChat,
    RenderedText,
)

# `tokenizers` needs about 150 bytes of memory for each character of a text that it encodes.
MAX_CONVERSATION_CHARACTERS = 4_000_000
# These templates copy message content verbatim, so one rendering of a role sequence (a skeleton) is
# valid for every conversation with those roles.
_VERBATIM_TEMPLATES = {
    BUILT_IN_TEMPLATES[name] for name in ("chatml", "tekken", "tekken-spaced", "hh")
}
_MAX_SKELETONS = 1000
# Some valid templates take quadratic time. Above this many turns, exceeding a resource limit skips
# the row instead of rejecting the template.
_LONG_CHAT_TURN_COUNT = 100
_PLACEHOLDER = "\ud806"
_GENERATION_TAG = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")
_PROBE_SYSTEM = Message("system", "System")
_PROBE_TOOL = {
    "type": "function",
    "function": {
        "name": "lookup",
        "description": "Looks up",
        "parameters": {"type": "object", "properties": {}, "required": []},
    },
}


def _find_response_start(prompt: RenderedText, full_chats: Iterable[RenderedText]) -> int:
    """Return the offset at which the responses start.

    This is the end of the prompt, unless it falls inside a run of template newlines. A prompt that
    ends with `<think>\\n` may be followed by another newline, and the two form one token.
    """
    end = len(prompt.text)
    if not prompt.text.endswith("\n"):
        return end
    for full_chat in full_chats:
        if full_chat.text.startswith("\n", end) and not any(
            s.start == end for s in full_chat.spans
        ):
            return len(prompt.text.rstrip("\n"))
    return end


class ChatTemplate:
    """A compiled chat template.

    Args:
        source: The Jinja source.
        name: The name to use in error messages.
        variables: The tokenizer's named tokens, such as `eos_token`, and the template's options.
        special_tokens: Control tokens. Their literals in the data are encoded as plain text.
    """

    def __init__(
        self, source: str, name: str, variables: Mapping[str, Any], special_tokens: Collection[str]
    ) -> None:
        self.source = source
        self.name = name
        self._variables = dict(variables)
        self._compiled = compile_template(source, name)
        self._special_pattern = sentinels.compile_alternation(special_tokens)
        self.adapter = MessageAdapter(self._probe_turns)
        self.has_generation_tags = bool(_GENERATION_TAG.search(source))
        self._content_tags = sentinels.compile_content_tags(source)
        self._skeletons: dict[tuple[object, ...], RenderedText | None] = {}

    def check(self) -> None:
        """Raise `InputError` if the template renders none of the probe conversations."""
        reasons = []
        for tools in ([], [_PROBE_TOOL]):
            for messages in (
                [PROBE_QUESTION, PROBE_ANSWER],
                [_PROBE_SYSTEM, PROBE_QUESTION, PROBE_ANSWER],
                [PROBE_QUESTION],
            ):
                try:
                    self._render_validated(messages, tools, messages[-1] is PROBE_QUESTION)
                except InvalidRowError as error:
                    reasons.append(str(error))
                else:
                    return
        raise InputError(
            f"The chat template {self.name} cannot render a basic conversation ({reasons[0]}). "
            "Fix the template, or use another one."
        )

    def render(
        self,
        messages: list[Message],
        tools: Sequence[ToolDefinition] = (),
        *,
        as_prompt: bool = False,
    ) -> RenderedText:
        """Render the same text as transformers, or raise `InvalidRowError` with the skip reason."""
        return self._render(messages, tools, as_prompt, with_replies=not as_prompt)

    def render_preference(
        self, example: Preference
    ) -> tuple[RenderedText, dict[str, RenderedText]]:
        """Return the rendered prompt and each response's continuation.

        The prompt plus a continuation always equals the template's output for that conversation.
        """
        if (
            self.source == BUILT_IN_TEMPLATES["hh"]
            and example.prompt_text
            and example.response_texts
        ):
            texts = example.response_texts.items()
            responses = {name: self._render_verbatim(text, "assistant") for name, text in texts}
            for response in responses.values():
                response.reply_ranges = [(0, len(response.text))]
            return self._render_verbatim(example.prompt_text, "user"), responses
        prompt = self.render(example.prompt, example.tools, as_prompt=True)
        chats = {name: example.prompt + turns for name, turns in example.responses.items()}
        is_multi_turn = {name: len(turns) > 1 for name, turns in example.responses.items()}
        full_chats = {
            name: self._render(chat, example.tools, False, with_replies=is_multi_turn[name])
            for name, chat in chats.items()
        }
        if self._layout.unprompted_header or not all(
            full_chat.text.startswith(prompt.text) for full_chat in full_chats.values()
        ):
            # The template renders the prompt differently for generation and for training.
            finders = (
                self._create_reply_finder(*self._adapt_inputs(chat, example.tools))
                for chat in chats.values()
            )
            start = min(finder.find_start(len(example.prompt)) for finder in finders)
            prompt = next(iter(full_chats.values())).slice(0, start)
            if not all(full_chat.text.startswith(prompt.text) for full_chat in full_chats.values()):
                raise InvalidRowError(
                    "the template writes the prompt differently for each response"
                )
        response_start = _find_response_start(prompt, full_chats.values())
        responses = {
            name: self._extract_response(full_chats[name], response_start, is_multi_turn[name])
            for name in full_chats
        }
        return prompt.slice(0, response_start) if response_start < len(
            prompt.text
        ) else prompt, responses

    def _extract_response(
        self, full_chat: RenderedText, start: int, has_several_turns: bool
    ) -> RenderedText:
        """Return the text from `start`, with reply ranges up to the stop token.

        The ranges exclude tool results and their headers.
        """
        response = full_chat.slice(start, len(full_chat.text))
        content_end = max((span.stop for span in response.spans), default=0)
        inner_boundaries = [boundary for reply in response.reply_ranges for boundary in reply][1:-1]
        end = self._layout.find_last_reply_end(response.text, content_end)
        boundaries = [0, *inner_boundaries, end] if has_several_turns else [0, end]
        response.reply_ranges = list(zip(boundaries[::2], boundaries[1::2], strict=True))
        response.loss_mask_error = full_chat.loss_mask_error
        return response

    @cached_property
    def markers(self) -> list[str]:
        """The strings in the template's output that resemble control tokens."""
        probe = self._probe([_PROBE_SYSTEM, PROBE_QUESTION, PROBE_ANSWER]) or self._probe(
            [PROBE_QUESTION, PROBE_ANSWER]
        )
        return list(
            dict.fromkeys(MARKER_PATTERN.findall(probe + self._probe([PROBE_QUESTION], True)))
        )

    @property
    def reply_suffix(self) -> str:
        """The text after a reply, up to and including its end token. Empty if it has none."""
        return self._layout.reply_suffix

    @property
    def unprompted_header(self) -> str:
        """The header before each reply, if the template has no generation prompt."""
        return self._layout.unprompted_header

    def has_stop_token(self, reply: Message) -> bool:
        """Return whether the template writes a stop token after `reply` as the final turn."""
        return bool(self.reply_suffix) and not (reply.calls and self._layout.has_unterminated_calls)

    def get_stop_token(self, reply: Message) -> str:
        """Return the next turn's header token if that is what terminates `reply`, or else ""."""
        return self._layout.stop_after_call if reply.calls else self._layout.stop_after_text

    def _render(
        self,
        messages: list[Message],
        tools: Sequence[ToolDefinition],
        as_prompt: bool,
        *,
        with_replies: bool,
    ) -> RenderedText:
        is_plain = not tools and all(message.is_plain for message in messages)
        predicted = None
        if is_plain and not self._contains_special_token("\0".join([m.content for m in messages])):
            predicted = self._render_from_skeleton(messages, as_prompt)
            if predicted and self.source in _VERBATIM_TEMPLATES:
                return predicted
        else:
            messages, tools = self._adapt_inputs(messages, tools)
        actual = self._render_validated(messages, tools, as_prompt)
        if predicted and predicted.text == actual.text:
            predicted.reply_ranges = (
                actual.reply_ranges if self.has_generation_tags else predicted.reply_ranges
            )
            return predicted
        return self._trace_spans(actual, messages, tools, as_prompt, with_replies)

    def _trace_spans(
        self,
        rendered: RenderedText,
        messages: list[Message],
        tools: Sequence[ToolDefinition],
        as_prompt: bool,
        with_replies: bool,
    ) -> RenderedText:
        """Add each turn's spans to `rendered`, by rendering again with sentinels."""
        finder = self._create_reply_finder(messages, tools, as_prompt, rendered)
        spans, rendered.dropped = finder.chat.locate_segments(rendered)
        spans += sentinels.find_argument_spans(rendered.text, spans, messages)
        tool_spans = sentinels.find_tool_spans(rendered.text, spans, tools)
        if tools and not tool_spans:
            rendered.dropped.add("tool definitions")
        rendered.spans = sorted(spans + tool_spans)
        rendered.roles = [*(message.role for message in messages), TOOL_DEFINITIONS]
        if with_replies and not self.has_generation_tags:
            try:
                rendered.reply_ranges = finder.find_replies()
            except InvalidRowError as error:
                rendered.loss_mask_error = str(error)
        return rendered

    def _create_reply_finder(
        self,
        messages: list[Message],
        tools: Sequence[ToolDefinition],
        as_prompt: bool = False,
        full_chat: RenderedText | None = None,
    ) -> ReplyFinder:
        def render_turns(turns: list[Message], as_prompt: bool) -> RenderedText:
            return self._render_messages(turns, tools, as_prompt)

        full_chat = full_chat or render_turns(messages, as_prompt)
        chat = InstrumentedChat(messages, self._content_tags)
        with suppress(InvalidRowError):
            instrumented = render_turns(chat.messages, as_prompt)
            if instrumented.text == full_chat.text:
                full_chat.segment_ranges = instrumented.segment_ranges
        if not full_chat.segment_ranges:
            # The sentinels change this template's output, so use the original messages.
            chat.messages = messages
        return ReplyFinder(self._layout, render_turns, chat, full_chat)

    def _render_from_skeleton(
        self, messages: list[Message], as_prompt: bool
    ) -> RenderedText | None:
        """Return the output predicted from the skeleton, or None if there is no usable one.

        The prediction is correct if the template copies each text once, in order and unchanged.
        """
        roles = [message.role for message in messages]
        skeleton = self._get_skeleton(roles, as_prompt)
        if not skeleton:
            return None
        texts = [message.content for message in messages]
        tag = self._layout.prefilled_tag
        if tag and any(tag in text for text in texts):
            return None  # A reply may start with part of the generation prompt.
        placeholder_offsets = [span.start for span in skeleton.spans]
        shifts = [0, *accumulate(len(text) - 1 for text in texts)]
        parts = [""] * (2 * len(texts) + 1)
        parts[::2] = skeleton.text.split(_PLACEHOLDER)
        parts[1::2] = texts
        spans = [
            ContentSpan(offset + shifts[turn], offset + 1 + shifts[turn + 1], turn)
            for turn, offset in enumerate(placeholder_offsets)
        ]
        replies = [
            (
                start + shifts[bisect_left(placeholder_offsets, start)],
                stop + shifts[bisect_left(placeholder_offsets, stop)],
            )
            for start, stop in skeleton.reply_ranges
        ]
        return RenderedText("".join(parts), spans, replies, roles=skeleton.roles)

    def _get_skeleton(self, roles: list[str], as_prompt: bool) -> RenderedText | None:
        """Return the cached rendering of `roles` with one placeholder character per message."""
        key = (as_prompt, *roles)
        if key not in self._skeletons:
            if len(self._skeletons) >= _MAX_SKELETONS:
                self._skeletons.clear()
            self._skeletons[key] = None
            placeholders = [Message(role, _PLACEHOLDER) for role in roles]
            with suppress(InvalidRowError):
                skeleton = self._trace_spans(
                    self._render_messages(placeholders, (), as_prompt),
                    placeholders,
                    (),
                    as_prompt,
                    True,
                )
                is_ordered = [span.turn_index for span in skeleton.spans] == list(range(len(roles)))
                if (
                    is_ordered
                    and skeleton.text.count(_PLACEHOLDER) == len(roles)
                    and not skeleton.loss_mask_error
                ):
                    self._skeletons[key] = skeleton
        return self._skeletons[key]

    def _adapt_inputs(
        self, messages: list[Message], tools: Sequence[ToolDefinition]
    ) -> tuple[list[Message], Sequence[ToolDefinition]]:
        """Convert call arguments to the template's format, and escape special-token literals."""
        messages = list(map(self.adapter.adapt_arguments, messages))
        if not self._contains_special_token(
            "\0".join(iter_strings([*map(Message.as_dict, messages), tools]))
        ):
            return messages, tools
        return sentinels.escape_special_tokens(
            messages, self._special_pattern
        ), sentinels.escape_special_tokens(tools, self._special_pattern)

    @cached_property
    def _layout(self) -> ReplyLayout:
        bos, eos = (str(self._variables.get(f"{role}_token", "")) for role in ("bos", "eos"))
        return ReplyLayout(self._probe, self._special_pattern, bos, eos)

    def _probe(self, messages: list[Message], as_prompt: bool = False) -> str:
        return self._probe_turns(list(map(self.adapter.adapt_message, messages)), as_prompt)

    def _probe_turns(self, turns: list[TurnDict], as_prompt: bool) -> str:
        for tools in ([], [_PROBE_TOOL]):  # A tool-use template may require tools.
            with suppress(InvalidRowError):
                return sentinels.parse_sentinels(
                    self._execute_template(turns, tools, as_prompt)
                ).text
        return ""

    def _render_validated(
        self, messages: list[Message], tools: Sequence[ToolDefinition], as_prompt: bool
    ) -> RenderedText:
        rendered = self._render_messages(messages, tools, as_prompt)
        if not is_valid_text(rendered.text):
            raise InvalidRowError("the template writes text that isn't valid UTF-8")
        return rendered

    def _render_messages(
        self, messages: list[Message], tools: Sequence[ToolDefinition], as_prompt: bool
    ) -> RenderedText:
        turns = list(map(self.adapter.to_turn, messages))
        output = self._execute_template(turns, tools, as_prompt)
        # A template that prints a Python repr, or ASCII-only JSON, escapes the sentinel.
        escaped = ascii(LITERAL_SENTINEL)[1:-1]
        if escaped in output and not any(escaped in text for text in iter_strings([turns, tools])):
            output = output.replace(escaped, LITERAL_SENTINEL)
        return sentinels.parse_sentinels(output)

    def _execute_template(
        self, turns: list[dict[str, Any]], tools: Sequence[ToolDefinition], as_prompt: bool
    ) -> str:
        inputs = {"messages": turns, "tools": tools or None, "add_generation_prompt": as_prompt}
        try:
            return self._compiled.render({"documents": None} | self._variables | inputs)
        except TemplateLimitError as error:
            if len(turns) > _LONG_CHAT_TURN_COUNT:
                raise InvalidRowError(
                    "too many turns for this template to render; split it"
                ) from error
            raise InputError(
                f"The chat template {self.name} {error} for one conversation. Fix the template, "
                "or use another one."
            ) from error
        except Exception as error:  # A template can raise any exception.
            raise InvalidRowError(f"the template refused it: {summarize_error(error)}") from error

    def _contains_special_token(self, text: str) -> bool:
        """Return whether `text` contains a special-token literal.

        All of a row's text passes through this method, so it also raises `InvalidRowError` for text
        that is too long or is not valid UTF-8.
        """
        if len(text) > MAX_CONVERSATION_CHARACTERS:
            limit = f"{MAX_CONVERSATION_CHARACTERS:,} characters"
            raise InvalidRowError(f"over {limit}, the limit for one conversation; split it")
        if not is_valid_text(text):
            raise InvalidRowError("not valid UTF-8")
        return bool(self._special_pattern.search(text))

    def _render_verbatim(self, text: str, role: str) -> RenderedText:
        has_special_token = self._contains_special_token(text)
        rendered = sentinels.parse_sentinels(
            sentinels.escape_special_tokens(text, self._special_pattern)
            if has_special_token
            else text
        )
        ranges = find_transcript_ranges(text) if is_transcript(text) else [(0, len(text), role)]
        rendered.spans = [
            ContentSpan(start, stop, turn) for turn, (start, stop, _) in enumerate(ranges)
        ]
        rendered.roles = [speaker for _, _, speaker in ranges]
        return rendered
