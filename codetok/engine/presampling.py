"""The sampling pre-pass for row groups and non-seekable files.

Such a block is too large to be a sampling unit, so several blocks are read and individual rows are
sampled from them.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, islice

import numpy as np

from codetok.config import Source
from codetok.corpus.blocks import Block
from codetok.corpus.sampling import PRESAMPLED_REMOTE_BYTES, iter_shuffled_indices
from codetok.engine.batches import BatchSummary
from codetok.engine.budget import SampleBudget
from codetok.engine.executor import Executor, TaskHandle
from codetok.engine.ordered_filter import ChunkKeys, KeptDocumentIndex
from codetok.engine.plan import ReadPlan, ReadPosition, ResumeState
from codetok.engine.scheduler import RoundRobinScheduler
from codetok.kernels.arrays import Int64s

_MAX_CACHED_BYTES = 128_000_000
_ROW_OVERHEAD_BYTES = 200
# The size sentinel for a row that is never sampled. A skipped row has size -1, and is sampled so
# that it appears in the statistics.
_EXCLUDED_SIZE = -2


@dataclass(frozen=True)
class RowSample:
    """The sorted indices of the sampled rows, relative to the concatenated pre-pass blocks."""

    first_rows: list[int]  # the index of each block's first row
    row_indices: Int64s
    oversized_indices: Int64s  # the subset of `row_indices` that exceeded the byte budget

    def slice_for_batch(self, summary: BatchSummary) -> tuple[Int64s, Int64s]:
        """Return one batch's `row_indices` and `oversized_indices`, relative to the batch."""
        if not summary.chunk_ranges:
            return self.row_indices[:0], self.row_indices[:0]
        chunk_range = summary.chunk_ranges[0]
        first_row = self.first_rows[chunk_range.block] + chunk_range.first_row

        def slice_indices(indices: Int64s) -> Int64s:
            start, stop = np.searchsorted(indices, [first_row, first_row + summary.row_count])
            return indices[start:stop] - first_row

        return slice_indices(self.row_indices), slice_indices(self.oversized_indices)


@dataclass
class Presampler:
    plan: ReadPlan
    executor: Executor
    sizes: list[Int64s] = field(default_factory=list)  # row sizes of each block read so far
    # Batches by start position, cached to avoid a second read.
    cached_batches: dict[ReadPosition, TaskHandle] = field(default_factory=dict)
    _cached_bytes: int = 0
    _index: KeptDocumentIndex | None = None

    def select_sample(self, blocks: Sequence[Block]) -> RowSample | None:
        """Sample rows from `blocks`, or return None if they cannot fill the sample."""
        source = self.plan.corpus.source
        budget = SampleBudget.from_source(source)
        stop = self._count_required_blocks(blocks)
        while len(self.sizes) < len(blocks) and not budget.is_exhausted:
            first_block = len(self.sizes)
            self._read_blocks(blocks[:stop], first_block)
            for sizes in self.sizes[first_block:]:
                budget.consume(sizes)
            stop += 1
        return _sample_rows(self.sizes, source) if budget.is_exhausted else None

    def _count_required_blocks(self, blocks: Sequence[Block]) -> int:
        """Return the minimum number of blocks to read, capped by download size if remote."""
        if not self.plan.corpus.is_remote:
            return len(blocks)
        cumulative_sizes = accumulate(block.size for block in blocks)
        return min(
            1 + sum(total < PRESAMPLED_REMOTE_BYTES for total in cumulative_sizes), len(blocks)
        )

    def _read_blocks(self, blocks: Sequence[Block], first_block: int) -> None:
        """Read `blocks[first_block:]` concurrently and record their row sizes."""
        sizes_by_block = {
            block_index: [np.empty(0, np.int64)] for block_index in range(first_block, len(blocks))
        }
        concurrent_plan = replace(self.plan, is_in_order=False)
        sketches: dict[int, list[ChunkKeys]] = {block_index: [] for block_index in sizes_by_block}
        for summary, batch, _ in RoundRobinScheduler(
            concurrent_plan, self.executor, blocks, ResumeState(first_block)
        ):
            assert summary.sizes is not None
            sizes_by_block[summary.start.block].append(summary.sizes)
            sketches[summary.start.block] += summary.sketches
            self._cached_bytes += int(summary.sizes.sum()) + _ROW_OVERHEAD_BYTES * summary.row_count
            self.cached_batches[summary.start] = batch
            if self._cached_bytes > _MAX_CACHED_BYTES:
                self._evict_partial_block()
        for block_index, batch_sizes in sizes_by_block.items():
            self.sizes.append(np.concatenate(batch_sizes))
            self._exclude_duplicates(self.sizes[-1], sketches[block_index])

    def _exclude_duplicates(self, sizes: Int64s, chunks: list[ChunkKeys]) -> None:
        """Exclude duplicates in `sizes`: dropping them after sampling would shrink the sample."""
        first_row = 0
        for keys, origins, _ in chunks:
            ordered_filter = self.plan.corpus.fields.filters.ordered_filter
            assert ordered_filter
            self._index = self._index or KeptDocumentIndex(ordered_filter)
            row_indices = np.flatnonzero(sizes[first_row : first_row + len(keys)] >= 0)
            duplicates = self._index.find_matches(keys[row_indices], origins.take(row_indices))
            sizes[first_row + row_indices[list(duplicates)]] = _EXCLUDED_SIZE
            first_row += len(keys)

    def _evict_partial_block(self) -> None:
        """Evict the newest batch's entire block: re-reading its end re-reads its start too."""
        newest_start, _ = self.cached_batches.popitem()
        for start in [start for start in self.cached_batches if start.block == newest_start.block]:
            del self.cached_batches[start]


def _sample_rows(block_sizes: list[Int64s], source: Source) -> RowSample:
    sizes = np.concatenate(block_sizes)
    shuffled_sizes = map(sizes.item, iter_shuffled_indices(len(sizes), source.seed))
    usage = SampleBudget.from_source(source).consume_sequentially(shuffled_sizes)
    order = np.fromiter(
        islice(iter_shuffled_indices(len(sizes), source.seed), usage.row_count), np.int64
    )
    first_rows = [0, *accumulate(map(len, block_sizes))]
    return RowSample(
        first_rows[:-1],
        np.sort(order[sizes[order] != _EXCLUDED_SIZE]),
        np.sort(order[usage.oversized_indices]),
    )
