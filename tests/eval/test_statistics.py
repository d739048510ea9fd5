"""Check each statistic against an independently computed value."""

import math
import random
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from codetok.encoding.ids import FlatIds
from codetok.eval.metrics.bigram import compute_bits_per_byte, select_scored_documents
from codetok.eval.metrics.statistics import (
    compute_gini,
    compute_ratio_interval,
    compute_renyi_efficiency,
)


def test_renyi_efficiency_matches_known_distribution():
    # log2(0.5^2.5 + 2 * 0.25^2.5) / -1.5 = log2(0.239277) / -1.5 = 1.37550 bits, of 2.
    assert compute_renyi_efficiency(np.array([2, 1, 1, 0]), 4) == pytest.approx(0.68775, abs=1e-5)
    assert compute_renyi_efficiency(np.full(8, 3), 8) == pytest.approx(1)


@given(st.lists(st.integers(1, 1000), min_size=1, max_size=12))
def test_gini_is_half_the_relative_mean_difference(values):
    differences = sum(abs(a - b) for a in values for b in values)
    assert compute_gini(values) == pytest.approx(differences / (2 * len(values) * sum(values)))


def test_ratio_interval_resamples_documents_in_pairs():
    baseline_counts = np.array([10, 1000, 30, 5000, 70])
    assert compute_ratio_interval(baseline_counts * 2, baseline_counts, seed=0) == (2, 2)


@pytest.mark.parametrize("documents", [400, 30_000])
def test_ratio_interval_matches_delta_method(documents):
    generator = np.random.default_rng(1)
    baseline_counts = generator.integers(50, 500, documents)
    token_counts = (baseline_counts * generator.uniform(0.6, 1.1, documents)).astype(int)
    ratio = token_counts.sum() / baseline_counts.sum()
    error = (
        np.std(token_counts - ratio * baseline_counts)
        / baseline_counts.mean()
        / math.sqrt(documents)
    )
    low, high = compute_ratio_interval(token_counts, baseline_counts, seed=0)
    assert (ratio - low, high - ratio) == pytest.approx((1.96 * error,) * 2, rel=0.12)


def test_interval_and_bits_per_byte_are_none_for_one_document():
    assert compute_ratio_interval(np.array([3]), np.array([4]), seed=0) is None
    assert compute_bits_per_byte(FlatIds.from_lists([[1, 2]]), np.array([2]), 4, seed=0) is None


def test_bits_per_byte_matches_hand_computed_value():
    # Fitted on start,0,1 with 2 tokens: each continuation is (0.25 + 0.75) / 2 = 0.5, and a seen
    # pair is 0.25 + 0.75 * 0.5 = 0.625. Scoring 0,1 takes two of those, over 4 bytes.
    bits = compute_bits_per_byte(FlatIds.from_lists([[0, 1], [0, 1]]), np.array([4, 4]), 2, seed=0)
    assert bits == pytest.approx(-2 * math.log2(0.625) / 4)


def fit_kneser_ney(documents, vocab_size):
    pairs = Counter(pair for ids in documents for pair in zip(["start", *ids], ids, strict=False))
    predecessor_counts = Counter(token for _, token in pairs)

    def compute_probability(context, token):
        base = (
            max(predecessor_counts[token] - 0.75, 0) + 0.75 * len(predecessor_counts) / vocab_size
        ) / len(pairs)
        successor_counts = [count for (first, _), count in pairs.items() if first == context]
        if not successor_counts:
            return base
        return (max(pairs[context, token] - 0.75, 0) + 0.75 * len(successor_counts) * base) / sum(
            successor_counts
        )

    return compute_probability


@pytest.mark.parametrize("seed", range(5))
def test_bits_per_byte_matches_reference_kneser_ney(seed):
    generator = random.Random(seed)
    documents = [generator.choices(range(18), k=generator.randrange(12)) for _ in range(15)]
    sizes = np.array([3 * len(ids) + 1 for ids in documents])
    scored = select_scored_documents(len(documents), seed)
    compute_probability = fit_kneser_ney(
        [ids for ids, s in zip(documents, scored, strict=True) if not s], 20
    )
    for context in ("start", 0, 19):
        assert sum(compute_probability(context, token) for token in range(20)) == pytest.approx(1)
    bits = sum(
        -math.log2(compute_probability(*pair))
        for ids, is_scored in zip(documents, scored, strict=True)
        for pair in zip(["start", *ids], ids, strict=False)
        if is_scored
    )
    assert scored.sum() == 7
    actual = compute_bits_per_byte(FlatIds.from_lists(documents), sizes, 20, seed)
    assert actual == pytest.approx(bits / sizes[scored].sum())
