"""Construction of a tokenizer from trained merges or from another format's merges."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
from tokenizers import (
    AddedToken,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
)

from codetok.common.pretokenizers import Pretokenizer
from codetok.errors import CodetokError, InputError, wrap_as_input_error
from codetok.tokenizer import spec
from codetok.tokenizer.bytelevel import ALPHABET, to_token_bytes, to_token_string
from codetok.tokenizer.loaded import LoadedTokenizer

Merge = tuple[bytes, bytes]


def check_special_tokens(tokens: Sequence[str], setting: str = "training.special_tokens") -> None:
    for token in tokens:
        if to_token_bytes(token) not in (None, token.encode()):
            raise InputError(
                f"{setting}: {token} would be interpreted as a byte-level token string and decode "
                "to different text. Use only ASCII characters in it."
            )


def create_normalizer(name: str | None) -> normalizers.Normalizer | None:
    return getattr(normalizers, name.upper())() if name else None


def build_tokenizer(
    merges: Sequence[Merge],
    pretokenizer: Pretokenizer,
    special_tokens: Sequence[str],
    normalizer: str | None = None,
) -> Tokenizer:
    """Build a tokenizer, assigning ids to the special tokens, then the 256 bytes, then merges."""
    pairs = [(to_token_string(left), to_token_string(right)) for left, right in merges]
    tokens = [*special_tokens, *to_token_string(ALPHABET), *(left + right for left, right in pairs)]
    vocabulary = {token: id_ for id_, token in enumerate(tokens)}
    if len(vocabulary) < len(tokens):
        duplicate = next(token for id_, token in enumerate(tokens) if vocabulary[token] != id_)
        raise CodetokError(f"The token {duplicate} would get two ids, so nothing was saved.")
    tokenizer = Tokenizer(models.BPE(vocabulary, pairs))
    tokenizer.normalizer = create_normalizer(normalizer)
    tokenizer.pre_tokenizer = pretokenizer.to_hf_pretokenizer()
    tokenizer.post_processor = processors.ByteLevel(add_prefix_space=False, trim_offsets=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(
        [AddedToken(token, special=True, normalized=False) for token in special_tokens]
    )
    return tokenizer


def extract_merges(tokenizer: Tokenizer) -> list[Merge]:
    string_pairs = json.loads(tokenizer.to_str())["model"]["merges"]
    return [
        (to_token_bytes(left) or b"", to_token_bytes(right) or b"") for left, right in string_pairs
    ]


def build_converted_tokenizer(
    name: str,
    vocab: Mapping[str, int],
    merges: Sequence[tuple[str, str]],
    pre_tokenizer: pre_tokenizers.PreTokenizer,
    *,
    added: Mapping[int, spec.AddedToken] | None = None,
    ignore_merges: bool = False,
    normalizer: str | None = None,
    bos_eos_ids: tuple[int | None, int | None] = (None, None),
) -> LoadedTokenizer:
    """Build a byte-level BPE tokenizer from another format's vocabulary and merges.

    `bos_eos_ids` are the BOS and EOS ids that the post-processor adds, or None for each to omit.
    """
    sorted_added = sorted((added or {}).items())
    # An added token keeps its id only if the model's vocabulary has it too.
    vocab = dict(vocab) | {token.content: id_ for id_, token in sorted_added}
    with wrap_as_input_error(f"Can't convert {name}", "Check that its files are complete."):
        tokenizer = Tokenizer(models.BPE(vocab, list(merges), ignore_merges=ignore_merges))
        tokenizer.normalizer = create_normalizer(normalizer)
        tokenizer.pre_tokenizer = pre_tokenizer
        tokenizer.decoder = decoders.ByteLevel()
        tokenizer.add_tokens(
            [AddedToken(**msgspec.structs.asdict(token)) for _, token in sorted_added]
        )
        tokenizer.post_processor = build_post_processor(tokenizer, *bos_eos_ids)
    return LoadedTokenizer(name, tokenizer.to_str())


def build_post_processor(tokenizer: Tokenizer, bos: int | None, eos: int | None) -> Any:
    if bos is None and eos is None:
        return processors.ByteLevel(add_prefix_space=False, trim_offsets=False)
    ids = {key: id_ for key, id_ in (("bos", bos), ("eos", eos)) if id_ is not None}
    tokens = [{"id": k, "ids": [i], "tokens": [tokenizer.id_to_token(i)]} for k, i in ids.items()]
    first_template, second_template = (
        [k for k in ("bos", sequence, "eos") if k in (sequence, *ids)] for sequence in ("$A", "$B")
    )
    return processors.TemplateProcessing(first_template, first_template + second_template, tokens)
