"""Compute token frequencies in the training corpus from its word counts."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from codetok.artefact.manifest import COUNTS_FILE, UNSCALED_COUNTS_FILE, Manifest
from codetok.counts.file import read_counts
from codetok.counts.words import WordCounts
from codetok.encoding.bpe import Bpe
from codetok.errors import InputError
from codetok.eval.metrics.statistics import compute_ratio
from codetok.eval.metrics.vocabulary import build_token_examples
from codetok.eval.result import RareTokenMetrics
from codetok.kernels.arrays import Int64s
from codetok.tokenizer.loaded import LoadedTokenizer

# A token is rare below 10 occurrences or 1 per 10 million tokens, whichever is greater.
_MIN_OCCURRENCES = 10
_TOKENS_PER_OCCURRENCE = 10_000_000
# Every BPE vocabulary has some rare tokens: the intermediate merges of longer tokens.
MAX_RARE_FRACTION = 0.10


def read_training_counts(directory: Path, manifest: Manifest) -> Iterator[WordCounts]:
    """Read the unweighted word counts, because source weights only repeat existing examples."""
    is_weighted = len(manifest.sources) > 1 and any(s.weight for s in manifest.sources)
    name = (
        UNSCALED_COUNTS_FILE
        if is_weighted or UNSCALED_COUNTS_FILE in manifest.files
        else COUNTS_FILE
    )
    if not (directory / name).is_file():
        raise InputError(f"The tokenizer directory has no {name}. Train again to create it.")
    return read_counts(directory / name)


def count_token_occurrences(tokenizer: LoadedTokenizer, batches: Iterable[WordCounts]) -> Int64s:
    """Return the number of occurrences of each id in the corpus that `batches` counts."""
    bpe = Bpe.from_tokenizer(tokenizer)
    token_counts = np.zeros(tokenizer.vocab_size, np.int64)
    for words in batches:
        token_counts += bpe.encode(words).count_occurrences(words.counts, len(token_counts))
    return token_counts


def find_rare_ids(
    tokenizer: LoadedTokenizer, token_counts: Int64s, superwords: int = 0
) -> list[int]:
    """Return the ids of learned tokens below the rare threshold, rarest first."""
    learned_ids = np.array(_list_learned_ids(tokenizer, superwords), np.int64)
    rare_ids = learned_ids[token_counts[learned_ids] < _compute_rare_threshold(token_counts)]
    return list(rare_ids[np.argsort(token_counts[rare_ids], kind="stable")].tolist())


def measure_rare_tokens(
    tokenizer: LoadedTokenizer, token_counts: Int64s, superwords: int = 0
) -> RareTokenMetrics:
    """Measure rare tokens, excluding superwords, which word counts cannot contain."""
    ids = find_rare_ids(tokenizer, token_counts, superwords)
    learned_count = len(_list_learned_ids(tokenizer, superwords))
    rare_fraction = compute_ratio(len(ids), learned_count)
    return RareTokenMetrics(
        _compute_rare_threshold(token_counts),
        int(token_counts.sum()),
        learned_count,
        rare_fraction,
        build_token_examples(tokenizer, ids),
    )


def _compute_rare_threshold(token_counts: Int64s) -> int:
    return max(_MIN_OCCURRENCES, int(token_counts.sum()) // _TOKENS_PER_OCCURRENCE)


def _list_learned_ids(tokenizer: LoadedTokenizer, superwords: int) -> list[int]:
    merges = tokenizer.merges[: len(tokenizer.merges) - superwords]
    return sorted({tokenizer.vocab[left + right] for left, right in merges})
