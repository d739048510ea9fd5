"""Count the words of documents: split at special tokens, pre-tokenize and update the table."""

from codetok.kernels.arrays import Bytes, Int64s, SplitTables, TokenLiterals
from codetok.kernels.automaton import BoundaryBuffers
from codetok.kernels.jit import kernel
from codetok.kernels.specials import find_next_token
from codetok.kernels.split import split_words
from codetok.kernels.table import WordHashTable, add_batch, has_capacity

DOCUMENT, POSITION = range(2)


@kernel
def count_documents(
    table: WordHashTable,
    data: Bytes,
    spans: Int64s,
    weights: Int64s,
    cursor: Int64s,
    tables: SplitTables,
    fast_path: int,
    special_tokens: TokenLiterals,
    buffers: BoundaryBuffers,
    bounds: Int64s,
) -> bool:
    """Count the words of the documents in `spans` (start, end), resuming from `cursor`.

    Return False if `table` must grow before the next call.
    """
    for document in range(cursor[DOCUMENT], len(spans)):
        start, end = spans[document, 0], spans[document, 1]
        position = max(start, cursor[POSITION]) if document == cursor[DOCUMENT] else start
        while position < end:
            segment_end, token_end, _ = find_next_token(data, position, end, special_tokens)
            while position < segment_end:
                if not has_capacity(table):
                    cursor[DOCUMENT], cursor[POSITION] = document, position
                    return False
                word_count = split_words(
                    data, position, segment_end, tables, fast_path, buffers, bounds
                )
                add_batch(table, data, bounds, word_count, weights, document, 0)
                position = bounds[word_count]
            position = token_end
    return True
