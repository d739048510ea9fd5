"""Read packed shards in a training script."""

import math
import operator
from bisect import bisect_right
from itertools import accumulate
from pathlib import Path
from random import Random
from typing import Any

import numpy as np

from codetok.artefact.ownership import get_stat_fingerprint, has_checksum
from codetok.common.concurrency import get_cpu_count, map_in_threads
from codetok.common.constants import IGNORE_INDEX
from codetok.errors import InputError
from codetok.hub import Hub
from codetok.kernels.arrays import Int32s, Int64s
from codetok.packing.index import (
    SPLITS,
    TOKEN_BYTES_FILE,
    Packed,
    Shard,
    matches_tokenizer,
    read_index,
)
from codetok.packing.reader import ShardReader, list_files_to_read
from codetok.tokenizer.load import TokenizerLike, load_tokenizer
from codetok.tokenizer.loaded import LoadedTokenizer

_MAX_OPEN_SHARDS = 128  # Each holds two file descriptors.


class PackedDataset:
    """A map-style dataset of one split's packed sequences, memory-mapped from disk.

    Each item is a dict of int64 arrays: `input_ids`, `labels` and `position_ids`.

    Args:
        folder: The output directory of `codetok pack`.
        tokenizer: If set, verify that the shards were packed with this tokenizer.
        split: "train" or "validation".
        rank: This process's data-parallel rank, from 0 to `world_size - 1`.
        world_size: The number of ranks. All ranks get the same number of sequences, so up to
            `world_size - 1` sequences are repeated.
        seed: The seed for permuting the sequences. None keeps the order of the shards.
        hub: The Hub settings for loading `tokenizer`.

    Raises:
        InputError: `split` or `rank` is invalid, a file is missing or corrupt, the shard format
            cannot be memory-mapped, or `tokenizer` does not match the shards.
    """

    def __init__(
        self,
        folder: str | Path,
        tokenizer: TokenizerLike | None = None,
        *,
        split: str = "train",
        rank: int = 0,
        world_size: int = 1,
        seed: int | None = None,
        hub: Hub | None = None,
    ) -> None:
        if split not in SPLITS:
            raise InputError(f"split must be 'train' or 'validation', got '{split}'.")
        if not 0 <= rank < world_size:
            raise InputError(
                f"rank is {rank}, but must be from 0 to world_size - 1 ({world_size - 1})."
            )
        self._directory = Path(folder).expanduser().absolute()
        self.index = read_index(self._directory)
        self._check_compatibility(tokenizer, hub)
        self._shards = [shard for shard in self.index.shards if shard.split == split]
        self._shard_offsets = [0, *accumulate(shard.rows for shard in self._shards)]
        self._rank = rank
        self._world_size = world_size
        self._stride, self._offset = _choose_affine_permutation(self._shard_offsets[-1], seed)
        self._readers: dict[int, ShardReader] = {}
        self._stat_keys = list(
            map_in_threads(self._verify_shard, range(len(self._shards)), get_cpu_count())
        )

    def _check_compatibility(self, tokenizer: TokenizerLike | None, hub: Hub | None) -> None:
        self._format = self.index.settings.shard_format
        if not self._format.is_memory_mappable:
            raise InputError(
                f"{self._directory} has {self._format.name} shards, which can't be "
                "memory-mapped. Read them with datasets.load_dataset, or pack with --format npy."
            )
        if tokenizer is not None:
            check_tokenizer(self._directory, self.index, load_tokenizer(tokenizer, hub=hub))

    @property
    def token_bytes(self) -> Int32s:
        """Return the UTF-8 length of each token by id, for computing bits per byte.

        Raises:
            InputError: token_bytes.npy does not match its recorded checksum.
        """
        path = self._directory / TOKEN_BYTES_FILE
        if self.index.token_bytes_sha256:
            _check_file(path, self.index.token_bytes_sha256)
        sizes: Int32s = np.load(path)
        return sizes

    def __len__(self) -> int:
        return -(-self._shard_offsets[-1] // self._world_size)

    def __getitem__(self, index: int) -> dict[str, Int64s]:
        global_index = range(len(self))[operator.index(index)] * self._world_size + self._rank
        sequence_index = (global_index * self._stride + self._offset) % self._shard_offsets[-1]
        shard_index = bisect_right(self._shard_offsets, sequence_index) - 1
        if self._read_stat_keys(shard_index) != self._stat_keys[shard_index]:
            self._stat_keys[shard_index] = self._verify_shard(shard_index)
            self._readers.pop(shard_index, None)
        reader = self._readers.get(shard_index)
        if reader is None:
            if len(self._readers) >= _MAX_OPEN_SHARDS:
                self._readers.clear()
            reader = ShardReader(self._directory, self.index, self._shards[shard_index])
            self._readers[shard_index] = reader
        sequence = reader.read_sequence(sequence_index - self._shard_offsets[shard_index])
        labels = np.where(self._format.compute_loss_mask(sequence), sequence.ids, IGNORE_INDEX)
        return {
            "input_ids": sequence.ids[0],
            "labels": labels[0],
            "position_ids": sequence.positions[0],
        }

    def __getstate__(self) -> dict[str, Any]:
        """Omit the readers: pickling a memory map would copy its entire content."""
        return vars(self) | {"_readers": {}}

    def _read_stat_keys(self, shard_index: int) -> list[str]:
        try:
            return [
                get_stat_fingerprint(self._directory / name)
                for name in list_files_to_read(self._shards[shard_index])
            ]
        except FileNotFoundError:
            return []

    def _verify_shard(self, shard_index: int) -> list[str]:
        """Verify a shard's checksums. Return its stat keys, which change if a file changes."""
        stat_keys = self._read_stat_keys(shard_index)
        check_shard(self._directory, self._shards[shard_index])
        return stat_keys


def check_tokenizer(directory: Path, index: Packed, tokenizer: LoadedTokenizer) -> None:
    if not matches_tokenizer(index, tokenizer):
        raise InputError(
            f"{directory} was packed with {index.tokenizer.name}, but the current "
            f"{tokenizer.name} produces different ids. Use the original tokenizer, or repack."
        )


def check_shard(directory: Path, shard: Shard) -> None:
    for name in list_files_to_read(shard):
        _check_file(directory / name, shard.files[name])


def _check_file(path: Path, digest: str) -> None:
    if not has_checksum(path, digest):
        raise InputError(
            f"{path} is missing or corrupt, or was repacked after the dataset was opened. Reopen "
            "the directory. If that also fails, rerun `codetok pack`."
        )


def _choose_affine_permutation(size: int, seed: int | None) -> tuple[int, int]:
    """Return a (stride, offset) permutation. It suffices because shards are already shuffled."""
    if seed is None or size < 2:
        return 1, 0
    random = Random(seed)
    while math.gcd(stride := random.randrange(1, size), size) != 1:
        pass
    return stride, random.randrange(size)
