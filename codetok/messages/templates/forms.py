"""The message format that a template accepts, inferred by rendering probe conversations.

Templates differ in the field for reasoning, in the types of a tool call's content and arguments,
and in whether content is text or parts. Most silently drop data that is in another format.
"""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

from codetok.messages.schemas.examples import Message, ToolCall
from codetok.messages.templates.sandbox import to_json

TurnDict = dict[str, Any]

_DEFAULT_REASONING_KEY = "reasoning_content"
_REASONING_KEYS = (_DEFAULT_REASONING_KEY, "thinking", "reasoning")
# The type of a reasoning part, and the key of its text.
_REASONING_PARTS = (("thinking", "thinking"), ("thinking", "text"), ("reasoning", "text"))
# A template that does not parse parts prints them as Python or JSON, or concatenates their texts.
_UNPARSED_PARTS_PATTERN = re.compile(r"""["']Thought["']|ThoughtAnswer""")
_PROBE_FUNCTION_NAME = "probed_call"
_PROBE_ARGUMENTS = '{"a":"b"}'


class MessageAdapter:
    """Convert messages to the format that one template accepts.

    `probe(turns, add_generation_prompt)` returns the rendered text, or "" if rendering fails.
    """

    def __init__(self, probe: Callable[[list[TurnDict], bool], str]) -> None:
        self._probe = probe

    def to_turn(self, message: Message) -> TurnDict:
        turn = message.as_dict()
        if self.needs_null_content(message):
            turn["content"] = None
        else:
            turn["content"] = self._format_content(message.content)
        if message.reasoning:
            del turn[_DEFAULT_REASONING_KEY]
            turn = self._with_reasoning(turn, message.reasoning, self._reasoning_field)
        return turn

    def needs_null_content(self, message: Message) -> bool:
        return bool(message.calls) and not message.content and self._calls_have_null_content

    def adapt_message(self, message: Message) -> TurnDict:
        return self.to_turn(self.adapt_arguments(message))

    def adapt_arguments(self, message: Message) -> Message:
        if not message.calls:
            return message
        return replace(message, calls=tuple(map(self._adapt_call, message.calls)))

    def _adapt_call(self, call: ToolCall) -> ToolCall:
        accepts_text, accepts_objects = self._argument_formats
        with suppress(TypeError, ValueError, RecursionError):
            if isinstance(call.arguments, str):
                return call if accepts_text else replace(call, arguments=json.loads(call.arguments))
            if accepts_text and not accepts_objects:
                return replace(call, arguments=to_json(call.arguments))
        return call

    def _format_content(self, text: str) -> object:
        return _as_parts(text) if self._needs_parts else text

    def _probe_reply(self, reply: TurnDict) -> str:
        return self._probe(
            [{"role": "user", "content": self._format_content("Question")}, reply], False
        )

    def _probe_tool_call(self, arguments: object, has_null_content: bool) -> str:
        turn = Message(
            "assistant", calls=(ToolCall(_PROBE_FUNCTION_NAME, arguments, "a" * 9),)
        ).as_dict()
        return self._probe_reply(
            turn | {"content": None if has_null_content else self._format_content("")}
        )

    @cached_property
    def _needs_parts(self) -> bool:
        """Whether content must be a list of parts, as in the templates of vision models."""

        def is_rendered(content: object) -> bool:
            return "Question" in self._probe([{"role": "user", "content": content}], True)

        return not is_rendered("Question") and is_rendered(_as_parts("Question"))

    @cached_property
    def _calls_have_null_content(self) -> bool:
        def is_call_rendered(has_null_content: bool) -> bool:
            argument_values = (json.loads(_PROBE_ARGUMENTS), _PROBE_ARGUMENTS)
            return any(
                _PROBE_FUNCTION_NAME in self._probe_tool_call(arguments, has_null_content)
                for arguments in argument_values
            )

        return not is_call_rendered(False) and is_call_rendered(True)

    @cached_property
    def _argument_formats(self) -> tuple[bool, bool]:
        """Whether the template accepts arguments as verbatim JSON text, and as objects."""
        has_null_content = self._calls_have_null_content
        rendered = self._probe_tool_call(_PROBE_ARGUMENTS, has_null_content)
        return _PROBE_ARGUMENTS in rendered, bool(
            self._probe_tool_call(json.loads(_PROBE_ARGUMENTS), has_null_content)
        )

    @cached_property
    def _reasoning_field(self) -> str | tuple[str, str]:
        answer = {"role": "assistant", "content": self._format_content("Answer")}
        for field in (*_REASONING_KEYS, *_REASONING_PARTS):
            rendered = self._probe_reply(self._with_reasoning(answer, "Thought", field))
            if (
                "Thought" in rendered
                and "Answer" in rendered
                and not _UNPARSED_PARTS_PATTERN.search(rendered)
            ):
                return field
        return _DEFAULT_REASONING_KEY

    @staticmethod
    def _with_reasoning(turn: TurnDict, reasoning: str, field: str | tuple[str, str]) -> TurnDict:
        if isinstance(field, str):
            return turn | {field: reasoning}
        part_type, key = field
        content = turn["content"] or []
        parts = _as_parts(content) if isinstance(content, str) else content
        return turn | {"content": [{"type": part_type, key: reasoning}, *parts]}


def _as_parts(text: str) -> list[TurnDict]:
    return [{"type": "text", "text": text}]
