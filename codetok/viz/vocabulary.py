"""Id decoding and vocabulary search. assets/lookup.js is the browser implementation."""

import re

from codetok.errors import InputError
from codetok.tokenizer.loaded import LoadedTokenizer
from codetok.viz.visible import restore_whitespace

# Patterns for ids as Python prints them. The page embeds them, so they must be valid JavaScript.
ID_SYNTAX = {
    # One value of a dict, up to the next key.
    "inputIds": r"""\binput_ids["']?\s*[:=]([\s\S]*?)(?=["']\w+["']\s*:|\b\w+=\[|\}|$)""",
    # The syntax that NumPy, PyTorch and TensorFlow print around a list or a number.
    "wrapper": (
        r"(?:\b(?:np|numpy|torch|tf)\.)?\b(?:[Tt]ensor|[Aa]rray|u?int[0-9]*)\("
        r"|\b(?:dtype|device)=[\w.:']+|\bshape=\([0-9, ]*\)"
    ),
    "field": r"[^\s,;\[\]()]+",
}
_TOKEN_STRING_MARKER = re.compile("[\u0100-\u0143▁]|^##")  # as in Ġself, ▁self and ##ing
_INTEGER = re.compile("-?[0-9]{1,20}")


def parse_ids(ids_text: str) -> list[int]:
    """Parse space- or comma-separated ids, a printed Python list, or a dict's `input_ids`."""
    input_ids = re.search(ID_SYNTAX["inputIds"], ids_text)
    if input_ids:
        ids_text = input_ids[1]
    fields = re.findall(ID_SYNTAX["field"], re.sub(ID_SYNTAX["wrapper"], " ", ids_text))
    if not fields:
        raise InputError('There are no ids to decode. Pass integers such as "12 345 6".')
    for item_number, field in enumerate(fields, 1):
        if field == "...":
            raise InputError(
                f"'...' (item {item_number}) marks omitted ids. Print .tolist() instead."
            )
        if not _INTEGER.fullmatch(field):
            raise InputError(
                f"'{field[:40]}' (item {item_number}) isn't an id. "
                "Pass integers separated by spaces or commas."
            )
    return list(map(int, fields))


def decode_ids(tokenizer: LoadedTokenizer, ids: list[int]) -> str:
    """Decode `ids`. Unlike `tokenizer.decode`, raise `InputError` for an id with no token."""
    for item_number, id_ in enumerate(ids, 1):
        if not 0 <= id_ < tokenizer.vocab_size:
            raise InputError(
                f"Id {id_} (item {item_number}) is out of range: "
                f"{tokenizer.name} has ids 0 to {tokenizer.vocab_size - 1}."
            )
        if tokenizer.backend.id_to_token(id_) is None:
            raise InputError(
                f"Id {id_} (item {item_number}) is unused: {tokenizer.name} has no such token."
            )
    return tokenizer.decode(ids)


def search_vocabulary(tokenizer: LoadedTokenizer, query: str) -> list[int]:
    """Return matching ids: `query` as an id, then exact matches, then substring matches by id."""
    contents = tokenizer.token_bytes

    def find_matches(text: str) -> dict[int, bool]:
        needle = text.encode(errors="surrogateescape")
        return {
            id_: content == needle
            for id_, content in enumerate(contents)
            if content and needle in content
        }

    is_exact = find_matches(query) or find_matches(restore_whitespace(query))
    if not is_exact and _TOKEN_STRING_MARKER.search(query):
        is_exact = {id_: token == query for token, id_ in tokenizer.vocab.items() if query in token}
    matching_ids = sorted(is_exact, key=lambda id_: (not is_exact[id_], id_))
    query_id = int(query) if _INTEGER.fullmatch(query) else -1
    if 0 <= query_id < len(contents) and contents[query_id]:
        return [query_id, *(id_ for id_ in matching_ids if id_ != query_id)]
    return matching_ids


def explain_no_match(tokenizer: LoadedTokenizer, query: str) -> str:
    if _INTEGER.fullmatch(query) and int(query) >= tokenizer.vocab_size:
        return (
            f"No token contains this text, and the ids range from 0 to {tokenizer.vocab_size - 1}."
        )
    return (
        "No token contains this text. The search is case- and whitespace-sensitive; "
        "--text shows how it is tokenized."
    )
