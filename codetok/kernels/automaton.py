"""Run a pre-tokenizer's automaton forward over a region, then backward to flag word boundaries.

`automata/tables` explains the algorithm. Each step depends on the previous one, so a long region
runs as four interleaved streams. A stream starts from a speculated state and is corrected
afterwards, which takes one or two steps because these automata synchronise quickly.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from codetok.kernels.arrays import BOUNDARY_FLAG, PADDING, Bytes, Int64s, SplitTables
from codetok.kernels.jit import inlined
from codetok.kernels.utf8 import decode_code_point

REGION_START, REGION_END, _REGION_END_STATE = range(3)
_STREAM_COUNT = 4
_MIN_STREAM_BYTES = 32


class BoundaryBuffers(NamedTuple):
    """The word boundaries in one region of one text array. Not thread-safe."""

    region: Int64s  # The offsets at REGION_START and REGION_END are both boundaries.
    transitions: NDArray[np.uint16]  # for each byte
    candidates: Bytes  # for each byte, with BOUNDARY_FLAG set if a word starts there


def allocate_boundary_buffers(max_text_bytes: int) -> BoundaryBuffers:
    """Allocate for the worst case. Most regions are short, and unwritten pages use no memory."""
    size = max_text_bytes + PADDING
    return BoundaryBuffers(np.full(3, -1), np.empty(size, np.uint16), np.empty(size, np.uint8))


@inlined
def read_symbol(data: Bytes, position: int, symbols: Bytes) -> tuple[int, int]:
    """Return the symbol of the character at `position` and the next character's offset."""
    code_point, next_position = decode_code_point(data, position)
    return symbols[code_point], next_position


@inlined
def _get_byte_symbol(data: Bytes, position: int, tables: SplitTables) -> int:
    byte = data[np.uint64(position)]
    if byte < 0x80:
        return int(tables.symbols[byte])
    return tables.width - 1 if byte < 0xC0 else int(read_symbol(data, position, tables.symbols)[0])


@inlined
def _step_forward(
    data: Bytes,
    region_start: int,
    offset: int,
    state: int,
    tables: SplitTables,
    buffers: BoundaryBuffers,
) -> int:
    transition = np.uint64(state + _get_byte_symbol(data, region_start + offset, tables))
    buffers.transitions[np.uint64(offset)] = transition
    return int(tables.forward[transition])


@inlined
def _step_backward(
    offset: int, candidate: int, tables: SplitTables, buffers: BoundaryBuffers
) -> int:
    transition = buffers.transitions[np.uint64(offset)]
    previous_candidate = tables.backward[transition, np.uint64(candidate & (BOUNDARY_FLAG - 1))]
    buffers.candidates[np.uint64(offset)] = previous_candidate
    return int(previous_candidate)


@inlined
def _scan_forward_interleaved(
    data: Bytes,
    region_start: int,
    stream_bytes: int,
    state: int,
    tables: SplitTables,
    buffers: BoundaryBuffers,
) -> int:
    second_state = third_state = fourth_state = tables.width
    for offset in range(stream_bytes):
        state = _step_forward(data, region_start, offset, state, tables, buffers)
        second_state = _step_forward(
            data, region_start, offset + stream_bytes, second_state, tables, buffers
        )
        third_state = _step_forward(
            data, region_start, offset + 2 * stream_bytes, third_state, tables, buffers
        )
        fourth_state = _step_forward(
            data, region_start, offset + 3 * stream_bytes, fourth_state, tables, buffers
        )
    for start in range(stream_bytes, _STREAM_COUNT * stream_bytes, stream_bytes):
        for offset in range(start, start + stream_bytes):
            speculated = buffers.transitions[offset]
            state = _step_forward(data, region_start, offset, state, tables, buffers)
            if buffers.transitions[offset] == speculated:
                break
        state = tables.forward[buffers.transitions[start + stream_bytes - 1]]
    return state


@inlined
def _scan_backward_interleaved(
    stream_bytes: int, candidate: int, tables: SplitTables, buffers: BoundaryBuffers
) -> None:
    first_candidate = second_candidate = third_candidate = 0
    for offset in range(stream_bytes - 1, -1, -1):
        first_candidate = _step_backward(offset, first_candidate, tables, buffers)
        second_candidate = _step_backward(offset + stream_bytes, second_candidate, tables, buffers)
        third_candidate = _step_backward(
            offset + 2 * stream_bytes, third_candidate, tables, buffers
        )
        candidate = _step_backward(offset + 3 * stream_bytes, candidate, tables, buffers)
    for stop in range((_STREAM_COUNT - 1) * stream_bytes, 0, -stream_bytes):
        for offset in range(stop - 1, stop - 1 - stream_bytes, -1):
            speculated = buffers.candidates[offset]
            if (
                _step_backward(offset, buffers.candidates[offset + 1], tables, buffers)
                == speculated
            ):
                break


@inlined
def find_region_boundaries(
    data: Bytes,
    region_start: int,
    min_bytes: int,
    end: int,
    tables: SplitTables,
    buffers: BoundaryBuffers,
) -> None:
    """Flag the word boundaries from `region_start`, which must be a boundary.

    The region covers at least `min_bytes` and extends to a boundary that later text cannot change,
    or to `end`.
    """
    region = buffers.region
    # The start state is 1, and each state is stored as its row offset, `state * width`.
    state = region[_REGION_END_STATE] if region_start == region[REGION_END] else tables.width
    min_bytes = min(min_bytes, end - region_start)
    stream_bytes = (
        min_bytes // _STREAM_COUNT if min_bytes >= _STREAM_COUNT * _MIN_STREAM_BYTES else 0
    )
    if stream_bytes:
        state = _scan_forward_interleaved(data, region_start, stream_bytes, state, tables, buffers)
    size = _STREAM_COUNT * stream_bytes
    while region_start + size < end:
        next_state = _step_forward(data, region_start, size, state, tables, buffers)
        if size >= min_bytes and tables.is_definite_boundary[buffers.transitions[size]]:
            break
        state = next_state
        size += 1
    is_text_end = region_start + size == end
    region[REGION_START] = region_start
    region[REGION_END] = region_start + size
    region[_REGION_END_STATE] = tables.width if is_text_end else state
    candidate = tables.final[state] if is_text_end else _step_backward(size, 0, tables, buffers)
    buffers.candidates[size] = BOUNDARY_FLAG
    for offset in range(size - 1, _STREAM_COUNT * stream_bytes - 1, -1):
        candidate = _step_backward(offset, candidate, tables, buffers)
    if stream_bytes:
        _scan_backward_interleaved(stream_bytes, candidate, tables, buffers)
