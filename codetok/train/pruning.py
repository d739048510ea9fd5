"""Rank tokens for pruning by their frequency in a corpus."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Iterator
from dataclasses import replace

from codetok.encoding.bpe import Bpe
from codetok.tokenizer.files.ranks import derive_merges
from codetok.tokenizer.loaded import LoadedTokenizer


def drop_redundant_merges(tokenizer: LoadedTokenizer, bpe: Bpe) -> Bpe:
    """Drop the merges that never apply, so that their parts can be pruned.

    Converters list every split of a token as a merge, but encoding uses only one.
    """
    merged_tokens = dict.fromkeys(left + right for left, right in tokenizer.merges)
    base_tokens = (token for token in tokenizer.vocab if len(token) == 1)
    used_merges = set(
        derive_merges({token: rank for rank, token in enumerate([*merged_tokens, *base_tokens])})
    )
    used_merges &= set(tokenizer.merges)
    resolved_tokens = {left + right for left, right in used_merges}
    merges_with_ids = zip(tokenizer.merges, bpe.merges, strict=True)
    merges = [
        ids
        for pair, ids in merges_with_ids
        if pair in used_merges or "".join(pair) not in resolved_tokens
    ]
    return replace(bpe, merges=merges)


def iter_pruning_order(
    bpe: Bpe, frequencies: list[int], ids: Iterable[int], protected_ids: Container[int]
) -> Iterator[int]:
    """Yield the removable `ids` in pruning order, least frequent first.

    Only a leaf is removable: a token that is not part of any remaining merge. Each of its
    occurrences then costs one extra token and counts towards its two parts. Ties go to the higher
    id.
    """
    frequencies = list(frequencies)
    pairs_by_id: dict[int, list[tuple[int, int]]] = defaultdict(list)
    for left, right, merged_id in bpe.merges:
        pairs_by_id[merged_id].append((left, right))
    reference_counts = Counter(part for left, right, _ in bpe.merges for part in (left, right))
    leaves = [
        (frequencies[id_], -id_)
        for id_ in ids
        if not reference_counts[id_] and id_ not in protected_ids
    ]
    heapq.heapify(leaves)
    while leaves:
        id_ = -heapq.heappop(leaves)[1]
        yield id_
        # A converted tiktoken file can list several merges for a token. The parts of the first
        # inherit its frequency.
        for part in pairs_by_id[id_][0] if pairs_by_id[id_] else ():
            frequencies[part] += frequencies[id_]
        for pair in pairs_by_id[id_]:
            for part in pair:
                reference_counts[part] -= 1
                if not reference_counts[part] and part not in protected_ids:
                    heapq.heappush(leaves, (frequencies[part], -part))
