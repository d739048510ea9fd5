"""The order of a source's blocks. It depends on the source and the config, never on the workers.

A sample is a prefix of that order, and can end inside a block.
"""

import random
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, batched

from codetok.common.concurrency import run_in_background
from codetok.config import Source
from codetok.corpus.blocks import Block, LineRange, StreamedFile, TreeFiles, list_row_groups
from codetok.corpus.readers import json
from codetok.corpus.rows import MAX_CHUNK_ROWS
from codetok.corpus.storage.datafile import HEAD_BYTES, DataFile

LOCAL_BLOCK_BYTES = 2 << 20  # Small enough to stay in cache from parsing to counting.
REMOTE_BLOCK_BYTES = 8 << 20  # Large enough to hide a request's latency.
MIN_REMOTE_BLOCK_BYTES = 16 << 10
BLOCKS_PER_SAMPLE = 256
_CONCURRENT_FOOTER_READS = 32
PRESAMPLED_BLOCK_COUNT = 16
PRESAMPLED_REMOTE_BYTES = 256_000_000


def get_plan_settings() -> list[int]:
    """Return the constants that determine block and chunk boundaries, and so resume positions."""
    return [
        *(LOCAL_BLOCK_BYTES, REMOTE_BLOCK_BYTES, MIN_REMOTE_BLOCK_BYTES, BLOCKS_PER_SAMPLE),
        *(_CONCURRENT_FOOTER_READS, PRESAMPLED_BLOCK_COUNT, PRESAMPLED_REMOTE_BYTES),
        *(json.CHUNK_BYTES, HEAD_BYTES, MAX_CHUNK_ROWS),
    ]


def iter_shuffled_indices(count: int, seed: int) -> Iterator[int]:
    """Yield a lazy Fisher-Yates shuffle of `range(count)`, at constant cost per index."""
    generator = random.Random(seed)  # random() is the one method that is stable across versions.
    swapped: dict[int, int] = {}
    for index in range(count):
        swap_index = index + int(generator.random() * (count - index))
        yield swapped.get(swap_index, swap_index)
        swapped[swap_index] = swapped.pop(index, index)


def is_sampled(source: Source) -> bool:
    return source.shuffle and source.is_limited


def _iter_in_sample_order[T](items: Sequence[T], source: Source) -> Iterator[T]:
    if not is_sampled(source):
        return iter(items)
    return (items[index] for index in iter_shuffled_indices(len(items), source.seed))


def can_seek(file: DataFile) -> bool:
    return file.format == "jsonl" and not file.compression


def plan_blocks(files: list[DataFile], source: Source) -> Iterator[Block]:
    if files[0].format == "tree":
        return _iter_tree_blocks(_iter_in_sample_order(files, source))
    if all(map(can_seek, files)):
        return _iter_line_ranges(files, source, compute_block_bytes(files, source))
    return _iter_coarse_blocks(files, source)


def _iter_tree_blocks(files: Iterable[DataFile]) -> Iterator[Block]:
    group: list[DataFile] = []
    size = 0
    for file in files:
        group.append(file)
        size += file.size + (HEAD_BYTES if file.is_remote else 1024)  # per-file overhead
        if size >= LOCAL_BLOCK_BYTES:
            yield TreeFiles(tuple(group))
            group = []
            size = 0
    if group:
        yield TreeFiles(tuple(group))


def compute_block_bytes(files: list[DataFile], source: Source) -> int:
    is_remote = files[0].is_remote
    max_block_bytes = REMOTE_BLOCK_BYTES if is_remote else LOCAL_BLOCK_BYTES
    expected_bytes = float(sum(file.size for file in files))
    if not source.is_limited:
        # Enough blocks to keep every connection busy.
        return (
            min(max(int(expected_bytes) // 64, HEAD_BYTES), max_block_bytes)
            if is_remote
            else max_block_bytes
        )
    head = files[0].read(0, HEAD_BYTES)
    row_bytes = len(head) / max(head.count(b"\n"), 1)
    expected_bytes = min(
        expected_bytes,
        source.max_bytes or expected_bytes,
        (source.max_samples or expected_bytes) * row_bytes,
    )
    min_block_bytes = max(row_bytes, MIN_REMOTE_BLOCK_BYTES if is_remote else 1)
    return int(min(max(expected_bytes / BLOCKS_PER_SAMPLE, min_block_bytes), max_block_bytes))


def _iter_line_ranges(files: list[DataFile], source: Source, size: int) -> Iterator[Block]:
    first_blocks = [0, *accumulate(-(-file.size // size) for file in files)]
    for block_index in _iter_in_sample_order(range(first_blocks[-1]), source):
        file_index = bisect_right(first_blocks, block_index) - 1
        start = (block_index - first_blocks[file_index]) * size
        yield LineRange(files[file_index], start, min(size, files[file_index].size - start))


def _iter_coarse_blocks(files: list[DataFile], source: Source) -> Iterator[Block]:
    for file_batch in batched(
        _iter_in_sample_order(files, source), _CONCURRENT_FOOTER_READS, strict=False
    ):
        futures = [run_in_background(_split_into_blocks, file) for file in file_batch]
        yield from _iter_in_sample_order(
            [block for future in futures for block in future.result()], source
        )


def _split_into_blocks(file: DataFile) -> Sequence[Block]:
    if file.format == "parquet":
        return list_row_groups(file)
    if can_seek(file):
        size = REMOTE_BLOCK_BYTES
        return [
            LineRange(file, start, min(size, file.size - start))
            for start in range(0, file.size, size)
        ]
    return [StreamedFile(file)]
