"""The plan step: group a source's blocks into tasks, and track a run's position in them."""

import os
import uuid
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import msgspec
from xxhash import xxh3_128_hexdigest

from codetok.corpus.blocks import Block
from codetok.corpus.read import Corpus
from codetok.corpus.readers.document import needs_extraction
from codetok.corpus.sampling import get_plan_settings
from codetok.corpus.storage.datafile import HEAD_BYTES, DataFile

TASK_BYTES = 8 << 20
MAX_ROWS_PER_BATCH = 1 << 15
# Read order determines which duplicate is kept, so with deduplication the stream count must not
# depend on the worker count.
DETERMINISTIC_STREAM_COUNT = 16
_CLEANING_VERSION = 2  # Part of stored checkpoint keys, so it must not change.
_MIN_TASKS = 64  # Keeps every core and connection busy on a small source.
_MAX_BLOCKS_PER_SAMPLE_TASK = 8  # Limits wasted reads past the end of a sample.
_FINGERPRINT_SETTINGS = (
    *("subset", "split", "data_dir", "kind", "text_fields"),
    *("max_samples", "max_bytes", "holdout", "holdout_by", "holdout_max_bytes"),
)


class ReadPosition(NamedTuple):
    """The position after the first `row` rows of `block`."""

    block: int
    row: int = 0
    chunk: int = 0  # Checkpoint format version 1 stores a chunk offset instead of `row`.


class TaskRange(NamedTuple):
    """The unread part of a task: from `start` to the block index `stop`, exclusive."""

    start: ReadPosition
    stop: int


class BlockLines(NamedTuple):
    """A block's range of line numbers within its file."""

    block: int
    first: int
    stop: int


class ResumeState(msgspec.Struct, frozen=True):
    """A run's progress: all blocks before `next_block` are done, except for `active_tasks`."""

    next_block: int = 0
    active_tasks: tuple[TaskRange, ...] = msgspec.field(default=(), name="begun")
    lines: BlockLines | None = None  # line range of the most recently read block
    is_finished: bool = False
    # The size of the filter journal at this position.
    filter_journal_bytes: int = msgspec.field(default=0, name="screened")


NumberedBlock = tuple[int, Block]


@dataclass(frozen=True)
class ReadPlan:
    corpus: Corpus
    task_bytes: int  # Adjacent blocks share a task up to this many stored bytes.
    max_blocks: float
    batch_bytes: int  # A batch ends with the chunk that reaches this many bytes of text.
    # If true, each task finishes before the next. Otherwise tasks yield batches round-robin, so
    # that non-seekable files are read concurrently.
    is_in_order: bool

    @classmethod
    def from_corpus(
        cls, corpus: Corpus, task_bytes: int = 0, *, keep_order: bool = False
    ) -> ReadPlan:
        """Plan `corpus` with a preferred task size of `task_bytes` (0: one block per task)."""
        source = corpus.source
        small_source_bytes = max(corpus.stored_bytes // _MIN_TASKS, HEAD_BYTES)
        if corpus.can_seek:
            max_blocks = float("inf")
            if source.is_limited:
                max_blocks = 1 if corpus.is_remote else _MAX_BLOCKS_PER_SAMPLE_TASK
            batch_bytes = max(task_bytes, TASK_BYTES)
            return cls(corpus, min(task_bytes, small_source_bytes), max_blocks, batch_bytes, True)
        if corpus.is_read_in_order or (keep_order and not corpus.drops_duplicates):
            return cls(corpus, 0, 1, 0, True)
        # Each open stream buffers one batch, so use smaller batches.
        batch_bytes = TASK_BYTES // 4
        return cls(corpus, min(TASK_BYTES, small_source_bytes), float("inf"), batch_bytes, False)

    def group_into_tasks(self, blocks: Iterable[NumberedBlock]) -> Iterator[list[NumberedBlock]]:
        task: list[NumberedBlock] = []
        size = 0
        for block_index, block in blocks:
            if task and size + block.size > self.task_bytes:
                yield task
                task = []
                size = 0
            task.append((block_index, block))
            size += block.size
            if len(task) >= self.max_blocks or size >= self.task_bytes:
                yield task
                task = []
                size = 0
        if task:
            yield task


def compute_fingerprint(
    corpus: Corpus, *job_settings: object, preceding: Sequence[Corpus] = (), sample_bytes: int = 0
) -> str:
    """Hash a job's input and settings, independently of how its paths are written.

    Saved counts are stored under this hash, so its inputs must not change. `preceding` lists the
    run's earlier sources, which `corpus` is deduplicated against.
    """
    source = corpus.source
    files = [
        (
            _get_fingerprint_name(file),
            file.size,
            file.version or uuid.uuid4().hex,
            file.format,
            source.holdout_by and file.top_level_directory,
        )
        for file in corpus.listing.files
    ]
    is_seeded = source.is_limited or sample_bytes
    parts = [
        repr(files),
        [getattr(source, name) for name in _FINGERPRINT_SETTINGS],
        (source.shuffle, str(source.seed), sample_bytes) if is_seeded else None,
        *job_settings,
    ]
    if corpus.is_tree and any(
        needs_extraction(file, corpus.fields) for file in corpus.listing.files
    ):
        parts.append(source.notebooks)
    if corpus.fields.filters:
        file_flags = [
            (file.drop_reason, file.is_explicitly_included) for file in corpus.listing.files
        ]
        order_settings = [
            TASK_BYTES,
            MAX_ROWS_PER_BATCH,
            DETERMINISTIC_STREAM_COUNT,
            *get_plan_settings(),
        ]
        parts += [corpus.fields.filters.names, file_flags, order_settings, _CLEANING_VERSION]
    if corpus.drops_duplicates:
        parts.append([compute_fingerprint(other) for other in preceding if other.drops_duplicates])
    return xxh3_128_hexdigest(msgspec.json.encode(parts))


def hash_listing(corpus: Corpus, preceding: Sequence[Corpus] = ()) -> str:
    """Hash the inputs that `compute_fingerprint` omits, or return "" if there are none.

    These are each file's split, the filters' fingerprints, and the paths in left_out.jsonl.
    """
    files = corpus.listing.files
    parts: list[object] = []
    if corpus.fields.held_out_hashes or any(file.holdout_fraction is not None for file in files):
        parts += [sorted(corpus.fields.held_out_hashes), [file.holdout_fraction for file in files]]
    if corpus.fields.filters:
        parts += [
            [document_filter.fingerprint for document_filter in corpus.fields.filters],
            [file.location if file.timestamps else file.name for file in files],
        ]
    if corpus.drops_duplicates:
        parts += [hash_listing(other) for other in preceding if other.drops_duplicates]
    return xxh3_128_hexdigest(ascii(parts).encode()) if parts else ""


def _get_fingerprint_name(file: DataFile) -> str:
    """Return the name to hash, without the directory for a local file, which may be moved."""
    name = file.location if file.timestamps else file.name
    return file.name if file.is_remote else os.path.basename(name)  # noqa: PTH119  Path() is slow.
