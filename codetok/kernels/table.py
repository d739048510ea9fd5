"""A hash table from words to 64-bit counts.

A slot is four uint64 values, half a cache line. A word of up to 15 bytes is stored inline as its
key, so counting it accesses no other memory. A longer word is keyed by its hash, and its bytes are
compared in the arena.
"""

from typing import NamedTuple

import numpy as np

from codetok.kernels.arrays import Bytes, Int64s, UInt64s
from codetok.kernels.jit import inlined, kernel
from codetok.kernels.simd import bit_length, load_uint64, prefetch

# The columns of a slot. The key includes the word's length, so KEY_HIGH is 0 only in an empty slot.
KEY_LOW, KEY_HIGH, COUNT, ARENA_OFFSET = range(4)
HOME_SLOT = 2  # the column after KEY_LOW and KEY_HIGH in `WordHashTable.keys`
SLOT_WIDTH = 4
WORD_COUNT, ARENA_BYTES, WORD_BYTES = range(3)
BATCH_SIZE = 512  # words whose slots are fetched from memory together
PARTITION_COUNT = 256

MAX_INLINE_BYTES = 15
LONG_KEY_FLAG = np.uint64(0xFF << 56)  # set in the key of a word that is too long to store inline
_LENGTH_SHIFT, _HALF_WIDTH_BITS = np.uint64(56), np.uint64(32)
_BYTE_MASKS = np.array([(1 << (8 * min(max(n - 8, 0), 8))) - 1 for n in range(24)], np.uint64)
_HASH_MULTIPLIER_1, _HASH_MULTIPLIER_2 = (
    np.uint64(0x9E3779B97F4A7C15),
    np.uint64(0xD6E8FEB86659FD93),
)


class WordHashTable(NamedTuple):
    slots: UInt64s  # The length is a power of two, and the load factor is at most 2/3.
    arena: Bytes
    used: Int64s  # WORD_COUNT, ARENA_BYTES, WORD_BYTES
    keys: UInt64s  # scratch: KEY_LOW, KEY_HIGH and HOME_SLOT for each word of a batch


def allocate_slots(count: int) -> UInt64s:
    """Allocate `count` zeroed slots, aligned so that none spans two cache lines."""
    buffer = np.zeros((count + 1) * SLOT_WIDTH, np.uint64)
    start = -buffer.ctypes.data % (8 * SLOT_WIDTH) // 8
    return buffer[start : start + count * SLOT_WIDTH].reshape(count, SLOT_WIDTH)


@inlined
def to_signed(number: np.uint64) -> int:
    """Cast to int64, because Numba promotes mixed signed and unsigned operands to float."""
    return int(np.int64(number))


@inlined
def _hash_key(low: np.uint64, high: np.uint64) -> np.uint64:
    mixed = low * _HASH_MULTIPLIER_1
    return (
        mixed ^ (mixed >> _HALF_WIDTH_BITS) ^ high ^ (high >> _HALF_WIDTH_BITS)
    ) * _HASH_MULTIPLIER_2


@inlined
def compute_home_slot(slots: UInt64s, low: np.uint64, high: np.uint64) -> np.uint64:
    return _hash_key(low, high) >> np.uint64(65 - bit_length(len(slots)))


@inlined
def compute_key(data: Bytes, start: int, length: int) -> tuple[np.uint64, np.uint64]:
    if length <= MAX_INLINE_BYTES:
        low = load_uint64(data, start) & _BYTE_MASKS[np.uint64(length + 8)]
        high = load_uint64(data, start + 8) & _BYTE_MASKS[np.uint64(length)]
        return low, high | (np.uint64(length) << _LENGTH_SHIFT)
    low = load_uint64(data, start + length - 8)
    for position in range(start, start + length - 8, 8):
        low = _hash_key(low, load_uint64(data, position))
    return low, LONG_KEY_FLAG | np.uint64(length)


@inlined
def prefetch_slots(
    slots: UInt64s, keys: UInt64s, data: Bytes, bounds: Int64s, word_count: int
) -> None:
    """Fill `keys` for a batch and prefetch its slots, so that the cache misses overlap."""
    for word in range(word_count):
        low, high = compute_key(data, bounds[word], bounds[word + 1] - bounds[word])
        slot = compute_home_slot(slots, low, high)
        keys[word, KEY_LOW], keys[word, KEY_HIGH], keys[word, HOME_SLOT] = low, high, slot
        prefetch(slots, slot * np.uint64(SLOT_WIDTH))


@inlined
def matches_stored_bytes(
    data: Bytes, start: int, arena: Bytes, arena_offset: int, length: int
) -> bool:
    difference = load_uint64(data, start + length - 8) ^ load_uint64(
        arena, arena_offset + length - 8
    )
    for offset in range(0, length - 8, 8):
        difference |= load_uint64(data, start + offset) ^ load_uint64(arena, arena_offset + offset)
    return bool(difference == 0)


@inlined
def _store_word(
    table: WordHashTable, slot: np.uint64, data: Bytes, start: int, length: int
) -> None:
    table.used[WORD_COUNT] += 1
    table.used[WORD_BYTES] += length
    if length > MAX_INLINE_BYTES:
        table.slots[slot, ARENA_OFFSET] = arena_offset = table.used[ARENA_BYTES]
        for offset in range(length):
            table.arena[arena_offset + offset] = data[start + offset]
        table.used[ARENA_BYTES] += length


@inlined
def add_batch(
    table: WordHashTable,
    data: Bytes,
    bounds: Int64s,
    word_count: int,
    weights: Int64s,
    weight_start: int,
    weight_stride: int,
) -> None:
    """Add `weights[weight_start + i * weight_stride]` to the count of word i.

    The caller must ensure that `table` has capacity.
    """
    slots, keys = table.slots, table.keys
    prefetch_slots(slots, keys, data, bounds, word_count)
    for word in range(word_count):
        low, high, slot = keys[word, KEY_LOW], keys[word, KEY_HIGH], keys[word, HOME_SLOT]
        while True:
            if (slots[slot, KEY_LOW] == low) & (slots[slot, KEY_HIGH] == high):
                if high < LONG_KEY_FLAG:
                    break
                arena_offset, length = (
                    to_signed(slots[slot, ARENA_OFFSET]),
                    to_signed(high ^ LONG_KEY_FLAG),
                )
                if matches_stored_bytes(data, bounds[word], table.arena, arena_offset, length):
                    break
            elif slots[slot, KEY_HIGH] == 0:
                slots[slot, KEY_LOW], slots[slot, KEY_HIGH] = low, high
                _store_word(table, slot, data, bounds[word], bounds[word + 1] - bounds[word])
                break
            slot = (slot + np.uint64(1)) & np.uint64(len(slots) - 1)
        slots[slot, COUNT] += np.uint64(weights[weight_start + word * weight_stride])


@inlined
def lookup_count(table: WordHashTable, data: Bytes, start: int, length: int) -> int:
    """Return the word's count, or 0 if it is not in `table`."""
    slots = table.slots
    low, high = compute_key(data, start, length)
    slot = compute_home_slot(slots, low, high)
    while slots[slot, KEY_HIGH]:
        if (slots[slot, KEY_LOW] == low) & (slots[slot, KEY_HIGH] == high) and (
            high < LONG_KEY_FLAG
            or matches_stored_bytes(
                data, start, table.arena, to_signed(slots[slot, ARENA_OFFSET]), length
            )
        ):
            return to_signed(slots[slot, COUNT])
        slot = (slot + np.uint64(1)) & np.uint64(len(slots) - 1)
    return 0


@inlined
def has_capacity(table: WordHashTable) -> bool:
    return bool(3 * (table.used[WORD_COUNT] + BATCH_SIZE) <= 2 * len(table.slots))


@kernel
def add_words(table: WordHashTable, data: Bytes, offsets: Int64s, counts: Int64s) -> None:
    for batch_start in range(0, len(counts), BATCH_SIZE):
        add_batch(
            table,
            data,
            offsets[batch_start:],
            min(BATCH_SIZE, len(counts) - batch_start),
            counts,
            batch_start,
            1,
        )


@kernel
def count_missing_keys(slots: UInt64s, other_slots: UInt64s) -> int:
    """Count the keys of `other_slots` that are not in `slots`."""
    missing_count = 0
    for other_index in range(len(other_slots)):
        low, high = other_slots[other_index, KEY_LOW], other_slots[other_index, KEY_HIGH]
        if high:
            slot = compute_home_slot(slots, low, high)
            while slots[slot, KEY_HIGH] and (
                slots[slot, KEY_LOW] != low or slots[slot, KEY_HIGH] != high
            ):
                slot = (slot + np.uint64(1)) & np.uint64(len(slots) - 1)
            missing_count += slots[slot, KEY_HIGH] == 0
    return missing_count


@kernel
def rehash_slots(old_slots: UInt64s, new_slots: UInt64s) -> None:
    for source in range(len(old_slots)):
        if old_slots[source, KEY_HIGH]:
            slot = compute_home_slot(
                new_slots, old_slots[source, KEY_LOW], old_slots[source, KEY_HIGH]
            )
            while new_slots[slot, KEY_HIGH]:
                slot = (slot + np.uint64(1)) & np.uint64(len(new_slots) - 1)
            for column in range(SLOT_WIDTH):
                new_slots[slot, column] = old_slots[source, column]


@kernel
def list_words(
    table: WordHashTable,
    slot_bytes: Bytes,
    data: Bytes,
    offsets: Int64s,
    counts: Int64s,
    partitions: Bytes,
) -> None:
    """Write out each word, its count and its partition. `slot_bytes` is a view of the slots."""
    slots, word, end = table.slots, 0, 0
    for slot in range(len(slots)):
        high = slots[slot, KEY_HIGH]
        if high == 0:
            continue
        if high < LONG_KEY_FLAG:
            source, start = slot_bytes, 8 * SLOT_WIDTH * slot
            length = to_signed(high >> _LENGTH_SHIFT)
        else:
            source, start = table.arena, to_signed(slots[slot, ARENA_OFFSET])
            length = to_signed(high ^ LONG_KEY_FLAG)
        for offset in range(length):
            data[end + offset] = source[start + offset]
        end += length
        offsets[word + 1], counts[word] = end, slots[slot, COUNT]
        # Partition by different hash bits than the slot index uses. Otherwise the words of one
        # partition would cluster in a small range of the table that sums them.
        partitions[word] = (_hash_key(slots[slot, KEY_LOW], high) >> np.uint64(24)) & np.uint64(
            PARTITION_COUNT - 1
        )
        word += 1
