"""Mistral's tekken.json: tiktoken ranks that follow a block of special tokens."""

from pathlib import Path
from typing import Annotated

import msgspec

from codetok.common.constants import MAX_VOCAB_SIZE
from codetok.errors import wrap_as_input_error
from codetok.tokenizer.files.ranks import TiktokenEncoding

_Count = Annotated[int, msgspec.Meta(ge=0, le=MAX_VOCAB_SIZE)]
# Files from before version 7 don't list their special tokens, and begin with these.
_LEGACY_SPECIAL_TOKENS = (
    "<unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS] "
    "[/TOOL_RESULTS] [TOOL_CALLS] [IMG] <pad> [IMG_BREAK] [IMG_END] [PREFIX] [MIDDLE] [SUFFIX] "
    "[SYSTEM_PROMPT] [/SYSTEM_PROMPT] [TOOL_CONTENT]"
)
_NAMED_TOKENS = {
    "bos_token": "<s>",
    "eos_token": "</s>",
    "unk_token": "<unk>",
    "pad_token": "<pad>",
}


class _TekkenConfig(msgspec.Struct):
    pattern: str
    default_vocab_size: _Count
    default_num_special_tokens: _Count


class _TekkenToken(msgspec.Struct):
    rank: _Count
    token_bytes: bytes = b""
    token_str: str | None = None


class _TekkenFile(msgspec.Struct):
    config: _TekkenConfig
    vocab: list[_TekkenToken]
    special_tokens: list[_TekkenToken] | None = None


def parse_tekken(content: str, path: Path) -> TiktokenEncoding:
    with wrap_as_input_error(f"{path} isn't a valid tekken.json", "Download it again."):
        file = msgspec.json.decode(content, type=_TekkenFile)
    special_count = file.config.default_num_special_tokens
    vocab_size = file.config.default_vocab_size
    listed_names = {token.rank: token.token_str for token in file.special_tokens or ()}
    names = listed_names or dict(enumerate(_LEGACY_SPECIAL_TOKENS.split()))
    special = {names.get(id_) or f"<SPECIAL_{id_}>": id_ for id_ in range(special_count)}
    # The file contains more ranks than its models use.
    ranks = {
        t.token_bytes: special_count + t.rank
        for t in file.vocab
        if special_count + t.rank < vocab_size
    }
    named = {name: token for name, token in _NAMED_TOKENS.items() if token in special}
    return TiktokenEncoding(ranks, file.config.pattern, special, named, bos_id=special.get("<s>"))
