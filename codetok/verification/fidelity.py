"""Find tokenizer features that tiktoken or llama.cpp can't reproduce exactly."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

lazy import tiktoken

from codetok.common.text import format_count
from codetok.errors import CodetokError
from codetok.tokenizer.alphabets import BYTES
from codetok.tokenizer.audit import (
    find_missing_bytes,
    find_plain_bpe_violation,
    find_unreachable_tokens,
)
from codetok.tokenizer.bytelevel import to_token_bytes
from codetok.tokenizer.files.gguf import get_gguf_role_ids
from codetok.tokenizer.files.ranks import TiktokenEncoding, derive_merges
from codetok.tokenizer.formatting import format_quoted_list, format_quoted_tokens
from codetok.tokenizer.loaded import LoadedTokenizer
from codetok.tokenizer.pretokenization import (
    IGNORE_MERGES_PRE_NAMES,
    KNOWN_PRETOKENIZERS,
    WordSegmenter,
    find_llama_cpp_name,
    find_single_pattern,
)
from codetok.tokenizer.probes import build_general_probes, flatten_probes
from codetok.tokenizer.roles import find_promoted_tokens
from codetok.verification.shrink import find_and_shrink, make_mismatch_predicate

NO_LLAMA_CPP_NAME_MESSAGE = (
    "none of the llama.cpp pre-tokenizers that codetok knows splits text as this one does "
    f"({', '.join(str(pretokenizer.llama_cpp_name) for pretokenizer in KNOWN_PRETOKENIZERS)}, …), "
    "and a GGUF file can't store a regex"
)


class UnsupportedError(CodetokError):
    """A runtime's file format can't represent this tokenizer."""


def uses_nfc(tokenizer: LoadedTokenizer) -> bool:
    return tokenizer.structure.normalizers == ["NFC"]


def _require_plain_bpe(tokenizer: LoadedTokenizer) -> None:
    violation = find_plain_bpe_violation(tokenizer)
    if violation:
        raise UnsupportedError(violation)
    if tokenizer.alphabet is not BYTES:
        raise UnsupportedError("it isn't byte-level BPE, but BPE over characters")
    normalizers = tokenizer.structure.normalizers
    if normalizers and not uses_nfc(tokenizer):
        raise UnsupportedError(
            f"it has a normaliser ({', '.join(normalizers)}), which would be lost"
        )
    flagged = [t.content for t in tokenizer.structure.added_tokens if t.is_context_dependent]
    if flagged:
        raise UnsupportedError(
            "the format can't record lstrip, rstrip or single_word, set on "
            f"{format_quoted_list(flagged)}"
        )


def build_tiktoken_ranks(tokenizer: LoadedTokenizer) -> TiktokenEncoding:
    _require_plain_bpe(tokenizer)
    missing = find_missing_bytes(tokenizer)
    if missing:
        raise UnsupportedError(
            f"it lacks {format_count(len(missing), 'byte')}, and tiktoken requires all 256"
        )
    pattern = find_single_pattern(tokenizer)
    if pattern is None:
        raise UnsupportedError("its pre-tokenizer isn't a single regex, which tiktoken requires")
    merged_ids = (tokenizer.vocab[left + right] for left, right in tokenizer.merges)
    if any(earlier > later for earlier, later in pairwise(merged_ids)):
        raise UnsupportedError("its ids don't increase in merge order, and tiktoken merges by id")
    for shorter, longer in pairwise(sorted(tokenizer.added_tokens)):
        if longer.startswith(shorter):
            raise UnsupportedError(
                f"the added token {longer!r} starts with {shorter!r}, and tiktoken may match either"
            )
    return TiktokenEncoding(
        {tokenizer.token_bytes[id_]: id_ for id_ in tokenizer.ordinary_tokens.values()},
        pattern,
        tokenizer.added_tokens,
        tokenizer.named_tokens,
        [token for token in tokenizer.added_tokens if token not in tokenizer.special_tokens],
        tokenizer.chat_template,
        tokenizer.named_templates,
        "nfc" if uses_nfc(tokenizer) else None,
        next(iter(tokenizer.bos_eos_ids[0]), None),
    )


def find_tiktoken_incompatibility(
    tokenizer: LoadedTokenizer, ranks: TiktokenEncoding
) -> str | None:
    """Return why tiktoken would load `ranks` but encode some text differently, or None."""
    unreachable = find_unreachable_tokens(tokenizer)
    if unreachable:
        return (
            f"the merges never produce {format_quoted_tokens(unreachable, tokenizer)}, and "
            "tiktoken would; "
            "every token must encode to itself"
        )
    # With `ignore_merges`, every token encodes to itself, so the check above can't detect missing
    # merges.
    if tokenizer.structure.options.ignore_merges:
        bytes_by_token = {
            token: tokenizer.token_bytes[id_] for token, id_ in tokenizer.vocab.items()
        }
        merges = {(bytes_by_token[left], bytes_by_token[right]) for left, right in tokenizer.merges}
        extra_tokens = [a + b for a, b in derive_merges(ranks.ranks) if (a, b) not in merges]
        if extra_tokens:
            ids = [ranks.ranks[token] for token in extra_tokens]
            return f"only tiktoken would reach {format_quoted_tokens(ids, tokenizer)} by merging"
    return find_tiktoken_pattern_incompatibility(ranks.pattern, tokenizer.backend.pre_tokenizer)


def require_gguf_pre(tokenizer: LoadedTokenizer) -> str:
    _require_plain_bpe(tokenizer)
    if not tokenizer.merges:
        raise UnsupportedError("it has no merges, which llama.cpp requires")
    name = find_llama_cpp_name(tokenizer)
    if name is None:
        raise UnsupportedError(NO_LLAMA_CPP_NAME_MESSAGE)
    return name


def find_llama_cpp_edge_case(tokenizer: LoadedTokenizer, pre_name: str) -> str | None:
    """Return why llama.cpp would encode the text of a few tokens differently, or None.

    The cause applies to any GGUF file with this vocabulary.
    """
    promoted = find_promoted_tokens(tokenizer)
    if promoted:
        return f"llama.cpp treats {format_quoted_list(promoted)} as special, by token string"
    if bool(tokenizer.structure.options.ignore_merges) != (pre_name in IGNORE_MERGES_PRE_NAMES):
        model = tokenizer.create_backend().model
        model.ignore_merges = False
        ordinary = tokenizer.ordinary_tokens.items()
        affected_ids = [id_ for token, id_ in ordinary if len(model.tokenize(token)) > 1]
        if affected_ids:
            return (
                f"`ignore_merges` differs from that of llama.cpp's {pre_name}, "
                f"which matters for {format_quoted_tokens(affected_ids, tokenizer)}"
            )
    return None


def find_gguf_role_incompatibility(tokenizer: LoadedTokenizer) -> str | None:
    roles = get_gguf_role_ids(tokenizer)
    if "eos" not in roles:
        return (
            "it has no EOS token, so llama.cpp would stop generating at id 11; "
            "set eos_token in tokenizer_config.json"
        )
    prefix_ids, suffix_ids = tokenizer.bos_eos_ids
    if len(prefix_ids) > 1 or suffix_ids not in ([], [roles["eos"]]):
        return "its post-processor adds more than one BOS and one EOS, which GGUF can't record"
    return None


def find_tiktoken_pattern_incompatibility(pattern: str, pre_tokenizer: Any) -> str | None:
    """Return why tiktoken with `pattern` splits text differently from `pre_tokenizer`, or None."""

    def split_words(texts: Sequence[str]) -> list[list[bytes]]:
        return [
            [to_token_bytes(word) or b"" for word in words]
            for words in WordSegmenter(pre_tokenizer)(texts)
        ]

    def split_words_in_tiktoken(texts: Sequence[str]) -> list[list[bytes]]:
        # Make each word and each adjacent pair a token, so that a wrong boundary changes the output
        # tokens.
        word_lists = split_words(texts)
        tokens = [bytes([byte]) for byte in range(256)] + [
            word for words in word_lists for word in words
        ]
        tokens += [left + right for words in word_lists for left, right in pairwise(words)]
        ranks = {token: rank for rank, token in enumerate(dict.fromkeys(tokens))}
        encoding = tiktoken.Encoding("", pat_str=pattern, mergeable_ranks=ranks, special_tokens={})
        return [encoding.decode_tokens_bytes(encoding.encode(text)) for text in texts]

    try:
        text = find_and_shrink(
            flatten_probes(build_general_probes()),
            make_mismatch_predicate(split_words, split_words_in_tiktoken),
        )
    except BaseException as error:
        if not is_tiktoken_failure(error):
            raise
        return f"tiktoken can't use the pattern {pattern} ({error})"
    if text is None:
        return None
    if len(b"".join(split_words_in_tiktoken([text])[0])) < len(text.encode()):
        return f"the pattern doesn't match all of {text!r}, and tiktoken drops unmatched text"
    return (
        f"tiktoken's regex dialect splits {text!r} differently "
        "(the usual causes are {m,n}+, ^ and $)"
    )


def is_tiktoken_failure(error: BaseException) -> bool:
    """A Rust panic arrives as a BaseException whose class can't be imported."""
    return isinstance(error, ValueError) or type(error).__name__ == "PanicException"
