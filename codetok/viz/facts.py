"""Serialize tokenizations and tokens for `codetok viz --json`."""

from collections.abc import Sequence
from typing import Any

from codetok.tokenizer.loaded import LoadedTokenizer
from codetok.viz.tokens import Tokenization, classify_tokens


def serialize_tokenization(
    tokenization: Tokenization, *, tokens: bool, splits: bool
) -> dict[str, Any]:
    tokenizer = tokenization.tokenizer
    token_count = len(tokenization.tokens)
    result: dict[str, Any] = {
        "name": tokenizer.name,
        "vocab_size": tokenizer.vocab_size,
        "token_count": token_count,
        "bytes_per_token": len(tokenization.text.encode()) / token_count if token_count else None,
        "round_trips": tokenization.round_trips,
        "ids": tokenization.ids,
    }
    if tokens:
        entries = zip(
            serialize_tokens(tokenizer, tokenization.ids), tokenization.tokens, strict=True
        )
        result["tokens"] = [entry | {"start": t.start, "end": t.end} for entry, t in entries]
    if splits:
        result["splits"] = tokenization.list_splits()
    return result


def serialize_tokens(tokenizer: LoadedTokenizer, ids: Sequence[int]) -> list[dict[str, Any]]:
    kinds = classify_tokens(tokenizer)
    contents = tokenizer.token_bytes
    return [
        {
            "id": id_,
            "text": contents[id_].decode(errors="replace"),
            "bytes": contents[id_].hex(),
            "kind": kinds.get(id_, "ordinary"),
        }
        for id_ in ids
    ]
