"""The engine job that counts words and merges the per-task tables."""

from abc import ABC, abstractmethod
from collections import defaultdict
from itertools import chain
from queue import SimpleQueue
from typing import Any

from codetok.common.progress import ProgressCallback
from codetok.counts.checkpoint import CountJob
from codetok.counts.rules import WordRules
from codetok.counts.table import WordTable
from codetok.counts.words import WordCounts
from codetok.engine.cluster import open_executor
from codetok.engine.executor import Executor, TaskHandle
from codetok.engine.plan import ReadPlan
from codetok.engine.runner import JobRunner, TaskDocuments, TaskResult

_CLUSTER_TASK_BYTES = 32 << 20  # Large tasks amortise the cost of merging each task's table.
_FAN_IN = 4


def count_source(job: CountJob, stage: str, progress: ProgressCallback) -> None:
    """Count from the checkpoint's position to the end of the sample."""
    with open_executor(job.training) as executor:
        counting_job: _CountingJob
        if executor.is_local:
            counting_job = _ThreadCountingJob(job, executor.thread_count)
            plan = ReadPlan.from_corpus(job.corpus)
        else:
            counting_job = _ClusterCountingJob(job, executor)
            plan = ReadPlan.from_corpus(job.corpus, _CLUSTER_TASK_BYTES)
        JobRunner(plan, executor, counting_job, job.source_filter, stage, progress).run()
        counting_job.merge_tables()
        job.checkpoint.resume_state = counting_job.resume_state


def _count_into_table(table: WordTable, rules: WordRules, documents: TaskDocuments) -> None:
    for rows in documents.training:
        table.count_words(rows.values, rules)


class _CountingJob(ABC):
    task: tuple[Any, ...]

    def __init__(self, job: CountJob) -> None:
        self.checkpoint = job.checkpoint
        self.split_stats = job.checkpoint.split_stats
        self.resume_state = job.checkpoint.resume_state

    @property
    def should_checkpoint(self) -> bool:
        return (
            self.checkpoint.should_save
            or self.get_table_bytes() > self.checkpoint.accumulator.memory_limit
        )

    def save(self) -> None:
        self.merge_tables()
        self.checkpoint.resume_state = self.resume_state
        self.checkpoint.save()

    @abstractmethod
    def record_result(self, result: TaskResult) -> None: ...

    @abstractmethod
    def get_table_bytes(self) -> int: ...

    @abstractmethod
    def merge_tables(self) -> None:
        """Merge every table into the checkpoint's accumulator."""


class _ThreadCountingJob(_CountingJob):
    """Tasks count directly into a pool of tables, one per thread."""

    def __init__(self, job: CountJob, thread_count: int) -> None:
        super().__init__(job)
        self._tables = [
            job.checkpoint.accumulator.table,
            *(WordTable() for _ in range(thread_count - 1)),
        ]
        self._idle_tables: SimpleQueue[WordTable] = SimpleQueue()
        for table in self._tables:
            self._idle_tables.put(table)
        self.task = (self._count_documents, job.rules)

    def _count_documents(self, rules: WordRules, documents: TaskDocuments) -> tuple[None, None]:
        table = self._idle_tables.get()
        try:
            _count_into_table(table, rules, documents)
        finally:
            self._idle_tables.put(table)
        return None, None

    def record_result(self, result: TaskResult) -> None:
        """Do nothing: the task has already added its words to a pooled table."""

    def get_table_bytes(self) -> int:
        return sum(table.nbytes for table in self._tables)

    def merge_tables(self) -> None:
        for table in self._tables[1:]:
            self._tables[0].merge_from(table)


class _ClusterCountingJob(_CountingJob):
    """Each task creates a table. Workers tree-reduce them, so the driver fetches only one."""

    def __init__(self, job: CountJob, executor: Executor) -> None:
        super().__init__(job)
        self._executor = executor
        self._levels: defaultdict[int, list[TaskHandle]] = defaultdict(list)
        self._max_table_bytes = 0
        self.task = (_count_into_new_table, job.rules)

    def record_result(self, result: TaskResult) -> None:
        self._max_table_bytes += result.value
        level = 0
        self._levels[level].append(result.task)
        while len(self._levels[level]) == _FAN_IN:
            sum_task = self._executor.submit(_sum_counts, *self._levels.pop(level))
            level += 1
            self._levels[level].append(sum_task)

    def get_table_bytes(self) -> int:
        return self._max_table_bytes

    def merge_tables(self) -> None:
        sum_task = self._executor.submit(_sum_counts, *chain.from_iterable(self._levels.values()))
        self._levels.clear()
        self._max_table_bytes = 0
        self.checkpoint.accumulator.add(sum_task.get_payload())


def _count_into_new_table(rules: WordRules, documents: TaskDocuments) -> tuple[int, WordCounts]:
    table = WordTable()
    _count_into_table(table, rules, documents)
    return table.nbytes, table.drain()[0]


def _sum_counts(*tables: WordCounts) -> tuple[None, WordCounts]:
    total = WordTable()
    for words in tables:
        total.add(words)
    return None, total.drain()[0]
