"""The process step: run a job's task on each selected batch, and record the results."""

import logging
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import msgspec

from codetok.common.progress import ProgressCallback
from codetok.corpus.holdout import SplitStats
from codetok.corpus.rows import FieldSelection, RowChunk
from codetok.engine import plan as planning
from codetok.engine.batches import RowBatch
from codetok.engine.executor import Executor, TaskHandle
from codetok.engine.filtering import FilterJournalRecord, FilterLogEntry, SourceFilter
from codetok.engine.ordered_filter import KeptDocuments
from codetok.engine.plan import ReadPlan, ReadPosition, ResumeState
from codetok.engine.selection import RowSelection, SelectedBatch, iter_selected_batches
from codetok.errors import CodetokError, InputError, translate_panics

logger = logging.getLogger(__name__)


class TaskDocuments(NamedTuple):
    """The input of a job's task. `start` is unique within a source."""

    start: ReadPosition
    training: list[RowChunk]
    held_out: list[RowChunk]


class TaskResult(NamedTuple):
    start: ReadPosition
    resume_state: ResumeState  # the state after this task
    split_stats: SplitStats  # for this task's rows only
    value: Any
    task: TaskHandle


class SourceJob(Protocol):
    """A job's work on one source: its task function, and the in-order handling of results."""

    split_stats: SplitStats
    resume_state: ResumeState

    @property
    def task(self) -> tuple[Any, ...]:
        """Return a function and its leading arguments. `TaskDocuments` is passed last."""

    @property
    def should_checkpoint(self) -> bool:
        """Return whether to wait for the running tasks and call `save`."""

    def record_result(self, result: TaskResult) -> None:
        """Record `result`, which `split_stats` and `resume_state` already include."""

    def save(self) -> None:
        """Persist all recorded results."""


class _RunningTask(NamedTuple):
    start: ReadPosition
    resume_state: ResumeState
    originals: list[KeptDocuments]
    task: TaskHandle


@dataclass
class JobRunner:
    """Runs a job from its resume state to the end of its source."""

    plan: ReadPlan
    executor: Executor
    job: SourceJob
    source_filter: SourceFilter | None
    stage: str
    progress: ProgressCallback
    # Consecutive batches share a task until it has this many bytes of text.
    min_task_bytes: int = 0
    _running: deque[_RunningTask] = field(default_factory=deque)
    # KeyboardInterrupt can be raised anywhere. This is true while the job's results, `split_stats`
    # and `resume_state` are consistent with each other.
    _is_consistent: bool = True

    def run(self) -> None:
        job = self.job
        batches = iter_selected_batches(
            self.plan, self.executor, job.resume_state, job.split_stats.stats, self.source_filter
        )
        try:
            for group in self._group_batches(batches):
                self._submit_group(group)
                thread_count = self.executor.thread_count
                self._drain_tasks(thread_count if self.executor.is_local else 2 * thread_count)
                if job.should_checkpoint and not group[-1].resume_state.is_finished:
                    self._drain_tasks(0)
                    self._save_checkpoint()
            self._drain_tasks(0)
        except (KeyboardInterrupt, CodetokError) as error:
            if self.executor.is_local and self._is_consistent and not isinstance(error, InputError):
                self._drain_and_save()
            raise

    def _group_batches(self, batches: Iterable[SelectedBatch]) -> Iterator[list[SelectedBatch]]:
        min_bytes = self.min_task_bytes if self.plan.is_in_order else 0
        group: list[SelectedBatch] = []
        row_count = text_bytes = 0
        for selected in batches:
            group.append(selected)
            row_count += selected.row_count
            text_bytes += selected.text_bytes
            is_full = text_bytes >= min_bytes or row_count >= planning.MAX_ROWS_PER_BATCH
            if is_full or selected.resume_state.is_finished:
                yield group
                group = []
                row_count = text_bytes = 0

    def _submit_group(self, group: list[SelectedBatch]) -> None:
        selections = [selected.selection for selected in group]
        spec = _TaskSpec(
            group[0].start,
            selections,
            self.plan.corpus.fields,
            self.job.split_stats.create_empty_copy(),
        )
        batches = [selected.batch for selected in group]
        self._is_consistent = False
        task = self.executor.submit(_process_batches, spec, *batches, *self.job.task)
        originals = [documents for selected in group for documents in selected.originals]
        self._running.append(_RunningTask(spec.start, group[-1].resume_state, originals, task))
        self._is_consistent = True

    def _drain_tasks(self, max_running: int) -> None:
        corpus = self.plan.corpus
        stats = self.job.split_stats.stats
        while len(self._running) > max_running:
            self._finish_oldest_task()
            stats.check_malformed_fraction(
                corpus.source.label, corpus.source.max_bad_share, finished=False
            )
            self.progress(corpus.estimate_progress(self.stage, stats))

    def _finish_oldest_task(self) -> None:
        start, resume_state, originals, task = self._running[0]
        # A failed task stays in the queue, which prevents any later save.
        split_stats, log_entries, value = task.get_result()
        self._is_consistent = False
        self._running.popleft()
        if self.source_filter:
            journal_bytes = self.source_filter.record(FilterJournalRecord(log_entries, originals))
            resume_state = msgspec.structs.replace(resume_state, filter_journal_bytes=journal_bytes)
        self.job.split_stats.merge(split_stats, in_order=self.plan.is_in_order)
        self.job.resume_state = resume_state
        self.job.record_result(TaskResult(start, resume_state, split_stats, value, task))
        self._is_consistent = True

    def _save_checkpoint(self) -> None:
        self._is_consistent = False
        self.job.save()
        self._is_consistent = True

    def _drain_and_save(self) -> None:
        with suppress(CodetokError):
            while self._running:
                self._finish_oldest_task()
            if self.job.resume_state != ResumeState():
                self._save_checkpoint()
                logger.info("Progress is saved. Rerun the same command to resume.")


class _TaskSpec(NamedTuple):
    start: ReadPosition
    selections: list[RowSelection]
    fields: FieldSelection
    empty_split_stats: SplitStats


@translate_panics()  # Dask cannot send a panic back to the driver.
def _process_batches(
    spec: _TaskSpec, *arguments: Any
) -> tuple[tuple[SplitStats, list[FilterLogEntry], Any], Any]:
    """Run a job's task. `arguments` has one batch per selection, followed by `SourceJob.task`."""
    batches: tuple[RowBatch, ...] = arguments[: len(spec.selections)]
    function, *leading_arguments = arguments[len(spec.selections) :]
    # Copy the statistics, because Dask may run this twice with the same `spec`.
    split_stats = spec.empty_split_stats.create_empty_copy()
    documents = TaskDocuments(spec.start, [], [])
    log_entries = []
    for selection, batch in zip(spec.selections, batches, strict=True):
        chunks, batch_log_entries = selection.apply(batch, spec.fields)
        log_entries += batch_log_entries
        for rows in chunks:
            training, held_out = split_stats.split_rows(rows, spec.fields.held_out_hashes)
            documents.training.append(training)
            documents.held_out.append(held_out)
    value, payload = function(*leading_arguments, documents)
    return (split_stats, log_entries, value), payload
