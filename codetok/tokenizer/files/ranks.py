"""tiktoken encodings (ranks, a pattern, special tokens) and their conversion to tokenizer.json."""

import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, Literal

import msgspec
from tokenizers import Regex, pre_tokenizers

from codetok.common.cache import DiskCache
from codetok.errors import InputError, wrap_as_input_error
from codetok.tokenizer.build import build_converted_tokenizer
from codetok.tokenizer.bytelevel import to_token_string
from codetok.tokenizer.directory import set_templates
from codetok.tokenizer.loaded import LoadedTokenizer
from codetok.tokenizer.spec import AddedToken

logger = logging.getLogger(__name__)

_NO_RANK = 2**63
_MIN_CACHED_RANK_COUNT = 20_000
# An escape, a character class (with up to one nested level), a possessive quantifier, inline flags,
# or a single character.
_REGEX_PART = re.compile(
    r"\\[pPx]\{[^}]*\}|\\.|\[\^?\]?(?:\\.|\[[^\]]*\]|[^\]\\])*+\]|\{\d*,?\d*\}\+"
    r"|\(\?[imsx]+[:)]|.",
    re.DOTALL,
)


@dataclass(frozen=True)
class TiktokenEncoding:
    ranks: dict[bytes, int]
    pattern: str  # in tiktoken's regex dialect
    special_tokens: dict[str, int]
    # tiktoken doesn't use the fields below. They are kept so that converting back loses nothing.
    named_tokens: dict[str, str] = field(default_factory=dict)
    not_special: list[str] = field(default_factory=list)  # added tokens that decoding never skips
    chat_template: str | None = None
    named_templates: dict[str, str] = field(default_factory=dict)
    normalizer: Literal["nfc"] | None = None
    bos_id: int | None = None  # set if encoding prepends it to each text


def convert_tiktoken_encoding(name: str, source: TiktokenEncoding) -> LoadedTokenizer:
    merges = derive_merges(source.ranks)
    vocab = {to_token_string(token): rank for token, rank in source.ranks.items()}
    with wrap_as_input_error(f"Can't convert {name}", "Check its pattern."):
        # Like tiktoken, this keeps only the text that the pattern matches.
        split = pre_tokenizers.Split(Regex(to_oniguruma(source.pattern)), "removed", invert=True)
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    loaded = build_converted_tokenizer(
        name,
        vocab,
        [(to_token_string(left), to_token_string(right)) for left, right in merges],
        pre_tokenizers.Sequence([split, byte_level]),
        added=_build_added_tokens(name, source, vocab),
        # tiktoken encodes a word that has a rank as one token, even if no merge produces it.
        ignore_merges=len(merges) < sum(len(token) > 1 for token in source.ranks),
        normalizer=source.normalizer,
        bos_eos_ids=(source.bos_id, None),
    )
    loaded.settings = dict(source.named_tokens)
    loaded.tiktoken_pattern = source.pattern
    set_templates(loaded, source.named_templates | {"default": source.chat_template})
    return loaded


def _build_added_tokens(
    name: str, source: TiktokenEncoding, vocab: Mapping[str, int]
) -> dict[int, AddedToken]:
    ranks = set(vocab.values())
    by_id: dict[int, str] = {}
    for token, id_ in source.special_tokens.items():
        if id_ in ranks or token in vocab:
            raise InputError(
                f"{name}: the special token {token} (id {id_}) is also among the ranks. Give it a "
                "unique id and literal."
            )
        if by_id.setdefault(id_, token) != token:
            logger.warning(
                "%s: %s is skipped, because %s has the same id.", name, token, by_id[id_]
            )
    return {id_: AddedToken(t, special=t not in source.not_special) for id_, t in by_id.items()}


def derive_merges[Token: (bytes, str)](
    ranks: Mapping[Token, int],
) -> list[tuple[Token, Token]]:
    """Return merges that reproduce tiktoken's ids, or SentencePiece's for `str` tokens.

    Wherever a token forms, no merge has crossed its boundaries, so it forms from the same two parts
    as it does in isolation. One merge per token is therefore enough.
    """

    def compute_merges() -> list[tuple[Token, Token]]:
        parts = (
            _find_final_merge_parts(token, ranks) for token in sorted(ranks, key=ranks.__getitem__)
        )
        pairs = (pair for pair in parts if len(pair) == 2)
        return [(left, right) for left, right in pairs if left in ranks and right in ranks]

    if len(ranks) < _MIN_CACHED_RANK_COUNT:
        return compute_merges()
    cache = DiskCache("tokenizers", sources="tokenizer")
    return cache.load_or_compute(
        msgspec.msgpack.encode(ranks), list[tuple[Any, Any]], compute_merges
    )


def _find_final_merge_parts[Token: (bytes, str)](
    token: Token, ranks: Mapping[Token, int]
) -> list[Token]:
    parts = [token[index : index + 1] for index in range(len(token))]
    pair_ranks = [ranks.get(left + right, _NO_RANK) for left, right in pairwise(parts)]
    while len(parts) > 2 and (min_rank := min(pair_ranks)) != _NO_RANK:
        merge_index = pair_ranks.index(min_rank)
        parts[merge_index] += parts.pop(merge_index + 1)
        del pair_ranks[merge_index]
        if merge_index > 0:
            pair_ranks[merge_index - 1] = ranks.get(
                parts[merge_index - 1] + parts[merge_index], _NO_RANK
            )
        if merge_index < len(pair_ranks):
            pair_ranks[merge_index] = ranks.get(
                parts[merge_index] + parts[merge_index + 1], _NO_RANK
            )
    return parts


def to_oniguruma(pattern: str) -> str:
    """Rewrite the syntax that `tokenizers` reads differently: `^`, `$`, `{m,n}+` and two flags."""
    anchors = {"^": r"\A", "$": r"\z"}
    parts: list[str] = []
    open_groups: list[int] = []
    for part in _REGEX_PART.findall(pattern):
        if part.startswith("(?"):
            # Oniguruma's ^ and $ are always multiline, and its flag m is other dialects' flag s.
            anchors = {} if "m" in part else anchors
            part = part.replace("m", "").replace("s", "m").replace("(?)", "")
        if part.startswith("(") and not part.endswith(")"):
            open_groups.append(len(parts))
        elif part == ")" and open_groups:
            start = open_groups.pop()
            part = "".join(parts[start:]) + part
            parts[start:] = []
        elif parts and part.startswith("{") and part.endswith("}+"):
            part = f"(?>{parts.pop()}{part[:-1]})"
        parts.append(anchors.get(part, part))
    return "".join(parts)
