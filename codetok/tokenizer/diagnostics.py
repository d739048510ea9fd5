"""Diagnostics that can be derived from a tokenizer's files alone."""

import shlex
from collections.abc import Iterator

from codetok.common.text import format_count
from codetok.config import Training
from codetok.diagnostics import Diagnostic, create_diagnostic
from codetok.tokenizer.audit import (
    find_missing_bytes,
    find_split_tokens,
    find_unreachable_tokens,
    has_pretokenizer_mismatch,
)
from codetok.tokenizer.formatting import format_quoted_list, format_quoted_tokens
from codetok.tokenizer.loaded import LoadedTokenizer
from codetok.tokenizer.roles import find_promoted_tokens

_ADAPT_HINT = " (and then `codetok adapt`, for a trained model)"
_MAX_BYTES_SHOWN = 12


def diagnose_missing_bytes(tokenizer: LoadedTokenizer) -> Iterator[Diagnostic]:
    missing = find_missing_bytes(tokenizer)
    if missing:
        hex_bytes = " ".join(f"0x{byte:02X}" for byte in missing[:_MAX_BYTES_SHOWN])
        ellipsis = " …" if len(missing) > _MAX_BYTES_SHOWN else ""
        yield create_diagnostic(
            "missing-bytes",
            f"No token for {format_count(len(missing), 'byte value')} ({hex_bytes}{ellipsis}): "
            "encoding drops these bytes from any text.",
            f"To add them: `codetok extend TOKENIZER --add {len(missing)}`{_ADAPT_HINT}.",
        )


def diagnose_unreachable_tokens(count: int, examples: str) -> Iterator[Diagnostic]:
    """Report `count` unreachable tokens. `examples` is a quoted list of some of them."""
    if count:
        yield create_diagnostic(
            "unreachable-tokens",
            f"{format_count(count, 'unreachable token')}, such as {examples}: the merges never "
            "produce them, so they stay untrained and runtimes may disagree.",
        )


def diagnose_config_only_tokens(tokenizer: LoadedTokenizer) -> Iterator[Diagnostic]:
    tokens = [t for t, id_ in tokenizer.config_only_tokens.items() if id_ is not None]
    if tokens:
        yield create_diagnostic(
            "config-only-tokens",
            f"Only the config lists {format_quoted_list(tokens)}, so a runtime that reads only "
            "tokenizer.json splits them.",
        )
    for token, config_id in tokenizer.config_only_tokens.items():
        id_ = tokenizer.vocab[token]
        if config_id != id_:
            problem = (
                "no file assigns it an id"
                if config_id is None
                else f"its id {config_id} is already in use"
            )
            yield create_diagnostic(
                "made-up-id",
                f"The config lists {token}, but {problem}, so transformers assigns it id {id_}.",
                "Use a token that is in the vocabulary, or add this one: "
                f"codetok extend TOKENIZER --special {shlex.quote(token)}",
            )


def diagnose_vocabulary(tokenizer: LoadedTokenizer) -> Iterator[Diagnostic]:
    yield from diagnose_missing_bytes(tokenizer)
    unreachable_ids = find_unreachable_tokens(tokenizer)
    yield from diagnose_unreachable_tokens(
        len(unreachable_ids), format_quoted_tokens(unreachable_ids, tokenizer)
    )
    yield from diagnose_split_tokens(tokenizer)
    yield from diagnose_promoted_tokens(tokenizer)


def diagnose_split_tokens(tokenizer: LoadedTokenizer) -> Iterator[Diagnostic]:
    split_ids = find_split_tokens(tokenizer)
    if not split_ids:
        return
    summary = (
        f"The pre-tokenizer splits {format_count(len(split_ids), 'token')}: "
        f"{format_quoted_tokens(split_ids, tokenizer)}."
    )
    if has_pretokenizer_mismatch(tokenizer, split_ids):
        yield create_diagnostic(
            "wrong-splitter",
            f"{summary} The vocabulary was trained with a different pre-tokenizer.",
        )
    else:
        yield create_diagnostic("split-tokens", f"{summary} No text encodes to them.")


def diagnose_promoted_tokens(tokenizer: LoadedTokenizer) -> Iterator[Diagnostic]:
    promoted = find_promoted_tokens(tokenizer)
    if promoted:
        yield create_diagnostic(
            "promoted-tokens",
            f"llama.cpp treats {format_quoted_list(promoted)} as special because of the token "
            "string, which changes the surrounding ids and can end generation.",
        )


def diagnose_saved_settings(tokenizer: LoadedTokenizer) -> Iterator[Diagnostic]:
    spec = tokenizer.structure
    settings = tokenizer.settings
    named = tokenizer.named_tokens
    if spec.truncation_length is not None:
        yield create_diagnostic(
            "saved-truncation",
            "tokenizer.json has truncation enabled: every text is truncated to "
            f"{spec.truncation_length} tokens.",
        )
    if spec.has_padding:
        yield create_diagnostic("saved-padding", "tokenizer.json has padding enabled.")
    if spec.options.dropout:
        yield create_diagnostic(
            "saved-dropout",
            "tokenizer.json has BPE dropout enabled, so encoding is nondeterministic.",
        )
    if "pad_token" in named and named["pad_token"] == named.get("eos_token"):
        yield create_diagnostic(
            "pad-is-eos",
            f"pad and eos are both {named['pad_token']}: a trainer that masks the padding by its "
            "id masks eos too, and the model never learns to stop.",
            "Add a separate pad token: "
            f"`codetok extend TOKENIZER --pad-token '{Training().pad_token}'`{_ADAPT_HINT}.",
        )
    if settings.get("clean_up_tokenization_spaces"):
        yield create_diagnostic(
            "decoding-cleans-spaces",
            "clean_up_tokenization_spaces is enabled, so transformers may decode `a , b` as "
            "`a, b`.",
        )
    if settings.get("tokenizer_class") == "TokenizersBackend":
        yield create_diagnostic(
            "needs-transformers-5", "transformers 4 has no class TokenizersBackend."
        )
