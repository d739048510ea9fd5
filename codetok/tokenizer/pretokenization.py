"""Comparison of pre-tokenizers by behaviour, regardless of their form in tokenizer.json."""

import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

from codetok.automata.automaton import Automaton, load_automaton
from codetok.automata.unicode import Ranges, find_matching_ranges, get_numeric_ranges
from codetok.common.pretokenizers import (
    DEEPSEEK,
    GPT2,
    LETTER_CASE_CLASSES,
    LLAMA3,
    O200K,
    QWEN2,
    STARCODER,
    SUPERBPE,
    Pretokenizer,
    build_case_aware_pattern,
)
from codetok.tokenizer.alphabets import BYTES
from codetok.tokenizer.bytelevel import to_token_bytes
from codetok.tokenizer.loaded import LoadedTokenizer
from codetok.tokenizer.spec import PipelineStep, TokenizerSpec

FAST_PATH_PRETOKENIZERS = (QWEN2, GPT2, STARCODER, LLAMA3)
# If two pre-tokenizers split this text differently, their automata need not be built.
_PROBE_TEXT = "It'S aB.c_d(12345):\n\n    x  1 /\n/ éÉé e\u0301 中文 ${a}\r\n\t"
# llama.cpp knows the case of ASCII letters only, and matches any other letter as both cases.
_ASCII_CASES = r"[^\P{L}a-z]", r"[^\P{L}A-Z]"


def _build_case_pretokenizer(name: str, cases: tuple[str, str]) -> Pretokenizer:
    is_tekken = name == "tekken"
    digits = r"\p{N}" if is_tekken else r"\p{N}{1,3}"
    return Pretokenizer(
        name, build_case_aware_pattern(*cases, digits, with_contractions=not is_tekken), name
    )


_QWEN35_PATTERN = QWEN2.pattern.replace(r"?\p{L}+", r"?[\p{L}\p{M}]+").replace(
    r"[^\s", r"[^\s\p{M}"
)
KNOWN_PRETOKENIZERS: tuple[Pretokenizer, ...] = (
    *(GPT2, STARCODER, QWEN2, LLAMA3, SUPERBPE),
    Pretokenizer("llama-bpe", LLAMA3.pattern, "llama-bpe"),
    Pretokenizer("qwen35", _QWEN35_PATTERN, "qwen35"),
    _build_case_pretokenizer("gpt-4o", _ASCII_CASES),
    _build_case_pretokenizer("tekken", _ASCII_CASES),
)
# llama.cpp has a name for each of these, but its implementation only approximates them.
_APPROXIMATED_PRETOKENIZERS = (
    O200K,
    DEEPSEEK,
    _build_case_pretokenizer("tekken", LETTER_CASE_CLASSES),
)
# These apply several regexes in sequence, so tiktoken cannot represent them.
_MULTI_REGEX_PRETOKENIZERS = (
    # llama.cpp doesn't count ~ as a symbol.
    replace(DEEPSEEK, pattern=DEEPSEEK.pattern.replace(r"\p{S}", r"[\p{S}&&[^~]]")),
    Pretokenizer(
        "deepseek-coder",
        r"\p{N}",
        "deepseek-coder",
        (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"),
    ),
    Pretokenizer("default", "[0-9]{3}", "default", (r"[\p{P}$+<=>^~|]+", GPT2.pattern, r"\p{N}+")),
)
_ALL_PRETOKENIZERS = (
    *KNOWN_PRETOKENIZERS,
    *_MULTI_REGEX_PRETOKENIZERS,
    *_APPROXIMATED_PRETOKENIZERS,
)
_LLAMA_CPP_ALIASES = {
    "gpt-2": "phi-2 mpt olmo jais gigachat roberta-bpe mellum jina-v2-code",
    "smollm": "starcoder refact command-r codeshell exaone minerva-7b",
    "qwen2": "deepseek-r1-qwen stablelm2 megrez hunyuan",
    "dbrx": "smaug-bpe glm4 chatglm-bpe",
    "llama-bpe": "llama3 llama-v3 falcon3 falcon-h1 pixtral lfm2",
    "gpt-4o": "llama4",
}
# Keyed by the value of `tokenizer.ggml.pre`.
PRETOKENIZER_BY_LLAMA_CPP_NAME = {
    name: pretokenizer
    for pretokenizer in (*KNOWN_PRETOKENIZERS, *_MULTI_REGEX_PRETOKENIZERS)
    if (canonical_name := pretokenizer.llama_cpp_name)
    for name in (canonical_name, *_LLAMA_CPP_ALIASES.get(canonical_name, "").split())
}
# For these names, llama.cpp encodes a word that is in the vocabulary as one token, as
# `ignore_merges` does. It also adds BOS, unless the file disables that.
IGNORE_MERGES_PRE_NAMES = ADD_BOS_PRE_NAMES = (
    "llama-bpe",
    *_LLAMA_CPP_ALIASES["llama-bpe"].split(),
    "tekken",
)


@dataclass(frozen=True)
class WordSegmenter:
    """A pre-tokenizer as a function from texts to their words."""

    pre_tokenizer: Any

    def split_text(self, text: str) -> list[str]:
        if self.pre_tokenizer is None:
            return [text]
        return [word for word, _ in self.pre_tokenizer.pre_tokenize_str(text)]

    def __call__(self, texts: Sequence[str]) -> list[list[str]]:
        return [self.split_text(text) for text in texts]


@dataclass(frozen=True)
class InheritedPretokenizer:
    """A base tokenizer's normaliser and pre-tokenizer, used when no built-in one matches."""

    normalizer: Any
    segmenter: WordSegmenter
    identity: str  # as `Pretokenizer.identity`
    # The normaliser's steps, or None if it does more than apply one Unicode normalisation form.
    normalization_forms: tuple[str, ...] | None
    name: str = "inherited"

    @classmethod
    def from_tokenizer(cls, tokenizer: LoadedTokenizer) -> InheritedPretokenizer:
        stages = {key: tokenizer.structure.raw.get(key) for key in ("normalizer", "pre_tokenizer")}
        backend = tokenizer.backend
        spec = tokenizer.structure
        forms = tuple(spec.normalizers) if spec.has_simple_normalizer else None
        identity = json.dumps(stages, sort_keys=True)
        return cls(backend.normalizer, WordSegmenter(backend.pre_tokenizer), identity, forms)

    def to_hf_pretokenizer(self) -> Any:
        return self.segmenter.pre_tokenizer

    def build_split_function(self) -> Callable[[str], list[bytes]]:
        normalize = self.normalizer.normalize_str if self.normalizer else str
        return lambda text: [
            to_token_bytes(word) or b"" for word in self.segmenter.split_text(normalize(text))
        ]


def find_split_counterexample(first: Any, second: Any) -> str | None:
    """Return a shortest text that two pre-tokenizers split differently.

    Return None if they are equivalent, or if either cannot be compiled to an automaton.
    """
    first_automaton, second_automaton = load_automaton(first), load_automaton(second)
    return (
        None
        if isinstance(first_automaton, str) or isinstance(second_automaton, str)
        else first_automaton.find_counterexample(second_automaton)
    )


def is_split_equivalent(
    first: Any, second: Any, *, ignore_ambiguous_characters: bool = False
) -> bool:
    """Return whether two pre-tokenizers provably split every text identically."""
    if WordSegmenter(first).split_text(_PROBE_TEXT) != WordSegmenter(second).split_text(
        _PROBE_TEXT
    ):
        return False
    if _parse_steps(first) == _parse_steps(second):
        return True
    first_automaton, second_automaton = load_automaton(first), load_automaton(second)
    if isinstance(first_automaton, str) or isinstance(second_automaton, str):
        return False
    if first_automaton.digest == second_automaton.digest:
        return True
    return (
        ignore_ambiguous_characters
        and first_automaton.find_counterexample(second_automaton, _compute_ambiguous_ranges())
        is None
    )


def _parse_steps(pre_tokenizer: Any) -> list[PipelineStep]:
    definition = json.loads(pre_tokenizer.__getstate__()) if pre_tokenizer else None
    return TokenizerSpec({"pre_tokenizer": definition}).pre_tokenizers


@cache
def _compute_ambiguous_ranges() -> Ranges:
    """Return the code points on which runtimes disagree regardless of the pattern.

    They are ſ, which may match s case-insensitively, and numerals that only `Digits` matches.
    """
    regex_numerals = {
        code_point for pair in find_matching_ranges(r"\p{N}") for code_point in range(*pair)
    }
    extra_numerals = {
        code_point for pair in get_numeric_ranges() for code_point in range(*pair)
    } - regex_numerals
    return tuple((code_point, code_point + 1) for code_point in (ord("ſ"), *extra_numerals))


def find_equivalent_pretokenizers(
    pre_tokenizer: Any, candidates: Iterable[Pretokenizer] = _ALL_PRETOKENIZERS
) -> list[Pretokenizer]:
    """Return the `candidates` that split text as `pre_tokenizer` does."""
    return [
        candidate
        for candidate in candidates
        if is_split_equivalent(
            pre_tokenizer, candidate.to_hf_pretokenizer(), ignore_ambiguous_characters=True
        )
    ]


class SplitPlan(NamedTuple):
    """The automaton and optional fast path with which the kernels run a pre-tokenizer."""

    automaton: Automaton
    fast_path: str | None  # the name of a pre-tokenizer that has a dedicated kernel


def build_split_plan(pre_tokenizer: Any) -> SplitPlan | str:
    """Return the split plan, or a description of the construct that the kernels cannot run."""
    fast_path = find_fast_path(pre_tokenizer)
    # SuperBPE's pattern has unbounded lookahead. Its kernel needs only the digit class.
    if fast_path == SUPERBPE.name:
        pre_tokenizer = Pretokenizer("", r"\p{N}").to_hf_pretokenizer()
    automaton = load_automaton(pre_tokenizer)
    return automaton if isinstance(automaton, str) else SplitPlan(automaton, fast_path)


def find_fast_path(pre_tokenizer: Any) -> str | None:
    # A fast path handles only ASCII, so it also serves variants that differ on rare characters.
    variants = [(candidate.name, candidate) for candidate in (*FAST_PATH_PRETOKENIZERS, SUPERBPE)]
    variants += [
        (candidate.name, Pretokenizer("", candidate.identity))
        for candidate in (QWEN2, STARCODER, LLAMA3)
    ]
    return next(
        (
            name
            for name, candidate in variants
            if is_split_equivalent(pre_tokenizer, candidate.to_hf_pretokenizer())
        ),
        None,
    )


def find_llama_cpp_name(tokenizer: LoadedTokenizer) -> str | None:
    """Return the `tokenizer.ggml.pre` value that splits text as `tokenizer` does, or None."""
    if tokenizer.alphabet is not BYTES:
        return None
    names = [
        candidate.llama_cpp_name
        for candidate in find_equivalent_pretokenizers(tokenizer.backend.pre_tokenizer)
    ]
    ignores_merges = bool(tokenizer.structure.options.ignore_merges)
    return min(
        names, key=lambda name: (name in IGNORE_MERGES_PRE_NAMES) != ignores_merges, default=None
    )


def find_llama_cpp_approximation(
    tokenizer: LoadedTokenizer, pre: str | None
) -> Pretokenizer | None:
    """Return llama.cpp's pre-tokenizer for `pre` if it only approximates that of `tokenizer`."""
    llama_cpp_pretokenizer = PRETOKENIZER_BY_LLAMA_CPP_NAME.get(pre or "")
    approximated = (
        candidate
        for candidate in _APPROXIMATED_PRETOKENIZERS
        if llama_cpp_pretokenizer
        and candidate.llama_cpp_name == llama_cpp_pretokenizer.llama_cpp_name
    )
    return (
        llama_cpp_pretokenizer
        if find_equivalent_pretokenizers(tokenizer.backend.pre_tokenizer, approximated)
        else None
    )


def find_single_pattern(tokenizer: LoadedTokenizer) -> str | None:
    """Return the pre-tokenizer as the single regex that tiktoken requires, or None."""
    if tokenizer.tiktoken_pattern:
        return tokenizer.tiktoken_pattern
    *steps, last_step = tokenizer.structure.pre_tokenizers
    if last_step.type == "ByteLevel" and not last_step.add_prefix_space:
        if not steps and last_step.use_regex:
            return GPT2.pattern
        if len(steps) == 1 and not last_step.use_regex and "Regex" in (split := steps[0]).pattern:
            keeps_matches = split.behavior == "Removed" and split.invert
            if split.behavior == "Isolated" or keeps_matches:
                return split.pattern["Regex"]
    equivalents = find_equivalent_pretokenizers(tokenizer.backend.pre_tokenizer)
    return next(
        (
            pretokenizer.pattern
            for pretokenizer in equivalents
            if not pretokenizer.preceding_patterns
        ),
        None,
    )
