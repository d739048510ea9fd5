"""Probe texts for comparing runtimes, or two tokenizers."""

from contextlib import suppress

from codetok.chat.diagnostics import render_sample_chats
from codetok.errors import InputError
from codetok.tokenizer.audit import decode_ordinary_tokens, find_unreachable_tokens
from codetok.tokenizer.loaded import LoadedTokenizer
from codetok.tokenizer.probes import (
    RANDOM_GROUP,
    RARE_CHARACTERS_GROUP,
    ProbeGroups,
    build_general_probes,
    sanitize_probe,
)
from codetok.tokenizer.roles import find_promoted_tokens

_MAX_MARKERS = 500  # llama.cpp's run time is quadratic in this count.
_MAX_EDGE_CASE_TOKENS = 1000
_TOKENS_PER_PROBE = 50
_MARKERS_IN_TEXT_GROUP = "special tokens in text"
_VOCABULARY_GROUP = "vocabulary"
_EDGE_CASE_TOKENS_GROUP = "suspect tokens"

# For a tokenizer that codetok didn't train, only ordinary text must match. Each tolerance is the
# fraction of a group's texts that may mismatch. Unlisted groups have a tolerance of 0.
_RARE_TEXT_TOLERANCES = dict.fromkeys(
    (RARE_CHARACTERS_GROUP, RANDOM_GROUP, _MARKERS_IN_TEXT_GROUP, _EDGE_CASE_TOKENS_GROUP), 1.0
)
ID_MISMATCH_TOLERANCES = _RARE_TEXT_TOLERANCES | {_VOCABULARY_GROUP: 0.5}
ROUND_TRIP_TOLERANCES = _RARE_TEXT_TOLERANCES | {
    _VOCABULARY_GROUP: 1.0,
    "scripts": 0.25,
    "emoji": 0.25,
}

# These expose known differences between runtimes, so a mismatch never fails a check.
KNOWN_LIMITATION_PROBES: ProbeGroups = {
    "characters newer than Unicode 14": [
        f"a{character}b 1{character}23 {character}'s .{character}\n"
        for character in "\u1c89\U00010d40\U00011f04\U00011f50\U0001e4d0\U00031350\U0001fae8"
    ],
    "'ſ, which (?i:) reads as 's": ["it'ſa", "'ſt 'ſelf x'ſ"],
}
NON_NFC_PROBES: ProbeGroups = {"text that isn't in NFC": ["cafe\u0301 \u212b \u1112\u1161\u11ab"]}
LONG_RUNS = {
    "100,000 letters": "q" * 100_000,
    "a million spaces": " " * 1_000_000,
    "2,000 digits": "1234567890" * 200,
}


def build_parity_probes(tokenizer: LoadedTokenizer) -> ProbeGroups:
    markers = list(dict.fromkeys([*tokenizer.added_tokens, *tokenizer.named_tokens.values()]))
    markers[_MAX_MARKERS // 2 : -_MAX_MARKERS // 2] = []
    marker_texts = [f's = "{token}" {token}{token} a\n{token[:-1]}' for token in markers]
    chat_texts = [token for token in markers if token in tokenizer.control_tokens]
    with suppress(InputError):  # A broken template has its own diagnostic.
        chat_texts += filter(None, render_sample_chats(tokenizer))
    tokenizer_probes = {
        "chat and its tokens": chat_texts,
        _MARKERS_IN_TEXT_GROUP: marker_texts,
    } | _build_vocabulary_probes(tokenizer)
    return {
        name: texts for name, texts in (build_general_probes() | tokenizer_probes).items() if texts
    }


def _build_vocabulary_probes(tokenizer: LoadedTokenizer) -> ProbeGroups:
    """Build probes that cover every token's text. Each edge-case token gets its own probe."""
    text_by_id = decode_ordinary_tokens(tokenizer)
    promoted = find_promoted_tokens(tokenizer)
    unreachable_ids = find_unreachable_tokens(tokenizer)[:_MAX_EDGE_CASE_TOKENS]
    edge_cases = [text_by_id.pop(id_) for id_ in unreachable_ids if id_ in text_by_id]
    edge_cases += [f"a{token}{token} {token}\n" for token in promoted]
    edge_cases += [
        text_by_id.pop(id_) for id_, t in list(text_by_id.items()) if any(p in t for p in promoted)
    ]
    texts = list(text_by_id.values())
    starts = range(0, len(texts), _TOKENS_PER_PROBE)
    joined = ["\n".join(texts[start : start + _TOKENS_PER_PROBE]) for start in starts]
    return {
        _VOCABULARY_GROUP: list(map(sanitize_probe, joined)),
        _EDGE_CASE_TOKENS_GROUP: list(map(sanitize_probe, edge_cases)),
    }
