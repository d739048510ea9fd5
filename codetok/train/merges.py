"""Learn BPE merges from word counts with the merge kernels."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from codetok.common.progress import ProgressCallback, ProgressUpdate, ignore_progress
from codetok.config import Training
from codetok.counts.words import WordCounts
from codetok.encoding.bpe import Bpe
from codetok.errors import InputError
from codetok.kernels import merge as kernels
from codetok.kernels.arrays import Bytes, Int32s, Int64s
from codetok.kernels.merge import BEST_PAIR, MIN_COUNT, NEW_TOKEN, NONE, PAIR_COUNT, MergeState
from codetok.tokenizer.build import Merge
from codetok.tokenizer.bytelevel import ALPHABET

BYTE_TOKENS = [bytes([byte]) for byte in ALPHABET]
_BYTE_TO_ID = bytes.maketrans(ALPHABET, bytes(range(256)))
_SMALL_COUNT_LIMIT = 1024

MergePredicate = Callable[[bytes, bytes], bool]


def learn_merges(
    words: WordCounts,
    max_merges: int,
    min_frequency: int = 2,
    is_allowed: MergePredicate | None = None,
    progress: ProgressCallback = ignore_progress,
) -> list[Merge]:
    """Learn up to `max_merges` merges as BpeTrainer does, skipping pairs that fail `is_allowed`."""
    ids = np.frombuffer(words.data[: words.offsets[-1]].tobytes().translate(_BYTE_TO_ID), np.uint8)
    learner = MergeLearner(BYTE_TOKENS, ids, words.offsets, words.counts, max_merges, min_frequency)
    del ids
    return list(learner.iter_merges(is_allowed, progress))


def continue_merges(
    bpe: Bpe,
    words: WordCounts,
    max_merges: int,
    training: Training,
    is_allowed: MergePredicate,
    progress: ProgressCallback,
) -> list[Merge]:
    """Learn up to `max_merges` additional merges from `words` as `bpe` encodes them."""
    encoded = bpe.encode(words, training.workers)
    min_frequency = training.min_frequency
    learner = MergeLearner(
        bpe.tokens, encoded.ids, encoded.offsets, words.counts, max_merges, min_frequency
    )
    return list(learner.iter_merges(is_allowed, progress))


class MergeLearner:
    """Learn merges on top of any vocabulary. Word i is `ids[offsets[i] : offsets[i + 1]]`."""

    def __init__(
        self,
        vocabulary: Sequence[bytes],
        ids: Bytes | Int32s,
        offsets: Int64s,
        counts: Int64s,
        max_merges: int,
        min_frequency: int,
    ) -> None:
        if (np.diff(offsets) * counts.astype(np.float64)).sum() >= 2.0**63:
            raise InputError("The word counts overflow 64 bits when summed. Scale them down.")
        self.tokens = list(vocabulary)
        self.max_merges = max_merges
        self._state = _create_initial_state(
            len(vocabulary), max_merges, ids, offsets, counts, min_frequency
        )

    def iter_merges(
        self, is_allowed: MergePredicate | None = None, progress: ProgressCallback = ignore_progress
    ) -> Iterator[Merge]:
        """Yield merges, most frequent first, skipping any whose token is already in `tokens`."""
        tokens = self.tokens
        known_tokens = set(self.tokens)
        scalars = self._state.scalars.data
        scalars[NEW_TOKEN] = NONE
        merge_and_select = kernels.merge_and_select_next.bind_arguments(self._state)
        merge_count = 0
        while merge_count < self.max_merges:
            if scalars[PAIR_COUNT] + 2 * len(tokens) >= len(self._state.heap):
                self._grow_pair_arrays(2 * len(tokens))
                merge_and_select = kernels.merge_and_select_next.bind_arguments(self._state)
            packed_ids = merge_and_select()
            if packed_ids == NONE:
                break
            left = tokens[packed_ids >> 32]
            right = tokens[packed_ids & 0xFFFFFFFF]
            token = left + right
            if token in known_tokens or (is_allowed and not is_allowed(left, right)):
                scalars[NEW_TOKEN] = NONE
                continue
            scalars[NEW_TOKEN] = len(tokens)
            tokens.append(token)
            known_tokens.add(token)
            merge_count += 1
            if merge_count % 256 == 1 or merge_count == self.max_merges:
                progress(ProgressUpdate("Merging", merge_count, self.max_merges, "merges"))
            yield left, right

    @property
    def last_pair_count(self) -> int:
        """Return the frequency of the most recently yielded pair."""
        return int(self._state.pair_counts[self._state.scalars[BEST_PAIR]])

    def _grow_pair_arrays(self, extra_capacity: int) -> None:
        """Double the pair arrays and add `extra_capacity`. A merge adds up to 2 pairs per token."""
        used_count = self._state.scalars[PAIR_COUNT] + 1
        size = 2 * len(self._state.heap) + extra_capacity
        for name in ("pair_counts", "pair_starts", "heap"):
            old_array = getattr(self._state, name)
            new_array = np.empty((size, *old_array.shape[1:]), old_array.dtype)
            new_array[:used_count] = old_array[:used_count]
            self._state = self._state._replace(**{name: new_array})


def _build_weight_table(counts: Int64s) -> tuple[Int64s, Int32s]:
    """Return a compact table of `counts` and each word's index. Small counts index themselves."""
    is_large = counts >= _SMALL_COUNT_LIMIT
    large_counts, index = np.unique(counts[is_large], return_inverse=True)
    indices = counts.astype(np.int32)
    indices[is_large] = index + _SMALL_COUNT_LIMIT
    return np.concatenate([np.arange(_SMALL_COUNT_LIMIT), large_counts]), indices


def _create_initial_state(
    base_size: int,
    max_merges: int,
    ids: Bytes | Int32s,
    offsets: Int64s,
    counts: Int64s,
    min_frequency: int,
) -> MergeState:
    weights, weight_indices = _build_weight_table(counts)
    cells = np.empty((len(ids) + len(counts) + 1, 3), np.int32)
    pair_start_counts = np.zeros(base_size, np.int64)
    kernels.initialize_cells(ids, offsets, weight_indices, cells, pair_start_counts)
    # No later pair has more occurrences than the most frequent initial token.
    max_occurrences = int(pair_start_counts.max()) + 1
    vocab_size = base_size + max_merges
    # Unwritten pages use no memory, so these arrays can be oversized.
    pair_capacity = max(min(base_size**2, len(ids)), len(ids) // 4) + 2
    state = MergeState(
        cells=cells,
        weights=weights,
        widths=np.ones(vocab_size, np.int32),
        pair_counts=np.empty(pair_capacity, np.int64),
        pair_starts=np.zeros(pair_capacity, np.int64),
        positions=np.empty(3 * len(ids), np.int32),  # Each merged occurrence adds at most two.
        heap=np.empty((pair_capacity, 3), np.int64),
        scalars=np.zeros(6, np.int64),
        left_occurrences=np.empty((max_occurrences, 3), np.int32),
        right_occurrences=np.empty((max_occurrences, 3), np.int32),
        neighbour_stats=np.zeros((vocab_size, 4), np.int64),
        neighbours=np.empty(vocab_size + 1, np.int32),
    )
    state.scalars[MIN_COUNT] = max(min_frequency, 1)
    kernels.create_initial_pairs(state, np.cumsum(pair_start_counts) - pair_start_counts)
    return state
