"""The ids of many texts or words, stored in one array."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, pairwise

import numpy as np
from numpy.typing import ArrayLike

from codetok.kernels.arrays import Int32s, Int64s


@dataclass(frozen=True)
class FlatIds:
    """Item i, a text or a word, has the ids `ids[offsets[i] : offsets[i + 1]]`."""

    ids: Int32s
    offsets: Int64s

    @staticmethod
    def from_lengths(ids: Int32s, lengths: ArrayLike) -> FlatIds:
        return FlatIds(ids, np.append(0, np.cumsum(lengths, dtype=np.int64)))

    @staticmethod
    def from_lists(items: Sequence[Sequence[int]]) -> FlatIds:
        lengths = list(map(len, items))
        ids = np.fromiter(chain.from_iterable(items), np.int32, sum(lengths))
        return FlatIds.from_lengths(ids, lengths)

    @staticmethod
    def concatenate(parts: Iterable[FlatIds], capacity: int = 0) -> FlatIds:
        """Concatenate `parts` as they are produced. Unused initial `capacity` uses no memory."""
        ids = np.empty(capacity, np.int32)
        id_count = 0
        lengths = [np.empty(0, np.int64)]
        for part in parts:
            if id_count + len(part.ids) > len(ids):
                old_ids = ids
                ids = np.empty(2 * id_count + len(part.ids), np.int32)
                ids[:id_count] = old_ids[:id_count]
                del old_ids
            ids[id_count : id_count + len(part.ids)] = part.ids
            id_count += len(part.ids)
            lengths.append(part.lengths)
        ids.resize(id_count, refcheck=False)
        return FlatIds.from_lengths(ids, np.concatenate(lengths))

    def __getitem__(self, index: int) -> Int32s:
        return self.ids[self.offsets[index] : self.offsets[index + 1]]

    def tolist(self) -> list[list[int]]:
        ids = self.ids.tolist()
        return [ids[start:end] for start, end in pairwise(self.offsets.tolist())]

    @cached_property
    def lengths(self) -> Int64s:
        return np.diff(self.offsets)

    def count_occurrences(self, repeats: Int64s, vocab_size: int) -> Int64s:
        """Count each id, given that item i occurs `repeats[i]` times."""
        counts = np.zeros(vocab_size, np.int64)
        np.add.at(counts, self.ids, np.repeat(repeats, self.lengths))
        return counts

    def expand_ids(self, table: FlatIds) -> FlatIds:
        """Return the same items with each id replaced by the ids in `table[id]`."""
        widths = table.lengths[self.ids]
        expanded_offsets = np.append(0, np.cumsum(widths))
        indices = np.repeat(table.offsets[self.ids] - expanded_offsets[:-1], widths) + np.arange(
            expanded_offsets[-1]
        )
        return FlatIds(table.ids[indices], expanded_offsets[self.offsets])
