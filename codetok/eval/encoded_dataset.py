"""Encode a dataset once per tokenizer, so that all metrics share the same ids."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from codetok.common.progress import ProgressCallback, ProgressUpdate
from codetok.common.text import find_common_prefix
from codetok.encoding.encoder import Encoder, encode_flat
from codetok.encoding.ids import FlatIds
from codetok.eval.datasets.data import EvalDataset
from codetok.eval.metrics.code import CodeTotals
from codetok.eval.result import RoundTrip
from codetok.kernels.arrays import Int64s, partition_by_size
from codetok.tokenizer.loaded import LoadedTokenizer

# Round-trip examples are this short because held-out text is private.
_EXAMPLE_CHARACTERS = 6
_BATCH_BYTES = 16_000_000


@dataclass
class EvaluatedTokenizer:
    """A tokenizer and its totals across all datasets."""

    tokenizer: LoadedTokenizer
    encoder: Encoder = field(init=False)
    token_counts: Int64s = field(init=False)
    code_totals: CodeTotals = field(default_factory=CodeTotals)
    chat_ids: set[int] = field(default_factory=set)  # ids in chat rows, including the template's

    def __post_init__(self) -> None:
        self.encoder = Encoder(self.tokenizer)
        self.token_counts = np.zeros(self.tokenizer.vocab_size, np.int64)


@dataclass
class EvalProgress:
    """Progress in bytes. The total counts each dataset once per tokenizer."""

    progress: ProgressCallback
    total_bytes: int
    completed_bytes: int = 0

    def advance(self, byte_count: int) -> None:
        self.completed_bytes += byte_count
        self.progress(ProgressUpdate("Evaluating", self.completed_bytes, self.total_bytes))


def encode_dataset(
    evaluated: EvaluatedTokenizer, data: EvalDataset, progress_tracker: EvalProgress
) -> tuple[FlatIds, RoundTrip]:
    round_trip = RoundTrip(evaluated.tokenizer.name, data.name)

    def encode_partition(partition: slice) -> FlatIds:
        encoded = encode_with_round_trip(evaluated.encoder, data.texts[partition], round_trip)
        progress_tracker.advance(int(data.sizes[partition].sum()))
        return encoded

    return FlatIds.concatenate(
        map(encode_partition, partition_by_size(data.sizes, _BATCH_BYTES))
    ), round_trip


def encode_with_round_trip(
    encoder: Encoder, texts: Sequence[str], round_trip: RoundTrip
) -> FlatIds:
    """Encode `texts` and record in `round_trip` those that decode to a different string."""
    encoded = encode_flat(encoder, texts)
    round_trip.documents += len(texts)
    for original, decoded in zip(
        texts, encoder.decode_batch(encoded.ids, encoded.offsets), strict=True
    ):
        if original != decoded:
            round_trip.changed += 1
            round_trip.example = round_trip.example or _find_first_difference(original, decoded)
    return encoded


def _find_first_difference(original: str, decoded: str) -> tuple[str, str]:
    start = max(0, len(find_common_prefix([original, decoded])) - 1)
    return original[start : start + _EXAMPLE_CHARACTERS], decoded[
        start : start + _EXAMPLE_CHARACTERS
    ]
