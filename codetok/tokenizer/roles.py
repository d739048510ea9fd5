"""Lookup of tokens by role: EOS, padding, end of turn and the FIM markers."""

from collections.abc import Container, Iterable

from codetok.errors import InputError
from codetok.tokenizer.loaded import LoadedTokenizer
from codetok.tokenizer.special_tokens import (
    END_OF_TEXT,
    END_OF_TURN_LITERALS,
    EOS_LITERALS,
    PAD_LITERALS,
    PROMOTED_LITERALS,
    Marker,
    get_marker_literals,
)
lazy from codetok.messages.templates.render import ChatTemplate


def find_marker_token(
    tokenizer: LoadedTokenizer, marker: Marker, *, include_ordinary: bool = False
) -> str | None:
    """Return the added token for `marker`, or None.

    With `include_ordinary`, ordinary tokens also count, although encoding may split their literals.
    """
    named = tokenizer.named_tokens
    literals = get_marker_literals(marker)
    if marker is Marker.END:
        literals.append(named.get("eos_token", ""))
    elif marker is Marker.PAD and tokenizer.named_tokens.get("pad_token") in ("[PAD]", "<PAD>"):
        literals.remove(named["pad_token"])  # These two are also common ordinary pad tokens.
    return _find_first_token(
        literals, tokenizer.vocab if include_ordinary else tokenizer.added_tokens
    )


def find_eos_token(tokenizer: LoadedTokenizer) -> str | None:
    """Return the configured EOS token, or else an added token with a conventional literal."""
    named = _find_first_token([tokenizer.named_tokens.get("eos_token", "")], tokenizer.vocab)
    return named or _find_first_token((*EOS_LITERALS, "[SEP]"), tokenizer.added_tokens)


def find_end_of_turn_token(tokenizer: LoadedTokenizer) -> str | None:
    """Return the control token that the chat template writes after a reply, or None."""
    if not tokenizer.chat_template:
        return None
    try:
        template = ChatTemplate(
            tokenizer.chat_template, "", tokenizer.named_tokens, tokenizer.control_tokens
        )
    except InputError:  # `verify` reports a broken template.
        return None
    return next(filter(template.reply_suffix.endswith, tokenizer.added_tokens), None)


def find_end_of_text_token(tokenizer: LoadedTokenizer) -> str | None:
    """Return the token that ends a document, even if a chat model's EOS is its end of turn."""
    named = find_eos_token(tokenizer)
    conventional = _find_first_token(EOS_LITERALS, tokenizer.added_tokens)
    if not conventional or named in EOS_LITERALS:
        return named
    return (
        conventional
        if named in END_OF_TURN_LITERALS or named == find_end_of_turn_token(tokenizer)
        else named
    )


def get_padding_id(tokenizer: LoadedTokenizer) -> int:
    """Return the padding id. Padding is masked by position, so any id is safe, including EOS."""
    named = [tokenizer.named_tokens.get(name, "") for name in ("pad_token", "eos_token")]
    return tokenizer.vocab.get(
        _find_first_token((*named, *PAD_LITERALS, *EOS_LITERALS), tokenizer.vocab) or "", 0
    )


def infer_named_tokens(special_tokens: Container[str]) -> dict[str, str]:
    """Return the named tokens for a tokenizer whose files name none, such as GPT-2's."""
    return {"eos_token": END_OF_TEXT} if END_OF_TEXT in special_tokens else {}


def find_promoted_tokens(tokenizer: LoadedTokenizer) -> list[str]:
    """Return the ordinary tokens that llama.cpp would treat as control tokens."""
    return sorted(PROMOTED_LITERALS & tokenizer.ordinary_tokens.keys())


def _find_first_token(literals: Iterable[str], tokens: Container[str]) -> str | None:
    return next((literal for literal in literals if literal and literal in tokens), None)
