"""The merge-applying kernel returns the same ids as `tokenizers`."""

import random
from dataclasses import astuple
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, models

from codetok.counts.words import WordCounts
from codetok.encoding.bpe import Bpe
from codetok.tokenizer.alphabets import BYTES
from codetok.tokenizer.audit import find_unreachable_tokens
from codetok.tokenizer.bytelevel import to_token_string
from tests.support.derived import wrap_backend
from tests.support.environment import GPT2, SMOLLM2, require_hub_tokenizer
from tests.support.pages import AWKWARD_TEXTS


def assert_same_ids(tokenizer, words):
    table = WordCounts.from_mapping(dict.fromkeys(words, 1))
    ids, offsets = astuple(Bpe.from_tokenizer(tokenizer).encode(table))
    merge = tokenizer.backend.model.tokenize
    expected = [[token.id for token in merge(to_token_string(word))] for word, _ in table.items()]
    assert [ids[start:end].tolist() for start, end in pairwise(offsets)] == expected


@pytest.mark.parametrize("name", [GPT2, SMOLLM2])
def test_bpe_matches_tokenizers_on_lines_documents_and_missing_bytes(name, unseen):
    lines = [line for text in unseen[:3] for line in text.splitlines(keepends=True)]
    dna = "".join(random.Random(0).choices("ACGT", k=1_100_000 if name == GPT2 else 100))
    texts = [dna, *lines, unseen[0], *AWKWARD_TEXTS, " " * 999, "\x04"]
    assert_same_ids(require_hub_tokenizer(name), [text.encode() for text in texts])


@given(st.randoms(use_true_random=True), st.booleans())
def test_bpe_matches_tokenizers_with_shuffled_and_duplicate_merges(rng, ignore_merges):
    tokens, merges = list("abc"), []
    for _ in range(rng.randrange(25)):
        merges.append((rng.choice(tokens[:9]), rng.choice(tokens[:9])))
        tokens.append("".join(merges[-1]))
    rng.shuffle(merges)
    vocab = {token: id_ for id_, token in enumerate(dict.fromkeys(tokens))}
    tokenizer = wrap_backend(Tokenizer(models.BPE(vocab, merges, ignore_merges=ignore_merges)))
    tokenizer.alphabet = BYTES
    words = [
        "".join(rng.choices("aaabbcd", k=rng.randint(1, 30))) for _ in range(rng.randrange(30))
    ]
    assert_same_ids(tokenizer, [word.encode() for word in words + tokens])
    assert Bpe.from_tokenizer(tokenizer).find_unreachable(
        vocab.values()
    ) == find_unreachable_tokens(tokenizer)
