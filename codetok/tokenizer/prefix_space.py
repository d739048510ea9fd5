"""Space handling in SentencePiece-style tokenizers: the ▁ marker and the prefix space."""

import re
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

from codetok.tokenizer.alphabets import METASPACE
from codetok.tokenizer.spec import TokenizerSpec

Json = dict[str, Any]
# "normalised": a normaliser prefixes every segment between special tokens. "unless-added": the
# same, except for a segment that is exactly one added token. "start" and "always": Metaspace
# prefixes the first segment, or every segment, unless it already starts with a space.
PrefixSpaceMode = Literal["never", "normalised", "unless-added", "start", "always"]

PREPEND: Json = {"type": "Prepend", "prepend": METASPACE}
REPLACE_SPACES: Json = {"type": "Replace", "pattern": {"String": " "}, "content": METASPACE}
STRIP_PREFIX: Json = {"type": "Strip", "content": " ", "start": 1, "stop": 0}
_MODE_BY_PREPEND_SCHEME: dict[str, PrefixSpaceMode] = {
    "never": "never",
    "first": "start",
    "always": "always",
}


class SpaceHandling(NamedTuple):
    prefix: PrefixSpaceMode
    splits_at_spaces: bool = False


def build_prefix_exemption(tokens: Iterable[str]) -> Json:
    """Return a normaliser step that removes the prefix space from `tokens`.

    `tokenizers` also normalises the literal of an added token. With the prefix, the token would
    match only after a space, whereas SentencePiece matches it anywhere.
    """
    token_strings = sorted(token.replace(" ", METASPACE) for token in tokens)
    escaped = [re.sub(r"[!-/:-@\[-^`{-~]", r"\\\g<0>", token) for token in token_strings]
    pattern = rf"\A{METASPACE}(?=(?:{'|'.join(escaped)})\z)"
    return {"type": "Replace", "pattern": {"Regex": pattern}, "content": ""}


def update_prefix_exemption(steps: list[Json], added: list[Json]) -> list[Json]:
    """Return the normaliser `steps`, with a prefix exemption if any token in `added` needs it."""
    steps = [step for step in steps if not is_prefix_exemption(step)]
    tokens = [token["content"] for token in added if token["normalized"]]
    return [*steps, build_prefix_exemption(tokens)] if tokens and PREPEND in steps else steps


def is_prefix_exemption(step: Json) -> bool:
    return str(step.get("pattern", {}).get("Regex", "")).startswith(rf"\A{METASPACE}(?=")


def detect_space_handling(spec: TokenizerSpec) -> SpaceHandling | str:
    """Return the space handling of `spec`, or a description of the unsupported step."""
    normalizers = spec.get_raw_steps("normalizer")
    steps = spec.get_raw_steps("pre_tokenizer")
    if REPLACE_SPACES in normalizers:  # No spaces remain for a Split step to match.
        steps = [step for step in steps if not _is_space_split(step)]
    if not steps:
        exemption = build_prefix_exemption(
            token.content for token in spec.added_tokens if token.normalized
        )
        known_normalizers: list[tuple[list[Json], PrefixSpaceMode]] = [
            ([REPLACE_SPACES], "never"),
            ([PREPEND, REPLACE_SPACES], "normalised"),
            ([PREPEND, REPLACE_SPACES, exemption], "unless-added"),
        ]
        matches = (
            SpaceHandling(prefix)
            for known_steps, prefix in known_normalizers
            if known_steps == normalizers
        )
        return next(matches, "a normaliser that does more than mark spaces")
    if normalizers not in ([], [REPLACE_SPACES]):
        return "both a normaliser and a pre-tokenizer"
    if len(steps) > 1 or steps[0].get("replacement") != METASPACE:
        return "a pre-tokenizer other than Metaspace"
    scheme = steps[0].get("prepend_scheme", "always")
    is_disabled = steps[0].get("add_prefix_space") is False  # the legacy option
    return SpaceHandling(
        "never" if is_disabled else _MODE_BY_PREPEND_SCHEME[scheme], steps[0].get("split", True)
    )


def _is_space_split(step: Json) -> bool:
    return step["type"] == "Split" and step["pattern"] == {"String": " "} and not step["invert"]
