"""Read a shard's sequences and example boundaries, in any format."""

from pathlib import Path

import numpy as np

from codetok.kernels.arrays import Int64s
from codetok.packing.formats.base import ENDS_SUFFIX
from codetok.packing.index import Packed, Shard, get_record_layout
from codetok.packing.records import PackedSequences
from codetok.packing.tokenizer_info import PackedTokenizer


def list_files_to_read(shard: Shard) -> list[str]:
    """Return the name of the ids file, followed by that of the end offsets file if any."""
    ids_name, *other_names = shard.files
    return [ids_name, *(name for name in other_names if name.endswith(ENDS_SUFFIX))]


class ShardReader:
    """Reads one shard. Every format except Parquet is memory-mapped, so opening is cheap."""

    def __init__(self, directory: Path, index: Packed, shard: Shard) -> None:
        self._tokenizer_info = index.tokenizer
        layout = get_record_layout(index.settings, index.tokenizer)
        ids_file, *ends_file = (directory / name for name in list_files_to_read(shard))
        ids, self._ends = index.settings.shard_format.read_ids(ids_file, index.dtype)
        self._ids = ids.reshape(shard.rows, layout.width)
        if ends_file:
            self._ends = np.memmap(ends_file[0], "<i8", "r")

    def read_sequence(self, index: int) -> PackedSequences:
        ids = np.array(self._ids[index : index + 1], np.int64)
        if self._ends is None:
            return PackedSequences(ids, _infer_ends_from_eos(ids[0], self._tokenizer_info))
        return PackedSequences(
            ids, np.array(PackedSequences(self._ids, self._ends).get_sequence(index).ends)
        )


def _infer_ends_from_eos(ids: Int64s, tokenizer_info: PackedTokenizer) -> Int64s:
    """Infer end offsets for shards without them. If padding is EOS, its first id is a real EOS."""
    unpadded_length = int(np.flatnonzero(ids != tokenizer_info.pad_id).max(initial=-1)) + 1
    if tokenizer_info.pad_id == tokenizer_info.eos_id:
        unpadded_length = min(unpadded_length + 1, len(ids))
    return np.union1d(
        np.flatnonzero(ids[:unpadded_length] == tokenizer_info.eos_id) + 1, [unpadded_length]
    )
