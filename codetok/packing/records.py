"""Packed sequences, and their pre-shuffle record: the ids, then a bitmap of example ends."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from codetok.kernels.arrays import Bytes, Int64s

IdMatrix = NDArray[Any]


@dataclass(frozen=True, eq=False)
class PackedSequences:
    ids: IdMatrix
    ends: Int64s  # each example's end offset in the flattened `ids`, ascending

    def get_sequence(self, index: int) -> PackedSequences:
        return self.slice_sequences(index, index + 1)

    def slice_sequences(self, start: int, stop: int) -> PackedSequences:
        width = self.ids.shape[1]
        first, last = np.searchsorted(self.ends, [start * width, stop * width], "right")
        return PackedSequences(self.ids[start:stop], self.ends[first:last] - start * width)

    @cached_property
    def boundaries(self) -> Int64s:
        """Return the end offset of each example and of each sequence's padding."""
        return np.union1d(self.ends, self.ids.shape[1] * np.arange(1, len(self.ids) + 1))

    @cached_property
    def lengths(self) -> Int64s:
        """Return the example and padding lengths, which sum to the width in each sequence."""
        return np.diff(self.boundaries, prepend=0)

    @property
    def attention_mask(self) -> NDArray[np.bool_]:
        """Return a mask that is False for padding."""
        return np.repeat(np.isin(self.boundaries, self.ends), self.lengths).reshape(self.ids.shape)

    @property
    def loss_mask(self) -> NDArray[np.bool_]:
        """Return the loss mask: False for padding, and each example's first id (no context)."""
        mask = self.attention_mask
        mask.ravel()[self.boundaries - self.lengths] = False
        return mask

    @property
    def positions(self) -> Int64s:
        """Return each id's position within its example or padding span."""
        starts = np.repeat(self.boundaries - self.lengths, self.lengths)
        return (np.arange(self.ids.size) - starts).reshape(self.ids.shape)


class RecordLayout(NamedTuple):
    width: int  # ids per sequence
    dtype: np.dtype[Any]

    @property
    def item_count(self) -> int:
        """Return the record length in `dtype` items: the ids, followed by the end bitmap."""
        return self.width + -(-self.width // (8 * self.dtype.itemsize))

    @property
    def record_bytes(self) -> int:
        return self.item_count * self.dtype.itemsize

    @property
    def id_bytes(self) -> int:
        return self.width * self.dtype.itemsize

    def allocate_records(self, sequence_count: int, pad_id: int) -> IdMatrix:
        records = np.full((sequence_count, self.item_count), pad_id, self.dtype)
        records[:, self.width :] = 0
        return records

    def get_end_bits(self, records: IdMatrix) -> Bytes:
        return records.view(np.uint8)[:, self.id_bytes :]

    def mark_ends(self, records: IdMatrix, sequence_indices: Int64s, ends: Int64s) -> None:
        last_indices = ends - 1
        bits = (1 << (last_indices & 7)).astype(np.uint8)
        np.bitwise_or.at(self.get_end_bits(records), (sequence_indices, last_indices >> 3), bits)

    def decode_ends(self, bits: Bytes) -> Int64s:
        sequence_indices, byte_indices = np.nonzero(bits)
        entries, bit_indices = np.nonzero(
            np.unpackbits(bits[sequence_indices, byte_indices, None], axis=1, bitorder="little")
        )
        return sequence_indices[entries] * self.width + 8 * byte_indices[entries] + bit_indices + 1
