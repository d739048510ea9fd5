"""Bits per byte of a bigram model: unlike compression, it rewards predictable tokens."""

import numpy as np
from numpy.typing import NDArray

from codetok.encoding.ids import FlatIds
from codetok.eval.datasets.data import EvalDataset
from codetok.eval.result import BigramMetrics
from codetok.kernels.arrays import Int64s
from codetok.tokenizer.loaded import LoadedTokenizer

DISCOUNT = 0.75


def select_scored_documents(document_count: int, seed: int) -> NDArray[np.bool_]:
    """Return a mask that selects half of the documents for scoring, independent of tokenizer."""
    return np.random.default_rng(seed).permutation(document_count) < document_count // 2


def compute_bits_per_byte(
    encoded: FlatIds, sizes: Int64s, vocab_size: int, seed: int
) -> float | None:
    """Fit on a seeded half of the documents and score the other. Return None if a half is empty."""
    scored = select_scored_documents(len(sizes), seed)
    is_scored = np.repeat(scored, encoded.lengths)
    if is_scored.all() or not is_scored.any():
        return None
    previous = np.roll(encoded.ids, 1).astype(np.int64)
    previous[encoded.offsets[:-1][encoded.lengths > 0]] = vocab_size  # start-of-document context
    pairs = previous * vocab_size + encoded.ids
    return _compute_kneser_ney_bits(pairs[~is_scored], pairs[is_scored], vocab_size) / int(
        sizes[scored].sum()
    )


def _compute_kneser_ney_bits(fitted: Int64s, scored: Int64s, vocab_size: int) -> float:
    """Return the total bits of `scored` under interpolated Kneser-Ney fitted on `fitted`.

    The model backs off to a uniform distribution, so no token has zero probability.
    """
    fitted_pairs, counts = np.unique(fitted, return_counts=True)
    contexts, tokens = np.divmod(fitted_pairs, vocab_size)
    context_counts = np.bincount(contexts, counts, minlength=vocab_size + 1)
    successor_counts = np.bincount(contexts, minlength=vocab_size + 1)
    predecessor_counts = np.bincount(tokens, minlength=vocab_size)
    uniform_mass = DISCOUNT * np.count_nonzero(predecessor_counts) / vocab_size
    continuation = (np.maximum(predecessor_counts - DISCOUNT, 0) + uniform_mass) / len(fitted_pairs)

    pairs, pair_counts = np.unique(scored, return_counts=True)
    context, token = np.divmod(pairs, vocab_size)
    indices = np.searchsorted(fitted_pairs, pairs).clip(max=len(fitted_pairs) - 1)
    discounted = np.where(fitted_pairs[indices] == pairs, counts[indices] - DISCOUNT, 0)
    interpolated = discounted + DISCOUNT * successor_counts[context] * continuation[token]
    probability = np.where(
        context_counts[context] > 0,
        interpolated / context_counts[context].clip(min=1),
        continuation[token],
    )
    return float(-(pair_counts @ np.log2(probability)))


def measure_prediction(
    tokenizer: LoadedTokenizer, data: EvalDataset, encoded: FlatIds, seed: int
) -> BigramMetrics | None:
    bits = compute_bits_per_byte(encoded, data.sizes, tokenizer.vocab_size, seed)
    if bits is None:
        return None
    scored_bytes = int(data.sizes[select_scored_documents(len(data.sizes), seed)].sum())
    return BigramMetrics(
        tokenizer.name, data.name, bits, data.info.bytes - scored_bytes, scored_bytes
    )
