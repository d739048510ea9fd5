"""Build the pipeline specification that the page's encoder (assets/encoder.js) executes."""

from functools import cache
from typing import Any

from tokenizers import normalizers

from codetok.automata.unicode import get_all_characters, get_numeric_ranges
from codetok.common.pretokenizers import GPT2
from codetok.tokenizer.audit import find_plain_bpe_violation
from codetok.tokenizer.loaded import LoadedTokenizer
from codetok.tokenizer.spec import UNICODE_FORMS, PipelineStep
from codetok.viz.page.browser_regex import (
    NotReproducibleError,
    build_character_class,
    build_class_from_ranges,
    escape_literal,
    to_javascript,
)

PageStep = dict[str, Any]

_NORMALISED_END = 0x30000
_LAST_SORTED_MARK = "\u0345"  # Canonical ordering puts every other combining mark before it.


def build_encoder_spec(tokenizer: LoadedTokenizer) -> dict[str, Any]:
    """Return the encoder spec, or raise `NotReproducibleError` for an unsupported feature."""
    spec = tokenizer.structure
    violation = find_plain_bpe_violation(tokenizer)
    if violation:
        raise NotReproducibleError(f"an unsupported model ({violation})")
    for option in sorted(spec.options.get_enabled_options().keys() & {"byte_fallback", "fuse_unk"}):
        raise NotReproducibleError(f"the BPE option {option}")
    for name in sorted(set(spec.normalizers) - set(UNICODE_FORMS)):
        raise NotReproducibleError(f"the normaliser {name}")
    *split_steps, byte_level = spec.pre_tokenizers
    return {
        "rawTokens": _list_added_tokens(tokenizer, normalized=False),
        "forms": spec.normalizers,
        "normalisable": _build_normalisable_class() if spec.normalizers else "[]",
        "normalisedTokens": _list_added_tokens(tokenizer, normalized=True),
        "steps": [*map(_convert_split_step, split_steps), *_convert_byte_level_step(byte_level)],
        "ignoreMerges": bool(spec.options.ignore_merges),
        "unknownId": tokenizer.vocab.get(spec.options.unk_token or ""),
    }


def _list_added_tokens(tokenizer: LoadedTokenizer, *, normalized: bool) -> list[tuple[str, int]]:
    """List (string, id) pairs, longest first: the longest match at an offset takes priority."""
    normalizer = tokenizer.backend.normalizer if normalized else None
    entries = []
    for id_, token in tokenizer.backend.get_added_tokens_decoder().items():
        if token.lstrip or token.rstrip or token.single_word:
            raise NotReproducibleError(f"lstrip, rstrip or single_word on {token.content}")
        if token.normalized == normalized:
            token_string = normalizer.normalize_str(token.content) if normalizer else token.content
            entries.append((token_string, id_))
    return sorted(entries, key=lambda entry: (-len(entry[0]), entry[1]))


def _convert_split_step(step: PipelineStep) -> PageStep:
    if step.type == "Digits":
        return _build_split_step(
            build_class_from_ranges(get_numeric_ranges()) + ("" if step.individual_digits else "+")
        )
    if step.type != "Split":
        raise NotReproducibleError(f"the pre-tokenizer {step.type}")
    ((kind, source),) = step.pattern.items()
    pattern = to_javascript(source) if kind == "Regex" else escape_literal(source)
    if step.behavior == "Isolated":
        return _build_split_step(pattern)
    if step.behavior == "Removed":
        return _build_split_step(pattern, keep_matches=step.invert, keep_gaps=not step.invert)
    raise NotReproducibleError(f"the split behaviour {step.behavior}")


def _convert_byte_level_step(step: PipelineStep) -> list[PageStep]:
    steps: list[PageStep] = [{"prefix": " "}] if step.add_prefix_space else []
    return [*steps, _build_split_step(to_javascript(GPT2.pattern))] if step.use_regex else steps


def _build_split_step(
    pattern: str, *, keep_matches: bool = True, keep_gaps: bool = True
) -> PageStep:
    return {"pattern": pattern, "keepMatches": keep_matches, "keepGaps": keep_gaps}


@cache
def _build_normalisable_class() -> str:
    """Return a class of the characters that take part in `tokenizers`' normalisation.

    Its Unicode tables are older than a browser's. The browser gives the same result on these
    characters, and must leave newer ones unchanged.
    """
    probes = [_LAST_SORTED_MARK + c for c in get_all_characters()[0x80:_NORMALISED_END]]
    results = normalizers.NFKD().normalize_str("\n".join(probes)).split("\n")
    changed = (old + new for old, new in zip(probes, results, strict=True) if old != new)
    return build_character_class(set("".join(changed)))
