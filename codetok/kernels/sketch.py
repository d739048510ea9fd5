"""Near-duplicate detection: a MinHash sketch of each document's lines, and an LSH index.

Each trimmed line is hashed into one of 128 bins, and a bin keeps its minimum hash. The fraction of
bins in which two documents match approximates the fraction of lines that they have in common. A
sketch stores one byte per bin, so eight bins form a 64-bit band. Documents that match in any band
are then compared in all bins.
"""

from typing import NamedTuple

import numpy as np

from codetok.kernels.arrays import VECTOR_BYTES, Bytes, Int32s, Int64s, UInt64s
from codetok.kernels.jit import inlined, kernel
from codetok.kernels.simd import bit_count, count_trailing_zeros, load_uint64, match_range

BIN_COUNT = 128
BAND_COUNT = BIN_COUNT // 8
# The last key is a hash of all bands. It finds an exact duplicate even if other documents occupy
# the slots of all its bands.
KEY_COUNT = BAND_COUNT + 1
NO_DUPLICATE = -1

_LF, _SPACE = b"\n "
_MAX_UNCHUNKED_LINE_BYTES = 160
_MEAN_CHUNK_BYTES = 64  # A longer line is split into chunks of about this size.
_BYTES_PER_HASH = 16  # A line gets several hashes, so that it is weighted by its length.
_EMPTY = np.uint64(2**64 - 1)
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_LOW_BITS = np.uint64(0x7F7F7F7F7F7F7F7F)


@inlined
def _mix_bits(value: np.uint64) -> np.uint64:
    value = (value ^ (value >> np.uint64(32))) * _HASH_MULTIPLIER
    return (value ^ (value >> np.uint64(29))) * _HASH_MULTIPLIER


@inlined
def _add_chunk(data: Bytes, start: int, end: int, bins: UInt64s) -> None:
    value = np.uint64(end - start)
    position = start
    while position + 8 <= end:
        value = (value ^ load_uint64(data, position)) * _HASH_MULTIPLIER
        value ^= value >> np.uint64(32)
        position += 8
    value ^= load_uint64(data, position) & np.uint64((1 << 8 * (end - position)) - 1)
    for _ in range(1 + (end - start) // _BYTES_PER_HASH):
        value = _mix_bits(value + _HASH_MULTIPLIER)
        bin_index = value >> np.uint64(57)
        bins[bin_index] = min(bins[bin_index], value)


@inlined
def _add_line(data: Bytes, start: int, end: int, bins: UInt64s) -> None:
    """Hash a line. A long line uses content-defined chunking, so that edits stay local."""
    if end - start > _MAX_UNCHUNKED_LINE_BYTES:
        for position in range(start + 1, end - 8):
            window_hash = (load_uint64(data, position) * _HASH_MULTIPLIER) >> np.uint64(40)
            if window_hash % np.uint64(_MEAN_CHUNK_BYTES) == 0 and position - start >= 8:
                _add_chunk(data, start, position, bins)
                start = position
    _add_chunk(data, start, end, bins)


@inlined
def _add_lines(data: Bytes, position: int, end: int, bins: UInt64s) -> None:
    while position < end:
        whitespace_length = count_trailing_zeros(~match_range(data, position, 0, _SPACE))
        position += whitespace_length
        if whitespace_length == VECTOR_BYTES or position >= end:
            continue
        start = position
        step = VECTOR_BYTES
        while step == VECTOR_BYTES and position < end:
            step = count_trailing_zeros(match_range(data, position, _LF, _LF))
            position += step
        stop = min(position, end)
        while data[stop - 1] <= _SPACE:
            stop -= 1
        _add_line(data, start, stop, bins)


@kernel
def compute_sketches(data: Bytes, spans: Int64s, scratch: UInt64s, out: UInt64s) -> None:
    """Fill a row of `out` with each document's KEY_COUNT keys. `scratch` is (2, BIN_COUNT)."""
    bins, filled_bins = scratch[0], scratch[1]
    for document in range(len(spans)):
        for bin_index in range(BIN_COUNT):
            bins[bin_index] = _EMPTY
        _add_lines(data, spans[document, 0], spans[document, 1], bins)
        count = 0
        for bin_index in range(BIN_COUNT):
            filled_bins[count] = bin_index
            count += bins[bin_index] != _EMPTY
        sketch_hash = np.uint64(0)
        for band in range(BAND_COUNT):
            key = np.uint64(0)
            for bin_index in range(8 * band, 8 * band + 8):
                salt = np.uint64(bin_index + 1) * _HASH_MULTIPLIER
                value = bins[bin_index]
                if value == _EMPTY and count:
                    value = bins[_select_fallback_bin(filled_bins, count, salt)]
                key = (key << np.uint64(8)) | (_mix_bits(value + salt) >> np.uint64(56))
            out[document, band] = key
            sketch_hash = _mix_bits(sketch_hash ^ key)
        out[document, BAND_COUNT] = sketch_hash


@inlined
def _select_fallback_bin(filled_bins: UInt64s, count: int, salt: np.uint64) -> np.uint64:
    """Select a filled bin to replace an empty one, in an order common to all documents."""
    min_rank = _EMPTY
    for index in range(count):
        rank = _mix_bits(filled_bins[index] ^ salt) & ~np.uint64(BIN_COUNT - 1)
        min_rank = min(min_rank, rank | filled_bins[index])
    return min_rank & np.uint64(BIN_COUNT - 1)


class LshIndex(NamedTuple):
    sketches: UInt64s  # of the documents that were kept
    slots: Int32s  # for each band, a hash table of the first document with each key; -1 is empty


@inlined
def _find_slot(index: LshIndex, count: int, band: int, key: np.uint64) -> int:
    """Return the slot of the document with `key`, or a free slot.

    A slot that contains a document index of `count` or more is free.
    """
    mask = index.slots.shape[1] - 1
    slot = np.int64(_mix_bits(key) >> np.uint64(1)) & mask
    while 0 <= index.slots[band, slot] < count:
        if index.sketches[index.slots[band, slot], band] == key:
            break
        slot = (slot + 1) & mask
    return int(slot)


@inlined
def _insert_document(index: LshIndex, document: int) -> None:
    for band in range(KEY_COUNT):
        slot = _find_slot(index, document, band, index.sketches[document, band])
        if not 0 <= index.slots[band, slot] < document:
            index.slots[band, slot] = document


@inlined
def _count_matching_bins(first: UInt64s, second: UInt64s) -> int:
    count = BIN_COUNT
    for band in range(BAND_COUNT):
        difference = first[band] ^ second[band]
        # This sets the top bit of each non-zero byte.
        count -= bit_count((((difference & _LOW_BITS) + _LOW_BITS) | difference) & ~_LOW_BITS)
    return count


@kernel
def insert_documents(index: LshIndex, start: int, stop: int) -> None:
    """Index the documents in `index.sketches[start:stop]`."""
    for document in range(start, stop):
        _insert_document(index, document)


@kernel
def find_near_duplicates(
    index: LshIndex, count: int, sketches: UInt64s, min_matches: int, out: Int64s
) -> int:
    """Fill `out` with each sketch's most similar indexed document and their matching bin count.

    A sketch with no match of at least `min_matches` bins gets NO_DUPLICATE and is added to `index`.
    Return the updated `count` of indexed documents.
    """
    for row in range(len(sketches)):
        duplicate_of, best_match_count = NO_DUPLICATE, min_matches - 1
        for band in range(KEY_COUNT):
            candidate = index.slots[band, _find_slot(index, count, band, sketches[row, band])]
            if 0 <= candidate < count:
                match_count = _count_matching_bins(sketches[row], index.sketches[candidate])
                if match_count > best_match_count:
                    duplicate_of, best_match_count = candidate, match_count
        out[row, 0], out[row, 1] = duplicate_of, best_match_count
        if duplicate_of == NO_DUPLICATE:
            for band in range(KEY_COUNT):
                index.sketches[count, band] = sketches[row, band]
            _insert_document(index, count)
            count += 1
    return count
