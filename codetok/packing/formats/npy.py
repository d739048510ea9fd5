"""NumPy's `.npy`, for `PackedDataset` and transformers' Trainer."""

import io
from pathlib import Path

lazy import numpy as np

from codetok.packing.formats.base import Buffers, ShardFormat
lazy from codetok.packing.records import IdMatrix, PackedSequences
lazy from codetok.packing.tokenizer_info import PackedTokenizer


class NpyFormat(ShardFormat):
    name = "npy"
    suffixes = (".npy",)

    def encode_files(self, rows: PackedSequences, tokenizer: PackedTokenizer) -> dict[str, Buffers]:
        return {".npy": encode_npy(rows.ids)}

    def read_ids(self, path: Path, dtype: str) -> tuple[IdMatrix, None]:
        return np.load(path, mmap_mode="r"), None

    def format_trainer_settings(
        self, directory: Path, tokenizer: PackedTokenizer, seq_len: int
    ) -> list[str]:
        return [
            "For transformers' Trainer. A KV cache or an attention mask would let packed "
            "examples attend to each other:",
            f"rows = codetok.PackedDataset({str(directory)!r})",
            "args = TrainingArguments(use_cache=False)",
            "trainer = Trainer(model, args, train_dataset=rows, "
            "data_collator=default_data_collator)",
        ]


def encode_npy(array: IdMatrix) -> Buffers:
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, np.lib.format.header_data_from_array_1_0(array))
    return [header.getvalue(), array.data]
