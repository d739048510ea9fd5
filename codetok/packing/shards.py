"""Shuffle the parts into shards, which are written to a staging directory."""

import hashlib
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec

from codetok.common.files import compute_sha256, replace_atomically
from codetok.engine.executor import Executor, TaskHandle
from codetok.engine.journal import Journal
from codetok.packing.directory import check_directory_is_shared
from codetok.packing.formats.base import Buffers
from codetok.packing.index import FileSignature, PackSettings, Shard, Split, get_record_layout
from codetok.packing.shuffling import ShardPlan
from codetok.packing.tokenizer_info import PackedTokenizer

_MAX_LOCAL_CONCURRENT_SHARDS = 4  # Each shard is built entirely in memory.


class PlannedShard(NamedTuple):
    split: Split
    shard_number: int
    plan: ShardPlan


class _ShardJournalEntry(msgspec.Struct):
    number: int
    shard: Shard


def get_staging_directory(job_directory: Path) -> Path:
    return job_directory / "shards"


def write_file(path: Path, content: Buffers) -> str:
    """Write `content` to `path` atomically, and return its SHA-256."""
    digest = hashlib.sha256()
    with replace_atomically(path) as temp_path, temp_path.open("wb") as file:
        for buffer in content:
            file.write(buffer)
            digest.update(buffer)
    return digest.hexdigest()


def write_shards(
    planned_shards: Sequence[PlannedShard],
    job_directory: Path,
    tokenizer_info: PackedTokenizer,
    settings: PackSettings,
    executor: Executor,
) -> Iterator[Shard]:
    """Write and yield the shards in order, reusing intact shards from an interrupted run."""
    journal = Journal(job_directory / "shards-journal", _ShardJournalEntry)
    completed_shards = {
        (entry.shard.split, entry.number): entry.shard for entry in journal.replay()
    }
    running: deque[tuple[int, TaskHandle]] = deque()

    def finish_oldest_task() -> Shard:
        shard_number, task = running.popleft()
        shard: Shard = task.get_result()
        journal.append(_ShardJournalEntry(shard_number, shard))
        return shard

    for planned in planned_shards:
        existing_shard = completed_shards.get((planned.split, planned.shard_number))
        task = executor.submit(
            _write_shard, planned, existing_shard, job_directory, tokenizer_info, settings
        )
        running.append((planned.shard_number, task))
        if len(running) >= (
            _MAX_LOCAL_CONCURRENT_SHARDS if executor.is_local else 2 * executor.thread_count
        ):
            yield finish_oldest_task()
    while running:
        yield finish_oldest_task()


def _write_shard(
    planned: PlannedShard,
    existing_shard: Shard | None,
    job_directory: Path,
    tokenizer_info: PackedTokenizer,
    settings: PackSettings,
) -> tuple[Shard, None]:
    check_directory_is_shared(job_directory)
    directory = get_staging_directory(job_directory)
    if existing_shard and all(
        _has_digest(directory / name, digest) for name, digest in existing_shard.files.items()
    ):
        return existing_shard, None
    sequences = planned.plan.read_sequences(get_record_layout(settings, tokenizer_info))
    shard = Shard(split=planned.split, rows=len(sequences.ids), files={})
    for suffix, content in settings.shard_format.encode_shard(sequences, tokenizer_info).items():
        name = settings.shard_format.get_shard_name(planned.split, planned.shard_number, suffix)
        shard.files[name] = write_file(directory / name, content)
        shard.outlines[name] = FileSignature.from_path(directory / name)
    return shard, None


def _has_digest(path: Path, digest: str) -> bool:
    return path.is_file() and compute_sha256(path) == digest
