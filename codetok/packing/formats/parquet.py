"""Parquet, for TRL (`labels` and `seq_lengths`) and axolotl (`labels` and `attention_mask`)."""

from pathlib import Path
from typing import Any

lazy import numpy as np
lazy import pyarrow as pa
lazy import pyarrow.parquet as pq

from codetok.common.constants import IGNORE_INDEX
from codetok.packing.formats.base import Buffers, ShardFormat
lazy from codetok.counts.spill import open_arrow_file
lazy from codetok.counts.words import to_arrow_array
lazy from codetok.kernels.arrays import Int64s
lazy from codetok.packing.records import IdMatrix, PackedSequences
lazy from codetok.packing.tokenizer_info import PackedTokenizer

_IDS_PER_ROW_GROUP = 1 << 21


class ParquetFormat(ShardFormat):
    name = "parquet"
    suffixes = (".parquet",)
    is_memory_mappable = False

    def encode_files(self, rows: PackedSequences, tokenizer: PackedTokenizer) -> dict[str, Buffers]:
        sink = pa.BufferOutputStream()
        step = max(_IDS_PER_ROW_GROUP // rows.ids.shape[1], 1)
        schema = self._build_table(rows.get_sequence(0)).schema
        with pq.ParquetWriter(sink, schema, compression="zstd", write_page_checksum=True) as writer:
            for start in range(0, len(rows.ids), step):
                writer.write_table(self._build_table(rows.slice_sequences(start, start + step)))
        return {".parquet": [sink.getvalue()]}

    def read_ids(self, path: Path, dtype: str) -> tuple[IdMatrix, Int64s | None]:
        with open_arrow_file(path) as file:
            table = pq.read_table(file)
        columns = {
            name: table[name].combine_chunks().flatten().to_numpy() for name in table.column_names
        }
        if "seq_lengths" not in columns:  # Shards written by 0.2.0 lack this column.
            return columns["input_ids"], None
        ends = np.cumsum(columns["seq_lengths"], dtype=np.int64)
        return columns["input_ids"], ends[columns["attention_mask"][ends - 1] == 1]

    def format_trainer_settings(
        self, directory: Path, tokenizer: PackedTokenizer, seq_len: int
    ) -> list[str]:
        return [
            f"For TRL. In axolotl, set sequence_len: {seq_len}.",
            f"rows = load_dataset('parquet', data_dir={str(directory)!r}, split='train')",
            f"args = SFTConfig(max_length={seq_len}, packing=False)",
            "trainer = SFTTrainer(model, args, train_dataset=rows, processing_class=tokenizer)",
        ]

    def _build_table(self, rows: PackedSequences) -> Any:
        offsets = np.arange(len(rows.ids) + 1) * rows.ids.shape[1]
        length_offsets = np.searchsorted(rows.boundaries, offsets, "right")
        labels = np.where(self.compute_loss_mask(rows), rows.ids, np.int32(IGNORE_INDEX))
        return pa.table(
            {
                "input_ids": _build_list_array(offsets, rows.ids),
                "attention_mask": _build_list_array(offsets, rows.attention_mask.astype(np.int8)),
                "labels": _build_list_array(offsets, labels),
                "seq_lengths": _build_list_array(length_offsets, rows.lengths.astype(np.int32)),
            }
        )


def _build_list_array(offsets: Any, values: Any) -> Any:
    return pa.ListArray.from_arrays(
        to_arrow_array(offsets.astype(np.int32)), to_arrow_array(values.ravel())
    )
