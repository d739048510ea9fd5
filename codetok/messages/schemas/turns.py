"""Normalising turns of any supported schema to the messages that chat templates accept."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from codetok.messages.schemas.examples import Message, ToolCall, ToolDefinition

MAX_NESTING_DEPTH = 100
ALIASES_BY_ROLE = {
    "system": ("system", "developer", "sys"),
    "user": ("user", "human", "prompter"),
    "assistant": (
        *("assistant", "gpt", "chatgpt", "gpt4", "gpt-4", "bing", "bard", "claude", "gemini"),
        *("model", "bot", "chatbot", "ai"),
    ),
    "tool": ("tool", "observation", "function", "function_response", "tool_response", "ipython"),
    "tool_call": ("tool_call", "function_call"),
}
ROLE_BY_ALIAS = {alias: role for role, aliases in ALIASES_BY_ROLE.items() for alias in aliases}

_ROLE_KEYS = ("role", "from", "speaker")
_CONTENT_KEYS = ("content", "value", "text", "parts")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_CALL_KEYS = ("tool_calls", "function_call")
_TEXT_PART_TYPES = ("text", "input_text", "output_text", "refusal")
_TRAINING_KEYS = ("train", "training", "loss", "weight", "loss_weight")
_FLAG_VALUES = {"true": True, "false": False, "1": True, "0": False}
_MEDIA_PART = re.compile("image|audio|video|file|document")
_JSON_OBJECT = re.compile(r'\s*\[?\s*\{\s*"')
_SURROGATE = re.compile("[\ud800-\udfff]")


class InvalidRowError(Exception):
    """An unusable row. The message is the skip reason, by which skipped rows are counted."""


def normalize_fields(record: Mapping[Any, Any]) -> dict[str, Any]:
    """Lower-case the keys and drop null values, which Parquet writes for absent fields."""
    return {str(key).strip().lower(): value for key, value in record.items() if value is not None}


def parse_json_value(value: Any, field_name: str) -> Any:
    """Parse `value` if it is a string: CSV and some Parquet columns store objects as JSON text."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except ValueError, RecursionError:
        raise InvalidRowError(f"{field_name} contains text that isn't JSON") from None


def parse_turns_or_text(value: Any) -> Any:
    """Parse JSON text that encodes turns or an object with `messages`. Keep other values as is."""
    if isinstance(value, list) and value and all(isinstance(item, str) for item in value):
        turns = [_try_parse_json(item) for item in value]  # Parquet's list of JSON values
        return turns if all(map(_is_turn, turns)) else value
    if not isinstance(value, str):
        return value
    parsed = _try_parse_json(value)
    if isinstance(parsed, dict):
        # A reply such as {"role": "admin"} is a JSON answer, not a turn.
        is_single_turn = parsed.keys() == {"from", "value"} or (
            "content" in parsed and parsed.get("role") == "assistant"
        )
        return parsed if is_single_turn or _is_turn_list(parsed.get("messages")) else value
    return parsed if _is_turn_list(parsed) else value


def _try_parse_json(text: str) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(text) if _JSON_OBJECT.match(text) else text
    return text


def _is_turn(value: object) -> bool:
    if not isinstance(value, dict):
        return False
    keys = normalize_fields(value).keys()
    return bool(keys & _ROLE_KEYS and keys & {*_CONTENT_KEYS, *_CALL_KEYS})


def _is_turn_list(value: object) -> bool:
    return isinstance(value, list) and any(map(_is_turn, value))


def is_valid_text(text: str) -> bool:
    """Return whether `text` has no lone surrogate, which JSON allows but UTF-8 cannot encode."""
    return text.isascii() or not _SURROGATE.search(text)


def iter_strings(value: object, depth: int = 0) -> Iterator[str]:
    """Yield every string in a JSON value, including keys."""
    if depth > MAX_NESTING_DEPTH:
        raise InvalidRowError(f"nested more than {MAX_NESTING_DEPTH} deep")
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from iter_strings(item, depth + 1)
    elif not isinstance(value, int | float | None):
        raise InvalidRowError(
            f"a tool or call has a {type(value).__name__} value, which is not JSON"
        )


def as_text(value: object) -> str:
    """Convert `value` to text: None is empty, bytes are decoded and non-strings become JSON."""
    if value is None or isinstance(value, str):
        return value or ""
    try:
        return value.decode() if isinstance(value, bytes) else json.dumps(value, ensure_ascii=False)
    except TypeError, ValueError, RecursionError:
        raise InvalidRowError(
            f"a {type(value).__name__} value occurs where text is expected"
        ) from None


def read_tools(value: Any) -> list[ToolDefinition]:
    """Return tool definitions in OpenAI's schema, which templates expect."""
    tools = parse_json_value(value or None, "tools") or []
    tools = [
        parse_json_value(tool, "tools") for tool in (tools if isinstance(tools, list) else [tools])
    ]
    if not all(isinstance(tool, dict) for tool in tools):
        raise InvalidRowError("tools isn't a list of objects")
    return [
        {"type": "function", "function": tool} if "name" in tool and "type" not in tool else tool
        for tool in tools
    ]


@dataclass
class TurnReader:
    """Parse the turns of one row, and record unsupported content in `notes`."""

    roles: Mapping[str, str]
    key_overrides: Mapping[str, str]  # The dataset's keys for `role` and `content`.
    notes: set[str] = field(default_factory=set)
    has_media: bool = False

    def read_turns(self, value: Any, column: str) -> list[Message]:
        turns = parse_json_value(value or [], column)
        turns = [turns] if isinstance(turns, dict) else turns
        if not isinstance(turns, list):
            raise InvalidRowError(f"{column} isn't a list of turns")
        messages: list[Message] = []
        for turn in turns:
            self._add_turn(_try_parse_json(turn) if isinstance(turn, str) else turn, messages)
        return messages

    def read_messages(self, role: str, value: Any, column: str) -> list[Message]:
        """Parse `value` as turns if it has roles, or else as the content of one `role` turn."""
        first = value[0] if isinstance(value, list) and value else value
        if isinstance(first, Message):  # Already parsed.
            return list(value)
        role_keys = {*_ROLE_KEYS, self.key_overrides.get("role")}
        if isinstance(first, dict) and normalize_fields(first).keys() & role_keys:
            return self.read_turns(value, column)
        messages: list[Message] = []
        self._add_content(Message(role), value, messages)
        return messages

    def _add_turn(self, turn: Any, messages: list[Message]) -> None:
        if not isinstance(turn, dict):
            raise InvalidRowError("a turn isn't an object with a role")
        if len(turn) == 2 and not self.key_overrides:  # Fast path: only a role and a text.
            name = turn.get("role") or turn.get("from")
            text = turn.get("content", turn.get("value"))
            role = self.roles.get(name) if isinstance(name, str) else None
            if isinstance(text, str) and role in ("user", "assistant", "system"):
                messages.append(Message(role, text))
                return
        fields = normalize_fields(turn)
        role = self._resolve_role(fields)
        content = self._get_content(turn, fields)
        if role == "tool_call":
            if not messages or messages[-1].role != "assistant":
                messages.append(Message("assistant"))
            _add_calls(messages[-1], content)
            self._add_training_flag(messages[-1], fields)
            return
        message = Message(
            role,
            reasoning=as_text(_get_first_value(fields, _REASONING_KEYS)),
            name=as_text(fields.get("name")),
            call_id=as_text(fields.get("tool_call_id")),
        )
        calls = _get_first_value(fields, _CALL_KEYS)
        if calls:
            _add_calls(message, calls)
        self._add_training_flag(message, fields)
        self._add_content(message, content, messages)

    def _add_training_flag(self, message: Message, fields: dict[str, Any]) -> None:
        if fields.keys() & {"train_detail", "training_detail"}:
            self.notes.add("training flags for parts of a turn aren't applied")
        for key in _TRAINING_KEYS:
            flag = fields.get(key, "")
            if flag == "":
                continue
            flag = _FLAG_VALUES.get(flag.strip().lower()) if isinstance(flag, str) else flag
            if not isinstance(flag, int | float):
                raise InvalidRowError(f"a turn's {key} is neither true, false nor a number")
            if message.role != "assistant":
                if flag:
                    self.notes.add("a training flag on a non-assistant turn is ignored")
                continue
            if flag not in (0, 1):
                self.notes.add("a weight other than 0 counts as 1")
            message.train = bool(flag) and message.train is not False

    def _resolve_role(self, fields: dict[str, Any]) -> str:
        name = _get_first_value(fields, (self.key_overrides.get("role", "role"), *_ROLE_KEYS))
        if name is None:
            keys = ", ".join(list(fields)[:10])
            raise InvalidRowError(
                f"a turn has no role (its keys: {keys}); name it with --column role=KEY"
            )
        role = self.roles.get(str(name).strip().lower())
        if role:
            return role
        raise InvalidRowError(f"unknown role '{str(name)[:40]}'; map it with --role NAME=ROLE")

    def _get_content(self, turn: dict[str, Any], fields: dict[str, Any]) -> Any:
        content = _get_first_value(
            fields, (self.key_overrides.get("content", "content"), *_CONTENT_KEYS, "refusal")
        )
        content_keys = {"content", "value", *_CALL_KEYS, *_REASONING_KEYS}
        if content is None and not content_keys & {str(key).lower() for key in turn}:
            # Arrow drops a null content, which leaves only the metadata keys.
            metadata_keys = (*_ROLE_KEYS, *_TRAINING_KEYS, "name", "tool_call_id")
            unknown_keys = [
                key for key in fields if key not in (*metadata_keys, self.key_overrides.get("role"))
            ]
            if unknown_keys:
                raise InvalidRowError(
                    f"a turn has no content (its other keys: {', '.join(unknown_keys[:10])}); "
                    "name it with --column content=KEY"
                )
        return content

    def _add_content(self, message: Message, content: Any, messages: list[Message]) -> None:
        if isinstance(content, dict) and content.get("type") in _TEXT_PART_TYPES:
            content = [content]
        is_parts = isinstance(content, list) and all(map(_is_content_part, content))
        if is_parts and (message.role != "tool" or any(map(_is_text_part, content))):
            for part in content:
                self._add_part(message, part, messages)
            if content and all(_get_part_type(part) == "tool_result" for part in content):
                return
        else:
            message.content = as_text(content)
        messages.append(message)

    def _add_part(self, message: Message, part: Any, messages: list[Message]) -> None:
        fields = {"text": part} if isinstance(part, str) else normalize_fields(part)
        part_type = _get_part_type(part)
        body = _get_first_value(fields, ("text", "value", "content", part_type))
        if part_type in _TEXT_PART_TYPES:
            message.content += as_text(body)
        elif part_type in _REASONING_KEYS:
            message.reasoning += as_text(body)
        elif part_type in ("tool_call", "tool_use"):
            _add_calls(message, body or fields)
        elif part_type == "tool_result" and message.role != "tool":
            result = Message("tool", call_id=as_text(fields.get("tool_use_id")))
            self._add_content(result, body, messages)
        else:
            self.has_media |= bool(_MEDIA_PART.search(part_type))
            self.notes.add(f"parts of type '{part_type[:40]}' aren't text, and are dropped")


def _get_first_value(fields: dict[str, Any], keys: tuple[str, ...]) -> Any:
    return next((fields[key] for key in keys if key in fields), None)


def _get_part_type(part: Any) -> str:
    return str(part.get("type") or "text").lower() if isinstance(part, dict) else "text"


def _is_content_part(part: object) -> bool:
    return isinstance(part, str) or (isinstance(part, dict) and ("type" in part or "text" in part))


def _is_text_part(part: object) -> bool:
    return isinstance(part, dict) and part.get("type") in _TEXT_PART_TYPES


def _add_calls(message: Message, value: Any) -> None:
    calls = parse_json_value(value, "a tool call")
    for call in calls if isinstance(calls, list) else [calls]:
        call = parse_json_value(call, "a tool call")
        function = (
            parse_json_value(call.get("function") or call, "a tool call")
            if isinstance(call, dict)
            else None
        )
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise InvalidRowError("a tool call has no name")
        arguments = _get_first_value(
            normalize_fields(function), ("arguments", "parameters", "input", "args")
        )
        message.calls += (ToolCall(function["name"], arguments or {}, as_text(call.get("id"))),)
