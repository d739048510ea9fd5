"""Enforce a sample's `max_samples` and `max_bytes` limits."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from codetok.config import Source
from codetok.corpus.stats import ReadStats
from codetok.kernels.arrays import Int64s

TOO_LARGE = "too large for what is left of max_bytes"
_SLACK_FRACTION = 0.02
_MAX_OVERSIZED_SKIPS = 100


class BudgetUsage(NamedTuple):
    row_count: int  # rows examined, including skipped ones
    oversized_indices: list[int]  # examined rows that exceeded the remaining bytes


@dataclass
class SampleBudget:
    """The remaining `max_samples` and `max_bytes` budget. Skipped rows consume neither.

    A document larger than `remaining_bytes` is skipped. It ends the sample instead if the sample is
    nearly full or `remaining_skips` is 0, since a search for smaller documents could read the
    entire source.
    """

    remaining_rows: float
    remaining_bytes: float
    slack_bytes: float  # The sample is nearly full when `remaining_bytes` is at most this.
    remaining_skips: int

    @classmethod
    def from_source(cls, source: Source, consumed: ReadStats | None = None) -> SampleBudget:
        consumed = consumed or ReadStats()
        return cls(
            remaining_rows=(source.max_samples or float("inf")) - consumed.rows,
            remaining_bytes=(source.max_bytes or float("inf")) - consumed.text_bytes,
            slack_bytes=_SLACK_FRACTION * (source.max_bytes or 0),
            remaining_skips=_MAX_OVERSIZED_SKIPS - consumed.skipped.get(TOO_LARGE, 0),
        )

    @property
    def is_exhausted(self) -> bool:
        return self.remaining_rows <= 0 or self.remaining_bytes <= 0

    def consume(self, sizes: Int64s) -> BudgetUsage:
        """Consume rows until the budget is exhausted. A negative size marks a skipped row."""
        usable_sizes = sizes[sizes >= 0]
        total_bytes = int(usable_sizes.sum())
        if len(usable_sizes) >= self.remaining_rows or total_bytes >= self.remaining_bytes:
            return self.consume_sequentially(sizes.tolist())
        self.remaining_rows -= len(usable_sizes)
        self.remaining_bytes -= total_bytes
        return BudgetUsage(len(sizes), [])

    def consume_sequentially(self, sizes: Iterable[int]) -> BudgetUsage:
        row_count = 0
        oversized_indices = []
        for size in sizes:
            if self.is_exhausted:
                break
            if size < 0:
                pass
            elif size <= self.remaining_bytes:
                self.remaining_rows -= 1
                self.remaining_bytes -= size
            elif self.remaining_bytes > self.slack_bytes and self.remaining_skips > 0:
                self.remaining_skips -= 1
                oversized_indices.append(row_count)
            else:
                self.remaining_bytes = 0
                break
            row_count += 1
        return BudgetUsage(row_count, oversized_indices)
