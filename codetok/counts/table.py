"""A resizable hash table of word counts."""

from collections import Counter
from collections.abc import Sequence
from threading import Lock

import numpy as np

from codetok.counts.words import WordCounts
from codetok.kernels import table as kernels
from codetok.kernels.arrays import PADDING, Bytes, TokenLiterals, build_token_literals
from codetok.kernels.automaton import allocate_boundary_buffers
from codetok.kernels.count import count_documents
from codetok.kernels.split import FAST_PATHS
from codetok.kernels.table import (
    ARENA_BYTES,
    BATCH_SIZE,
    WORD_BYTES,
    WORD_COUNT,
    WordHashTable,
    allocate_slots,
)
from codetok.kernels.texts import TextBatch
from codetok.tokenizer.pretokenization import SplitPlan
lazy from codetok.counts.rules import WordRules

_MIN_SLOTS = 4 * BATCH_SIZE
_SPLIT_LOCK = Lock()


class WordTable:
    """A word count table. It is not thread-safe."""

    def __init__(self) -> None:
        self._bounds = np.empty(BATCH_SIZE, np.int64)
        self.clear()

    def clear(self) -> None:
        self._table = WordHashTable(
            allocate_slots(_MIN_SLOTS),
            np.empty(PADDING, np.uint8),
            np.zeros(3, np.int64),
            np.empty((BATCH_SIZE, 3), np.uint64),
        )

    @property
    def arrays(self) -> WordHashTable:
        """Return the underlying arrays, for kernels that look up words."""
        return self._table

    @property
    def distinct_count(self) -> int:
        return int(self._table.used[WORD_COUNT])

    @property
    def nbytes(self) -> int:
        return self._table.slots.nbytes + int(self._table.used[ARENA_BYTES])

    def count_words(
        self, documents: Sequence[bytes], rules: WordRules, weights: Sequence[int] | None = None
    ) -> None:
        """Count the words of UTF-8 `documents`, multiplying each document's by its weight."""
        if isinstance(rules.split_plan, str):
            self._count_with_regex(documents, rules, weights or [1] * len(documents))
        elif not rules.normal_form:
            special_tokens = rules.special_token_literals
            self._count_with_kernel(
                TextBatch.from_sequence(documents), rules.split_plan, special_tokens, weights
            )
        else:
            segments = [rules.split_and_normalize(document) for document in documents]
            texts = TextBatch.from_sequence(
                [segment for document_segments in segments for segment in document_segments]
            )
            repeats = np.repeat(weights or [1] * len(segments), list(map(len, segments))).tolist()
            self._count_with_kernel(texts, rules.split_plan, build_token_literals({}), repeats)

    def _count_with_kernel(
        self,
        documents: TextBatch,
        split_plan: SplitPlan,
        special_tokens: TokenLiterals,
        weights: Sequence[int] | None,
    ) -> None:
        data = documents.data
        cursor = np.zeros(2, np.int64)
        spans = np.column_stack([documents.starts, documents.ends])
        repeats = np.array(weights, np.int64) if weights else np.ones(len(spans), np.int64)
        boundary_buffers = allocate_boundary_buffers(
            int((documents.ends - documents.starts).max(initial=0))
        )
        split_arguments = (
            split_plan.automaton.tables,
            FAST_PATHS[split_plan.fast_path],
            special_tokens,
            boundary_buffers,
        )
        self._reserve_capacity(0, len(data))
        while not count_documents(
            self._table, data, spans, repeats, cursor, *split_arguments, self._bounds
        ):
            self._reserve_capacity(BATCH_SIZE, 0)

    def _count_with_regex(
        self, documents: Sequence[bytes], rules: WordRules, weights: Sequence[int]
    ) -> None:
        split_text = rules.pretokenizer.build_split_function()
        totals = Counter[bytes]()
        for document, weight in zip(documents, weights, strict=True):
            # Splitting holds the GIL anyway. The lock keeps only one document's words in memory.
            with _SPLIT_LOCK:
                segments = rules.split_and_normalize(document)
                words = Counter(
                    word for segment in segments for word in split_text(segment.decode())
                )
            totals.update({word: count * weight for word, count in words.items() if word})
        self.add(WordCounts.from_mapping(totals))

    def merge_from(self, other: WordTable) -> None:
        """Move the words of `other` into this table, reserving slots only for new words."""
        missing_count = kernels.count_missing_keys(self._table.slots, other.arrays.slots)
        self.add(other.drain()[0], missing_count)

    def add(self, counts: WordCounts, new_word_count: int | None = None) -> None:
        data, offsets, frequencies = counts
        # The words arrive in slot order, so incremental growth would cluster them at the start of
        # the table. Reserve the final capacity first.
        self._reserve_capacity(
            counts.distinct_count if new_word_count is None else new_word_count, len(data)
        )
        kernels.add_words(self._table, data, offsets, frequencies)

    def _reserve_capacity(self, word_count: int, word_bytes: int) -> None:
        slots, arena, used, _ = self._table
        required_slots = 3 * (self.distinct_count + word_count) // 2 + 1
        if required_slots > len(slots):
            self._table = self._table._replace(
                slots=allocate_slots(1 << (required_slots - 1).bit_length())
            )
            kernels.rehash_slots(slots, self._table.slots)
        stored_bytes = int(used[ARENA_BYTES])
        if stored_bytes + word_bytes > len(arena):
            self._table = self._table._replace(
                arena=np.empty(2 * (stored_bytes + word_bytes), np.uint8)
            )
            self._table.arena[:stored_bytes] = arena[:stored_bytes]

    def drain(self) -> tuple[WordCounts, Bytes]:
        """Empty the table. Return its words, unordered, and the partition index of each."""
        words = WordCounts(
            np.zeros(self._table.used[WORD_BYTES] + PADDING, np.uint8),
            np.zeros(self.distinct_count + 1, np.int64),
            np.empty(self.distinct_count, np.int64),
        )
        partitions = np.empty(self.distinct_count, np.uint8)
        slot_bytes = self._table.slots.reshape(-1).view(np.uint8)
        kernels.list_words(self._table, slot_bytes, *words, partitions)
        self.clear()
        return words, partitions
