"""Word counts: the interface between reading a corpus and learning merges."""

from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
lazy import pyarrow as pa

from codetok.kernels.arrays import Bytes, Int64s, compute_offsets, join_with_padding


class WordCounts(NamedTuple):
    """Word i is data[offsets[i] : offsets[i + 1]]. No word is empty, and `data` is padded."""

    data: Bytes
    offsets: Int64s
    counts: Int64s

    @classmethod
    def from_mapping(cls, counts: Mapping[bytes, int]) -> WordCounts:
        return cls(
            join_with_padding(counts),
            compute_offsets(counts),
            np.array(list(counts.values()), np.int64),
        )

    @classmethod
    def from_arrow(cls, table: Any) -> WordCounts:
        if not table.num_rows:
            return cls.from_mapping({})
        words = table["word"].cast(pa.large_binary()).combine_chunks()
        offsets = _view_as_int64(words, len(words) + 1)
        content = memoryview(words.buffers()[2])[offsets[0] : offsets[-1]]
        counts = _view_as_int64(table["count"].combine_chunks(), len(words))
        return cls(join_with_padding([content]), offsets - offsets[0], counts.copy())

    def to_arrow(self) -> Any:
        buffers = [None, pa.py_buffer(self.offsets), pa.py_buffer(self.data)]
        words = pa.Array.from_buffers(pa.large_binary(), self.distinct_count, buffers)
        return pa.RecordBatch.from_arrays([words, to_arrow_array(self.counts)], ["word", "count"])

    @property
    def distinct_count(self) -> int:
        return len(self.counts)

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self)

    @property
    def text_bytes(self) -> float:
        """Return the total size of all word occurrences in bytes."""
        return float((np.diff(self.offsets) * self.counts.astype(np.float64)).sum())

    def items(self) -> Iterator[tuple[bytes, int]]:
        data = self.data.tobytes()
        words = (data[start:end] for start, end in pairwise(self.offsets.tolist()))
        return zip(words, self.counts.tolist(), strict=True)


# Convert through buffers in both directions, because pyarrow's own conversions import pandas.
def to_arrow_array(values: NDArray[Any]) -> Any:
    arrow_type = pa.from_numpy_dtype(values.dtype)
    return pa.Array.from_buffers(arrow_type, len(values), [None, pa.py_buffer(values)])


def _view_as_int64(array: Any, count: int) -> Int64s:
    return np.frombuffer(array.buffers()[1], np.int64, count, 8 * array.offset)
