"""Schema detection for chat and preference rows."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from numbers import Real
from typing import Any

from codetok.errors import InputError, format_suggestion
from codetok.messages.schemas.examples import Chat, Example, Message, Preference
from codetok.messages.schemas.preference import is_transcript, parse_transcript, read_preference
from codetok.messages.schemas.turns import (
    ALIASES_BY_ROLE,
    ROLE_BY_ALIAS,
    InvalidRowError,
    TurnReader,
    as_text,
    normalize_fields,
    parse_json_value,
    parse_turns_or_text,
    read_tools,
)

RESPONSE_FIELDS = ("chosen", "rejected", "random", "paraphrase", "variant", "nonresponse")
# The candidate columns for each field, in order of priority.
COLUMNS_BY_FIELD = {
    "messages": ("messages", "conversations", "conversation"),
    "system": ("system", "system_prompt"),
    "tools": ("tools", "functions"),
    "chat_template_kwargs": ("chat_template_kwargs",),
    "history": ("history",),
    "prompt": ("prompt", "instruction"),
    "input": ("input", "context"),
    "completion": ("completion", "output", "response", "completions"),
    "label": ("label", "kto_tag"),
    "chosen": ("chosen", "chosen_messages", "chosen_response", "preferred_output"),
    "rejected": ("rejected", "rejected_messages", "rejected_response", "non_preferred_output"),
    **{name: (name,) for name in RESPONSE_FIELDS[2:]},
}
_TURN_KEYS = ("role", "content")
_MEDIA_TYPES = ("image", "audio", "video")
_LABEL_VALUES = {"true": True, "false": False}


class SchemaReader:
    """Parse rows into examples, and track the columns used.

    Args:
        columns: Maps a field name to the dataset's column name.
        roles: Maps a role name in the dataset to a standard role.
        responses: Names of additional response columns.
    """

    def __init__(
        self,
        columns: Mapping[str, str] | None = None,
        roles: Mapping[str, str] | None = None,
        responses: str | Sequence[str] = (),
    ) -> None:
        responses = [responses] if isinstance(responses, str) else responses
        column_overrides = {
            key.lower(): name.strip().lower() for key, name in (columns or {}).items()
        }
        roles = {name.strip().lower(): role.lower() for name, role in (roles or {}).items()}
        _check_choices(
            "--column takes FIELD=COLUMN", list(column_overrides), [*COLUMNS_BY_FIELD, *_TURN_KEYS]
        )
        _check_choices("--role takes NAME=ROLE", list(roles.values()), list(ALIASES_BY_ROLE))
        self._roles = ROLE_BY_ALIAS | roles
        self._turn_keys = {
            key: column_overrides.pop(key) for key in _TURN_KEYS if key in column_overrides
        }
        custom_columns = {name: name.strip().lower() for name in responses}
        custom_columns = {
            name: column for name, column in custom_columns.items() if column not in RESPONSE_FIELDS
        }
        self._response_fields = (*RESPONSE_FIELDS, *custom_columns)
        self.custom_responses = [name.strip().lower() for name in responses]
        self.required_columns = [*column_overrides.values(), *self.custom_responses]
        self._columns = {
            key: tuple(name for name in names if name not in column_overrides.values())
            for key, names in COLUMNS_BY_FIELD.items()
        } | {key: (name,) for key, name in (custom_columns | column_overrides).items()}
        self._column_maps: dict[tuple[str, ...], dict[str, str]] = {}
        self.used_columns: set[str] = set()

    def read(self, record: Mapping[str, Any], *, is_padded: bool = False) -> Example:
        """Parse one record into a chat or preference example.

        Args:
            record: The row's values by column name.
            is_padded: Whether the record comes from Arrow, which pads each object in a column with
                the other objects' keys as nulls. Unless those are removed, each tool would list the
                other tools' parameters.

        Raises:
            InvalidRowError: The record is unusable. The message is the skip reason.
        """
        values = normalize_fields(record)
        if is_padded or _has_null_parameters(values.get("tools")):
            values = _remove_nulls(values)
        row = _RecordFields(values, self._resolve_columns(tuple(values)), self.used_columns)
        if ("chosen" in row) != ("rejected" in row):
            columns_with_nulls = self._resolve_columns(
                tuple(str(key).strip().lower() for key in record)
            )
            if "chosen" in columns_with_nulls and "rejected" in columns_with_nulls:
                raise InvalidRowError("chosen or rejected is null")
        reader = TurnReader(self._roles, self._turn_keys)
        example = self._parse_example(row, reader)
        turns = example.messages if isinstance(example, Chat) else example.prompt
        if not turns:
            raise InvalidRowError("no turns")
        system = row.take("system")
        if system and turns[0].role != "system":
            system_turns = reader.read_messages("system", system, "system")
            turns[:0] = system_turns
            if isinstance(example, Preference):
                example.response_texts = {}
            elif example.prompt_turn_count:
                example.prompt_turn_count += len(system_turns)
        example.tools = read_tools(row.take("tools")) if "tools" in row else example.tools
        if "chat_template_kwargs" in row:
            example.template_kwargs = _parse_template_kwargs(row.take("chat_template_kwargs"))
        example.notes = reader.notes
        example.has_media = reader.has_media or _has_media_placeholder(example, values)
        return example

    def _resolve_columns(self, names: tuple[str, ...]) -> dict[str, str]:
        """Return the source column of each field, for a record with the columns `names`."""
        if names not in self._column_maps:
            if len(self._column_maps) > 1000:
                self._column_maps.clear()
            self._column_maps[names] = {
                key: name
                for key, candidates in self._columns.items()
                for name in reversed(candidates)
                if name in names
            }
        return self._column_maps[names]

    def _parse_example(self, row: _RecordFields, reader: TurnReader) -> Example:
        response_names = [name for name in self._response_fields if name in row]
        if "chosen" in response_names or "rejected" in response_names or self.custom_responses:
            # A numeric `variant` or `random` column is metadata, not a response.
            response_names = [
                name
                for name in response_names
                if name not in RESPONSE_FIELDS[2:] or not isinstance(row.peek(name), Real)
            ]
            if (
                "chosen" not in response_names
                and (chosen := _find_implicit_chosen(row, reader)) is not None
            ):
                other_responses = {
                    name: parse_turns_or_text(row.take(name)) for name in response_names
                }
                return _parse_pair(row, {"chosen": chosen} | other_responses, reader)
            if len(response_names) > 1:
                return _parse_pair(
                    row,
                    {name: parse_turns_or_text(row.take(name)) for name in response_names},
                    reader,
                )
            if response_names and not isinstance(row.peek(response_names[0]), bool):
                raise InvalidRowError(f"{response_names[0]} is the only response")
        if "messages" in row:
            return _apply_kto_label(row, reader.read_turns(row.take("messages"), "messages"), 1)
        if "completion" not in row or ("prompt" not in row and "input" not in row):
            raise InvalidRowError(f"no known schema has the fields {', '.join([*row.values][:20])}")
        return _parse_completion(row, reader)


class _RecordFields:
    """A record's values by field name. `take` marks a column as used, and `peek` does not."""

    def __init__(
        self, values: dict[str, Any], column_map: dict[str, str], used_columns: set[str]
    ) -> None:
        self.values = values
        self.column_map = column_map
        self._used_columns = used_columns

    def __contains__(self, key: str) -> bool:
        return key in self.column_map

    def peek(self, key: str) -> Any:
        return self.values[self.column_map[key]] if key in self.column_map else None

    def take(self, key: str) -> Any:
        return self.take_column(self.column_map[key]) if key in self.column_map else None

    def take_column(self, name: str) -> Any:
        self._used_columns.add(name)
        return self.values[name]


def _has_media_placeholder(example: Example, values: dict[str, Any]) -> bool:
    """Return whether a message has a ShareGPT media placeholder, such as `<image>`."""
    placeholders = [
        f"<{media_type}>"
        for media_type in _MEDIA_TYPES
        if values.get(media_type) or values.get(f"{media_type}s")
    ]
    return any(
        placeholder in message.content
        for placeholder in placeholders
        for message in example.all_messages
    )


def _has_null_parameters(tools: object) -> bool:
    """Detect Arrow's null padding in an exported file: a parameter's schema is never null."""
    for tool in tools if isinstance(tools, list) else ():
        with suppress(AttributeError, KeyError, TypeError):
            if None in tool.get("function", tool)["parameters"]["properties"].values():
                return True
    return False


def _remove_nulls(value: Any) -> Any:
    """Remove null dict values recursively. JSON strings are unchanged: their nulls are data."""
    if isinstance(value, dict):
        return {key: _remove_nulls(item) for key, item in value.items() if item is not None}
    return [_remove_nulls(item) for item in value] if isinstance(value, list) else value


def _parse_template_kwargs(value: Any) -> dict[str, Any]:
    kwargs = parse_json_value(value or {}, "chat_template_kwargs")
    if not isinstance(kwargs, dict):
        raise InvalidRowError("chat_template_kwargs isn't an object")
    return {str(key): item for key, item in kwargs.items() if item is not None}


def _find_implicit_chosen(row: _RecordFields, reader: TurnReader) -> Any:
    """Return the chosen response of an ms-swift row, or None for another schema.

    ms-swift adds a rejected response to a chat row, whose own reply is the chosen response.
    """
    if not isinstance(row.peek("rejected"), str | list | dict):
        return None
    if row.column_map["rejected"] not in ("rejected_messages", "rejected_response"):
        return None
    if "messages" not in row:
        return parse_turns_or_text(row.take("completion"))
    chosen = parse_json_value(row.take("messages"), "messages")
    if [turn.role for turn in reader.read_turns(chosen, "messages")[-1:]] != ["assistant"]:
        raise InvalidRowError("messages doesn't end with the chosen reply")
    return parse_turns_or_text(chosen)


def _parse_pair(row: _RecordFields, responses: dict[str, Any], reader: TurnReader) -> Preference:
    prompt = _parse_prompt(row, reader)
    tools = None
    for name, response in responses.items():
        if isinstance(response, dict) and "messages" in response:
            responses[name] = response["messages"]
            tools = tools or response.get("tools")
    if isinstance(prompt, dict) and "messages" in prompt:  # OpenAI's fine-tuning schema
        tools = prompt.get("tools") or tools
        prompt = prompt["messages"]
    elif not prompt and "question" in row.values:
        prompt = row.take_column("question")
    elif not prompt and "messages" in row and ("chosen" in row or "chosen" not in responses):
        prompt = reader.read_turns(row.take("messages"), "messages")
        if prompt and prompt[-1].role == "assistant":  # `messages` duplicates the chosen chat.
            prompt.pop()
    example = read_preference(prompt, responses, reader)
    example.tools = read_tools(tools)
    return example


def _parse_prompt(row: _RecordFields, reader: TurnReader) -> Any:
    """Return the row's prompt, combined with Alpaca's `input` and `history` fields."""
    prompt = parse_turns_or_text(row.take("prompt"))
    if not prompt:
        prompt = parse_turns_or_text(row.take("input"))
    elif isinstance(prompt, str) and (input_text := as_text(row.take("input"))).strip():
        prompt = f"{prompt}\n{input_text}"
    history = parse_json_value(row.take("history") or [], "history")
    if not isinstance(history, list):
        raise InvalidRowError("history isn't a list")
    turns: list[Message] = []
    for entry in history:
        if isinstance(entry, list) and len(entry) == 2:
            turns += reader.read_messages("user", entry[0], "") + reader.read_messages(
                "assistant", entry[1], ""
            )
        else:
            turns += reader.read_turns([entry], "history")
    return turns + reader.read_messages("user", prompt, "prompt") if turns else prompt


def _parse_completion(row: _RecordFields, reader: TurnReader) -> Example:
    completion = parse_turns_or_text(row.take("completion"))
    column = row.column_map["completion"]
    if isinstance(completion, list) and all(isinstance(item, str) for item in completion):
        if column == "output" and len(completion) == 2:  # LLaMA-Factory's legacy pair schema
            return _parse_pair(row, dict(zip(RESPONSE_FIELDS, completion, strict=False)), reader)
        completion = "\n".join(completion)  # Stepwise supervision has one string per step.
    prompt = _parse_prompt(row, reader)
    if is_transcript(prompt):
        turns = parse_transcript(prompt)
        completion = completion.removeprefix(" ") if isinstance(completion, str) else completion
    else:
        turns = reader.read_messages("user", prompt, "prompt")
    reply = reader.read_messages("assistant", completion, column)
    example = _apply_kto_label(row, turns + reply, len(reply))
    # An Alpaca row is a conversation, so the replies in its history are in the loss too.
    is_alpaca = row.column_map.get("prompt") == "instruction" or "history" in row
    if isinstance(example, Chat) and not is_alpaca:
        example.prompt_turn_count = len(turns)
    return example


def _apply_kto_label(row: _RecordFields, messages: list[Message], reply_turn_count: int) -> Example:
    """Return an unpaired preference (KTO) if the row has a boolean label, or else a chat."""
    label = row.peek("label")
    label = _LABEL_VALUES.get(label.lower()) if isinstance(label, str) else label
    if not isinstance(label, bool) or not messages or messages[-1].role != "assistant":
        return Chat(messages)
    row.take("label")
    return Preference(
        messages[:-reply_turn_count], {"completion": messages[-reply_turn_count:]}, label=label
    )


def _check_choices(usage: str, values: list[str], choices: list[str]) -> None:
    for value in values:
        if value not in choices:
            raise InputError(
                f"{usage}, but '{value}' is not one of "
                f"{', '.join(choices)}.{format_suggestion(value, choices)}"
            )


def extract_record_texts(record: Mapping[str, Any]) -> list[str] | None:
    """Return the untemplated texts of a chat or preference record, or None for other records."""
    try:
        return extract_example_texts(SchemaReader().read(record))
    except InvalidRowError, RecursionError:
        return None


def extract_example_texts(example: Example) -> list[str]:
    """Return tool definitions, reasoning, content and calls, with a shared prompt only once."""
    texts = [as_text(tool) for tool in example.tools]
    for message in example.all_messages:
        texts += [message.reasoning, message.content]
        for call in message.calls:
            texts += [call.name, as_text(call.arguments)]
    return [text for text in texts if text]
