"""Check each metric on inputs that are small enough to count by hand."""

import json
import keyword
import string
from collections import Counter
from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from codetok import load_tokenizer
from codetok.common.pretokenizers import GPT2, QWEN2, SUPERBPE
from codetok.counts.words import WordCounts
from codetok.encoding.encoder import Encoder
from codetok.encoding.ids import FlatIds
from codetok.encoding.offsets import compute_token_spans
from codetok.eval.metrics.code import CodeTotals, lex_documents
from codetok.eval.metrics.fim import Excerpt, inspect_fim_tokens, measure_fim, sample_excerpts
from codetok.eval.metrics.probes import measure_probes
from codetok.eval.metrics.rare import count_token_occurrences, measure_rare_tokens
from codetok.eval.metrics.vocabulary import measure_vocabulary
from codetok.filters.secrets.tokens import is_secret_like
from codetok.fim import FimFormat
from codetok.fim.spans import FimParts
from codetok.tokenizer.loaded import LoadedTokenizer
from tests.support.corpora import read_stdlib_documents
from tests.support.environment import GPT2 as GPT2_ID
from tests.support.environment import require_hub_tokenizer
from tests.support.tiny import build_tiny_tokenizer


def compute_code_metrics(tokenizer, *texts):
    totals = CodeTotals()
    totals.add(lex_documents(texts), tokenizer, FlatIds.from_lists(tokenizer.encode_batch(texts)))
    return totals.to_metrics("tiny", [])


@pytest.mark.parametrize("is_summed", [True, False], ids=["summed offsets", "library offsets"])
def test_code_metrics_count_tokens_per_construct(is_summed):
    tokenizer = build_tiny_tokenizer(" | ", "  |  ", "i|f", "_|b", ":|\n")
    if not is_summed:
        tokenizer.alphabet = None
    text = "if a_b:\n     AB = 12 # é\r\n    fooBar()\n"
    code = compute_code_metrics(tokenizer, "Only prose.", text, text)
    assert (code.documents, code.bytes) == (2, 2 * 40)
    tokens_by_construct = {
        name: cost.tokens_each for name, cost in (code.constructs | code.indentation).items()
    }
    assert tokens_by_construct == {
        "keywords": 1,
        "snake_case": 2,  # a, _b
        "SCREAMING_CASE": 2,
        "CamelCase": 6,
        "numbers": 2,
        "comments": 4,  # the sign, a space, and two bytes
        "CRLF": 5,  # \r, \n, two spaces, a space, and the space before fooBar
        "all indented lines": 3.5,  # First indent: 4 + 1 spaces; its \n merges with the colon.
    }
    assert code.constructs["comments"].count == 2


def test_lexer_alignment_allows_at_most_one_leading_space():
    text = "x = f(y)\n"  # Lexical tokens: x = f ( y )
    assert compute_code_metrics(build_tiny_tokenizer(" |=", " |f"), text).lexer_alignment == 1
    assert compute_code_metrics(build_tiny_tokenizer("(|y"), text).lexer_alignment == 4 / 6
    assert compute_code_metrics(build_tiny_tokenizer(")|\n"), text).lexer_alignment == 5 / 6
    assert (
        compute_code_metrics(
            build_tiny_tokenizer(" | ", "  |y", pretokenizer=SUPERBPE), "x =  y"
        ).lexer_alignment
        == 2 / 3
    )


@given(st.lists(st.text(max_size=30), max_size=5))
def test_token_spans_split_text_into_token_bytes(texts):
    tokenizer = build_tiny_tokenizer("0|0", " | ", "a|b")
    encoded = FlatIds.from_lists(tokenizer.encode_batch(texts))
    spans = compute_token_spans(tokenizer, texts, [encoded[index] for index in range(len(texts))])
    for index, text in enumerate(texts):
        token_slice, prefix_text = (
            slice(*encoded.offsets[index : index + 2]),
            "".join(texts[: index + 1]),
        )
        pieces = [
            prefix_text.encode()[a:b]
            for a, b in zip(spans.starts[token_slice], spans.ends[token_slice], strict=True)
        ]
        assert pieces == [tokenizer.token_bytes[id_] for id_ in tokenizer.encode(text)]


def test_keywords_and_probes_of_gpt2_agree_with_its_vocabulary():
    gpt2 = require_hub_tokenizer(GPT2_ID)
    probes = measure_probes(Encoder(gpt2))
    assert probes.split_keywords == [word for word in keyword.kwlist if word not in gpt2.vocab]
    assert probes.split_keywords_after_space == [
        word for word in keyword.kwlist if f"Ġ{word}" not in gpt2.vocab
    ]
    # With no whitespace merges, 2 more spaces at each of 8 levels are 16 more tokens.
    assert len(probes.tokens["4 spaces"]) - len(probes.tokens["2 spaces"]) == 16
    assert not probes.whitespace_merges


def test_measure_fim_counts_unstable_cursors_and_layout_overhead():
    tokenizer, text = build_tiny_tokenizer("a|b", "c|d", ":|\n"), "abcd:\nab\n"  # ab cd :\n ab \n
    layouts = {
        name: FimFormat().arrange(FimParts("a", "bc", "d:\nab\n"), name)
        for name in ("psm", "spm", "spm-joined")
    }
    cursors = [{"cursor_anywhere": a, "cursor_at_line_end": b} for a, b in [(1, 5), (2, 8), (4, 8)]]
    cursors.append({"cursor_anywhere": 6})
    fim = measure_fim(
        Encoder(tokenizer), [Excerpt(text, offsets, layouts) for offsets in cursors], []
    )
    assert (fim.cursor_anywhere, fim.cursor_at_line_end) == (1 / 4, 1 / 3)
    # Three markers, and both FIM boundaries split a token.
    assert fim.extra_tokens == {"psm": 5, "spm": 5, "spm-joined": 5}


def test_byte_tokenizer_has_marker_only_overhead_and_stable_cursors():
    excerpts = sample_excerpts(read_stdlib_documents()[:3], seed=0)
    assert excerpts == sample_excerpts(read_stdlib_documents()[:3], seed=0)
    assert all(
        e.text[offset] == "\n" for e in excerpts if (offset := e.cursors.get("cursor_at_line_end"))
    )
    fim = measure_fim(Encoder(build_tiny_tokenizer()), excerpts[:50], [])
    assert (fim.cursor_anywhere, fim.cursor_at_line_end) == (0, 0)
    header_length = len("owner/project\n" + "src/main.py\n")
    assert fim.extra_tokens == {
        "psm": 3,
        "spm": 3,
        "spm-joined": 3,
        "repository": 5 + header_length,
    }


def test_fim_token_missing_from_added_tokens_is_not_atomic():
    tokenizer = build_tiny_tokenizer()
    spec = json.loads(tokenizer.definition) | {
        "added_tokens": json.loads(tokenizer.definition)["added_tokens"][:1]
    }
    tokens = inspect_fim_tokens(LoadedTokenizer("broken", json.dumps(spec)))
    assert [(t.token, t.atomic) for t in tokens if t.role in ("prefix", "end")] == [
        ("<|fim_prefix|>", False),
        ("<|endoftext|>", True),
    ]


def test_measure_vocabulary_reports_usage_and_audit():
    tokenizer = build_tiny_tokenizer("y|z", "x|y", "xy|z")
    token_counts = np.zeros(269, np.int64)
    token_counts[[20, 30, 40]] = 2, 1, 1
    vocabulary = measure_vocabulary(Encoder(tokenizer), token_counts, 9)
    assert (vocabulary.used, vocabulary.utilisation) == (3, 3 / 269)
    assert vocabulary.coverage[:3] == [(1, 0.5), (2, 0.75), (4, 1)]
    assert vocabulary.unreachable.examples == ["xyz"]
    assert vocabulary.partial_utf8.count == 128
    assert (vocabulary.longest[0], vocabulary.longest_bytes) == ("xyz", 3)


@pytest.mark.parametrize("pretokenizer", [QWEN2, GPT2], ids=["qwen2", "gpt2"])
def test_token_counts_from_word_counts_match_encoded_corpus(trained, pretokenizer):
    tokenizer, texts = load_tokenizer(trained(pretokenizer.name)), read_stdlib_documents()[:6]
    split = pretokenizer.build_split_function()
    counts = Counter(word for text in texts for word in split(text))
    token_counts = count_token_occurrences(tokenizer, [WordCounts.from_mapping(counts)])
    ids = [id_ for text in texts for id_ in tokenizer.encode(text)]
    assert len(counts) > 2000
    assert token_counts.tolist() == np.bincount(ids, minlength=tokenizer.vocab_size).tolist()


def test_rare_tokens_are_learned_tokens_below_threshold():
    tokenizer = build_tiny_tokenizer("a|b", "ab|c", "x|y", "p|q")
    token_counts = count_token_occurrences(
        tokenizer, [WordCounts.from_mapping({b"abc": 500, b"ab": 9, b"xy": 10})]
    )
    rare = measure_rare_tokens(tokenizer, token_counts)
    assert (rare.tokens.examples, rare.share, rare.training_tokens) == (["pq", "ab"], 0.5, 519)
    assert measure_rare_tokens(tokenizer, token_counts, superwords=1).tokens.examples == ["ab"]
    assert measure_rare_tokens(tokenizer, token_counts * 10**10).below == 519_000


@pytest.mark.parametrize(
    "token",
    [
        "d41d8cd98f00b204",
        " jane@example.com",
        "AKIA" + "EXAMPLEKEY12",
        "qZxKbTwMnRfLpYvH",
        "eyJhbGciOiJIUzI1",
    ],
)
def test_is_secret_like_matches_keys_hashes_and_addresses(token):
    assert is_secret_like(token.encode())


@pytest.mark.parametrize(
    "token",
    [
        "getElementsByTagName",
        "XMLHttpRequest",
        "abcdefghijklmnop",
        "ffffffffffffffff",
        "0123456789abcdef",
        "@pytest.mark",
        "hf_hub_download",
        "Conv2DTranspose",
        "HttpServletRequest",
        " highlightthickness",
        "=" * 64,
    ],
)
def test_is_secret_like_ignores_identifiers_and_padding(token):
    assert not is_secret_like(token.encode())


def test_is_secret_like_ignores_alphabet_substrings():
    alphabet = (string.ascii_letters + string.digits).encode()
    substrings = [alphabet[first:last] for first, last in combinations(range(len(alphabet) + 1), 2)]
    assert list(filter(is_secret_like, substrings)) == []
