"""Statistics of sequence lengths."""

import math

import msgspec
import numpy as np
from numpy.typing import ArrayLike

COMMON_CONTEXT_SIZES = tuple(512 << power for power in range(9))
_MAX_ALWAYS_REPORTED_SIZE = 8192
_LENGTH_MULTIPLE = 64


class LengthStats(msgspec.Struct):
    count: int
    total: int
    min: int
    max: int
    mean: float
    p50: float
    p95: float
    p99: float


class HistogramBin(msgspec.Struct):
    """The number of rows with `first` to `last` tokens, inclusive."""

    first: int
    last: int
    rows: int


class ContextTruncation(msgspec.Struct):
    size: int
    rows_cut: int
    tokens_lost: int


def compute_length_stats(lengths: ArrayLike) -> LengthStats:
    values = np.asarray(lengths)
    total = int(values.sum(dtype=np.int64))
    percentiles = np.percentile(values, (50, 95, 99))
    extremes = int(values.min()), int(values.max())
    return LengthStats(len(values), total, *extremes, total / len(values), *percentiles.tolist())


def compute_histogram(lengths: ArrayLike) -> list[HistogramBin]:
    """Return power-of-two bins, like context sizes, that cover the range of `lengths`."""
    values = np.asarray(lengths)
    low, high = (max(int(value) - 1, 0).bit_length() for value in (values.min(), values.max()))
    edges = [(2**power // 2 + 1 if power else 0, 2**power) for power in range(low, high + 1)]
    return [
        HistogramBin(first, last, int(np.count_nonzero((values >= first) & (values <= last))))
        for first, last in edges
    ]


def measure_truncation(lengths: ArrayLike, size: int) -> ContextTruncation:
    values = np.asarray(lengths)
    overlong = values[values > size]
    return ContextTruncation(
        size, len(overlong), int(overlong.sum(dtype=np.int64)) - size * len(overlong)
    )


def measure_common_contexts(lengths: ArrayLike) -> list[ContextTruncation]:
    max_length = int(np.asarray(lengths).max())
    sizes = [
        size
        for size in COMMON_CONTEXT_SIZES
        if size <= _MAX_ALWAYS_REPORTED_SIZE or size // 2 < max_length
    ]
    return [measure_truncation(lengths, size) for size in sizes]


def add_headroom(length: float) -> int:
    """Round `length` up to a multiple of 64, and add 64."""
    return math.ceil(length / _LENGTH_MULTIPLE) * _LENGTH_MULTIPLE + _LENGTH_MULTIPLE
