"""The tokenizer.model of Llama 3 and 4: tiktoken ranks, with no pattern and no special tokens."""

import logging
from collections.abc import Iterable
from itertools import count
from pathlib import Path

from codetok.common.pretokenizers import LLAMA3, O200K
from codetok.tokenizer.audit import has_pretokenizer_mismatch
from codetok.tokenizer.directory import read_settings
from codetok.tokenizer.files.ranks import TiktokenEncoding, convert_tiktoken_encoding
from codetok.tokenizer.files.tiktoken import create_unknown_pattern_error
from codetok.tokenizer.loaded import LoadedTokenizer

logger = logging.getLogger(__name__)

_LLAMA_3_RANK_COUNT = 128_000
_LLAMA_4_RANK_COUNT = 200_000
# Keyed by the offset after the last rank, as of Llama 3.1. The other offsets are reserved.
_LLAMA_3_NAME_BY_OFFSET = {
    0: "begin_of_text",
    1: "end_of_text",
    4: "finetune_right_pad_id",
    6: "start_header_id",
}
_LLAMA_3_NAME_BY_OFFSET |= {7: "end_header_id", 8: "eom_id", 9: "eot_id", 10: "python_tag"}


def _list_llama_3_special_names() -> list[str]:
    reserved_names = (f"reserved_special_token_{n}" for n in count())
    return [_LLAMA_3_NAME_BY_OFFSET.get(offset) or next(reserved_names) for offset in range(256)]


def _list_llama_4_special_names() -> list[str]:
    def list_reserved(purpose: str, numbers: Iterable[int]) -> list[str]:
        return [f"{purpose}reserved_special_token_{n}" for n in numbers]

    return [
        *("begin_of_text", "end_of_text", "fim_prefix", "fim_middle", "fim_suffix"),
        *("header_start", "header_end", "eom", "eot", "step"),
        *list_reserved("text_post_train_", range(6)),
        *("python_start", "python_end", "finetune_right_pad"),
        *list_reserved("text_post_train_", range(8, 69)),
        *("image_start", "image_end", *list_reserved("vision_", range(2))),
        *("tile_x_separator", "tile_y_separator", *list_reserved("vision_", range(2, 6))),
        *(
            "image",
            *list_reserved("vision_", [6]),
            "patch",
            *list_reserved("vision_", range(7, 1048)),
        ),
        *list_reserved("reasoning_", range(8)),
        *("reasoning_thinking_start", "reasoning_thinking_end"),
        *list_reserved("", range(904)),
    ]


def convert_llama_ranks(name: str, ranks: dict[bytes, int], path: Path) -> LoadedTokenizer:
    is_llama_4 = len(ranks) == _LLAMA_4_RANK_COUNT
    names = _list_llama_4_special_names() if is_llama_4 else _list_llama_3_special_names()
    pattern = O200K.pattern if is_llama_4 else LLAMA3.pattern
    first_special_id = max(ranks.values()) + 1
    special = {f"<|{token}|>": id_ for id_, token in enumerate(names, first_special_id)}
    named = dict(zip(("bos_token", "eos_token"), special, strict=False))
    if "added_tokens_decoder" in read_settings(path.parent):  # The config defines the rest.
        special = dict(list(special.items())[:2])
    loaded = convert_tiktoken_encoding(
        name, TiktokenEncoding(ranks, pattern, special, named, bos_id=first_special_id)
    )
    if len(ranks) not in (_LLAMA_3_RANK_COUNT, _LLAMA_4_RANK_COUNT):
        if has_pretokenizer_mismatch(loaded):
            raise create_unknown_pattern_error(
                path, "contains tokens that Llama 3's pattern would split"
            )
        logger.warning("%s is read with Llama 3's pattern and special tokens.", path)
    return loaded
