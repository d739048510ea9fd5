"""OLMo-core's files: ids with no header, despite the `.npy` suffix, and a loss mask."""

from pathlib import Path

from codetok.packing.formats.base import Buffers, ShardFormat
lazy from codetok.packing.records import PackedSequences
lazy from codetok.packing.tokenizer_info import PackedTokenizer


class OlmoFormat(ShardFormat):
    name = "olmo"
    suffixes = (".npy", ".mask")
    extra_bytes_per_id = 1

    def encode_files(self, rows: PackedSequences, tokenizer: PackedTokenizer) -> dict[str, Buffers]:
        return {".npy": [rows.ids.data], ".mask": [self.compute_loss_mask(rows).data]}

    def format_trainer_settings(
        self, directory: Path, tokenizer: PackedTokenizer, seq_len: int
    ) -> list[str]:
        id_arguments = f"eos_token_id={tokenizer.eos_id}, pad_token_id={tokenizer.pad_id}"
        return [
            "For OLMo-core:",
            "config = NumpyFSLDatasetConfig(",
            f"    paths=sorted(glob({str(directory / 'train-*.npy')!r})),",
            f"    label_mask_paths=sorted(glob({str(directory / 'train-*.mask')!r})),",
            f"    tokenizer=TokenizerConfig({tokenizer.vocab_size}, {id_arguments}),",
            f"    sequence_length={seq_len}, generate_doc_lengths=True,",
            ")",
        ]
