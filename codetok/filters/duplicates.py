"""The `duplicates` filter: near-deduplication by MinHash, keeping the first of each cluster."""

lazy import numpy as np

from codetok.errors import InputError
from codetok.filters.base import DocumentBatch, DocumentFilter
lazy from codetok.kernels import sketch
lazy from codetok.kernels.arrays import UInt64s

DUPLICATE = "duplicate"
MAX_DOCUMENTS = 100_000_000
MIN_SIMILARITY = 0.7
_MIN_SLOTS = 1 << 10


class DuplicateFilter(DocumentFilter):
    name = "duplicates"
    drop_reasons = (DUPLICATE,)
    is_ordered = True

    def compute_keys(self, batch: DocumentBatch) -> UInt64s:
        keys = np.empty((len(batch.texts), sketch.KEY_COUNT), np.uint64)
        scratch = np.empty((2, sketch.BIN_COUNT), np.uint64)
        sketch.compute_sketches(batch.texts.data, batch.spans, scratch, keys)
        return keys

    def create_ordered_state(self) -> DuplicateIndex:
        return DuplicateIndex()


class DuplicateIndex:
    """An `OrderedState` of MinHash sketches. It takes up to 360 bytes for each kept document."""

    def __init__(self) -> None:
        self._sketches = np.empty((0, sketch.KEY_COUNT), np.uint64)
        self._slots = np.empty((sketch.KEY_COUNT, 0), np.int32)
        self.count = 0

    def find_matches(self, keys: UInt64s) -> dict[int, tuple[int, float]]:
        self._reserve(len(keys))
        matches = np.empty((len(keys), 2), np.int64)
        min_bins = round(MIN_SIMILARITY * sketch.BIN_COUNT)
        self._set_count(
            sketch.find_near_duplicates(self._index, self.count, keys, min_bins, matches)
        )
        rows = np.flatnonzero(matches[:, 0] != sketch.NO_DUPLICATE)
        return {
            row: (document, round(common_bins / sketch.BIN_COUNT, 2))
            for row, (document, common_bins) in zip(
                rows.tolist(), matches[rows].tolist(), strict=True
            )
        }

    def add(self, keys: UInt64s) -> None:
        self._reserve(len(keys))
        count = self.count + len(keys)
        self._sketches[self.count : count] = keys
        sketch.insert_documents(self._index, self.count, count)
        self._set_count(count)

    def truncate(self, count: int) -> None:
        self._slots[self._slots >= count] = -1
        self.count = count

    @property
    def _index(self) -> sketch.LshIndex:
        return sketch.LshIndex(self._sketches, self._slots)

    def _set_count(self, count: int) -> None:
        if count > MAX_DOCUMENTS:
            raise InputError(
                f"Deduplication supports at most {MAX_DOCUMENTS:,} documents. Set "
                "dataset.max_samples, or remove `duplicates` from dataset.clean."
            )
        self.count = count

    def _reserve(self, additional_count: int) -> None:
        required_count = self.count + additional_count
        if required_count > len(self._sketches):
            # Resizing in place avoids a second copy.
            self._sketches.resize(
                (required_count + required_count // 16, sketch.KEY_COUNT), refcheck=False
            )
        if 3 * required_count >= 2 * self._slots.shape[1]:
            slot_count = max(1 << (3 * required_count // 2).bit_length(), _MIN_SLOTS)
            del self._slots
            self._slots = np.full((sketch.KEY_COUNT, slot_count), -1, np.int32)
            sketch.insert_documents(self._index, 0, self.count)
