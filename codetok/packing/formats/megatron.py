"""Megatron's indexed dataset: a `.bin` file of ids, and its `.idx`."""

import shlex
import struct
from pathlib import Path

lazy import numpy as np

from codetok.packing.formats.base import Buffers, ShardFormat
lazy from codetok.packing.records import PackedSequences
lazy from codetok.packing.tokenizer_info import PackedTokenizer

_INDEX_HEADER = struct.Struct("<9sQBQQ")
_DTYPE_CODES = {"uint16": 8, "int32": 4}


class MegatronFormat(ShardFormat):
    name = "megatron"
    suffixes = (".bin", ".idx")

    def encode_files(self, rows: PackedSequences, tokenizer: PackedTokenizer) -> dict[str, Buffers]:
        """Store each sequence as one document: Megatron shuffles and re-splits documents."""
        sequence_count, width = rows.ids.shape
        index = [
            _INDEX_HEADER.pack(
                b"MMIDIDX", 1, _DTYPE_CODES[rows.ids.dtype.name], sequence_count, sequence_count + 1
            ),
            np.full(sequence_count, width, "<i4").data,
            (np.arange(sequence_count, dtype="<i8") * rows.ids[0].nbytes).data,
            np.arange(sequence_count + 1, dtype="<i8").data,
        ]
        return {".bin": [rows.ids.data], ".idx": index}

    def format_trainer_settings(
        self, directory: Path, tokenizer: PackedTokenizer, seq_len: int
    ) -> list[str]:
        file_pattern = f"{shlex.quote(str(directory))}/train-*.bin"
        return [
            "For Megatron, with its own FIM turned off:",
            f"--train-data-path $(ls {file_pattern} | sed 's/.bin$//') --seq-length {seq_len}",
            f"--tokenizer-type NullTokenizer --vocab-size {tokenizer.vocab_size}",
            f"--null-tokenizer-eod-id {tokenizer.eos_id} "
            f"--null-tokenizer-pad-id {tokenizer.pad_id}",
            "--reset-position-ids --reset-attention-mask --eod-mask-loss",
        ]
