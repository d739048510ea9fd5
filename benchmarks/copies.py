"""Compare deduplication of a source tree with the exact Jaccard similarity of 5-grams.

    python -m benchmarks.copies DIRECTORY

DIRECTORY should contain two versions of the same packages. Exits 1 on a missed target.
"""

import re
import sys
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

import codetok
from benchmarks.process import check_target

NGRAM_SIZE = 5


def hash_ngrams(text: str) -> NDArray[np.int64]:
    """Hash the word 5-grams, as defined by StarCoder2's pipeline. A shorter text is one n-gram."""
    words = re.findall(r"\w+", text)
    ngrams = (
        zip(*(words[offset:] for offset in range(NGRAM_SIZE)), strict=False)
        if len(words) >= NGRAM_SIZE
        else [(*words,)]
    )
    return np.unique(np.fromiter(map(hash, ngrams), np.int64))


def iter_similarities(texts: list[str]) -> Iterator[NDArray[np.float64]]:
    """Yield, for each text, its Jaccard similarity to every text."""
    ngrams = [hash_ngrams(text) for text in texts]
    sizes = np.array([len(text_ngrams) for text_ngrams in ngrams])
    all_ngrams = np.concatenate(ngrams)
    order = np.argsort(all_ngrams)
    all_ngrams = all_ngrams[order]
    text_indices = np.repeat(np.arange(len(texts)), sizes)[order]
    for text_ngrams in ngrams:
        starts = all_ngrams.searchsorted(text_ngrams)
        counts = all_ngrams.searchsorted(text_ngrams, "right") - starts
        match_indices = np.repeat(starts - counts.cumsum() + counts, counts) + np.arange(
            counts.sum()
        )
        intersection_sizes = np.bincount(text_indices[match_indices], minlength=len(texts))
        yield intersection_sizes / (sizes + len(text_ngrams) - intersection_sizes)


def read_split(directory: str, split: str, clean: list[str]) -> dict[str, str]:
    source = {"path": directory, "clean": clean, "holdout": 0.1, "gitignore": False}
    return {
        document.path: document.text
        for document in codetok.documents(codetok.Config(dataset=source), split=split)
    }


def main() -> None:
    directory = sys.argv[1]
    texts = read_split(directory, "all", [])
    is_training, is_held_out = (
        np.isin(list(texts), list(read_split(directory, split, ["duplicates"])))
        for split in ("train", "validation")
    )
    is_kept = is_training | is_held_out
    sizes = np.array([len(text.encode()) for text in texts.values()])
    pair_count = missed_count = false_positive_count = leaked_bytes = 0
    for index, similarities in enumerate(iter_similarities(list(texts.values()))):
        is_near_duplicate = similarities[:index] >= 0.85
        pair_count += is_near_duplicate.sum()
        missed_count += is_kept[index] * (is_near_duplicate & is_kept[:index]).sum()
        false_positive_count += not is_kept[index] and similarities[is_kept].max() < 0.3
        leaked_bytes += sizes[index] * (
            is_held_out[index] and similarities[is_training].max() >= 0.8
        )
    dropped_count = (~is_kept).sum()
    print(f"{len(texts):,} files of {sizes.sum() / 1e6:.0f} MB; {dropped_count:,} dropped")
    recall = 1 - missed_count / pair_count
    false_positive_fraction = false_positive_count / dropped_count
    leaked_fraction = leaked_bytes / sizes[is_held_out].sum()
    targets_met = [
        check_target(
            "95% recall at similarity 0.85", f"{recall:.1%} of {pair_count:,}", recall >= 0.95
        ),
        check_target(
            "under 1% of dropped files below similarity 0.3",
            f"{false_positive_fraction:.2%}",
            false_positive_fraction < 0.01,
        ),
        check_target(
            "at most 5% of held-out bytes duplicated at similarity 0.8",
            f"{leaked_fraction:.2%}",
            leaked_fraction <= 0.05,
        ),
    ]
    sys.exit(not all(targets_met))


if __name__ == "__main__":
    main()
