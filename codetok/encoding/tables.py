"""Convert a tokenizer to the arrays that the encoding kernels use."""

from collections.abc import Set
from typing import NamedTuple

import numpy as np

from codetok.common.constants import MAX_VOCAB_SIZE
from codetok.common.pretokenizers import GPT2
from codetok.encoding.bpe import Bpe
from codetok.kernels.arrays import (
    Bytes,
    Int64s,
    TokenLiterals,
    build_token_literals,
    compute_offsets,
    join_with_padding,
)
from codetok.kernels.encode import NONE, MergeRules
from codetok.kernels.encode_text import PREFIX_MODES, TextRules
from codetok.kernels.junctions import build_junction_filter, build_mergeable_pair_table
from codetok.kernels.split import FAST_PATHS, SUPERBPE, UNSPLIT
from codetok.tokenizer.alphabets import CHARACTERS
from codetok.tokenizer.audit import find_missing_bytes, find_plain_bpe_violation
from codetok.tokenizer.loaded import LoadedTokenizer
from codetok.tokenizer.prefix_space import SpaceHandling, detect_space_handling
from codetok.tokenizer.pretokenization import SplitPlan, build_split_plan


class EncoderTables(NamedTuple):
    merges: MergeRules
    ordinary_rules: TextRules  # These encode control token literals as text.
    special_rules: TextRules
    tokens: Bytes  # Token i is tokens[offsets[i] : offsets[i + 1]].
    offsets: Int64s


def load_encoder_tables(tokenizer: LoadedTokenizer) -> EncoderTables | str:
    """Return the tables of `tokenizer`, or the reason that the kernels do not support it."""

    def build_tables() -> EncoderTables | str:
        steps = resolve_kernel_steps(tokenizer)
        return steps if isinstance(steps, str) else _build_tables(tokenizer, steps)

    return tokenizer.load_or_compute(
        f"tables {tokenizer.control_tokens}", EncoderTables | str, build_tables
    )


def resolve_kernel_steps(tokenizer: LoadedTokenizer) -> SplitPlan | SpaceHandling | str:
    structure = tokenizer.structure
    violation = find_plain_bpe_violation(tokenizer)
    if violation:
        return violation
    has_fallback = structure.options.unk_token or structure.options.byte_fallback
    if has_fallback and find_missing_bytes(tokenizer):
        return "it uses an unknown token or byte fallback for missing bytes"
    if tokenizer.vocab_size > MAX_VOCAB_SIZE:
        return f"it has over {MAX_VOCAB_SIZE:,} tokens"
    if tokenizer.alphabet is CHARACTERS:
        space_handling = detect_space_handling(structure)
        return f"it has {space_handling}" if isinstance(space_handling, str) else space_handling
    if not structure.has_simple_normalizer:
        return "its normaliser is not a single Unicode normal form"
    if any(tokenizer.normalize(token) != token for token in tokenizer.added_tokens):
        return "an added token is changed by the normaliser"
    split_plan = build_split_plan(tokenizer.backend.pre_tokenizer)
    return f"its pre-tokenizer has {split_plan}" if isinstance(split_plan, str) else split_plan


def _build_tables(tokenizer: LoadedTokenizer, steps: SplitPlan | SpaceHandling) -> EncoderTables:
    bpe = Bpe.from_tokenizer(tokenizer)
    fast_path = FAST_PATHS[steps.fast_path] if isinstance(steps, SplitPlan) else UNSPLIT
    # Extra boundaries would break direct lookups, and merges across a dropped byte.
    can_split = fast_path in (SUPERBPE, UNSPLIT) and not (
        bpe.direct_lookup or find_missing_bytes(tokenizer)
    )
    merges = (
        [(bpe.tokens[left], bpe.tokens[right]) for left, right, _ in bpe.merges]
        if can_split
        else None
    )
    junctions = build_junction_filter(merges) if fast_path == SUPERBPE else np.empty(0, np.uint8)
    prefix_mode = PREFIX_MODES["never"]
    if isinstance(steps, SpaceHandling):
        junctions = build_mergeable_pair_table(merges, steps.splits_at_spaces)
        prefix_mode = PREFIX_MODES[steps.prefix]
        steps = _get_placeholder_split_plan()
    special_rules = TextRules(
        *_partition_added_tokens(tokenizer, set()),
        fast_path,
        steps.automaton.tables,
        junctions,
        prefix_mode,
    )
    unsupported_tokens, raw_tokens, normalized_tokens = _partition_added_tokens(
        tokenizer, tokenizer.control_tokens.keys()
    )
    ordinary_rules = special_rules._replace(
        unsupported_tokens=unsupported_tokens,
        raw_tokens=raw_tokens,
        normalized_tokens=normalized_tokens,
    )
    return EncoderTables(
        bpe.rules,
        ordinary_rules,
        special_rules,
        join_with_padding(bpe.tokens),
        compute_offsets(bpe.tokens),
    )


def _get_placeholder_split_plan() -> SplitPlan:
    """Return a plan for a tokenizer that does not split: the kernel always takes an automaton."""
    split_plan = build_split_plan(GPT2.to_hf_pretokenizer())
    assert isinstance(split_plan, SplitPlan)
    return split_plan


def _partition_added_tokens(
    tokenizer: LoadedTokenizer, text_literals: Set[str]
) -> tuple[TokenLiterals, TokenLiterals, TokenLiterals]:
    """Return the unsupported added tokens, and those matched before and after normalisation."""
    unsupported_tokens = {}
    raw_tokens = {}
    normalized_tokens = {}
    for id_, token in tokenizer.summary.added.items():
        value = NONE if token.content in text_literals else id_
        # `text_backend` encodes a token as text by making it special, and therefore a raw token.
        if token.normalized and (token.special or value != NONE):
            literal = tokenizer.get_added_token_match_bytes(token.content)
            normalized_tokens[literal] = value
        else:
            literal = token.content.encode()
            raw_tokens[literal] = value
        # The kernels do not support options that make a token depend on its context.
        if token.is_context_dependent and value != NONE:
            unsupported_tokens[literal.lstrip(b" ") or b" "] = value
    raw_tokens, normalized_tokens = (
        {} if set(tokens.values()) <= {NONE} else tokens
        for tokens in (raw_tokens, normalized_tokens)
    )
    return (
        build_token_literals(unsupported_tokens),
        build_token_literals(raw_tokens),
        build_token_literals(normalized_tokens),
    )
