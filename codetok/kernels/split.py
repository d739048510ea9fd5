"""Split text into words with the pre-tokenizer's automaton or a bit-parallel fast path.

Four pre-tokenizers have a fast path. `_find_word_starts` returns their boundaries in up to 62 ASCII
bytes as a bit mask. Their patterns have no look-behind, so splitting can switch between the fast
path and the automaton at the start of any word.

In a mask, bit i represents byte i of the window. So `mask << 1` marks the bytes just after those in
`mask`, and `mask >> 1` the bytes just before them. Here is GPT-2's rule on one text, with bit 0
written on the left and a dot for each space:

    text                               i f . . x 1 = = . y
    letter                             1 1 0 0 1 0 0 0 0 1
    space                              0 0 1 1 0 0 0 0 1 0
    the first of each other run        1 0 0 0 1 1 1 0 0 1
    ... minus those after a space      1 0 0 0 0 1 1 0 0 0    A space joins the word after it.
    the first of each run of spaces    0 0 1 0 0 0 0 0 1 0
    each space just before a word      0 0 0 1 0 0 0 0 1 0
    starts: OR of the last three rows  1 0 1 1 0 1 1 0 1 0    if|.|.x|1|==|.y
"""

from codetok.kernels.arrays import BOUNDARY_FLAG, Bytes, Int64s, SplitTables
from codetok.kernels.automaton import (
    REGION_END,
    REGION_START,
    BoundaryBuffers,
    find_region_boundaries,
)
from codetok.kernels.jit import inlined, not_inlined
from codetok.kernels.simd import (
    bit_count,
    bit_length,
    count_trailing_zeros,
    match_letters,
    match_range,
)

GPT2, STARCODER, QWEN2, LLAMA3, SUPERBPE, NO_FAST_PATH, UNSPLIT = range(7)
_FAST_PATH_NAMES = ("gpt2", "starcoder", "qwen2", "llama3", "superbpe", None)
FAST_PATHS = {name: fast_path for fast_path, name in enumerate(_FAST_PATH_NAMES)}

_REGION_BYTES = 8192
_FALLBACK_REGION_BYTES = 24
WINDOW_BYTES = 62  # Two bits below 64, so that shifts and carries never reach the sign bit.
_TAB, _LF, _CR, _SPACE, _APOSTROPHE = b"\t\n\r '"
_ZERO, _NINE = b"09"
_S, _T, _M, _D, _R, _V, _E, _L = b"stmdrvel"
_LOWER_CASE_BIT = 0x20


@inlined
def _measure_contraction(data: Bytes, apostrophe: int, end: int, fast_path: int) -> int:
    case_bit = _LOWER_CASE_BIT if fast_path >= QWEN2 else 0
    first_byte = (data[apostrophe + 1] | case_bit) if apostrophe + 1 < end else 0
    second_byte = (data[apostrophe + 2] | case_bit) if apostrophe + 2 < end else 0
    if (first_byte == _S) | (first_byte == _T) | (first_byte == _M) | (first_byte == _D):
        return 2
    is_long = (((first_byte == _R) | (first_byte == _V)) & (second_byte == _E)) | (
        (first_byte == _L) & (second_byte == _L)
    )
    return 3 if is_long else 0


@inlined
def _find_run_starts(mask: int) -> int:
    """Return the lowest bit of each run of set bits in `mask`."""
    return mask & ~(mask << 1)


@inlined
def _find_gpt2_starts(
    letter: int, digit: int, other: int, space: int, blank: int, fast_path: int
) -> int:
    joinable = letter | other | (digit if fast_path == GPT2 else 0)
    runs = _find_run_starts(letter) | _find_run_starts(other) | _find_run_starts(digit)
    starts = (runs & ~(blank << 1)) | _find_run_starts(space) | (space & (joinable >> 1))
    return starts if fast_path == GPT2 else starts | digit


@inlined
def _find_gpt4_starts(
    letter: int, digit: int, other: int, space: int, blank: int, breaks: int
) -> int:
    """Return the word starts for GPT-4's pattern. The caller adds those in runs of digits."""
    # Line breaks that follow a symbol belong to its word. Adding the first bit of such a run
    # carries through the run and clears it, so the bits that change are that run's.
    first_after_symbol = breaks & (other << 1)
    trailing_breaks = ((breaks + first_after_symbol) ^ breaks) & breaks
    indent = space & ~breaks
    before_break, frontier = 0, indent & (breaks >> 1)
    while frontier:
        before_break, frontier = before_break | frontier, indent & (frontier >> 1)
    symbols = _find_run_starts(other) & ~(blank << 1)
    return (
        symbols
        | (_find_run_starts(letter) & ~((symbols | indent) << 1))
        | _find_run_starts(space & ~trailing_breaks)
        | (indent & (breaks << 1) & ~before_break)
        | (indent & ((letter | digit | other) >> 1))
    )


@inlined
def _find_digit_group_starts(digit: int) -> int:
    starts, frontier = 0, _find_run_starts(digit)
    while frontier:
        starts, frontier = starts | frontier, (frontier << 3) & digit & (digit << 1) & (digit << 2)
    return starts


@inlined
def _find_word_starts(data: Bytes, position: int, end: int, fast_path: int) -> int:
    """Return a mask of the word starts after `position` that this window determines.

    A word must start at `position`.
    """
    valid_mask = (
        1
        << min(
            WINDOW_BYTES,
            end - position,
            count_trailing_zeros(match_range(data, position, 0x80, 0xFF)),
        )
    ) - 1
    letter = match_letters(data, position) & valid_mask
    digit = match_range(data, position, _ZERO, _NINE) & valid_mask
    blank = match_range(data, position, _SPACE, _SPACE) & valid_mask
    space = (match_range(data, position, _TAB, _CR) & valid_mask) | blank
    other = valid_mask & ~(letter | digit | space)
    if fast_path >= QWEN2:
        breaks = (
            match_range(data, position, _LF, _LF) | match_range(data, position, _CR, _CR)
        ) & valid_mask
        starts = _find_gpt4_starts(letter, digit, other, space, blank, breaks)
        starts |= digit if fast_path == QWEN2 else _find_digit_group_starts(digit)
    else:
        starts = _find_gpt2_starts(letter, digit, other, space, blank, fast_path)
    apostrophes = match_range(data, position, _APOSTROPHE, _APOSTROPHE) & starts
    while apostrophes:
        bit = count_trailing_zeros(apostrophes)
        length = _measure_contraction(data, position + bit, end, fast_path)
        if length:
            # No word starts inside a contraction, and one starts just after it.
            starts = (starts & ~(2 << bit)) | (1 << min(bit + length, WINDOW_BYTES))
        apostrophes &= apostrophes - 1
    # Whitespace is split depending on the next character, so defer a run that the window truncates.
    decided_mask: int = (1 << bit_length(valid_mask & ~space)) - 1
    return starts & decided_mask & ~1


@inlined
def _add_bounds(bounds: Int64s, word_count: int, position: int, starts: int) -> int:
    start_count: int = bit_count(starts)
    # Writing eight bounds at a time, including unused ones, avoids mispredicted branches.
    for batch_start in range(word_count + 1, word_count + 1 + start_count, 8):
        for index in range(8):
            bounds[batch_start + index] = position + count_trailing_zeros(starts)
            starts &= starts - 1
    return word_count + start_count


@not_inlined
def _split_with_automaton(
    data: Bytes,
    end: int,
    tables: SplitTables,
    min_bytes: int,
    buffers: BoundaryBuffers,
    bounds: Int64s,
    word_count: int,
) -> int:
    """Add the words of the region that contains the last bound, until `bounds` is nearly full."""
    position = bounds[word_count]
    if not buffers.region[REGION_START] <= position < buffers.region[REGION_END]:
        find_region_boundaries(data, position, min_bytes, end, tables, buffers)
    region_start, region_end = buffers.region[REGION_START], buffers.region[REGION_END]
    while position < region_end and word_count + WINDOW_BYTES + 8 < len(bounds):
        valid_mask = (1 << min(WINDOW_BYTES, region_end - position)) - 1
        starts = (
            match_range(buffers.candidates, position + 1 - region_start, BOUNDARY_FLAG, 0xFF)
            & valid_mask
        )
        word_count = _add_bounds(bounds, word_count, position + 1, starts)
        position += WINDOW_BYTES
    return word_count


@inlined
def split_words(
    data: Bytes,
    position: int,
    end: int,
    tables: SplitTables,
    fast_path: int,
    buffers: BoundaryBuffers,
    bounds: Int64s,
) -> int:
    """Split from `position` until `end`, or until `bounds` is nearly full.

    Return the word count. Word i is `data[bounds[i] : bounds[i + 1]]`.
    """
    bounds[0], word_count = position, 0
    while position < end and word_count + WINDOW_BYTES + 8 < len(bounds):
        starts = (
            0 if fast_path == NO_FAST_PATH else _find_word_starts(data, position, end, fast_path)
        )
        if starts:
            word_count = _add_bounds(bounds, word_count, position, starts)
            position += bit_length(starts) - 1
        else:
            min_bytes = _REGION_BYTES if fast_path == NO_FAST_PATH else _FALLBACK_REGION_BYTES
            word_count = _split_with_automaton(
                data, end, tables, min_bytes, buffers, bounds, word_count
            )
            position = bounds[word_count]
    return word_count
