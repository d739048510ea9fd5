"""The schema-independent data model: chat and preference examples, and their messages."""

from dataclasses import dataclass, field, replace
from typing import Any

ToolDefinition = dict[str, Any]  # OpenAI's tool schema, passed to templates unchanged.


@dataclass(slots=True)
class ToolCall:
    name: str
    arguments: Any  # An object, or its JSON serialisation.
    id: str = ""

    def as_dict(self) -> dict[str, Any]:
        function = {"name": self.name, "arguments": self.arguments}
        return ({"id": self.id} if self.id else {}) | {"type": "function", "function": function}


@dataclass(slots=True)
class Message:
    role: str
    content: str = ""
    reasoning: str = ""
    calls: tuple[ToolCall, ...] = ()
    name: str = ""
    call_id: str = ""  # In a tool turn, the id of the call that it answers.
    train: bool | None = None  # None if unspecified, which puts a reply in the loss.

    @property
    def is_plain(self) -> bool:
        """Whether the message has only a role and content."""
        return not (self.reasoning or self.calls or self.name or self.call_id)

    def as_dict(self) -> dict[str, Any]:
        """Return the dict that templates and trainers accept, without the training flag."""
        message: dict[str, Any] = {"role": self.role, "content": self.content}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.calls:
            message["tool_calls"] = [call.as_dict() for call in self.calls]
        if self.name:
            message["name"] = self.name
        if self.call_id:
            message["tool_call_id"] = self.call_id
        return message


@dataclass(slots=True, kw_only=True)
class _ExampleBase:
    tools: list[ToolDefinition] = field(default_factory=list)
    template_kwargs: dict[str, Any] = field(default_factory=dict)  # For example, `enable_thinking`.
    notes: set[str] = field(default_factory=set)  # Caveats to show in the report.
    has_media: bool = False  # Refers to an image, audio or file that is not in the text.


@dataclass(slots=True)
class Chat(_ExampleBase):
    messages: list[Message]
    # The number of loss-masked prompt turns in a prompt-completion row. 0 for other chats.
    prompt_turn_count: int = 0

    @property
    def messages_with_train_flags(self) -> list[Message]:
        """The messages, with `train=False` on each assistant turn in the prompt."""
        prompt = self.messages[: self.prompt_turn_count]
        masked_prompt = [replace(m, train=False) if m.role == "assistant" else m for m in prompt]
        return masked_prompt + self.messages[self.prompt_turn_count :]

    @property
    def all_messages(self) -> list[Message]:
        return self.messages


@dataclass(slots=True)
class Preference(_ExampleBase):
    prompt: list[Message]
    responses: dict[str, list[Message]]
    # The row's original strings, if it has any. The `hh` template uses them verbatim.
    prompt_text: str | None = None
    response_texts: dict[str, str] = field(default_factory=dict)
    is_transcript: bool = False
    label: bool | None = None  # In unpaired (KTO) data, whether the response is desirable.

    @property
    def all_messages(self) -> list[Message]:
        """The prompt's messages, followed by each response's."""
        return sum(self.responses.values(), self.prompt)


Example = Chat | Preference
