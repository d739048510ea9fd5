"""Apply a tokenizer's merges to a table of words."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Self

import numpy as np

from codetok.common.concurrency import get_cpu_count, map_in_threads
from codetok.counts.table import WordTable
from codetok.counts.words import WordCounts
from codetok.encoding.ids import FlatIds
from codetok.errors import InputError
from codetok.kernels.arrays import compute_offsets, join_with_padding, partition_by_size
from codetok.kernels.encode import NONE, MergeRules, allocate_merge_scratch, encode_words
from codetok.kernels.pairs import NO_ID, NO_RANK, build_pair_table
from codetok.tokenizer.build import Merge
from codetok.tokenizer.bytelevel import ALPHABET
from codetok.tokenizer.loaded import LoadedTokenizer

_BYTES_PER_TASK = 1_000_000


@dataclass(frozen=True)
class Bpe:
    tokens: list[bytes]  # by id; empty for an unused id
    merges: list[tuple[int, int, int]]  # (left id, right id, merged id), in rank order
    byte_to_id: list[int]
    direct_lookup: dict[bytes, int]  # words emitted without merging, under `ignore_merges`
    code_point_to_id: dict[int, int]  # multi-byte characters only

    @classmethod
    def from_merges(cls, merges: Sequence[Merge]) -> Self:
        """Build a vocabulary of the 256 bytes followed by `merges`, with no special tokens."""
        tokens = [*(bytes([byte]) for byte in ALPHABET), *(left + right for left, right in merges)]
        ids = {token: id_ for id_, token in enumerate(tokens)}
        triples = [(ids[left], ids[right], ids[left + right]) for left, right in merges]
        return cls(tokens, triples, [ids[bytes([byte])] for byte in range(256)], {}, {})

    @classmethod
    def from_tokenizer(cls, tokenizer: LoadedTokenizer) -> Self:
        alphabet = tokenizer.alphabet
        assert alphabet
        ids = tokenizer.structure.model_vocab
        triples = [(ids[left], ids[right], ids[left + right]) for left, right in tokenizer.merges]
        direct_vocab = ids if tokenizer.structure.options.ignore_merges else {}
        words = {
            alphabet.to_token_bytes(token): id_
            for token, id_ in direct_vocab.items()
            if not alphabet.is_fallback(token)
        }
        characters = zip(map(alphabet.get_multibyte_character, ids), ids.values(), strict=True)
        return cls(
            tokenizer.decoded_bytes,
            triples,
            [ids.get(alphabet.get_byte_token(byte, ids), NONE) for byte in range(256)],
            {word: id_ for word, id_ in words.items() if word},
            {ord(character): id_ for character, id_ in characters if character},
        )

    @cached_property
    def rules(self) -> MergeRules:
        triples = np.fromiter(chain.from_iterable(self.merges), np.int32).reshape(-1, 3)
        if len(self.tokens) > NO_ID or len(triples) >= NO_RANK:
            raise InputError(
                f"The tokenizer exceeds the limit of {NO_ID:,} ids or {NO_RANK:,} merges."
            )
        direct_table = WordTable()
        direct_table.add(
            WordCounts.from_mapping({word: id_ + 1 for word, id_ in self.direct_lookup.items()})
        )
        byte_to_id = np.array(self.byte_to_id, np.int32)
        code_point_to_id = np.full(max(self.code_point_to_id, default=-1) + 1, NONE, np.int32)
        code_point_to_id[list(self.code_point_to_id)] = list(self.code_point_to_id.values())
        merged_ids = triples[:, 2].copy()
        return MergeRules(
            byte_to_id, code_point_to_id, merged_ids, build_pair_table(triples), direct_table.arrays
        )

    def encode(self, words: WordCounts, workers: int | None = None) -> FlatIds:
        rules = self.rules
        data = words.data
        sizes = np.diff(words.offsets)

        def encode_task(task: slice) -> FlatIds:
            offsets = words.offsets[task.start : task.stop + 1].copy()
            scratch = allocate_merge_scratch(int(sizes[task].max()))
            ids = np.empty(offsets[-1] - offsets[0], np.int32)
            lengths = np.empty(len(offsets) - 1, np.int64)
            count = encode_words(rules, scratch, data, offsets, ids, lengths)
            return FlatIds.from_lengths(ids[:count], lengths)

        tasks = partition_by_size(sizes, _BYTES_PER_TASK)
        return FlatIds.concatenate(map_in_threads(encode_task, tasks, workers or get_cpu_count()))

    def find_unreachable(self, ids: Collection[int]) -> list[int]:
        """Return the `ids` whose own bytes do not encode to that single id."""
        tokens = [self.tokens[id_] for id_ in ids]
        expected_ids = np.fromiter(ids, np.int64, len(ids))
        encoded = self.encode(
            WordCounts(join_with_padding(tokens), compute_offsets(tokens), expected_ids)
        )
        first_ids = np.append(encoded.ids, NONE)[encoded.offsets[:-1]]
        return list(expected_ids[(encoded.lengths != 1) | (first_ids != expected_ids)].tolist())


def expand_to_base_tokens(base_size: int, pairs: Sequence[Sequence[int]]) -> list[list[int]]:
    """Expand each token `base_size + i`, the merge of `pairs[i]`, into ids below `base_size`."""
    parts: list[list[int]] = []
    for pair in pairs:
        parts.append(
            [
                base_id
                for id_ in pair
                for base_id in (parts[id_ - base_size] if id_ >= base_size else [id_])
            ]
        )
    return parts
