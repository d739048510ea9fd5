"""The steps of a byte-level pre-tokenizer, each as a pattern and a split behaviour."""

from typing import Any, NamedTuple

from codetok.automata.boundaries import SegmentKind, build_boundary_dfa
from codetok.automata.machine import Dfa
from codetok.automata.matcher import build_matcher, iter_ranges
from codetok.automata.syntax import (
    CharacterClass,
    Node,
    UnsupportedPatternError,
    build_literal,
    is_nullable,
    parse_pattern,
)
from codetok.automata.unicode import Alphabet, get_numeric_ranges, get_punctuation_ranges
from codetok.common.pretokenizers import GPT2

RawStep = dict[str, Any]

_MAX_STEPS = 32
_MAX_SYMBOLS = 256  # Kernels store a symbol in one byte.
# For each behaviour, the kinds of adjacent segments that have no boundary between them.
_JOINED_SEGMENT_KINDS: dict[str, list[tuple[SegmentKind, SegmentKind]]] = {
    "Isolated": [],
    "Removed": [],
    "Contiguous": [("match", "match")],
    "MergedWithPrevious": [("gap", "match")],
    "MergedWithNext": [("match", "gap")],
}


class SplitStep(NamedTuple):
    node: Node
    behavior: str = "Isolated"
    invert: bool = False  # The behaviour applies to the gaps between the matches.

    def build_dfa(self, alphabet: Alphabet) -> Dfa:
        matcher = build_matcher(self.node, alphabet)
        joined_kinds = _JOINED_SEGMENT_KINDS[self.behavior]
        if self.behavior == "Removed" and (not self.invert or matcher.can_fail()):
            raise UnsupportedPatternError("a Split that removes text")
        if joined_kinds and is_nullable(self.node):
            raise UnsupportedPatternError(
                f"{self.behavior} with a pattern that can match the empty string"
            )
        return build_boundary_dfa(
            matcher, frozenset((b, a) if self.invert else (a, b) for a, b in joined_kinds)
        )


def build_alphabet(steps: list[SplitStep]) -> Alphabet:
    character_sets = {ranges for step in steps for ranges in iter_ranges(step.node)}
    alphabet = (
        Alphabet.from_character_sets(character_sets)
        if len(character_sets) <= _MAX_SYMBOLS
        else None
    )
    if alphabet is None or alphabet.size > _MAX_SYMBOLS:
        raise UnsupportedPatternError(f"over {_MAX_SYMBOLS} character equivalence classes")
    return alphabet


def parse_steps(definition: RawStep | None) -> list[SplitStep]:
    """Parse `definition`, the `pre_tokenizer` value of tokenizer.json."""
    *earlier_steps, last_step = flatten_steps(definition) or [{"type": None}]
    if last_step["type"] != "ByteLevel":
        raise UnsupportedPatternError("no final ByteLevel step")
    if last_step["add_prefix_space"]:
        raise UnsupportedPatternError("add_prefix_space")
    if len(earlier_steps) > _MAX_STEPS:
        raise UnsupportedPatternError(f"over {_MAX_STEPS} steps")
    steps = [
        *map(_parse_step, earlier_steps),
        *([SplitStep(parse_pattern(GPT2.pattern))] if last_step["use_regex"] else []),
    ]
    return steps or [SplitStep(CharacterClass(()))]


def flatten_steps(step: RawStep | None) -> list[RawStep]:
    """Return the leaf steps of any tokenizer stage, flattening nested sequences."""
    if not step:
        return []
    keys = ("normalizers", "pretokenizers", "processors", "decoders")
    children = next((step[key] for key in keys if key in step), None)
    return (
        [step]
        if children is None
        else [leaf for child in children for leaf in flatten_steps(child)]
    )


def _parse_step(raw_step: RawStep) -> SplitStep:
    match raw_step:
        case {"type": "Split", "pattern": {"Regex": pattern}}:
            return SplitStep(parse_pattern(pattern), raw_step["behavior"], raw_step["invert"])
        case {"type": "Split", "pattern": {"String": text}} if text:
            return SplitStep(build_literal(text), raw_step["behavior"], raw_step["invert"])
        case {"type": "Digits", "individual_digits": individual_digits}:
            return SplitStep(
                CharacterClass(get_numeric_ranges()),
                "Isolated" if individual_digits else "Contiguous",
            )
        case {"type": "Punctuation"}:
            return SplitStep(CharacterClass(get_punctuation_ranges()), raw_step["behavior"])
    raise UnsupportedPatternError(f"the step {raw_step['type']} before the last ByteLevel")
