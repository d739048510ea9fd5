"""Selecting the chat template for each row of a dataset, and rendering the row."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from codetok.errors import InputError, format_suggestion
from codetok.messages.schemas.examples import Chat, Example, Message
from codetok.messages.schemas.turns import InvalidRowError, is_valid_text, iter_strings
from codetok.messages.templates.built_in import BUILT_IN_TEMPLATES
from codetok.messages.templates.render import ChatTemplate
from codetok.messages.templates.sentinels import RenderedText
from codetok.messages.templates.source import load_template_source
from codetok.tokenizer.loaded import LoadedTokenizer
from codetok.tokenizer.roles import find_eos_token

_TOKENIZER_TEMPLATE_NAME = "the tokenizer's own"
# The fallback template for a tokenizer that has none, by the tokens that identify its family.
_TOKENS_BY_TEMPLATE = {
    "llama3": {"<|start_header_id|>", "<|eot_id|>"},
    "tekken": {"[INST]", "[/INST]"},
}
_MAX_VARIANTS = 64
# These variables come from the row.
_RESERVED_KWARGS = frozenset({"messages", "tools", "add_generation_prompt"})


def check_template_kwargs(kwargs: Mapping[str, Any]) -> None:
    """Raise `InvalidRowError` if `kwargs` has a reserved key or a value that cannot be encoded."""
    reserved = _RESERVED_KWARGS & kwargs.keys()
    if reserved:
        raise InvalidRowError(f"chat_template_kwargs can't set {min(reserved)}")
    if not all(map(is_valid_text, iter_strings(kwargs))):
        raise InvalidRowError("not valid UTF-8")


def validate_user_template_kwargs(kwargs: Mapping[str, Any] | None) -> dict[str, Any]:
    """Validate and copy the template variables that the user set for all rows."""
    try:
        validated = dict(kwargs or {})
        check_template_kwargs(validated)
    except InvalidRowError as error:
        raise InputError(f"Invalid template option: {error}. Remove it from the options.") from None
    return validated


class TemplateSelector:
    """Select each row's template. Without `template`, the first example determines the default."""

    def __init__(
        self,
        tokenizer: LoadedTokenizer,
        template: str | Path | None,
        kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        self.warnings: list[str] = []
        self.name = str(template or "")
        self._tokenizer = tokenizer
        self._kwargs = validate_user_template_kwargs(kwargs)
        self._source = load_template_source(template, self._kwargs) if template else None
        self._eos = find_eos_token(tokenizer) or ""
        self._variants: dict[tuple[str, str], ChatTemplate] = {}
        self._identifiers_by_source: dict[str, set[str]] = {}

    @property
    def uses_tokenizer_template(self) -> bool:
        return self._source in (None, self._tokenizer.chat_template)

    def render(self, example: Example) -> tuple[list[RenderedText], str | None]:
        """Return the rendered parts of `example` and its missing stop token.

        The parts are a chat's text, or a preference's prompt and each response. The stop token is
        the one that a chat's final reply lacks: "" if it lacks none, and None if one is needed but
        the tokenizer has none. A preference response has its stop token appended already.

        Raises:
            InvalidRowError: The example cannot be rendered.
        """
        template = self.get_template(example)
        if isinstance(example, Chat):
            parts = [template.render(example.messages, example.tools)]
            return parts, self._find_missing_stop(template, example.messages[-1])
        prompt, responses = template.render_preference(example)
        stops = [
            self._find_missing_stop(template, turns[-1]) for turns in example.responses.values()
        ]
        for response, stop in zip(responses.values(), stops, strict=True):
            if stop:
                response.reply_ranges.append((len(response.text), len(response.text) + len(stop)))
                response.text += stop
        return [prompt, *responses.values()], None if None in stops else ""

    def _find_missing_stop(self, template: ChatTemplate, last_message: Message) -> str | None:
        if template.has_stop_token(last_message):
            return ""
        stop = template.get_stop_token(last_message) or self._eos
        return (stop if last_message.role == "assistant" else "") if stop else None

    def get_template(self, example: Example) -> ChatTemplate:
        if not self.name:
            self._select_default(example)
        source = self._source or self._tokenizer.select_chat_template(bool(example.tools))
        if not source:
            names = ", ".join(self._tokenizer.named_templates)
            raise InputError(
                f"{self._tokenizer.name} has chat templates named {names}, but none named "
                "default. Pass the file of one of them to --template."
            )
        options = ""
        if example.template_kwargs:
            check_template_kwargs(example.template_kwargs)
            options = json.dumps(example.template_kwargs)
        if (source, options) not in self._variants:
            if len(self._variants) >= _MAX_VARIANTS:
                self._variants.clear()
            self._variants[source, options] = self._create_template(source, example.template_kwargs)
        for key in example.template_kwargs.keys() - self._identifiers_by_source[source]:
            example.notes.add(f"the template doesn't read '{key[:40]}' of chat_template_kwargs")
        return self._variants[source, options]

    def _select_default(self, first_example: Example) -> None:
        if not isinstance(first_example, Chat) and first_example.is_transcript:
            self._source = BUILT_IN_TEMPLATES["hh"]
            self.name = "hh"
        elif self._tokenizer.templates:
            self.name = _TOKENIZER_TEMPLATE_NAME
        else:
            added_tokens = self._tokenizer.added_tokens.keys()
            self.name = next(
                (
                    name
                    for name, required_tokens in _TOKENS_BY_TEMPLATE.items()
                    if required_tokens <= added_tokens
                ),
                "chatml",
            )
            self._source = BUILT_IN_TEMPLATES[self.name]
            display_name = "ChatML" if self.name == "chatml" else f"the built-in {self.name}"
            self.warnings.append(
                f"{self._tokenizer.name} has no chat template, so {display_name} is used."
            )

    def _create_template(self, source: str, row_kwargs: Mapping[str, Any]) -> ChatTemplate:
        tokenizer = self._tokenizer
        name = f"of {tokenizer.name}" if self.name == _TOKENIZER_TEMPLATE_NAME else self.name
        variables = {**tokenizer.named_tokens, **self._kwargs, **row_kwargs}
        template = ChatTemplate(source, name, variables, tokenizer.control_tokens)
        if source not in self._identifiers_by_source:
            self._identifiers_by_source[source] = set(re.findall(r"\w+", source))
            self._check_kwargs_are_read(name)
            self._collect_warnings(template)
        return template

    def _check_kwargs_are_read(self, name: str) -> None:
        sources = [self._source] if self._source else self._tokenizer.templates.values()
        identifiers = set(re.findall(r"\w+", " ".join(sources)))
        for key in self._kwargs:
            if key not in identifiers:
                raise InputError(
                    f"The chat template {name} never reads '{key}', so setting it has no "
                    f"effect.{format_suggestion(key, identifiers) or ' Remove it.'}"
                )

    def _collect_warnings(self, template: ChatTemplate) -> None:
        tokenizer = self._tokenizer
        warnings = []
        token_counts = {m: len(tokenizer.encode(m, parse_special=True)) for m in template.markers}
        split_markers = [
            f"{m} ({n})"
            for m, n in token_counts.items()
            if n > 1 and m not in tokenizer.added_tokens
        ]
        if split_markers:
            warnings.append(
                f"These template markers are not single tokens: {', '.join(split_markers)}. The "
                "lengths include all of their tokens."
            )
        if self._find_missing_stop(template, Message("assistant")) is None:
            warnings.append(
                "Replies have no stop token: the template writes none, and the tokenizer has no "
                "eos_token."
            )
        self.warnings += [warning for warning in warnings if warning not in self.warnings]
