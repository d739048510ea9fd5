"""Encode documents: split at added tokens, pre-tokenize, and merge words that miss the cache.

The cache uses the keys of `kernels/table`. Viewed as eight int32 values, a slot contains the key,
three ids and the id count. A word that does not fit has an arena entry: its ids, then its bytes if
they do not fit the key. A full cache is cleared, because frequent words are soon cached again.
"""

from typing import NamedTuple

import numpy as np

from codetok.kernels.arrays import Bytes, Int32s, Int64s, SplitTables, TokenLiterals, UInt64s
from codetok.kernels.automaton import REGION_END, REGION_START, BoundaryBuffers
from codetok.kernels.encode import NONE, MergeRules, MergeScratch, encode_word
from codetok.kernels.jit import inlined, kernel, not_inlined
from codetok.kernels.junctions import split_at_numbers, split_at_unmergeable_pairs
from codetok.kernels.simd import copy_int32x4
from codetok.kernels.specials import find_next_token
from codetok.kernels.split import SUPERBPE, UNSPLIT, split_words
from codetok.kernels.table import (
    BATCH_SIZE,
    HOME_SLOT,
    KEY_HIGH,
    KEY_LOW,
    LONG_KEY_FLAG,
    MAX_INLINE_BYTES,
    SLOT_WIDTH,
    allocate_slots,
    matches_stored_bytes,
    prefetch_slots,
    to_signed,
)
from codetok.kernels.utf8 import is_utf8

SKIPPED = -1  # the id count of a document that the kernel did not encode
ID_PADDING = 4  # Ids are copied four at a time, so id arrays need this much padding.

_IDS, _ENTRY, _ID_COUNT = 4, 4, 7  # A slot contains inline ids or an arena offset.
_MAX_INLINE_IDS = 3
_WORD_COUNT, _ARENA_USED = range(2)
_MAX_CACHED_WORD_BYTES = 256
_SPACE = ord(" ")
# Prefix space modes, which `tokenizer/prefix_space` describes.
_PREFIX_NEVER, _PREFIX_NORMALIZED, _PREFIX_UNLESS_ADDED_TOKEN, _PREFIX_AT_START, _PREFIX_ALWAYS = (
    range(5)
)
PREFIX_MODES = {
    "never": _PREFIX_NEVER,
    "normalised": _PREFIX_NORMALIZED,
    "unless-added": _PREFIX_UNLESS_ADDED_TOKEN,
}
PREFIX_MODES |= {"start": _PREFIX_AT_START, "always": _PREFIX_ALWAYS}


class WordCache(NamedTuple):
    """A cache of the ids of each word. Not thread-safe."""

    slots: UInt64s
    slots_int32: Int32s  # a view of the slots
    arena: Int32s
    arena_bytes: Bytes  # a view of the arena
    used: Int64s
    keys: UInt64s  # scratch, as in `WordHashTable`
    bounds: Int64s  # scratch for the pre-tokenizer


def create_word_cache(slot_count: int) -> WordCache:
    """Create an empty cache. `slot_count` must be a power of two."""
    table, arena = (
        allocate_slots(slot_count),
        np.empty(4 * slot_count + 2 * _MAX_CACHED_WORD_BYTES, np.int32),
    )
    scratch = np.empty((BATCH_SIZE, 3), np.uint64), np.empty(BATCH_SIZE, np.int64)
    return WordCache(
        table, table.view(np.int32), arena, arena.view(np.uint8), np.zeros(2, np.int64), *scratch
    )


class TextRules(NamedTuple):
    """Added-token and pre-tokenizer rules.

    An added token's value is its id. A token with the value NONE is encoded as text, and hides the
    added tokens inside it.
    """

    unsupported_tokens: TokenLiterals  # A document that contains one is SKIPPED.
    raw_tokens: TokenLiterals  # added tokens that `tokenizers` matches before normalising
    normalized_tokens: TokenLiterals  # added tokens that it matches in the remaining text
    fast_path: int
    tables: SplitTables  # With SUPERBPE, only used to detect numeric characters.
    junctions: Bytes  # for SUPERBPE and UNSPLIT
    prefix_mode: int  # a value of PREFIX_MODES


@not_inlined
def _handle_cache_miss(
    merges: MergeRules,
    cache: WordCache,
    scratch: MergeScratch,
    data: Bytes,
    word: int,
    slot: np.uint64,
    ids: Int32s,
    written: int,
) -> int:
    """Encode `word`, cache its ids in the empty `slot`, and return their end index in `ids`."""
    start, length = cache.bounds[word], cache.bounds[word + 1] - cache.bounds[word]
    end = encode_word(merges, scratch, data, start, start + length, ids, written)
    if length > _MAX_CACHED_WORD_BYTES:
        return end
    count, slots, used = end - written, cache.slots, cache.used
    if 2 * used[_WORD_COUNT] >= len(slots) or used[_ARENA_USED] + 2 * _MAX_CACHED_WORD_BYTES > len(
        cache.arena
    ):
        for slot_index in range(len(slots)):
            slots[slot_index, KEY_HIGH] = 0
        used[_WORD_COUNT] = used[_ARENA_USED] = 0
        slot = cache.keys[word, HOME_SLOT]
    used[_WORD_COUNT] += 1
    slots[slot, KEY_LOW], slots[slot, KEY_HIGH] = (
        cache.keys[word, KEY_LOW],
        cache.keys[word, KEY_HIGH],
    )
    cache.slots_int32[slot, _ID_COUNT] = count
    if count <= _MAX_INLINE_IDS and length <= MAX_INLINE_BYTES:
        for index in range(count):
            cache.slots_int32[slot, _IDS + index] = ids[written + index]
        return end
    cache.slots_int32[slot, _ENTRY] = entry = used[_ARENA_USED]
    for index in range(count):
        cache.arena[entry + index] = ids[written + index]
    stored_length = length if length > MAX_INLINE_BYTES else 0
    for offset in range(stored_length):
        cache.arena_bytes[4 * (entry + count) + offset] = data[start + offset]
    used[_ARENA_USED] += count + (stored_length + 3) // 4
    return end


@inlined
def _encode_batch(
    merges: MergeRules,
    cache: WordCache,
    scratch: MergeScratch,
    data: Bytes,
    word_count: int,
    ids: Int32s,
    written: int,
) -> int:
    slots, slots_int32, keys, bounds = cache.slots, cache.slots_int32, cache.keys, cache.bounds
    prefetch_slots(slots, keys, data, bounds, word_count)
    for word in range(word_count):
        low, high, slot = keys[word, KEY_LOW], keys[word, KEY_HIGH], keys[word, HOME_SLOT]
        while True:
            if (slots[slot, KEY_LOW] == low) & (slots[slot, KEY_HIGH] == high):
                count = slots_int32[slot, _ID_COUNT]
                if (high < LONG_KEY_FLAG) & (count <= _MAX_INLINE_IDS):
                    copy_int32x4(ids, written, slots_int32, 2 * SLOT_WIDTH * to_signed(slot) + _IDS)
                    written += count
                    break
                entry, length = slots_int32[slot, _ENTRY], bounds[word + 1] - bounds[word]
                arena_offset = 4 * (entry + count)
                if high < LONG_KEY_FLAG or matches_stored_bytes(
                    data, bounds[word], cache.arena_bytes, arena_offset, length
                ):
                    for copied in range(0, count, 4):
                        copy_int32x4(ids, written + copied, cache.arena, entry + copied)
                    written += count
                    break
            elif slots[slot, KEY_HIGH] == 0:
                written = _handle_cache_miss(merges, cache, scratch, data, word, slot, ids, written)
                break
            slot = (slot + np.uint64(1)) & np.uint64(len(slots) - 1)
    return written


@not_inlined
def _find_next_added_token(
    data: Bytes, position: int, end: int, tokens: TokenLiterals
) -> tuple[int, int, int]:
    """Return the start, end and id of the next token whose value is not NONE."""
    while True:
        start, position, id_ = find_next_token(data, position, end, tokens)
        if start == end or id_ != NONE:
            return start, position, id_


@inlined
def _encode_segment(
    rules: TextRules,
    merges: MergeRules,
    cache: WordCache,
    scratch: MergeScratch,
    buffers: BoundaryBuffers,
    data: Bytes,
    position: int,
    end: int,
    ids: Int32s,
    written: int,
) -> int:
    """Encode text that contains no added token.

    Return the end index in `ids`, or the negated size that `scratch` needs if it is too small.
    """
    bounds, run_end = cache.bounds, position
    while position < end:
        if rules.fast_path == SUPERBPE:
            numeric_table = rules.tables.symbols
            word_count, run_end = split_at_numbers(
                data, position, end, numeric_table, rules.junctions, bounds, run_end
            )
        elif rules.fast_path == UNSPLIT:
            word_count = split_at_unmergeable_pairs(data, position, end, rules.junctions, bounds)
        else:
            word_count = split_words(
                data, position, end, rules.tables, rules.fast_path, buffers, bounds
            )
        if bounds[word_count] - position + 2 > len(scratch.nodes):
            return int(position - bounds[word_count])
        written = _encode_batch(merges, cache, scratch, data, word_count, ids, written)
        position = bounds[word_count]
    return written


@inlined
def _needs_normalized_prefix(rules: TextRules, data: Bytes, position: int, end: int) -> bool:
    if rules.prefix_mode == _PREFIX_UNLESS_ADDED_TOKEN:
        start, stop, _ = _find_next_added_token(data, position, end, rules.normalized_tokens)
        return start != position or stop != end
    return rules.prefix_mode == _PREFIX_NORMALIZED and position < end


@inlined
def _encode_document(
    rules: TextRules,
    merges: MergeRules,
    cache: WordCache,
    scratch: MergeScratch,
    buffers: BoundaryBuffers,
    data: Bytes,
    start: int,
    end: int,
    ids: Int32s,
    written: int,
) -> int:
    """Encode one document, with the same return value as `_encode_segment`.

    A prefix space temporarily overwrites the byte before its segment in `data`.
    """
    position = start
    while position < end:
        raw_start, raw_end, raw_id = _find_next_added_token(data, position, end, rules.raw_tokens)
        prefix_position, saved_byte = -1, data[max(position - 1, 0)]
        if _needs_normalized_prefix(rules, data, position, raw_start):
            prefix_position = position = position - 1
            data[prefix_position] = _SPACE
        while position < raw_start and written >= 0:
            segment_end, normalized_end, normalized_id = _find_next_added_token(
                data, position, raw_start, rules.normalized_tokens
            )
            may_add_prefix = rules.prefix_mode == _PREFIX_ALWAYS or (
                rules.prefix_mode == _PREFIX_AT_START and position == start
            )
            if may_add_prefix and position < segment_end and data[position] != _SPACE:
                prefix_position = position = position - 1
                saved_byte, data[prefix_position] = data[prefix_position], _SPACE
            written = _encode_segment(
                rules, merges, cache, scratch, buffers, data, position, segment_end, ids, written
            )
            if prefix_position >= 0:
                data[prefix_position] = saved_byte
            if normalized_id != NONE and written >= 0:
                ids[written] = normalized_id
                written += 1
            position = normalized_end
        if written < 0:
            break
        ids[written], position = raw_id, raw_end
        written += raw_id != NONE
    return written


@kernel
def encode_texts(
    rules: TextRules,
    merges: MergeRules,
    cache: WordCache,
    scratch: MergeScratch,
    buffers: BoundaryBuffers,
    data: Bytes,
    spans: Int64s,
    ids: Int32s,
    lengths: Int64s,
) -> int:
    """Encode the documents in `spans` (start, end) into `ids`, with their id counts in `lengths`.

    The length is SKIPPED for a document that is invalid UTF-8 or contains an unsupported token.
    Return the total id count, or the negated `MergeScratch` size to retry with.
    """
    written = 0
    for document in range(len(lengths)):
        position, end = spans[document, 0], spans[document, 1]
        buffers.region[REGION_START] = buffers.region[REGION_END] = -1
        if (
            not is_utf8(data, position, end)
            or _find_next_added_token(data, position, end, rules.unsupported_tokens)[0] < end
        ):
            lengths[document] = SKIPPED
        else:
            ids_end = _encode_document(
                rules, merges, cache, scratch, buffers, data, position, end, ids, written
            )
            if ids_end < 0:
                return ids_end
            lengths[document], written = ids_end - written, ids_end
    return written
