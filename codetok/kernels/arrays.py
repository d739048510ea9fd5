"""Array types and helpers for kernel arguments."""

from collections.abc import Collection, Iterable, Mapping, Sized
from itertools import accumulate, groupby, pairwise
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

Bytes = NDArray[np.uint8]
Int32s = NDArray[np.int32]
Int64s = NDArray[np.int64]
UInt64s = NDArray[np.uint64]

# Below this input size, a job finishes faster than the kernels load or compile.
MIN_BYTES_FOR_KERNELS = 4_000_000
VECTOR_BYTES = 64
PADDING = 2 * VECTOR_BYTES
BOUNDARY_FLAG = 0x80


def join_with_padding(parts: Iterable[Any]) -> Bytes:
    """Concatenate bytes-like `parts` and PADDING zero bytes into a read-only array."""
    return np.frombuffer(b"".join([*parts, bytes(PADDING)]), np.uint8)


class TokenLiterals(NamedTuple):
    """Token literals sorted by their bytes. Token i is `data[offsets[i] : offsets[i + 1]]`."""

    data: Bytes
    offsets: Int64s
    values: Int32s
    prefix_ranges: Bytes  # rows of (first byte, minimum second byte, maximum second byte)


def build_token_literals(values: Mapping[bytes, int]) -> TokenLiterals:
    tokens = sorted(filter(None, values))
    prefix_ranges = []
    for first_byte, group in groupby(tokens, itemgetter(0)):
        second_bytes = [byte for token in group for byte in token[1:2] or b"\x00\xff"]
        prefix_ranges.append((first_byte, min(second_bytes), max(second_bytes)))
    return TokenLiterals(
        join_with_padding(tokens),
        compute_offsets(tokens),
        np.array([values[token] for token in tokens], np.int32),
        np.array(prefix_ranges, np.uint8).reshape(-1, 3),
    )


class SplitTables(NamedTuple):
    """A pre-tokenizer's automaton. A transition index is `state * width + symbol`."""

    symbols: Bytes  # by code point
    width: int
    forward: NDArray[np.uint16]  # by transition: the next state, times `width`
    # by transition and next candidate: the previous candidate, plus BOUNDARY_FLAG at a boundary
    backward: Bytes
    is_definite_boundary: Bytes  # by transition: whether it is a boundary for any later text
    final: Bytes  # by state, times `width`: the candidate that may end a text


def find_unique_rows(table: NDArray[np.generic]) -> tuple[list[int], Int64s]:
    """Return the first index of each distinct row, and each row's equivalence class."""
    class_by_row: dict[bytes, int] = {}
    row_classes = np.array(
        [class_by_row.setdefault(row.tobytes(), len(class_by_row)) for row in table]
    )
    return np.unique(row_classes, return_index=True)[1].tolist(), row_classes


def compute_offsets(parts: Collection[Sized]) -> Int64s:
    """Return the start offset of each part in their concatenation, then the total length."""
    return np.fromiter(accumulate(map(len, parts), initial=0), np.int64, len(parts) + 1)


def partition_by_size(sizes: ArrayLike, target_size: int) -> list[slice]:
    """Return consecutive non-empty slices whose `sizes` each sum to about `target_size`."""
    ends = np.cumsum(sizes)
    boundaries = (
        np.searchsorted(ends, range(target_size, int(ends[-1]) if len(ends) else 0, target_size))
        + 1
    )
    return [slice(*span) for span in pairwise(sorted({0, *boundaries.tolist(), len(ends)}))]
