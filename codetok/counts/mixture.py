"""Scale several sources' counts by their weights, and sum them."""

import shutil
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from codetok.counts.checkpoint import CountJob
from codetok.counts.file import read_counts, write_counts
from codetok.counts.spill import Accumulator
from codetok.errors import InputError


def compute_scale_factors(weights: Sequence[float | None], sizes: Sequence[int]) -> list[float]:
    """Return each source's weight per byte, scaled to a minimum of 1. Unweighted sources get 1."""
    densities = [(weight or size) / size for weight, size in zip(weights, sizes, strict=True)]
    factors = [density / min(densities) for density in densities]
    if not sum(factor * size for factor, size in zip(factors, sizes, strict=True)) < 2.0**62:
        raise InputError(
            "The dataset weights overflow 64-bit counts. Reduce the ratio between the weights."
        )
    return factors


def mix_counts(jobs: Sequence[CountJob], factors: Sequence[float], path: Path) -> list[float]:
    """Write the mixed counts to `path`. Return each source's byte fraction after rounding."""
    spill_directory = path.with_suffix(".runs")
    accumulator = Accumulator(spill_directory, jobs[0].training.memory_limit)
    sizes = []
    try:
        for job, factor in zip(jobs, factors, strict=True):
            sizes.append(0.0)
            for words in read_counts(job.checkpoint.words_file):
                if factor != 1:
                    words = words._replace(counts=np.rint(words.counts * factor).astype(np.int64))
                accumulator.add(words)
                sizes[-1] += words.text_bytes
        write_counts(path, accumulator.iter_totals(), jobs[0].rules)
    finally:
        shutil.rmtree(spill_directory, ignore_errors=True)
    return [size / (sum(sizes) or 1) for size in sizes]
