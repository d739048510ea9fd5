"""Measure spans of ids, and copy them into packed sequences."""

from typing import Any

from numpy.typing import NDArray

from codetok.kernels.arrays import Int32s, Int64s
from codetok.kernels.jit import kernel


@kernel
def sum_token_sizes(ids: Int32s, sizes: Int32s, offsets: Int64s, totals: Int64s) -> None:
    """Set `totals[i]` to the sum of the `sizes` of `ids[offsets[i] : offsets[i + 1]]`."""
    for span in range(len(totals)):
        span_ids, total = ids[offsets[span] : offsets[span + 1]], 0
        for index in range(len(span_ids)):
            # The mask removes the negative-index check.
            total += int(sizes[span_ids[index] & 0x7FFFFFFF])
        totals[span] = total


@kernel
def copy_spans(ids: Int32s, spans: Int64s, target: NDArray[Any]) -> None:
    """Copy `ids[start:stop]` to `target[offset:]` for each (start, stop, offset) in `spans`."""
    for span in range(len(spans)):
        span_ids, destination = ids[spans[span, 0] : spans[span, 1]], target[spans[span, 2] :]
        for index in range(len(span_ids)):
            destination[index] = span_ids[index]
