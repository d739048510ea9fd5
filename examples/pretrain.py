"""Train a small Llama on the shards of `codetok pack`, and report validation bits per byte.

    python examples/pretrain.py shards artefacts --out model --size small --bytes 500e6

The budget and the result are both in bytes of text, so runs with different tokenizers compare
fairly. It needs torch and transformers, and uses a GPU if there is one.
"""

import argparse
import math
import sys
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import LlamaConfig, LlamaForCausalLM

import codetok

# Hidden size, layer count and peak learning rate. The head size is 32 in `tiny` and otherwise 64.
SIZES = {
    "tiny": (64, 2, 5e-3),
    "small": (384, 6, 2e-3),
    "medium": (768, 12, 1e-3),
    "large": (1024, 24, 6e-4),
}
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
IGNORE_INDEX = -100  # the label of tokens that are excluded from the loss


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "shards", type=Path, help="directory of shards, the --out of `codetok pack`"
    )
    parser.add_argument("tokenizer", help="tokenizer that the shards were packed with")
    parser.add_argument(
        "--out", type=Path, required=True, help="output directory, which must be new or empty"
    )
    parser.add_argument("--size", choices=SIZES, default="tiny", help="model size")
    parser.add_argument(
        "--bytes", type=float, default=2e6, help="bytes of text to train on, such as 500e6"
    )
    parser.add_argument(
        "--validation-bytes", type=float, default=1e6, help="maximum bytes of text to validate on"
    )
    parser.add_argument("--batch-size", type=int, default=8, help="sequences per step")
    parser.add_argument(
        "--seed", type=int, default=0, help="random seed for initialisation and shuffling"
    )
    arguments = parser.parse_args()
    if not (0 < arguments.bytes < math.inf and arguments.batch_size > 0):
        parser.error("--bytes and --batch-size must be above 0.")
    if not arguments.validation_bytes > 0:
        parser.error("--validation-bytes must be above 0.")
    if (output_directory := arguments.out).exists() and (
        output_directory.is_file() or any(output_directory.iterdir())
    ):
        parser.error(
            f"{output_directory} would be overwritten. Set --out to a new or empty directory."
        )
    return arguments


def build_model(size: str, tokenizer: codetok.LoadedTokenizer, packed: codetok.Packed) -> Any:
    hidden_size, layer_count, _ = SIZES[size]
    head_count = max(2, hidden_size // 64)
    metadata = packed.tokenizer
    config = LlamaConfig(
        vocab_size=metadata.vocab_size,
        hidden_size=hidden_size,
        intermediate_size=3 * hidden_size,
        num_hidden_layers=layer_count,
        num_attention_heads=head_count,
        num_key_value_heads=head_count // 2,
        max_position_embeddings=packed.settings.seq_len,
        tie_word_embeddings=True,
        bos_token_id=tokenizer.vocab.get(tokenizer.named_tokens.get("bos_token", "")),
        eos_token_id=metadata.stop_ids or metadata.eos_id,
        # The pad token's embedding isn't trained, so EOS must not be named as padding.
        pad_token_id=None if metadata.pad_id == metadata.eos_id else metadata.pad_id,
    )
    return LlamaForCausalLM(config).to(DEVICE)


def iter_batches(
    dataset: codetok.PackedDataset, batch_size: int
) -> Iterator[tuple[dict[str, Any], int]]:
    """Yield each batch with the number of text bytes in its loss."""
    token_bytes = dataset.token_bytes
    for start in range(0, len(dataset), batch_size):
        sequences = [
            dataset[index] for index in range(start, min(start + batch_size, len(dataset)))
        ]
        batch = {key: np.stack([sequence[key] for sequence in sequences]) for key in sequences[0]}
        text_bytes = int(token_bytes[batch["input_ids"]][batch["labels"] != IGNORE_INDEX].sum())
        yield {key: torch.from_numpy(value).to(DEVICE) for key, value in batch.items()}, text_bytes


def compute_summed_loss(model: Any, batch: dict[str, Any]) -> Any:
    """Return the summed cross-entropy loss in nats.

    With no cache and no attention mask, restarting `position_ids` keeps the examples in a sequence
    from attending to each other.
    """
    with torch.autocast(DEVICE, torch.bfloat16, enabled=DEVICE == "cuda"):
        output = model(batch["input_ids"], position_ids=batch["position_ids"], use_cache=False)
    logits = output.logits.flatten(0, 1).float()
    # Shift the labels instead of the logits, which would take gigabytes to copy.
    labels = torch.nn.functional.pad(batch["labels"][:, 1:], (0, 1), value=IGNORE_INDEX).flatten()
    return torch.nn.functional.cross_entropy(
        logits, labels, ignore_index=IGNORE_INDEX, reduction="sum"
    )


def train_model(model: Any, arguments: argparse.Namespace) -> None:
    peak_rate = SIZES[arguments.size][2]
    processed_bytes = reported_tenths = 0
    optimizer = torch.optim.AdamW(
        model.parameters(), peak_rate, betas=(0.9, 0.95), weight_decay=0.1
    )
    for epoch in count(1):
        dataset = codetok.PackedDataset(arguments.shards, seed=1000 * arguments.seed + epoch)
        for batch, text_bytes in iter_batches(dataset, arguments.batch_size):
            # The learning rate warms up over the first 5% of the budget and decays over the last
            # 40%.
            fraction = min(1, (processed_bytes + text_bytes / 2) / arguments.bytes)
            optimizer.param_groups[0]["lr"] = peak_rate * min(
                fraction / 0.05, 1, (1 - fraction) / 0.4
            )
            loss = compute_summed_loss(model, batch) / (
                batch["labels"] != IGNORE_INDEX
            ).sum().clamp(min=1)
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            processed_bytes += text_bytes
            tenths = int(10 * processed_bytes / arguments.bytes)
            if tenths > reported_tenths:
                reported_tenths = tenths
                print(
                    f"{processed_bytes:,} bytes, epoch {epoch}: loss {loss.item():.3f}", flush=True
                )
            if processed_bytes >= arguments.bytes:
                return


def compute_bits_per_byte(
    model: Any, dataset: codetok.PackedDataset, arguments: argparse.Namespace
) -> float:
    """Return the validation bits per byte. `dataset` is shuffled, so a prefix is a fair sample."""
    total_bytes = sum(source.validation.bytes for source in dataset.index.sources)
    target_bytes = min(arguments.validation_bytes, total_bytes)
    nats = 0.0
    processed_bytes = reported_fifths = 0
    with torch.no_grad():
        for batch, text_bytes in iter_batches(dataset, arguments.batch_size):
            nats += compute_summed_loss(model, batch).item()
            processed_bytes += text_bytes
            if processed_bytes >= target_bytes:
                break
            if int(5 * processed_bytes / target_bytes) > reported_fifths:
                reported_fifths = int(5 * processed_bytes / target_bytes)
                print(f"Validating: {processed_bytes:,} of {target_bytes:,.0f} bytes", flush=True)
    print(f"Validated on {processed_bytes:,} of the {total_bytes:,} bytes held out.")
    return nats / math.log(2) / processed_bytes


def main() -> None:
    arguments = parse_arguments()
    tokenizer = codetok.load_tokenizer(arguments.tokenizer)
    validation = codetok.PackedDataset(arguments.shards, tokenizer, split="validation")
    if not (len(validation) and len(codetok.PackedDataset(arguments.shards))):
        sys.exit(
            f"{arguments.shards} has no train or no validation sequences. Change dataset.holdout."
        )
    torch.manual_seed(arguments.seed)
    model = build_model(arguments.size, tokenizer, validation.index)
    print(f"{model.num_parameters():,} parameters, on {DEVICE}")
    train_model(model, arguments)
    codetok.export(tokenizer, "hf", arguments.out)
    model.save_pretrained(arguments.out)
    bits_per_byte = compute_bits_per_byte(model.eval(), validation, arguments)
    print(f"Saved in {arguments.out}. Validation bits per byte: {bits_per_byte:.4f}")


if __name__ == "__main__":
    try:
        main()
    except codetok.CodetokError as error:
        sys.exit(f"error: {error}")
