"""The select step: choose the rows of each batch, in order, from its summary only."""

from collections.abc import Iterator
from itertools import chain, islice
from typing import NamedTuple

import msgspec
import numpy as np

from codetok.corpus.rows import MAX_ROW_BYTES, FieldSelection, RowChunk, SizeLimit, Skip
from codetok.corpus.sampling import PRESAMPLED_BLOCK_COUNT, is_sampled
from codetok.corpus.stats import ReadStats
from codetok.engine.batches import BatchSummary, RowBatch
from codetok.engine.budget import TOO_LARGE, SampleBudget
from codetok.engine.executor import Executor, TaskHandle
from codetok.engine.filtering import FilterLogEntry, SourceFilter, iter_filter_log_entries
from codetok.engine.ordered_filter import KeptDocuments
from codetok.engine.plan import BlockLines, ReadPlan, ReadPosition, ResumeState
from codetok.engine.presampling import Presampler, RowSample
from codetok.engine.scheduler import RoundRobinScheduler
from codetok.kernels.arrays import Int64s

_DEFAULT_SIZE_LIMIT = SizeLimit(MAX_ROW_BYTES, "for one document")


class RowSelection(NamedTuple):
    """The rows to select and to skip in one batch. Row indices are relative to the batch."""

    # None selects all rows. Unselected rows are outside the sample and are not counted.
    row_indices: Int64s | None
    skips: dict[int, Skip]
    first_lines: list[int]  # the first line number of each chunk's block, or 0 if unknown

    def apply(
        self, batch: RowBatch, fields: FieldSelection
    ) -> tuple[list[RowChunk], list[FilterLogEntry]]:
        """Return the selected rows of `batch`, and their filter log entries."""
        chunks = []
        log_entries: list[FilterLogEntry] = []
        stop = 0
        for chunk_index, rows in enumerate(batch.chunks):
            start = stop
            stop += len(rows.values)
            skips = {row - start: skip for row, skip in self.skips.items() if start <= row < stop}
            rows = rows.with_first_line(self.first_lines[chunk_index]).with_skips(skips)
            selected_indices = None
            if self.row_indices is not None:
                selected_indices = (
                    self.row_indices[(start <= self.row_indices) & (self.row_indices < stop)]
                    - start
                )
            if fields.filters:
                log_entries += iter_filter_log_entries(
                    rows, batch.redactions[chunk_index], selected_indices
                )
            chunks.append(rows if selected_indices is None else rows.take(selected_indices))
            if fields.size_limit or fields.text:
                (fields.size_limit or _DEFAULT_SIZE_LIMIT).check_rows(chunks[-1])
        return chunks, log_entries


class SelectedBatch(NamedTuple):
    start: ReadPosition
    batch: TaskHandle
    selection: RowSelection
    row_count: int
    text_bytes: int
    originals: list[KeptDocuments]  # the documents added to the duplicate index
    resume_state: ResumeState  # the state after this batch


def iter_selected_batches(
    plan: ReadPlan,
    executor: Executor,
    resume_state: ResumeState,
    prior_stats: ReadStats,
    source_filter: SourceFilter | None,
) -> Iterator[SelectedBatch]:
    """Yield the sample's batches after `resume_state`. `prior_stats` covers those before it."""
    if resume_state.is_finished:
        return
    scheduler, row_sample = _create_scheduler(plan, executor, resume_state)
    budget = SampleBudget.from_source(plan.corpus.source, prior_stats)
    line_counter = _LineCounter(
        resume_state.lines, plan.is_in_order and not is_sampled(plan.corpus.source)
    )
    for summary, batch, next_state in scheduler:
        selection = RowSelection(None, {}, line_counter.compute_first_lines(summary))
        row_count = summary.row_count
        text_bytes = summary.text_bytes
        originals: list[KeptDocuments] = []
        if summary.sizes is not None:
            selection, sizes = _select_rows(selection, summary, row_sample, budget, source_filter)
            selected_indices = (
                np.arange(row_count) if selection.row_indices is None else selection.row_indices
            )
            kept_indices = selected_indices[sizes[selected_indices] >= 0]
            row_count = len(selected_indices)
            text_bytes = int(sizes[kept_indices].sum())
            if source_filter and summary.sketches:
                originals = source_filter.commit_kept_rows(
                    summary.sketches, selection.first_lines, kept_indices
                )
        is_finished = next_state.is_finished or budget.is_exhausted
        next_state = msgspec.structs.replace(
            next_state, lines=line_counter.last_block_lines, is_finished=is_finished
        )
        yield SelectedBatch(
            summary.start, batch, selection, row_count, text_bytes, originals, next_state
        )
        if is_finished:
            scheduler.stop_early()
            return


def _create_scheduler(
    plan: ReadPlan, executor: Executor, resume_state: ResumeState
) -> tuple[RoundRobinScheduler, RowSample | None]:
    corpus = plan.corpus
    blocks = corpus.iter_blocks()
    if not corpus.needs_presampling:
        return RoundRobinScheduler(plan, executor, blocks, resume_state), None
    first_blocks = list(islice(blocks, PRESAMPLED_BLOCK_COUNT))
    presampler = Presampler(plan, executor)
    row_sample = presampler.select_sample(first_blocks)
    blocks_to_read = (
        first_blocks[: len(row_sample.first_rows)] if row_sample else chain(first_blocks, blocks)
    )
    return RoundRobinScheduler(
        plan, executor, blocks_to_read, resume_state, presampler.cached_batches
    ), row_sample


def _select_rows(
    selection: RowSelection,
    summary: BatchSummary,
    row_sample: RowSample | None,
    budget: SampleBudget,
    source_filter: SourceFilter | None,
) -> tuple[RowSelection, Int64s]:
    """Return a batch's selection and its row sizes, which are negative for skipped rows."""
    assert summary.sizes is not None
    sizes = summary.sizes.copy()
    skips: dict[int, Skip] = {}

    def skip_oversized(row_indices: Int64s) -> None:
        for row in row_indices.tolist():
            skips[row] = Skip(TOO_LARGE, int(sizes[row]), is_malformed=False)
            sizes[row] = -1

    selected_indices = np.arange(len(sizes))
    if row_sample:
        selected_indices, oversized_indices = row_sample.slice_for_batch(summary)
        skip_oversized(oversized_indices)
    if source_filter and summary.sketches:
        duplicates = source_filter.find_duplicates(
            summary.sketches,
            selection.first_lines,
            selected_indices[sizes[selected_indices] >= 0],
            sizes,
        )
        skips |= duplicates
        sizes[list(duplicates)] = -1
    usage = budget.consume(sizes[selected_indices])
    selected_indices = selected_indices[: usage.row_count]
    skip_oversized(selected_indices[usage.oversized_indices])
    selection = selection._replace(
        row_indices=None if len(selected_indices) == len(sizes) else selected_indices, skips=skips
    )
    return selection, sizes


class _LineCounter:
    """Computes absolute line numbers by summing the line counts of consecutive blocks."""

    def __init__(self, last_block_lines: BlockLines | None, are_blocks_adjacent: bool) -> None:
        self.last_block_lines = last_block_lines
        self._are_blocks_adjacent = are_blocks_adjacent

    def compute_first_lines(self, summary: BatchSummary) -> list[int]:
        first_lines = []
        for chunk_range in summary.chunk_ranges:
            first_line = 1 if chunk_range.is_file_start else self._get_first_line(chunk_range.block)
            self.last_block_lines = (
                BlockLines(chunk_range.block, first_line, first_line + chunk_range.line_count)
                if first_line
                else None
            )
            first_lines.append(first_line)
        return first_lines

    def _get_first_line(self, block_index: int) -> int:
        if not (self.last_block_lines and self._are_blocks_adjacent):
            return 0
        return (
            self.last_block_lines.first
            if block_index == self.last_block_lines.block
            else self.last_block_lines.stop
        )
