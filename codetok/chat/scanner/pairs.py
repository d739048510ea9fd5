"""Scan statistics that are specific to preference data."""

from array import array
from collections import defaultdict

import msgspec
import numpy as np

from codetok.chat.encoder import EncodedChunk
from codetok.chat.scanner.lengths import LengthStats, compute_length_stats
from codetok.chat.truncation import (
    LengthLimits,
    compute_prompt_keep_mask,
    get_default_truncation_mode,
)
from codetok.encoding.encoder import Encoder, encode_flat
from codetok.messages.schemas.examples import Preference
from codetok.messages.templates.sentinels import RenderedText

# The number of characters on each side of a boundary that are encoded to detect a merge.
_BOUNDARY_CHARACTERS = 48


class PairTruncationStats(msgspec.Struct):
    """Counts of preference pairs, by the effect of truncation."""

    max_length: int | None
    max_prompt_length: int | None
    cut: int = 0
    prompts_cut: int = 0
    responses_cut: int = 0
    emptied: int = 0  # The prompt fills max_length even after truncation to max_prompt_length.
    made_identical: int = 0
    already_identical: int = 0
    # A trainer that truncates only on the right loses these responses.
    prompts_filling_max_length: int = 0


class PreferenceStats(msgspec.Struct):
    prompt: LengthStats
    responses: dict[str, LengthStats]
    chosen_minus_rejected: LengthStats | None
    chosen_longer_share: float | None
    truncation: PairTruncationStats


class PairAccumulator:
    def __init__(self, encoder: Encoder, limits: LengthLimits) -> None:
        self._encoder = encoder
        self._limits = limits
        self._prompt_lengths = array("i")
        self._length_differences = array("i")
        self._response_lengths: dict[str, array[int]] = defaultdict(lambda: array("i"))
        self._truncation = PairTruncationStats(limits.max_length, limits.max_prompt_length)

    def add(
        self, example: Preference, chunk: EncodedChunk, part_index: int, rendered: RenderedText
    ) -> None:
        """Add one pair. The prompt is `rendered`, at `part_index`, and the responses follow it."""
        response_ids = {
            name: chunk.tokens[index]
            for index, name in enumerate(example.responses, part_index + 1)
        }
        truncated_length = prompt_length = len(chunk.tokens[part_index])
        self._prompt_lengths.append(prompt_length)
        for name, ids in response_ids.items():
            self._response_lengths[name].append(len(ids))
        limits = self._limits
        counts = self._truncation
        max_response_length = max(map(len, response_ids.values()))
        target_length = limits.compute_prompt_length(prompt_length, max_response_length)
        if target_length < prompt_length:
            content_ranges = chunk.find_content_ranges(part_index, rendered)
            truncation_mode = get_default_truncation_mode(example)
            truncated_length = int(
                compute_prompt_keep_mask(
                    chunk.tokens[part_index], content_ranges, target_length, truncation_mode
                ).sum()
            )
        capacity = limits.get_response_capacity(truncated_length)
        has_no_capacity = limits.is_exceeded_by(truncated_length + 1)
        counts.cut += limits.is_exceeded_by(prompt_length + max_response_length)
        counts.prompts_cut += truncated_length < prompt_length
        counts.responses_cut += limits.is_exceeded_by(truncated_length + max_response_length)
        counts.emptied += limits.is_filled_by_prompt(prompt_length) or has_no_capacity
        counts.prompts_filling_max_length += limits.is_exceeded_by(prompt_length + 1)
        if "chosen" in response_ids and "rejected" in response_ids:
            chosen = response_ids["chosen"]
            rejected = response_ids["rejected"]
            self._length_differences.append(len(chosen) - len(rejected))
            if np.array_equal(chosen, rejected):
                counts.already_identical += 1
            elif not has_no_capacity:
                counts.made_identical += np.array_equal(chosen[:capacity], rejected[:capacity])

    def count_boundary_merges(self, chunk: EncodedChunk) -> int:
        """Count the responses whose ids would differ if encoded together with the prompt."""
        texts = []
        for prompt, *responses in (row.parts for row in chunk.rows):
            tail = prompt.text[-_BOUNDARY_CHARACTERS:]
            for head in (response.text[:_BOUNDARY_CHARACTERS] for response in responses):
                texts += [tail, head, tail + head]
        distinct = list(dict.fromkeys(texts))
        encoded = encode_flat(self._encoder, distinct, parse_special=True).tolist()
        ids = dict(zip(distinct, encoded, strict=True))
        triples = zip(texts[::3], texts[1::3], texts[2::3], strict=True)
        return sum(ids[tail] + ids[head] != ids[joined] for tail, head, joined in triples)

    def compute_stats(self) -> PreferenceStats:
        differences = np.asarray(self._length_differences)
        return PreferenceStats(
            compute_length_stats(self._prompt_lengths),
            {
                name: compute_length_stats(lengths)
                for name, lengths in self._response_lengths.items()
            },
            compute_length_stats(differences) if len(differences) else None,
            float(np.mean(differences > 0)) if len(differences) else None,
            self._truncation,
        )
