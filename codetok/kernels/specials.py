"""Find added tokens in text as `tokenizers` does: leftmost first, then longest."""

from codetok.kernels.arrays import VECTOR_BYTES, Bytes, TokenLiterals
from codetok.kernels.jit import inlined, not_inlined
from codetok.kernels.simd import count_trailing_zeros, match_range


@inlined
def _find_lower_bound(tokens: TokenLiterals, low: int, high: int, depth: int, byte: int) -> int:
    """Return the first token index in [low, high) whose byte at `depth` is at least `byte`."""
    while low < high:
        middle = (low + high) >> 1
        if tokens.data[tokens.offsets[middle] + depth] < byte:
            low = middle + 1
        else:
            high = middle
    return low


@not_inlined
def _match_longest_token(data: Bytes, position: int, end: int, tokens: TokenLiterals) -> int:
    """Return the index of the longest token that matches at `position`, or -1."""
    low, high, longest = 0, len(tokens.values), -1
    for depth in range(end - position):
        # The tokens in [low, high) start with the `depth` bytes matched so far, and are longer.
        low = _find_lower_bound(tokens, low, high, depth, data[position + depth])
        high = _find_lower_bound(tokens, low, high, depth, data[position + depth] + 1)
        if low == high:
            break
        if tokens.offsets[low + 1] - tokens.offsets[low] == depth + 1:
            longest = low
            low += 1
    return longest


@inlined
def find_next_token(
    data: Bytes, position: int, end: int, tokens: TokenLiterals
) -> tuple[int, int, int]:
    """Return the start, end and value of the next token, or `(end, end, -1)` if there is none."""
    prefix_ranges = tokens.prefix_ranges
    for window in range(position, end if len(prefix_ranges) else position, VECTOR_BYTES):
        candidates = 0
        for row in range(len(prefix_ranges)):
            first_byte_mask = match_range(
                data, window, prefix_ranges[row, 0], prefix_ranges[row, 0]
            )
            candidates |= first_byte_mask & match_range(
                data, window + 1, prefix_ranges[row, 1], prefix_ranges[row, 2]
            )
        while candidates:
            start = window + count_trailing_zeros(candidates)
            token = _match_longest_token(data, start, end, tokens)
            if token >= 0:
                length = tokens.offsets[token + 1] - tokens.offsets[token]
                return start, start + length, int(tokens.values[token])
            candidates &= candidates - 1
    return end, end, -1
