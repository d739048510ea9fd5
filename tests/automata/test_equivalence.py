"""Pre-tokenizer equivalence and shortest counterexamples."""

import random
import re
from itertools import product

import pytest

from codetok import load_tokenizer
from codetok.automata.automaton import load_automaton
from codetok.common.pretokenizers import GPT2, LLAMA3, QWEN2, STARCODER, Pretokenizer
from codetok.tokenizer.pretokenization import (
    WordSegmenter,
    find_fast_path,
    find_llama_cpp_name,
    find_split_counterexample,
    is_split_equivalent,
)
from codetok.verification.compare import compare_tokenizers
from tests.automata.test_boundaries import (
    build_regex_pretokenizer,
    generate_pattern,
    use_empty_cache,  # noqa: F401
)
from tests.support.directories import build_word_merges, write_tokenizer_directory
from tests.support.environment import ROOT


@pytest.mark.slow
def test_counterexample_is_no_longer_than_a_brute_force_result():
    rng = random.Random(0)
    texts = ["".join(text) for size in range(5) for text in product("abAc12 \t\n.中", repeat=size)]
    outcomes = []
    while len(outcomes) < 25:
        pattern = generate_pattern(rng)
        pair = (
            build_regex_pretokenizer(pattern),
            build_regex_pretokenizer(f"{pattern}|{generate_pattern(rng, depth=2)}"),
        )
        if any(isinstance(load_automaton(pretokenizer), str) for pretokenizer in pair):
            continue
        first_segmenter, second_segmenter = map(WordSegmenter, pair)
        brute_force_text = next(
            (
                text
                for text in texts
                if first_segmenter.split_text(text) != second_segmenter.split_text(text)
            ),
            None,
        )
        counterexample = find_split_counterexample(*pair)
        outcomes.append(counterexample is None)
        assert is_split_equivalent(*pair) == (counterexample is None)
        assert counterexample is None or first_segmenter.split_text(
            counterexample
        ) != second_segmenter.split_text(counterexample)
        assert (
            len(counterexample) <= len(brute_force_text)
            if brute_force_text
            else counterexample is None or len(counterexample) > 1
        )
    assert any(outcomes) and not all(outcomes)


@pytest.mark.parametrize(
    ("pattern", "expected_fast_path"),
    [
        (
            r"'(?:[sdmt]|ll|ve|re)| ?\p{L}++| ?\p{N}++| ?[^\s\p{L}\p{N}]++|\s++\z|\s+(?!\S)|\s",
            "gpt2",
        ),
        (GPT2.pattern.replace(r"\p{L}+|", r"\p{L}\p{Letter}*|"), "gpt2"),
        (QWEN2.pattern.replace(r"\s*[\r\n]+", r"\s*[\n\r]"), "qwen2"),
        (QWEN2.identity, "qwen2"),
        (STARCODER.pattern, "starcoder"),
        (LLAMA3.pattern.replace(r"\p{N}{1,3}", r"\p{N}\p{N}?\p{N}?"), "llama3"),
        (LLAMA3.pattern.replace("{1,3}", "{1,3}+"), None),
        ("qq1|" + QWEN2.pattern, None),
    ],
)
def test_find_fast_path_matches_equivalent_patterns(pattern, expected_fast_path):
    assert find_fast_path(build_regex_pretokenizer(pattern)) == expected_fast_path


def test_released_tokenizers_keep_their_fast_path_and_llama_cpp_name():
    for path in (ROOT / "tests/stored").glob("*/*/tokenizer.json"):
        tokenizer = load_tokenizer(path)
        assert find_fast_path(tokenizer.backend.pre_tokenizer) and find_llama_cpp_name(tokenizer)


def test_compare_finds_a_difference_that_no_probe_contains(tmp_path):
    merges = build_word_merges("zqzq")
    baseline, modified, equivalent = (
        load_tokenizer(
            write_tokenizer_directory(
                tmp_path / str(index), *merges, pretokenizer=Pretokenizer("", pattern)
            )
        )
        for index, pattern in enumerate(
            [QWEN2.pattern, f"ж7ж|{QWEN2.pattern}", f"(?:{QWEN2.pattern})"]
        )
    )
    assert [find_llama_cpp_name(tokenizer) for tokenizer in (baseline, modified, equivalent)] == [
        "qwen2",
        None,
        "qwen2",
    ]
    [difference] = compare_tokenizers(baseline, modified).differences
    assert difference.example.text == "ж7ж"
    [difference] = compare_tokenizers(baseline, equivalent).differences
    assert not difference.changes_ids and difference.example is None
    assert re.search(r"\bprov|equivalent", difference.summary)
