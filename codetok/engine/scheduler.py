"""Prefetch reads, and yield their batches in a resumable order."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

from codetok.corpus.blocks import Block
from codetok.engine import plan as planning
from codetok.engine.batches import (
    BatchSummary,
    ReadCursor,
    ReadOptions,
    read_batch,
    read_next_batch,
)
from codetok.engine.executor import Executor, TaskFunction, TaskHandle, TaskKind
from codetok.engine.plan import ReadPlan, ReadPosition, ResumeState, TaskRange


class ScheduledBatch(NamedTuple):
    summary: BatchSummary
    batch: TaskHandle
    resume_state: ResumeState  # the state after this batch


class _PendingRead(NamedTuple):
    """A task's unread range, and the handle of its next batch."""

    task_range: TaskRange
    handle: TaskHandle


class RoundRobinScheduler:
    """Yields one batch from each active task in turn.

    A new task is scheduled while fewer than `_max_active_tasks` are active. Otherwise the active
    task that has waited longest is scheduled. With a limit of 1, each task finishes before the
    next.
    """

    def __init__(
        self,
        plan: ReadPlan,
        executor: Executor,
        blocks: Iterable[Block],
        resume_state: ResumeState,
        cached_batches: dict[ReadPosition, TaskHandle] | None = None,
    ) -> None:
        """Start at `resume_state`. `cached_batches` maps start positions to completed reads."""
        self._plan = plan
        self._executor = executor
        self._cached_batches = cached_batches or {}
        self._next_block = resume_state.next_block
        indexed_blocks = enumerate(blocks)
        active_indices = {
            index
            for task_range in resume_state.active_tasks
            for index in range(task_range.start.block, task_range.stop)
        }
        active_blocks = {
            index: block
            for index, block in islice(indexed_blocks, resume_state.next_block)
            if index in active_indices
        }
        self._active = deque(
            self._start_task(
                task_range,
                [active_blocks[index] for index in range(task_range.start.block, task_range.stop)],
            )
            for task_range in resume_state.active_tasks
        )
        self._prefetched: deque[_PendingRead] = deque()
        self._unsubmitted = plan.group_into_tasks(indexed_blocks)

    @property
    def _max_concurrent_reads(self) -> int:
        """Return the maximum number of in-flight reads."""
        corpus = self._plan.corpus
        if not self._executor.is_local:
            return 2 * self._executor.thread_count  # Hides the scheduler's round-trip latency.
        return corpus.source.connections if corpus.is_remote else self._executor.thread_count

    @property
    def _max_active_tasks(self) -> int:
        if self._plan.is_in_order:
            return 1
        corpus = self._plan.corpus
        is_fixed = corpus.drops_duplicates and not corpus.source.is_limited
        return planning.DETERMINISTIC_STREAM_COUNT if is_fixed else self._max_concurrent_reads

    def __iter__(self) -> Iterator[ScheduledBatch]:
        self._prefetch_tasks()
        while self._active or self._prefetched:
            is_new = self._prefetched and len(self._active) < self._max_active_tasks
            pending = (self._prefetched if is_new else self._active).popleft()
            self._next_block = max(self._next_block, pending.task_range.stop)
            summary: BatchSummary = pending.handle.get_result()
            if summary.end:
                handle = self._cached_batches.pop(summary.end, None)
                handle = handle or self._submit_read(read_next_batch, pending.handle, "read on")
                self._active.append(
                    _PendingRead(TaskRange(summary.end, pending.task_range.stop), handle)
                )
            self._prefetch_tasks()
            task_ranges = tuple(active.task_range for active in self._active)
            is_finished = not (self._active or self._prefetched)
            yield ScheduledBatch(
                summary,
                pending.handle,
                ResumeState(self._next_block, task_ranges, None, is_finished),
            )

    def stop_early(self) -> None:
        if not self._plan.corpus.can_seek:
            self._executor.discard_tasks(
                pending.handle for pending in (*self._active, *self._prefetched)
            )

    def _prefetch_tasks(self) -> None:
        free_slots = max(self._max_concurrent_reads - len(self._active), 1) - len(self._prefetched)
        for task in islice(self._unsubmitted, max(free_slots, 0)):
            first_block = task[0][0]
            task_range = TaskRange(ReadPosition(first_block), first_block + len(task))
            self._prefetched.append(self._start_task(task_range, [block for _, block in task]))

    def _start_task(self, task_range: TaskRange, blocks: list[Block]) -> _PendingRead:
        handle = self._cached_batches.pop(task_range.start, None)
        if handle is None:
            cursor = ReadCursor(
                list(map(self._executor.prepare_block, blocks)),
                task_range.start,
                self._build_read_options(),
            )
            handle = self._submit_read(read_batch, cursor, "read")
        return _PendingRead(task_range, handle)

    def _submit_read(
        self, task: TaskFunction, argument: ReadCursor | TaskHandle, kind: TaskKind
    ) -> TaskHandle:
        is_download = self._plan.corpus.is_remote
        return self._executor.submit(task, argument, kind=kind, downloads=is_download)

    def _build_read_options(self) -> ReadOptions:
        corpus = self._plan.corpus
        stream_count = min(self._max_active_tasks, len(corpus.files))
        fields = replace(
            corpus.fields, connections=max(corpus.source.connections // stream_count, 1)
        )
        max_rows = planning.MAX_ROWS_PER_BATCH
        needs_sizes = corpus.source.is_limited or corpus.drops_duplicates
        return ReadOptions(fields, self._plan.batch_bytes, max_rows, needs_sizes)
