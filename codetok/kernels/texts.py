"""Texts stored in one array, so that a block is measured and counted without a Python loop."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np
from numpy.typing import ArrayLike

from codetok.kernels.arrays import Bytes, Int64s, compute_offsets, join_with_padding


@dataclass(frozen=True, eq=False)
class TextBatch(Sequence[Any]):
    """Item i is the valid UTF-8 `data[starts[i] : ends[i]]`, unless `skips` has a Skip for it."""

    data: Bytes  # padded
    starts: Int64s
    ends: Int64s
    skips: dict[int, Any] = field(default_factory=dict)

    @staticmethod
    def from_sequence(texts: Sequence[bytes]) -> TextBatch:
        if isinstance(texts, TextBatch):
            return texts
        offsets = compute_offsets(texts)
        return TextBatch(join_with_padding(texts), offsets[:-1], offsets[1:])

    @staticmethod
    def concatenate(parts: Sequence[Sequence[bytes]]) -> TextBatch:
        """Concatenate `parts`, which must have no skips. A single batch is not copied."""
        batches = [TextBatch.from_sequence(part) for part in parts if len(part)] or [
            TextBatch.from_sequence([])
        ]
        if len(batches) == 1:
            return batches[0]
        base_offsets = compute_offsets([texts.data for texts in batches])
        starts = [
            texts.starts + offset for texts, offset in zip(batches, base_offsets, strict=False)
        ]
        ends = [texts.ends + offset for texts, offset in zip(batches, base_offsets, strict=False)]
        return TextBatch(
            join_with_padding(batch.data for batch in batches),
            np.concatenate(starts),
            np.concatenate(ends),
        )

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, index: Any) -> Any:
        return self.skips.get(index) or self.data[self.starts[index] : self.ends[index]].tobytes()

    def iter_views(self) -> Iterator[memoryview]:
        """Iterate over zero-copy views of the texts."""
        spans = map(slice, self.starts.tolist(), self.ends.tolist(), strict=True)
        return map(self.data.data.__getitem__, spans)

    def replace_texts(self, replacements: Mapping[int, bytes]) -> TextBatch:
        """Return a batch in which item i is `replacements[i]` for each key i."""
        if not replacements:
            return self
        starts = self.starts.copy()
        ends = self.ends.copy()
        offsets = len(self.data) + compute_offsets(replacements.values())
        starts[list(replacements)] = offsets[:-1]
        ends[list(replacements)] = offsets[1:]
        return TextBatch(
            np.concatenate([self.data, join_with_padding(replacements.values())]),
            starts,
            ends,
            self.skips,
        )

    def take(self, indices: ArrayLike) -> TextBatch:
        indices = np.asarray(indices, np.int64)
        skipped = np.flatnonzero(np.isin(indices, list(self.skips))).tolist() if self.skips else ()
        skips = {index: self.skips[indices[index]] for index in skipped}
        return TextBatch(self.data, self.starts[indices], self.ends[indices], skips)


def take_items(items: Sequence[Any], indices: ArrayLike) -> Sequence[Any]:
    if hasattr(items, "take"):
        return cast(Sequence[Any], items.take(indices))
    return [items[index] for index in np.asarray(indices).tolist()]


def compute_sizes(texts: Sequence[Any]) -> Int64s:
    """Return the length of each text. The length of a Skip is unspecified."""
    if isinstance(texts, TextBatch):
        return texts.ends - texts.starts
    return np.fromiter(map(len, texts), np.int64, len(texts))
