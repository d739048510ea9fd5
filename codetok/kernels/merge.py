"""BPE merging in time linear in the distinct words, without a hash table of pairs.

All words are stored in one array of cells, with a separator cell between words. A token covers a
run of cells, and its id is in the first and the last, so both neighbours are found in O(1). The
first cell also contains the id of the pair that starts there. All occurrences of a pair are created
together with the newer of its two tokens; after that its count only decreases.
"""

from typing import NamedTuple

from codetok.kernels.arrays import Bytes, Int32s, Int64s
from codetok.kernels.jit import inlined, kernel
from codetok.kernels.simd import prefetch

NONE = -1
# Column indices for each row type. A weight is an index into `MergeState.weights`.
TOKEN, PAIR, WEIGHT = range(3)  # a cell
POSITION, NEIGHBOUR, OCCURRENCE_WEIGHT = range(3)  # one occurrence of a new pair
COUNT, TOKENS, PAIR_ID = range(3)  # a heap entry, whose TOKENS is (left << 32) | right
# A row of `MergeState.neighbour_stats`, for one neighbour of a new token.
TOTAL, OCCURRENCE_COUNT, NEW_PAIR, NEXT_POSITION_INDEX = range(4)
# Indices into `MergeState.scalars`.
PAIR_COUNT, HEAP_SIZE, MIN_COUNT, BEST_TOKENS, BEST_PAIR, NEW_TOKEN = range(6)
_PREFETCH_DISTANCE = 16
_TYPICAL_TOKEN_WIDTH = 4  # of the token on the left, whose first cell is needed too


class MergeState(NamedTuple):
    cells: Int32s
    weights: Int64s
    widths: Int32s  # of each token, in cells
    pair_counts: Int64s
    pair_starts: Int64s  # Pair p occurs at positions[pair_starts[p] : pair_starts[p + 1]].
    positions: Int32s  # ascending for each pair, so that "aaa" merges from the left
    heap: Int64s  # An entry's count may be stale, but is never too low.
    scalars: Int64s
    left_occurrences: Int32s  # This and the fields below are scratch space.
    right_occurrences: Int32s
    neighbour_stats: Int64s
    neighbours: Int32s


@inlined
def _has_higher_priority(count: int, tokens: int, heap: Int64s, entry: int) -> bool:
    """Return whether a pair outranks `entry`. Ties go to the smallest ids, as in BpeTrainer."""
    tied = (count == heap[entry, COUNT]) & (tokens < heap[entry, TOKENS])
    return bool((count > heap[entry, COUNT]) | tied)


@inlined
def _set_entry(heap: Int64s, entry: int, count: int, tokens: int, pair: int) -> None:
    heap[entry, COUNT], heap[entry, TOKENS], heap[entry, PAIR_ID] = count, tokens, pair


@inlined
def _move_entry(heap: Int64s, entry: int, source: int) -> int:
    _set_entry(heap, entry, heap[source, COUNT], heap[source, TOKENS], heap[source, PAIR_ID])
    return source


@inlined
def _push_entry(heap: Int64s, size: int, count: int, tokens: int, pair: int) -> None:
    entry = size
    while entry and _has_higher_priority(count, tokens, heap, (entry - 1) >> 1):
        entry = _move_entry(heap, entry, (entry - 1) >> 1)
    _set_entry(heap, entry, count, tokens, pair)


@inlined
def _replace_top(heap: Int64s, size: int, count: int, tokens: int, pair: int) -> None:
    entry = 0
    while 2 * entry + 1 < size:
        child = 2 * entry + 1
        if child + 1 < size:
            child += _has_higher_priority(
                heap[child + 1, COUNT], heap[child + 1, TOKENS], heap, child
            )
        if _has_higher_priority(count, tokens, heap, child):
            break
        entry = _move_entry(heap, entry, child)
    _set_entry(heap, entry, count, tokens, pair)


@inlined
def _pop_best_pair(state: MergeState) -> int:
    heap, scalars = state.heap, state.scalars
    while scalars[HEAP_SIZE]:
        queued_count, tokens, pair = heap[0, COUNT], heap[0, TOKENS], heap[0, PAIR_ID]
        count = state.pair_counts[pair]
        if scalars[MIN_COUNT] <= count < queued_count:
            _replace_top(heap, scalars[HEAP_SIZE], count, tokens, pair)
            continue
        scalars[HEAP_SIZE] = last = scalars[HEAP_SIZE] - 1
        _replace_top(heap, last, heap[last, COUNT], heap[last, TOKENS], heap[last, PAIR_ID])
        if count == queued_count:
            scalars[BEST_TOKENS] = tokens
            return int(pair)
    return NONE


@inlined
def _create_pairs(
    state: MergeState, occurrences: Int32s, count: int, token_bits: int, shift: int
) -> None:
    """Create the pairs of one token with its neighbours on one side.

    A pair's TOKENS is `token_bits | (neighbour << shift)`, so `shift` is 32 for left neighbours.
    """
    stats, scalars, neighbour_count = state.neighbour_stats, state.scalars, 0
    for row in range(count):
        neighbour = occurrences[row, NEIGHBOUR]
        state.neighbours[neighbour_count] = neighbour
        neighbour_count += stats[neighbour, OCCURRENCE_COUNT] == 0
        stats[neighbour, TOTAL] += state.weights[occurrences[row, OCCURRENCE_WEIGHT]]
        stats[neighbour, OCCURRENCE_COUNT] += 1
    for index in range(neighbour_count):
        neighbour = state.neighbours[index]
        total, pair = stats[neighbour, TOTAL], NONE
        if total >= scalars[MIN_COUNT]:  # A rarer pair can never be merged.
            pair = scalars[PAIR_COUNT]
            state.pair_counts[pair] = total
            state.pair_starts[pair + 1] = (
                state.pair_starts[pair] + stats[neighbour, OCCURRENCE_COUNT]
            )
            stats[neighbour, NEXT_POSITION_INDEX] = state.pair_starts[pair]
            _push_entry(
                state.heap, scalars[HEAP_SIZE], total, token_bits | (neighbour << shift), pair
            )
            scalars[PAIR_COUNT] += 1
            scalars[HEAP_SIZE] += 1
        stats[neighbour, NEW_PAIR] = pair
    for row in range(count):
        prefetch(state.cells, 3 * occurrences[min(row + _PREFETCH_DISTANCE, count - 1), POSITION])
        neighbour, position = occurrences[row, NEIGHBOUR], occurrences[row, POSITION]
        pair = stats[neighbour, NEW_PAIR]
        if pair != NONE:
            state.cells[position, PAIR] = pair
            state.positions[stats[neighbour, NEXT_POSITION_INDEX]] = position
            stats[neighbour, NEXT_POSITION_INDEX] += 1
    for index in range(neighbour_count):
        stats[state.neighbours[index], TOTAL] = stats[state.neighbours[index], OCCURRENCE_COUNT] = 0


@inlined
def _record_occurrence(
    occurrences: Int32s, row: int, position: int, neighbour: int, weight: int
) -> int:
    """Record an occurrence unless `neighbour` is a separator, and return the next free row."""
    occurrences[row, POSITION], occurrences[row, NEIGHBOUR] = position, neighbour
    occurrences[row, OCCURRENCE_WEIGHT] = weight
    return row + (neighbour != NONE)


@inlined
def _remove_occurrence(state: MergeState, position: int, weight: int) -> None:
    pair = state.cells[position, PAIR]
    if pair != NONE:
        state.pair_counts[pair] -= weight
        state.cells[position, PAIR] = NONE


@kernel
def initialize_cells(
    tokens: Bytes | Int32s,
    offsets: Int64s,
    weights: Int32s,
    cells: Int32s,
    pair_start_counts: Int64s,
) -> None:
    """Fill the cells, and count the pairs that each token starts."""
    cells[0, TOKEN] = NONE
    for word in range(len(weights)):
        end = offsets[word + 1]
        for index in range(offsets[word], end):
            cell = index + word + 1
            cells[cell, TOKEN], cells[cell, PAIR] = tokens[index], NONE
            cells[cell, WEIGHT] = weights[word]
            pair_start_counts[tokens[index]] += index + 1 < end
        cells[end + word + 1, TOKEN] = NONE


@kernel
def create_initial_pairs(state: MergeState, next_indices: Int64s) -> None:
    """Create the initial pairs. Token t's positions are written from index `next_indices[t]`."""
    cells = state.cells
    for position in range(len(cells) - 1):
        if cells[position, TOKEN] != NONE and cells[position + 1, TOKEN] != NONE:
            state.positions[next_indices[cells[position, TOKEN]]] = position
            next_indices[cells[position, TOKEN]] += 1
    start = 0
    for token in range(len(next_indices)):
        end = next_indices[token]
        for index in range(start, end):
            prefetch(cells, 3 * state.positions[min(index + _PREFETCH_DISTANCE, end - 1)])
            position = state.positions[index]
            _record_occurrence(
                state.right_occurrences,
                index - start,
                position,
                cells[position + 1, TOKEN],
                cells[position, WEIGHT],
            )
        # This overwrites only entries of `state.positions` that have already been read.
        _create_pairs(state, state.right_occurrences, end - start, token << 32, 0)
        start = end


@inlined
def _apply_merge(state: MergeState, pair: int, new_token: int) -> None:
    cells, widths = state.cells, state.widths
    first_width = widths[state.scalars[BEST_TOKENS] >> 32]
    widths[new_token] = width = first_width + widths[state.scalars[BEST_TOKENS] & 0xFFFFFFFF]
    left_count = right_count = 0
    end = state.pair_starts[pair + 1]
    for index in range(state.pair_starts[pair], end):
        prefetch_position = state.positions[min(index + _PREFETCH_DISTANCE, end - 1)]
        prefetch(cells, 3 * (prefetch_position - _TYPICAL_TOKEN_WIDTH))
        prefetch(cells, 3 * prefetch_position)
        prefetch(cells, 3 * (prefetch_position + width))
        position = state.positions[index]
        if cells[position, PAIR] != pair:
            continue
        weight, left = cells[position, WEIGHT], cells[position - 1, TOKEN]
        if left == new_token:  # The previous occurrence recorded this position's old token.
            state.right_occurrences[right_count - 1, NEIGHBOUR] = new_token
        elif left != NONE:
            _remove_occurrence(state, position - widths[left], state.weights[weight])
            left_count = _record_occurrence(
                state.left_occurrences, left_count, position - widths[left], left, weight
            )
        _remove_occurrence(state, position + first_width, state.weights[weight])
        right_count = _record_occurrence(
            state.right_occurrences, right_count, position, cells[position + width, TOKEN], weight
        )
        cells[position, PAIR] = NONE
        cells[position, TOKEN] = cells[position + width - 1, TOKEN] = new_token
    _create_pairs(state, state.left_occurrences, left_count, new_token, 32)
    _create_pairs(state, state.right_occurrences, right_count, new_token << 32, 0)


@kernel
def merge_and_select_next(state: MergeState) -> int:
    """Merge BEST_PAIR into NEW_TOKEN, unless that is NONE, and select the next pair.

    Return the next pair's TOKENS, or NONE if no pair remains.
    """
    scalars = state.scalars
    if scalars[NEW_TOKEN] != NONE:
        _apply_merge(state, scalars[BEST_PAIR], scalars[NEW_TOKEN])
    scalars[BEST_PAIR] = _pop_best_pair(state)
    return NONE if scalars[BEST_PAIR] == NONE else int(scalars[BEST_TOKENS])
