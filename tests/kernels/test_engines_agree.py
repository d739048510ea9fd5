"""The fast engine produces the same words and merges as `tokenizers`."""

import os
import random
import subprocess
import sys
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, pre_tokenizers

from codetok.common.pretokenizers import PRETOKENIZERS, create_custom_pretokenizer
from codetok.config import SPECIAL_TOKENS
from codetok.counts.rules import WordRules
from codetok.counts.table import WordTable
from codetok.counts.words import WordCounts
from codetok.tokenizer.build import build_tokenizer
from codetok.tokenizer.bytelevel import to_token_bytes
from codetok.train.merges import learn_merges
from tests.support.corpora import get_merges, read_stdlib_documents, train_reference_bpe
from tests.support.environment import ROOT

PARAMETRIZE_PRETOKENIZERS = pytest.mark.parametrize(
    "pretokenizer", PRETOKENIZERS.values(), ids=PRETOKENIZERS
)
ASCII_FRAGMENTS = [
    *"  \n\n\r\t'''sStreEvlLdm01239aZ_.(<|>\0\x0b\x0c\x1c\x7f",
    "    ",
    "\r\n",
    "'ll",
]
FRAGMENTS = [
    *ASCII_FRAGMENTS,
    *"é中²😀ſ٣\u0301\x85\xa0\u2028\u3000\ufeff\U00010d40\U00011de0",
    "'ſ",
]
RUNS = st.builds(str.__mul__, st.sampled_from(FRAGMENTS), st.integers(1, 140))
TEXTS = st.lists(st.sampled_from(FRAGMENTS) | st.text(max_size=4) | RUNS, max_size=30).map("".join)


def count_with_kernels(texts, pretokenizer, special_tokens=(), normalizer=None):
    table = WordTable()
    table.count_words(
        [text.encode() for text in texts], WordRules(pretokenizer, special_tokens, normalizer)
    )
    return table.drain()[0]


def count_with_tokenizers(texts, hf_pretokenizer):
    words = Counter(word for text in texts for word, _ in hf_pretokenizer.pre_tokenize_str(text))
    return {to_token_bytes(word): count for word, count in words.items()}


def generate_texts(fragments, count):
    rng = random.Random(len(fragments))
    return ["".join(rng.choices(fragments, k=rng.randrange(200))) for _ in range(count)]


@pytest.mark.slow
@PARAMETRIZE_PRETOKENIZERS
@pytest.mark.parametrize("fragments", [ASCII_FRAGMENTS, FRAGMENTS], ids=["ascii", "mixed"])
def test_word_counts_match_the_regex_engine(pretokenizer, fragments):
    texts = generate_texts(fragments, 2000)
    assert dict(count_with_kernels(texts, pretokenizer).items()) == count_with_tokenizers(
        texts, pretokenizer.to_hf_pretokenizer()
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "pretokenizer", [PRETOKENIZERS["starcoder"], PRETOKENIZERS["qwen2"]], ids=["starcoder", "qwen2"]
)
def test_every_code_point_is_classified_like_the_regex_engine(pretokenizer):
    # A character whose class differs from its neighbours' splits their run.
    characters = [
        chr(code_point) for code_point in range(0x110000) if not 0xD800 <= code_point < 0xE000
    ]
    texts = [
        "".join(characters),
        *(separator.join(characters[:0x3100]) for separator in ("a", "1", " ", ".")),
    ]
    assert dict(count_with_kernels(texts, pretokenizer).items()) == count_with_tokenizers(
        texts, pretokenizer.to_hf_pretokenizer()
    )


@pytest.mark.parametrize("name", ["gpt2", "starcoder"])
def test_single_patterns_match_the_built_in_pretokenizers(name):
    digits = [pre_tokenizers.Digits(individual_digits=True)] * (name == "starcoder")
    reference = pre_tokenizers.Sequence([*digits, pre_tokenizers.ByteLevel(add_prefix_space=False)])
    texts = generate_texts(FRAGMENTS, 500)
    assert dict(count_with_kernels(texts, PRETOKENIZERS[name]).items()) == count_with_tokenizers(
        texts, reference
    )


@pytest.mark.slow
@PARAMETRIZE_PRETOKENIZERS
@settings(max_examples=120)
@given(st.lists(TEXTS, min_size=1, max_size=5), st.integers(0, 3), st.none() | st.integers(2, 9))
def test_vocabulary_and_merges_match_bpe_trainer(pretokenizer, texts, min_frequency, max_length):
    is_allowed = max_length and (lambda left, right: len(left + right) <= max_length)
    merges = learn_merges(count_with_kernels(texts, pretokenizer), 200, min_frequency, is_allowed)
    reference = train_reference_bpe(
        texts,
        pretokenizer,
        466,
        min_frequency,
        **({"max_token_length": max_length + 1} if max_length else {}),
    )
    assert merges == get_merges(reference)
    tokenizer = build_tokenizer(merges, pretokenizer, SPECIAL_TOKENS)
    assert tokenizer.get_vocab() == reference.get_vocab()
    assert [
        tokenizer.decode(tokenizer.encode(text).ids, skip_special_tokens=False) for text in texts
    ] == texts


@pytest.mark.slow
@PARAMETRIZE_PRETOKENIZERS
def test_merges_match_bpe_trainer_on_real_code(pretokenizer):
    merges = learn_merges(count_with_kernels(read_stdlib_documents(), pretokenizer), 8000)
    assert len(merges) == 8000
    assert merges == get_merges(train_reference_bpe(read_stdlib_documents(), pretokenizer, 8266))


@pytest.mark.parametrize(
    "pretokenizer",
    [PRETOKENIZERS["qwen2"], create_custom_pretokenizer(r"(?<!\0\0)\S+")],
    ids=["kernel", "regex"],
)
def test_counting_splits_at_the_same_special_tokens_as_encoding(pretokenizer):
    special_tokens = ("<|a|>", "<|a|>b", "|>", "é!")
    texts = generate_texts(["<|a|>", "<|a", "|>", "b", " ", "é", "!", "x" * 30], 300)
    matcher = Tokenizer(models.WordLevel({"?": 0}, "?"))
    matcher.add_special_tokens(list(special_tokens))
    segments = [
        text[start:end]
        for text, encoding in zip(texts, matcher.encode_batch(texts), strict=True)
        for id_, (start, end) in zip(encoding.ids, encoding.offsets, strict=True)
        if id_ == 0
    ]
    expected = count_with_tokenizers(segments, pretokenizer.to_hf_pretokenizer())
    assert dict(count_with_kernels(texts, pretokenizer, special_tokens).items()) == expected


def test_counts_above_32_bits_do_not_overflow():
    words = WordCounts.from_mapping({b"    ": 800_000_000, b"ab": 5, b"xy": 2**33})
    assert learn_merges(words, 9) == [(b"x", b"y"), (b" ", b" "), (b"  ", b"  "), (b"a", b"b")]


def test_learn_merges_handles_a_very_long_word():
    # Quadratic merging would need hours for the second word. benchmarks/scaling.py times it.
    rng, pretokenizer = random.Random(1), PRETOKENIZERS["qwen2"]
    word, long_word = ("".join(rng.choices("ACGT", k=size)) for size in (8000, 2_000_000))
    assert learn_merges(count_with_kernels([word], pretokenizer), 300) == get_merges(
        train_reference_bpe([word], pretokenizer, 566)
    )
    assert len(learn_merges(count_with_kernels([long_word], pretokenizer), 20_000)) == 20_000


@given(st.lists(st.dictionaries(st.binary(min_size=1, max_size=40), st.integers(1, 2**40))))
def test_word_table_sums_added_counts(tables):
    total, expected = WordTable(), Counter()
    for table in tables:
        nul_suffixed = {word + b"\0": count for word, count in table.items()}
        for counts in (table, nul_suffixed):
            total.add(WordCounts.from_mapping(counts))
            expected.update(counts)
    assert dict(total.drain()[0].items()) == expected


@pytest.mark.slow
@pytest.mark.skipif("NUMBA_BOUNDSCHECK" in os.environ, reason="already running with bounds checks")
def test_kernels_stay_in_bounds():
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__]
    command += [ROOT / "tests/kernels/test_json_kernel.py", ROOT / "tests/encoding"]
    command += [ROOT / "tests/kernels/test_bounds.py"]
    command += ["-k", "not code_point"]
    environment = os.environ | {"NUMBA_BOUNDSCHECK": "1"}
    run = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout[-3000:]
