"""A cuckoo hash table from id pairs to merge ranks, read with two loads and no branch.

A pair has one slot in each half of the table, and is stored in one of the two. Each half's hash is
injective. Its top bits select the slot, and the remaining bits (the tag) are stored above the rank.
`entry ^ tag` is therefore the rank if the pair is present, and at least NO_RANK otherwise.
"""

import numpy as np

from codetok.kernels.arrays import Int32s, UInt64s
from codetok.kernels.jit import inlined, kernel
from codetok.kernels.simd import bit_length
from codetok.kernels.table import to_signed

NO_RANK = (1 << 24) - 1  # Every rank is below this.
_ID_BITS = 22
NO_ID = (1 << _ID_BITS) - 1  # Every id is below this.
_HASH_MULTIPLIERS = np.array([0x9E3779B97F4A7C15, 0xD6E8FEB86659FD93], np.uint64) << np.uint64(
    64 - 2 * _ID_BITS
)
_EMPTY = np.uint64(NO_RANK)
_MIN_SLOT_BITS = 8  # Removing the slot bits from the hash must free enough bits for the rank.
_MAX_EVICTIONS = 500


def build_pair_table(pairs: Int32s) -> UInt64s:
    """Build the table, where `pairs[i, :2]` has rank i. A duplicate pair gets its last rank."""
    slot_bits = max((len(pairs) * 9 // 8).bit_length(), _MIN_SLOT_BITS)
    while not _insert_pairs(pairs, table := np.full((2, 1 << slot_bits), _EMPTY)):
        slot_bits += 1
    return table


@inlined
def _compute_slot_and_tag(
    table: UInt64s, half: int, left: int, right: int
) -> tuple[np.uint64, np.uint64]:
    slot_bits = np.uint64(bit_length(table.shape[1]) - 1)
    hashed = np.uint64((left << _ID_BITS) | right) * _HASH_MULTIPLIERS[half]
    return hashed >> (np.uint64(64) - slot_bits), hashed << slot_bits


@inlined
def _probe_half(table: UInt64s, half: int, left: int, right: int) -> np.uint64:
    slot, tag = _compute_slot_and_tag(table, half, left, right)
    return np.uint64(table[half, slot] ^ tag)


@inlined
def lookup_rank(table: UInt64s, left: int, right: int) -> int:
    rank = min(_probe_half(table, 0, left, right), _probe_half(table, 1, left, right), _EMPTY)
    return to_signed(rank)


@kernel
def _insert_pairs(pairs: Int32s, table: UInt64s) -> bool:
    """Insert `pairs` by cuckoo eviction. Return False if one needs too many evictions."""
    for new_rank in range(len(pairs) - 1, -1, -1):
        rank = (
            new_rank
            if lookup_rank(table, pairs[new_rank, 0], pairs[new_rank, 1]) == NO_RANK
            else NO_RANK
        )
        eviction_count = 0
        while rank != NO_RANK:
            if eviction_count == _MAX_EVICTIONS:
                return False
            slot, tag = _compute_slot_and_tag(
                table, eviction_count & 1, pairs[rank, 0], pairs[rank, 1]
            )
            evicted_rank = to_signed(table[eviction_count & 1, slot] & _EMPTY)
            table[eviction_count & 1, slot] = tag | np.uint64(rank)
            rank, eviction_count = evicted_rank, eviction_count + 1
    return True
