"""Writing a vocabulary into a GGUF file."""

from pathlib import Path

lazy from gguf import GGUFWriter, TokenType

from codetok.tokenizer.files.pieces import format_placeholder_token
from codetok.tokenizer.loaded import LoadedTokenizer
from codetok.tokenizer.roles import find_end_of_turn_token, find_eos_token, find_marker_token
from codetok.tokenizer.special_tokens import Marker

_FIM_ROLES = {
    "fim_pre": Marker.PREFIX,
    "fim_suf": Marker.SUFFIX,
    "fim_mid": Marker.MIDDLE,
    "fim_pad": Marker.PAD,
    "fim_rep": Marker.REPOSITORY,
    "fim_sep": Marker.FILE,
}


def get_gguf_role_ids(tokenizer: LoadedTokenizer) -> dict[str, int]:
    """Return the id of each ROLE for the keys `tokenizer.ggml.ROLE_token_id`."""
    named = tokenizer.named_tokens
    vocab = tokenizer.vocab
    eos = find_eos_token(tokenizer)
    bos = named.get("bos_token")
    pad = named.get("pad_token")
    tokens = {"bos": bos if bos in vocab else eos, "eos": eos, "padding": pad}
    tokens["eot"] = find_end_of_turn_token(tokenizer)
    for role, marker in _FIM_ROLES.items():
        token = find_marker_token(tokenizer, marker)
        if token != pad:
            tokens[role] = token
    ids = {role: vocab[token] for role, token in tokens.items() if token and token in vocab}
    bos_ids, _ = tokenizer.bos_eos_ids
    return ids | ({"bos": bos_ids[0]} if bos_ids else {})


def write_gguf(
    tokenizer: LoadedTokenizer, pre: str, path: Path, *, extra_control_token: str | None = None
) -> None:
    """Write a GGUF file without weights. `extra_control_token` is appended to the vocabulary."""
    writer = GGUFWriter(path, "llama")
    add_vocabulary(
        writer,
        tokenizer,
        pre,
        get_gguf_role_ids(tokenizer),
        extra_control_token=extra_control_token,
    )
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
    finally:
        writer.close()


def add_vocabulary(
    writer: GGUFWriter,
    tokenizer: LoadedTokenizer,
    pre: str,
    roles: dict[str, int],
    *,
    row_count: int = 0,
    extra_control_token: str | None = None,
) -> None:
    """Add the vocabulary metadata to `writer`, padded with unused tokens up to `row_count`.

    `pre` is llama.cpp's name for the pre-tokenizer.
    """
    tokens = [format_placeholder_token(id_) for id_ in range(max(row_count, tokenizer.vocab_size))]
    types = [TokenType.UNUSED] * len(tokens)
    for group, token_type in (
        (tokenizer.ordinary_tokens, TokenType.NORMAL),
        (tokenizer.added_tokens, TokenType.USER_DEFINED),
        (tokenizer.control_tokens, TokenType.CONTROL),
    ):
        for token, id_ in group.items():
            tokens[id_] = token
            types[id_] = token_type
    if extra_control_token:
        tokens.append(extra_control_token)
        types.append(TokenType.CONTROL)

    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre)
    writer.add_token_list(tokens)
    writer.add_token_types([int(token_type) for token_type in types])
    writer.add_token_merges([f"{left} {right}" for left, right in tokenizer.merges])
    for role, id_ in roles.items():
        writer.add_uint32(f"tokenizer.ggml.{role}_token_id", id_)
    bos_ids, eos_ids = tokenizer.bos_eos_ids
    writer.add_add_bos_token(bool(bos_ids))
    writer.add_add_eos_token(bool(eos_ids))
    templates = tokenizer.templates.items()
    if templates:
        writer.add_chat_template([{"name": name, "template": text} for name, text in templates])
