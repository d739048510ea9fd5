"""Sum word counts exactly, spilling to disk when they exceed the memory limit.

Each spill file (a run) is partitioned by word hash, so all runs can be merged a few partitions at a
time.
"""

import os
import uuid
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
lazy import pyarrow as pa

from codetok.common.files import compute_xxh3, replace_atomically
from codetok.counts.table import WordTable
from codetok.counts.words import WordCounts, to_arrow_array
from codetok.kernels.arrays import Bytes
from codetok.kernels.table import PARTITION_COUNT

_MAX_RUNS = 16
_TABLE_BYTES_PER_RUN_BYTE = 4

# A set of complete partitions: (words, partition index of each word, partition range).
PartitionGroup = tuple[WordCounts, Bytes, range]


def open_arrow_file(path: Path, mode: str = "r") -> Any:
    """Open `path` as bytes, the only form in which Arrow accepts a non-UTF-8 path."""
    return pa.OSFile(os.fsencode(path), mode)


def iter_partition_batches(group: PartitionGroup) -> Iterator[Any]:
    """Yield one Arrow batch per partition."""
    words, partition_indices, partitions = group
    rows = words.to_arrow()
    order = np.argsort(partition_indices, kind="stable")
    offsets = np.cumsum([0, *np.bincount(partition_indices, minlength=PARTITION_COUNT)])
    for partition in partitions:
        yield rows.take(to_arrow_array(order[offsets[partition] : offsets[partition + 1]]))


class StoredFile(NamedTuple):
    name: str
    size: int
    digest: str

    @classmethod
    def from_path(cls, path: Path) -> StoredFile:
        return cls(path.name, path.stat().st_size, compute_xxh3(path))


class Accumulator:
    """An in-memory count table and the runs spilled from it. It never deletes a file."""

    def __init__(self, directory: Path, memory_limit: int, runs: Iterable[StoredFile] = ()) -> None:
        self.directory = directory
        self.memory_limit = memory_limit
        self.runs = list(runs)
        self.table = WordTable()

    def add(self, counts: WordCounts) -> None:
        self.table.add(counts)
        self.spill_if_full()

    def spill_if_full(self) -> None:
        if self.table.nbytes > self.memory_limit:
            self.spill()

    def spill(self) -> None:
        if self.table.distinct_count:
            self.runs.append(self._write_run([(*self.table.drain(), range(PARTITION_COUNT))]))
        if len(self.runs) >= _MAX_RUNS:
            runs_by_size = sorted(self.runs, key=lambda run: run.size)
            merge_count = _MAX_RUNS // 2
            self.runs = [
                *runs_by_size[merge_count:],
                self._write_run(self._merge_runs(runs_by_size[:merge_count])),
            ]

    def iter_totals(self) -> Iterator[PartitionGroup]:
        if not self.runs:
            return iter([(*self.table.drain(), range(PARTITION_COUNT))])
        self.spill()
        return self._merge_runs(self.runs)

    def _write_run(self, groups: Iterable[PartitionGroup]) -> StoredFile:
        path = self.directory / f"run-{uuid.uuid4().hex}.arrow"
        schema = WordCounts.from_mapping({}).to_arrow().schema
        with (
            replace_atomically(path) as temp_path,
            open_arrow_file(temp_path, "w") as sink,
            pa.ipc.new_file(sink, schema) as writer,
        ):
            for group in groups:
                for batch in iter_partition_batches(group):
                    writer.write_batch(batch)
        return StoredFile.from_path(path)

    def _merge_runs(self, runs: list[StoredFile]) -> Iterator[PartitionGroup]:
        required_bytes = _TABLE_BYTES_PER_RUN_BYTE * sum(run.size for run in runs)
        step = max(PARTITION_COUNT * self.memory_limit // required_bytes, 1)
        table = WordTable()
        with ExitStack() as stack:
            files = [
                stack.enter_context(open_arrow_file(self.directory / run.name)) for run in runs
            ]
            readers = [pa.ipc.open_file(file) for file in files]
            for first_partition in range(0, PARTITION_COUNT, step):
                partitions = range(first_partition, min(first_partition + step, PARTITION_COUNT))
                for reader in readers:
                    batches = [reader.get_batch(partition) for partition in partitions]
                    table.add(WordCounts.from_arrow(pa.Table.from_batches(batches)))
                yield (*table.drain(), partitions)
