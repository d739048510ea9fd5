"""Statistical functions used by the metrics."""

import numpy as np
from numpy.typing import ArrayLike

from codetok.kernels.arrays import Int64s

BOOTSTRAP_RESAMPLES = 2_000
RENYI_ORDER = 2.5
# Larger datasets are randomly partitioned into this many groups to bound the bootstrap's cost.
_MAX_GROUPS = 2_000


def compute_ratio_interval(
    counts: Int64s, baseline_counts: Int64s, seed: int
) -> tuple[float, float] | None:
    """Return the 95% paired bootstrap interval of sum(counts) / sum(baseline_counts).

    Return None for fewer than two documents.
    """
    if len(counts) < 2:
        return None
    random = np.random.default_rng(seed)
    group_count = min(len(counts), _MAX_GROUPS)
    group_indices = random.permutation(len(counts)) % group_count
    resamples = random.integers(group_count, size=(BOOTSTRAP_RESAMPLES, group_count))
    numerators, denominators = (
        np.bincount(group_indices, values)[resamples].sum(axis=1)
        for values in (counts, baseline_counts)
    )
    low, high = np.percentile(numerators / np.maximum(denominators, 1), [2.5, 97.5])
    return float(low), float(high)


def compute_renyi_efficiency(counts: Int64s, vocab_size: int) -> float:
    if not counts.any() or vocab_size < 2:
        return 0.0
    probabilities = counts[counts > 0] / counts.sum()
    entropy = np.log2(np.sum(probabilities**RENYI_ORDER)) / (1 - RENYI_ORDER)
    return float(entropy / np.log2(vocab_size))


def compute_gini(values: ArrayLike) -> float:
    """Return the Gini coefficient: 0 for equal values, and near 1 if one value dominates."""
    sorted_values = np.sort(np.asarray(values, np.float64))
    count = len(sorted_values)
    weights = 2 * np.arange(1, count + 1) - count - 1
    return compute_ratio(float(weights @ sorted_values), count * float(sorted_values.sum()))


def compute_ratio(numerator: float, denominator: float) -> float:
    """Return the quotient, or 0 if `denominator` is 0, so that results remain valid JSON."""
    return numerator / denominator if denominator else 0.0
