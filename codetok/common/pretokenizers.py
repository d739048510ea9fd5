"""Pre-tokenizers: the regexes that split text into words before BPE merging."""

from collections.abc import Callable
from dataclasses import dataclass

from tokenizers import Regex, pre_tokenizers

from codetok.errors import wrap_as_input_error

_CONTRACTION = r"'s|'t|'re|'ve|'m|'ll|'d"
# Besides the ASCII letters, this matches 'ſ. llama.cpp doesn't, which `verify` reports as a limit.
_CONTRACTION_ANY_CASE = f"(?i:{_CONTRACTION})"
# Format version 1 of the saved counts stores that group in this form.
_CONTRACTION_IN_SAVED_COUNTS = r"(?:'[sS]|'[tT]|'[rR][eE]|'[vV][eE]|'[mM]|'[lL][lL]|'[dD])"


def _build_gpt4_pattern(digits: str) -> str:
    return (
        rf"{_CONTRACTION_ANY_CASE}|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|{digits}"
        r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )


@dataclass(frozen=True)
class Pretokenizer:
    """A pre-tokenizer regex. Each match is a word, as is each span between matches."""

    name: str
    pattern: str
    llama_cpp_name: str | None = None
    # Applied in order before `pattern`, each within the words of the previous one.
    preceding_patterns: tuple[str, ...] = ()

    @property
    def identity(self) -> str:
        """Return the pattern that saved counts store, to detect a pre-tokenizer mismatch."""
        is_built_in = PRETOKENIZERS.get(self.name) == self
        stored = self.pattern.replace(_CONTRACTION_ANY_CASE, _CONTRACTION_IN_SAVED_COUNTS)
        return stored if is_built_in else self.pattern

    def build_split_function(self) -> Callable[[str], list[bytes]]:
        """Return a function that splits a text into words with the `tokenizers` regex engine."""
        split = pre_tokenizers.Sequence(self._build_split_steps()).pre_tokenize_str
        return lambda text: [word.encode() for word, _ in split(text)]

    def to_hf_pretokenizer(self) -> pre_tokenizers.PreTokenizer:
        """Build the pre-tokenizer in its upstream form, which fast runtimes match literally."""
        byte_level_with_regex = pre_tokenizers.ByteLevel(add_prefix_space=False)
        if self == GPT2:
            return byte_level_with_regex
        if self == STARCODER:
            return pre_tokenizers.Sequence([pre_tokenizers.Digits(True), byte_level_with_regex])
        byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        return pre_tokenizers.Sequence([*self._build_split_steps(), byte_level])

    def _build_split_steps(self) -> list[pre_tokenizers.PreTokenizer]:
        patterns = (*self.preceding_patterns, self.pattern)
        return [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]


def build_case_aware_pattern(
    upper: str, lower: str, digits: str, *, with_contractions: bool
) -> str:
    """Build a GPT-4o-style pattern, which also splits at a lower-to-upper-case transition."""
    prefix = r"[^\r\n\p{L}\p{N}]?"
    suffix = f"{_CONTRACTION_ANY_CASE}?" if with_contractions else ""
    words = f"{prefix}{upper}*{lower}+{suffix}|{prefix}{upper}+{lower}*{suffix}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"


GPT2 = Pretokenizer(
    "gpt2", _CONTRACTION + r"| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+", "gpt-2"
)
# Single digits, then GPT-2's regex, as one pattern: whitespace before a digit is not split.
STARCODER = Pretokenizer(
    "starcoder",
    _CONTRACTION + r"| ?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+|\s+(?![^\s\p{N}])|\s+",
    "smollm",
)
QWEN2 = Pretokenizer("qwen2", _build_gpt4_pattern(r"\p{N}"), "qwen2")
LLAMA3 = Pretokenizer("llama3", _build_gpt4_pattern(r"\p{N}{1,3}"), "dbrx")

LETTER_CASE_CLASSES = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
O200K = Pretokenizer(
    "o200k",
    build_case_aware_pattern(*LETTER_CASE_CLASSES, r"\p{N}{1,3}", with_contractions=True),
    "gpt-4o",
)
DEEPSEEK = Pretokenizer(
    "deepseek",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+"""
    "|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+"
    r"|\s+(?!\S)|\s+",
    "deepseek-v3",
    (r"\p{N}{1,3}", "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+"),
)
# A line break and the full indent after it form one word, which includes nothing else.
EDITOR = Pretokenizer(
    "editor",
    rf"[\r\n]+[ \t]*|{_CONTRACTION_ANY_CASE}|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|\p{{N}}"
    r"| ?[^\s\p{L}\p{N}]+|[^\S\r\n]+(?!\S)|[^\S\r\n]+",
)

PRETOKENIZERS = {s.name: s for s in (GPT2, STARCODER, QWEN2, LLAMA3, O200K, DEEPSEEK, EDITOR)}

# Saved with tokenizers that use superwords or `editor`. It splits only at numbers.
SUPERBPE = Pretokenizer(
    "superbpe", r"\P{N}+|\p{N}+?(?=(?:[0-9]{3})+(?![0-9])|\P{N}|\z)", "superbpe"
)


def create_custom_pretokenizer(pattern: str) -> Pretokenizer:
    with wrap_as_input_error("training.regex doesn't compile", "It takes Oniguruma's syntax."):
        Regex(pattern)
    return Pretokenizer("custom", pattern)
