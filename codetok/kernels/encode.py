"""Apply merges to words as `tokenizers` does: lowest rank first, then leftmost.

A word's tokens are a linked list of nodes between two sentinel nodes that never merge.

In a short word, the next merge is found by scanning the ranks of all pairs, 16 at a time. A long
word uses a heap of pairs, which takes O(n log n). A heap entry is stale when its rank differs from
its node's PAIR_RANK.
"""

from typing import NamedTuple

import numpy as np

from codetok.kernels.arrays import VECTOR_BYTES, Bytes, Int32s, Int64s, UInt64s
from codetok.kernels.jit import inlined, kernel
from codetok.kernels.pairs import NO_ID, NO_RANK, lookup_rank
from codetok.kernels.simd import copy_vector, reduce_min_int32x16
from codetok.kernels.table import WORD_COUNT, WordHashTable, lookup_count
from codetok.kernels.utf8 import decode_code_point

NONE = -1
TOKEN, PREVIOUS, NEXT, PAIR_RANK = range(4)  # the columns of a node

# A short word's pair is packed as `(rank << _NODE_BITS) | node`.
_NODE_BITS = 7
_MAX_SHORT_WORD_LENGTH = (1 << _NODE_BITS) - 1
_NO_PAIR = NO_RANK << _NODE_BITS


class MergeRules(NamedTuple):
    byte_to_id: Int32s  # NONE for a byte with no token, which is dropped
    code_point_to_id: Int32s  # up to the last code point with a token; NONE falls back to bytes
    merged_ids: Int32s  # by rank
    ranks: UInt64s  # from `build_pair_table`
    # Words that are emitted without merging. Each word's count is its id plus one.
    direct_lookup: WordHashTable


class MergeScratch(NamedTuple):
    """Scratch buffers for merging one word of up to `len(nodes) - 2` bytes."""

    nodes: Int32s
    heap: Int64s
    pairs: Int32s


def allocate_merge_scratch(max_word_bytes: int) -> MergeScratch:
    pairs = np.empty(_MAX_SHORT_WORD_LENGTH + 1, np.int32)
    return MergeScratch(
        np.empty((max_word_bytes + 2, 4), np.int32), np.empty(3 * max_word_bytes, np.int64), pairs
    )


@inlined
def _get_pair_rank(ranks: UInt64s, nodes: Int32s, node: int) -> int:
    """Return the rank of the pair that starts at `node`."""
    return lookup_rank(ranks, nodes[node, TOKEN], nodes[nodes[node, NEXT], TOKEN])


@inlined
def _merge_pair(nodes: Int32s, node: int, merged_id: int) -> int:
    """Merge the pair that starts at `node`, and return the unlinked node."""
    removed_node = nodes[node, NEXT]
    nodes[node, TOKEN], nodes[node, NEXT] = merged_id, nodes[removed_node, NEXT]
    nodes[nodes[removed_node, NEXT], PREVIOUS] = node
    return int(removed_node)


@inlined
def _find_min_pair(pairs: Int32s, length: int) -> int:
    min_pair = reduce_min_int32x16(pairs, 0)
    for start in range(16, length, 16):
        min_pair = min(min_pair, reduce_min_int32x16(pairs, start))
    return min_pair


@inlined
def _merge_short_word(rules: MergeRules, nodes: Int32s, length: int, pairs: Int32s) -> None:
    ranks = rules.ranks
    for node in range(length | 15, length, -1):
        pairs[node] = _NO_PAIR
    for node in range(length + 1):
        pairs[node] = (_get_pair_rank(ranks, nodes, node) << _NODE_BITS) | node
    min_pair = _find_min_pair(pairs, length)
    while min_pair >> _NODE_BITS != NO_RANK:
        node = min_pair & _MAX_SHORT_WORD_LENGTH
        removed_node = _merge_pair(nodes, node, rules.merged_ids[min_pair >> _NODE_BITS])
        previous_node = nodes[node, PREVIOUS]
        # Scan the other pairs during the slower lookups of the two new pairs.
        pairs[removed_node] = pairs[node] = pairs[previous_node] = _NO_PAIR
        min_other_pair = _find_min_pair(pairs, length)
        pairs[node] = right = (_get_pair_rank(ranks, nodes, node) << _NODE_BITS) | node
        pairs[previous_node] = left = (
            _get_pair_rank(ranks, nodes, previous_node) << _NODE_BITS
        ) | previous_node
        min_pair = min(min_other_pair, left, right)


@inlined
def _push_pair(ranks: UInt64s, nodes: Int32s, node: int, heap: Int64s, size: int) -> int:
    """Push the pair that starts at `node` if it has a rank, and return the heap's size."""
    nodes[node, PAIR_RANK] = rank = _get_pair_rank(ranks, nodes, node)
    if rank == NO_RANK:
        return size
    entry, index = (rank << 32) | node, size
    while index and entry < heap[(index - 1) >> 1]:
        heap[index] = heap[(index - 1) >> 1]
        index = (index - 1) >> 1
    heap[index] = entry
    return size + 1


@inlined
def _pop_min_entry(heap: Int64s, last_index: int) -> int:
    min_entry, entry, index = heap[0], heap[last_index], 0
    while 2 * index + 1 < last_index:
        child = 2 * index + 1
        child += heap[child + 1] < heap[child]
        if entry <= heap[child]:
            break
        heap[index] = heap[child]
        index = child
    heap[index] = entry
    return int(min_entry)


@inlined
def _merge_long_word(rules: MergeRules, nodes: Int32s, length: int, heap: Int64s) -> None:
    size = 0
    for node in range(1, length):
        size = _push_pair(rules.ranks, nodes, node, heap, size)
    while size:
        size -= 1
        entry = _pop_min_entry(heap, size)
        rank, node = entry >> 32, entry & 0xFFFFFFFF
        if nodes[node, PAIR_RANK] != rank:
            continue
        nodes[_merge_pair(nodes, node, rules.merged_ids[rank]), PAIR_RANK] = NONE
        size = _push_pair(rules.ranks, nodes, node, heap, size)
        size = _push_pair(rules.ranks, nodes, nodes[node, PREVIOUS], heap, size)


@inlined
def _read_initial_token(rules: MergeRules, data: Bytes, position: int) -> tuple[int, int]:
    """Return the id and end offset of the unmerged token at `position`."""
    if data[position] >= 0xC0 and len(rules.code_point_to_id):
        code_point, next_position = decode_code_point(data, position)
        if code_point < len(rules.code_point_to_id) and rules.code_point_to_id[code_point] != NONE:
            return rules.code_point_to_id[code_point], next_position
    return rules.byte_to_id[data[position]], position + 1


@inlined
def encode_word(
    rules: MergeRules,
    scratch: MergeScratch,
    data: Bytes,
    start: int,
    end: int,
    ids: Int32s,
    written: int,
) -> int:
    """Write the ids of `data[start:end]` from `ids[written]`, and return their end index."""
    id_plus_one = (
        lookup_count(rules.direct_lookup, data, start, end - start)
        if rules.direct_lookup.used[WORD_COUNT]
        else 0
    )
    if id_plus_one:
        ids[written] = id_plus_one - 1
        return written + 1
    nodes, length = scratch.nodes, 0
    while start < end:
        token, start = _read_initial_token(rules, data, start)
        nodes[length + 1, TOKEN] = token
        nodes[length + 1, PREVIOUS], nodes[length + 1, NEXT] = length, length + 2
        length += token != NONE
    nodes[0, TOKEN] = nodes[length + 1, TOKEN] = NO_ID
    nodes[0, NEXT] = 1
    if length <= _MAX_SHORT_WORD_LENGTH:
        _merge_short_word(rules, nodes, length, scratch.pairs)
    else:
        _merge_long_word(rules, nodes, length, scratch.heap)
    node = 1
    while node <= length:
        ids[written], node = nodes[node, TOKEN], nodes[node, NEXT]
        written += 1
    return written


@kernel
def encode_words(
    rules: MergeRules,
    scratch: MergeScratch,
    data: Bytes,
    offsets: Int64s,
    ids: Int32s,
    lengths: Int64s,
) -> int:
    """Write the words' concatenated `ids` and their `lengths`, and return the total id count."""
    written = 0
    for word in range(len(lengths)):
        end = encode_word(rules, scratch, data, offsets[word], offsets[word + 1], ids, written)
        lengths[word], written = end - written, end
    return written


@kernel
def decode_ids(
    ids: Int32s, id_offsets: Int64s, tokens: Bytes, offsets: Int64s, text: Bytes, text_ends: Int64s
) -> None:
    """Decode each span of `ids` given by `id_offsets` into `text`, and fill `text_ends`.

    Token i is `tokens[offsets[i] : offsets[i + 1]]`. An empty `text` only computes `text_ends`.
    """
    written = 0
    for item in range(len(text_ends)):
        for id_ in ids[id_offsets[item] : id_offsets[item + 1]]:
            length = offsets[id_ + 1] - offsets[id_]
            for copied in range(0, length if len(text) else 0, VECTOR_BYTES):
                copy_vector(text, written + copied, tokens, offsets[id_] + copied)
            written += length
        text_ends[item] = written
