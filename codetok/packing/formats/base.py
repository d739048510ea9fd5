"""The interface of a shard format."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

lazy import numpy as np
lazy from numpy.typing import NDArray

lazy from codetok.kernels.arrays import Int64s
lazy from codetok.packing.records import IdMatrix, PackedSequences
lazy from codetok.packing.tokenizer_info import PackedTokenizer

ENDS_SUFFIX = ".ends"  # the suffix of the file with the end offset of each example, as int64

type Buffers = Sequence[Any]  # the content of a file, to be written in order


class ShardFormat(ABC):
    """One value of `pack --format`. An instance is stateless.

    Attributes:
        name: The value of `--format`, which index.json stores.
        suffixes: The suffixes that `encode_files` can return.
        extra_token_count: How many ids a sequence has beyond the trainer's sequence length.
        extra_bytes_per_id: The disk space for each id besides the id itself, as for a mask.
        uses_split_directories: Whether each split has its own subdirectory.
        is_memory_mappable: Whether `PackedDataset` can read it. If so, shards get a `.ends` file.
    """

    name: ClassVar[str]
    suffixes: ClassVar[tuple[str, ...]]
    extra_token_count: ClassVar[int] = 0
    extra_bytes_per_id: ClassVar[int] = 0
    uses_split_directories: ClassVar[bool] = False
    is_memory_mappable: ClassVar[bool] = True

    @abstractmethod
    def encode_files(self, rows: PackedSequences, tokenizer: PackedTokenizer) -> dict[str, Buffers]:
        """Return the content of a shard's files by suffix. The file with the ids comes first."""

    @abstractmethod
    def format_trainer_settings(
        self, directory: Path, tokenizer: PackedTokenizer, seq_len: int
    ) -> list[str]:
        """Return a header line, then the lines that make the trainer read the shards correctly."""

    def read_ids(self, path: Path, dtype: str) -> tuple[IdMatrix, Int64s | None]:
        """Return a shard's ids, and its examples' end offsets if the same file has them."""
        return np.memmap(path, dtype, "r"), None

    def compute_loss_mask(self, rows: PackedSequences) -> NDArray[np.bool_]:
        """Return the loss mask. By default it excludes padding and each example's first id."""
        return rows.loss_mask

    def encode_shard(self, rows: PackedSequences, tokenizer: PackedTokenizer) -> dict[str, Buffers]:
        """Return `encode_files`, with the `.ends` file if the format needs it."""
        files = self.encode_files(rows, tokenizer)
        return (
            files | {ENDS_SUFFIX: [rows.ends.astype("<i8").data]}
            if self.is_memory_mappable
            else files
        )

    def get_shard_name(self, split: str, shard_index: int, suffix: str) -> str:
        """Return the path of a shard's file, relative to the output directory."""
        parent = f"{split}/" if self.uses_split_directories else ""
        return f"{parent}{split}-{shard_index:05}{suffix}"
