"""Python reference versions of the vector and bit operations. `intrinsics` has the LLVM versions.

They read complete vectors, so every byte array argument must end in PADDING extra bytes.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from codetok.kernels.arrays import VECTOR_BYTES, Bytes, Int32s

_UPPER_A, _UPPER_Z, _LOWER_A, _LOWER_Z = b"AZaz"


def _pack_mask(bits: NDArray[np.bool_]) -> int:
    return int.from_bytes(np.packbits(bits, bitorder="little").tobytes(), "little", signed=True)


def match_range(data: Bytes, offset: int, low: int, high: int) -> int:
    """Return a mask with bit i set if `low <= data[offset + i] <= high`."""
    vector = data[offset : offset + VECTOR_BYTES]
    return _pack_mask((low <= vector) & (vector <= high))


def match_ignoring_case(data: Bytes, offset: int, byte: int) -> int:
    """Return a mask with bit i set if `data[offset + i] | 0x20` equals the low byte of `byte`."""
    return _pack_mask((data[offset : offset + VECTOR_BYTES] | 0x20) == (byte & 0xFF))


def match_letters(data: Bytes, offset: int) -> int:
    """Return a mask with bit i set if `data[offset + i]` is an ASCII letter."""
    return match_range(data, offset, _UPPER_A, _UPPER_Z) | match_range(
        data, offset, _LOWER_A, _LOWER_Z
    )


def load_uint64(data: Bytes, offset: int) -> np.uint64:
    """Load the eight bytes at `offset` as a little-endian integer."""
    return np.uint64(int.from_bytes(data[offset : offset + 8].tobytes(), "little"))


def copy_vector(target: Bytes, target_offset: int, source: Bytes, offset: int) -> None:
    target[target_offset : target_offset + VECTOR_BYTES] = source[offset : offset + VECTOR_BYTES]


def copy_int32x4(target: Int32s, target_offset: int, source: Int32s, offset: int) -> None:
    """Copy four items. Both offsets are flat indices."""
    target.flat[target_offset : target_offset + 4] = source.flat[offset : offset + 4]


def reduce_min_int32x16(values: Int32s, offset: int) -> int:
    return int(values[offset : offset + 16].min())


def count_trailing_zeros(mask: int) -> int:
    """Return the index of the lowest set bit, or 64 if `mask` is 0."""
    return (mask & -mask).bit_length() - 1 if mask else 64


def bit_length(mask: int) -> int:
    return (mask % 2**64).bit_length()


def bit_count(mask: int) -> int:
    return (mask % 2**64).bit_count()


def prefetch(array: NDArray[Any], index: int | np.uint64) -> None:
    """Prefetch the item at the flat `index`. An out-of-range index is safe."""
