"""Vocabulary checks that do not depend on any input text."""

from dataclasses import dataclass

from codetok.tokenizer.alphabets import BYTES
from codetok.tokenizer.loaded import LoadedTokenizer

# UTF-8 never uses 0xC0, 0xC1 or anything above 0xF4.
_VALID_UTF8_BYTES = [byte for byte in range(0xF5) if byte not in (0xC0, 0xC1)]
# A vocabulary edited after training can contain a few tokens that its pre-tokenizer splits.
_MAX_SPLIT_TOKEN_FRACTION = 0.02
_MIN_MERGE_COUNT = 300


@dataclass(frozen=True)
class TokenAudit:
    """Audit results, in ascending order. `unreachable` and `missing_bytes` need an alphabet."""

    unreachable: list[int]  # ids whose own bytes merge into different tokens
    partial_utf8: list[int]  # ids that are not valid UTF-8 on their own, which is normal
    missing_bytes: list[int]  # byte values that can occur in UTF-8 and have no token


def audit_tokens(tokenizer: LoadedTokenizer, unreachable: list[int] | None = None) -> TokenAudit:
    """Audit the vocabulary. Pass a precomputed `unreachable` to skip the slowest step."""
    unreachable = find_unreachable_tokens(tokenizer) if unreachable is None else unreachable
    partial = [
        id_ for id_, token in enumerate(tokenizer.token_bytes) if try_decode_utf8(token) is None
    ]
    return TokenAudit(unreachable, partial, find_missing_bytes(tokenizer))


def find_plain_bpe_violation(tokenizer: LoadedTokenizer) -> str | None:
    """Return the reason that `tokenizer` is not plain BPE, or None if it is.

    Plain BPE has an alphabet, no subword prefix or suffix, and a unique id for each token.
    """
    options = tokenizer.structure.options
    model_type = tokenizer.summary.model
    if not tokenizer.alphabet:
        return (
            "it is BPE without byte fallback"
            if model_type == "BPE"
            else f"it is {model_type}, not BPE"
        )
    if options.continuing_subword_prefix or options.end_of_word_suffix:
        return "its tokens carry a word prefix or suffix"
    if len(set(tokenizer.vocab.values())) < len(tokenizer.vocab):
        return "two of its tokens share an id"
    return None


def get_mergeable_tokens(tokenizer: LoadedTokenizer) -> dict[str, int]:
    """Return the tokens whose own text should encode to them, with their ids."""
    alphabet = tokenizer.alphabet
    if not alphabet:
        return {}
    return {t: id_ for t, id_ in tokenizer.ordinary_tokens.items() if not alphabet.is_fallback(t)}


def find_unreachable_tokens(tokenizer: LoadedTokenizer) -> list[int]:
    def compute_unreachable_ids() -> list[int]:
        tokenize = tokenizer.backend.model.tokenize
        return [
            id_
            for token_string, id_ in get_mergeable_tokens(tokenizer).items()
            if [token.id for token in tokenize(token_string)] != [id_]
        ]

    return tokenizer.load_or_compute("unreachable", list[int], compute_unreachable_ids)


def find_missing_bytes(tokenizer: LoadedTokenizer) -> list[int]:
    alphabet = tokenizer.alphabet
    if not alphabet:
        return []
    vocab = tokenizer.vocab
    return [byte for byte in _VALID_UTF8_BYTES if alphabet.get_byte_token(byte, vocab) not in vocab]


def decode_ordinary_tokens(tokenizer: LoadedTokenizer) -> dict[int, str]:
    """Return the text of each ordinary token that is valid UTF-8, by id."""
    texts = {
        id_: try_decode_utf8(tokenizer.token_bytes[id_])
        for id_ in tokenizer.ordinary_tokens.values()
    }
    return {id_: text for id_, text in texts.items() if text}


def try_decode_utf8(token: bytes) -> str | None:
    try:
        return token.decode()
    except UnicodeDecodeError:
        return None


def find_split_tokens(tokenizer: LoadedTokenizer) -> list[int]:
    if tokenizer.alphabet is not BYTES:
        return []
    split = tokenizer.backend.pre_tokenizer.pre_tokenize_str
    # Whitespace is split according to what follows it, so such a token may still be reachable.
    texts = decode_ordinary_tokens(tokenizer).items()
    candidates = ((id_, text) for id_, text in texts if not text.isspace() and len(split(text)) > 1)
    # If words keep their contractions, " we'" is an intermediate merge of " we'll".
    return [
        id_ for id_, text in candidates if all(len(split(text + suffix)) > 1 for suffix in "sel")
    ]


def has_pretokenizer_mismatch(
    tokenizer: LoadedTokenizer, split_ids: list[int] | None = None
) -> bool:
    """Return whether the pre-tokenizer splits too many tokens to have been used in training."""
    split_ids = find_split_tokens(tokenizer) if split_ids is None else split_ids
    merge_count = max(len(tokenizer.merges), _MIN_MERGE_COUNT)
    return len(split_ids) > _MAX_SPLIT_TOKEN_FRACTION * merge_count
