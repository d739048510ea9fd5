"""Assign sequences to shards, and shuffle them.

The sequences of a part are already shuffled. Short contiguous runs of them are distributed across
the shards, which keeps reads sequential and the plan small. Each shard then shuffles its own
sequences.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle, groupby

import numpy as np

from codetok.errors import CodetokError
from codetok.kernels.arrays import Int64s
from codetok.packing.parts import StoredSequences
from codetok.packing.records import IdMatrix, PackedSequences, RecordLayout

_RUNS_PER_SHARD = 1024
_MAX_RUNS = 2_000_000


@dataclass(frozen=True)
class ShardPlan:
    # By part index. Only this shard's parts are included, since the plan may be sent to a worker.
    parts: dict[int, StoredSequences]
    runs: Int64s  # one row per run: (part index, first sequence index, sequence count)
    seed: tuple[int, ...]

    @property
    def sequence_count(self) -> int:
        return int(self.runs[:, 2].sum())

    def read_sequences(self, layout: RecordLayout) -> PackedSequences:
        ids = np.empty((self.sequence_count, layout.width), layout.dtype)
        bits = np.empty((self.sequence_count, layout.record_bytes - layout.id_bytes), np.uint8)
        filled_count = 0
        permutation = np.argsort(np.random.default_rng(self.seed).random(len(ids)))
        for part_index, runs in groupby(sorted(self.runs.tolist()), lambda run: run[0]):
            records = _read_runs(self.parts[part_index], list(runs), layout)
            target_indices = permutation[filled_count : filled_count + len(records)]
            ids[target_indices] = records[:, : layout.width]
            bits[target_indices] = layout.get_end_bits(records)
            filled_count += len(records)
        return PackedSequences(ids, layout.decode_ends(bits))


def _read_runs(part: StoredSequences, runs: list[list[int]], layout: RecordLayout) -> IdMatrix:
    records = np.empty((sum(count for _, _, count in runs), layout.item_count), layout.dtype)
    filled_count = 0
    with part.path.open("rb", buffering=0) as file:
        for _, first, count in runs:
            file.seek(part.offset + first * layout.record_bytes)
            if (
                file.readinto(records[filled_count : filled_count + count].data)
                != count * layout.record_bytes
            ):
                raise CodetokError(f"{part.path} is truncated. Rerun the same command.")
            filled_count += count
    return records


@dataclass(frozen=True)
class SourcePasses:
    """One source's sequences. Successive passes cycle through `variants` (FIM samplings)."""

    variants: Sequence[Sequence[StoredSequences]]
    pass_count: float

    @property
    def sequence_count(self) -> int:
        sizes = [sum(part.sequence_count for part in parts) for parts in self.variants]
        cycle_count, extra_passes = divmod(int(self.pass_count), len(sizes))
        return round(
            cycle_count * sum(sizes)
            + sum(sizes[:extra_passes])
            + self.pass_count % 1 * sizes[extra_passes]
        )


def plan_shards(
    sources: Sequence[SourcePasses], max_sequences: int, seed: tuple[int, ...]
) -> list[ShardPlan]:
    """Plan shards with equal source proportions. Each pass ends before the next one starts."""
    total_count = sum(source.sequence_count for source in sources)
    max_run_length = min(
        max(max_sequences // _RUNS_PER_SHARD, total_count // _MAX_RUNS, 1), max_sequences
    )
    max_run_length = min(max_run_length, max(total_count // _RUNS_PER_SHARD, 1))
    random = np.random.default_rng(seed)
    parts: list[StoredSequences] = []
    all_runs = [np.empty((0, 3), np.int64)]
    positions = [np.empty(0)]
    for source in sources:
        if not source.sequence_count:
            continue
        variant_runs = []
        for variant_parts in source.variants:
            variant_runs.append(_split_into_runs(variant_parts, len(parts), max_run_length))
            parts += variant_parts
        runs = _repeat_runs(variant_runs, source.sequence_count, random)
        all_runs.append(runs)
        positions.append((np.cumsum(runs[:, 2]) - runs[:, 2] / 2) / source.sequence_count)
    runs = np.concatenate(all_runs)[np.argsort(np.concatenate(positions), kind="stable")]
    plans = []
    for shard_number, shard_runs in enumerate(_partition_runs(runs, max_sequences), 1):
        shard_parts = {part_index: parts[part_index] for part_index in shard_runs[:, 0].tolist()}
        plans.append(ShardPlan(shard_parts, shard_runs, (*seed, shard_number)))
    return plans


def _split_into_runs(
    parts: Sequence[StoredSequences], first_part_index: int, max_run_length: int
) -> Int64s:
    runs = []
    for part_index, part in enumerate(parts, first_part_index):
        starts = np.arange(0, part.sequence_count, max_run_length)
        counts = np.minimum(part.sequence_count - starts, max_run_length)
        runs.append(np.column_stack([np.full_like(starts, part_index), starts, counts]))
    return np.concatenate(runs)


def _repeat_runs(
    variant_runs: list[Int64s], sequence_count: int, random: np.random.Generator
) -> Int64s:
    """Concatenate independently shuffled passes, truncated to `sequence_count` sequences."""
    passes = []
    for runs in cycle(variant_runs):
        passes.append(runs[np.argsort(random.random(len(runs)))])
        sequence_count -= int(runs[:, 2].sum())
        if sequence_count <= 0:
            break
    runs = np.concatenate(passes)
    sequence_count += int(runs[:, 2].sum())
    ends = np.cumsum(runs[:, 2])
    last = int(np.searchsorted(ends, sequence_count))
    runs[last, 2] -= ends[last] - sequence_count
    return runs[: last + 1]


def _partition_runs(runs: Int64s, max_sequences: int) -> Iterator[Int64s]:
    ends = np.cumsum(runs[:, 2])
    first = 0
    while first < len(runs):
        last = int(np.searchsorted(ends, ends[first] - runs[first, 2] + max_sequences, "right"))
        yield runs[first:last]
        first = last
