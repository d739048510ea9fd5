"""Detecting secrets in a vocabulary. A token has no context, and may be only part of a secret."""

import re

from codetok.filters.secrets.detection import TOKEN_PATTERN
from codetok.filters.secrets.randomness import is_likely_random

_KNOWN_PREFIXES = re.compile(
    rb"[\w.+-]{2,64}@[A-Za-z][\w-]{1,63}\.[A-Za-z]{2}"  # an e-mail address
    rb"|\b(?:AKIA|ASIA)[0-9A-Z]{8}|\bAIza[\w-]{8}|\beyJ[\w-]{10}"
    rb"|\b(?:gh[pousr]_|sk_live_|xox[abps]-|(?:hf_|sk-)(?=[a-z]{0,20}[A-Z0-9]))[A-Za-z0-9-]{12}"
)
_BASE64_RUN = re.compile(rb"[A-Za-z0-9+/]{12,}")
_MIN_KEY_LENGTH = 20
_VISIBLE_PREFIX_LENGTH = 4


def is_secret_like(token: bytes) -> bool:
    """Return whether `token` looks like part of a key, a hash or an e-mail address."""
    if len(token) < 8:
        return False
    return bool(_KNOWN_PREFIXES.search(token)) or any(
        map(is_likely_random, _BASE64_RUN.findall(token))
    )


def is_high_confidence_key(token: bytes) -> bool:
    if len(token) < _MIN_KEY_LENGTH:
        return False
    long_runs = (run for run in _BASE64_RUN.findall(token) if len(run) >= _MIN_KEY_LENGTH)
    return bool(TOKEN_PATTERN.search(token)) or any(map(is_likely_random, long_runs))


def format_masked_token(token: bytes, id_: int) -> str:
    """Return a token's text for display. A high-confidence key is reduced to a prefix and `id_`."""
    text = token.decode(errors="backslashreplace")
    return f"{text[:_VISIBLE_PREFIX_LENGTH]}… (id {id_})" if is_high_confidence_key(token) else text
