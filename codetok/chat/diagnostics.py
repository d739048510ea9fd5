"""Diagnostics for a tokenizer's chat template."""

import re
import shlex
from collections.abc import Iterator
from contextlib import suppress

from codetok.diagnostics import Diagnostic, create_diagnostic
from codetok.errors import InputError
from codetok.messages.templates.render import ChatTemplate
from codetok.messages.templates.sandbox import GENERATION_END, GENERATION_START, compile_template
from codetok.tokenizer.formatting import format_quoted_tokens
from codetok.tokenizer.loaded import LoadedTokenizer

_USER = {"role": "user", "content": "Hi"}
_REPLY = {"role": "assistant", "content": "Hello"}
_CALL = {"type": "function", "function": {"name": "f", "arguments": {"x": 1}}}
_TOOL = {"type": "function", "function": {"name": "f", "description": "F", "parameters": {}}}
_SAMPLE_CHATS: list[dict[str, object]] = [
    {"messages": [_USER], "add_generation_prompt": True},
    {"messages": [_USER, _REPLY]},
    {"messages": [{"role": "system", "content": "Be brief"}, _USER, _REPLY, _USER, _REPLY]},
    {"messages": [_USER, _REPLY | {"content": " a\n", "reasoning_content": "Hm"}]},
    {
        "messages": [_USER, _REPLY | {"tool_calls": [_CALL]}, {"role": "tool", "content": "1"}],
        "tools": [_TOOL],
    },
]
_ASSISTANT_ROLE_PATTERN = re.compile(r"assistant|model|response|gpt|bot", re.IGNORECASE)


def render_sample_chats(tokenizer: LoadedTokenizer, source: str | None = None) -> list[str]:
    """Render the sample conversations with `source`, or else with the tokenizer's templates.

    The result is "" for a conversation that fails to render or has no template.
    """
    texts = [""] * len(_SAMPLE_CHATS)
    for index, sample in enumerate(_SAMPLE_CHATS):
        selected_source = source or tokenizer.select_chat_template("tools" in sample) or ""
        template = compile_template(selected_source, f"of {tokenizer.name}")
        with suppress(Exception):  # A template can raise any exception.
            text = template.render(tokenizer.named_tokens | sample)
            texts[index] = text.replace(GENERATION_START, "").replace(GENERATION_END, "")
    return texts


def diagnose_template(tokenizer: LoadedTokenizer) -> Iterator[Diagnostic]:
    source = tokenizer.select_chat_template(with_tools=not tokenizer.chat_template)
    if not source:
        return
    try:
        chats = render_sample_chats(tokenizer)
        template = ChatTemplate(
            source, tokenizer.name, tokenizer.named_tokens, tokenizer.control_tokens
        )
        diagnostics = [*_check_markers(tokenizer, template), *_check_generation_prompt(template)]
    except InputError as error:
        yield create_diagnostic("broken-template", str(error))
        return
    if not any(chats):
        yield create_diagnostic(
            "template-refuses", "The chat template fails to render any basic conversation."
        )
        return
    yield from diagnostics
    yield from _check_double_bos(tokenizer, next(filter(None, chats)))


def _check_markers(tokenizer: LoadedTokenizer, template: ChatTemplate) -> Iterator[Diagnostic]:
    ids = {marker: tokenizer.encode(marker, parse_special=True) for marker in template.markers}
    split_markers = [m for m in ids if m not in tokenizer.added_tokens and len(ids[m]) != 1]
    has_stop_token = any(token in template.reply_suffix for token in tokenizer.added_tokens)
    end_markers = (
        []
        if has_stop_token
        else [marker for marker in split_markers if template.reply_suffix.endswith(marker)]
    )
    for marker in end_markers:
        yield create_diagnostic(
            "end-is-no-token",
            f"The chat template ends a reply with {marker}, which is not a single token: it "
            f"splits into {format_quoted_tokens(ids[marker], tokenizer)}, so generation cannot "
            "stop there.",
            "Use the model's own template, or add the token and train on it: "
            f"{_format_extend_command([marker])}",
        )
    other_markers = [marker for marker in split_markers if marker not in end_markers]
    if other_markers:
        yield create_diagnostic(
            "marker-is-no-token",
            "The chat template writes markers that are not single tokens: "
            f"{', '.join(other_markers)}. The first splits into "
            f"{format_quoted_tokens(ids[other_markers[0]], tokenizer)}.",
            "If you will train the model on these markers, add them as tokens: "
            f"{_format_extend_command(other_markers)}",
        )


def _format_extend_command(markers: list[str]) -> str:
    flags = (f"--special {shlex.quote(marker)}" for marker in markers)
    return f"codetok extend TOKENIZER {' '.join(flags)}"


def _check_generation_prompt(template: ChatTemplate) -> Iterator[Diagnostic]:
    """Report an assistant header that is not written as a generation prompt.

    A template with no such header, like Mistral's, needs no generation prompt.
    """
    header = template.unprompted_header
    if _ASSISTANT_ROLE_PATTERN.search(header):
        yield create_diagnostic(
            "no-generation-prompt",
            f"The chat template starts each reply with {header!r:.80}, but never writes that "
            "header as a generation prompt.",
        )


def _check_double_bos(tokenizer: LoadedTokenizer, chat: str) -> Iterator[Diagnostic]:
    bos = tokenizer.named_tokens.get("bos_token", "")
    bos_ids, _ = tokenizer.bos_eos_ids
    if not bos_ids and tokenizer.settings.get("add_bos_token") and bos in tokenizer.vocab:
        bos_ids = [tokenizer.vocab[bos]]
    if bos_ids and tokenizer.encode(chat, parse_special=True)[:1] == bos_ids[:1]:
        yield create_diagnostic(
            "double-bos",
            "Double BOS: the chat template writes "
            f"{format_quoted_tokens(bos_ids[:1], tokenizer)}, and encoding adds it again.",
        )
