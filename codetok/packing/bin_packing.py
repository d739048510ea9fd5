"""Best-fit-decreasing packing of examples into fixed-length sequences."""

from bisect import bisect_left, insort
from collections.abc import Sequence
from itertools import chain
from random import Random
from typing import NamedTuple

import numpy as np

from codetok.kernels.arrays import Int32s, Int64s
from codetok.kernels.sequences import copy_spans
from codetok.packing.records import IdMatrix, RecordLayout

IdSpan = tuple[int, int, int]  # (array index, start, stop)


class PackingExample(NamedTuple):
    size: int  # the capacity that it occupies, which can exceed its id count
    spans: list[IdSpan]


def count_span_ids(spans: Sequence[IdSpan]) -> int:
    return sum([stop - start for _, start, stop in spans])


def pack_best_fit(
    examples: Sequence[PackingExample],
    arrays: Sequence[Int32s],
    layout: RecordLayout,
    pad_id: int,
    random: Random,
) -> tuple[IdMatrix, int]:
    """Return the records of the packed sequences, shuffled, and the count of non-padding ids."""
    if not examples:
        return layout.allocate_records(0, pad_id), 0
    sequence_indices, starts = _assign_bins(
        [example.size for example in examples], layout.width, random
    )
    records = layout.allocate_records(int(sequence_indices.max()) + 1, pad_id)
    span_counts = np.array([len(example.spans) for example in examples])
    span_values = chain.from_iterable(span for example in examples for span in example.spans)
    spans = np.fromiter(span_values, np.int64).reshape(-1, 3)
    # The offset of each span and of each example in the concatenation of all examples.
    span_offsets = np.append(0, np.cumsum(spans[:, 2] - spans[:, 1]))
    example_offsets = span_offsets[np.append(0, np.cumsum(span_counts))]
    target_offsets = span_offsets[:-1] + np.repeat(
        sequence_indices * layout.item_count + starts - example_offsets[:-1], span_counts
    )
    copy_ids = copy_spans.select_implementation(int(span_offsets[-1]))
    for array_index, ids in enumerate(arrays):
        is_in_array = spans[:, 0] == array_index
        copy_ids(
            ids,
            np.column_stack(
                [spans[is_in_array, 1], spans[is_in_array, 2], target_offsets[is_in_array]]
            ),
            records.ravel(),
        )
    layout.mark_ends(records, sequence_indices, starts + np.diff(example_offsets))
    return records, int(span_offsets[-1])


def _assign_bins(sizes: list[int], width: int, random: Random) -> tuple[Int64s, Int64s]:
    """Return each example's bin (sequence) index, and its start offset in that bin."""
    placements = [(0, 0)] * len(sizes)
    open_bins: list[tuple[int, int]] = []  # (free capacity, bin index), sorted ascending
    bin_count = 0
    for example_index in np.argsort(np.negative(sizes), kind="stable").tolist():
        size = sizes[example_index]
        best_fit_index = bisect_left(open_bins, (size, 0))
        if best_fit_index < len(open_bins):
            capacity, bin_index = open_bins.pop(best_fit_index)
        else:
            capacity = width
            bin_index = bin_count
            bin_count += 1
        placements[example_index] = (bin_index, width - capacity)
        if capacity > size:
            insort(open_bins, (capacity - size, bin_index))
    order = list(range(bin_count))
    random.shuffle(order)
    bin_indices, starts = np.array(placements).T
    return np.argsort(order)[bin_indices], starts
