"""datatrove's `.ds` files, which nanotron reads."""

import json
from pathlib import Path

from codetok.packing.formats.base import Buffers, ShardFormat
lazy from codetok.packing.records import PackedSequences
lazy from codetok.packing.tokenizer_info import PackedTokenizer


class NanotronFormat(ShardFormat):
    name = "nanotron"
    suffixes = (".ds", ".ds.index", ".ds.metadata")
    extra_token_count = 1  # nanotron takes the last label from the sequence itself.
    uses_split_directories = True  # nanotron trains on every file in a directory.

    def encode_files(self, rows: PackedSequences, tokenizer: PackedTokenizer) -> dict[str, Buffers]:
        ids = rows.ids
        metadata = f"{tokenizer.name}|{ids.itemsize}\n{ids.size}\n{ids.size:,} tokens"
        return {
            ".ds": [ids.data],
            ".ds.index": [rows.boundaries.astype("<u8").data],
            ".ds.metadata": [metadata.encode()],
        }

    def format_trainer_settings(
        self, directory: Path, tokenizer: PackedTokenizer, seq_len: int
    ) -> list[str]:
        return [
            "For nanotron's `tokens` and its data stage's `dataset`. It cannot mask padding:",
            f"sequence_length: {seq_len}",
            f"dataset_folder: {json.dumps(str(directory / 'train'))}",
            f"token_size_in_bytes: {tokenizer.dtype.itemsize}",
            f"vocab_size: {tokenizer.vocab_size}",
            "return_positions: true",
        ]
