"""Tabulate bytes per token for each pre-tokenizer and for the baseline tokenizers.

python -m benchmarks.compression --humaneval HumanEval.jsonl.gz --mbpp mbpp.jsonl --chat chat.json
"""

import argparse
import sys
import tempfile
from pathlib import Path

from benchmarks.process import measure_training
from codetok.common.pretokenizers import PRETOKENIZERS
from codetok.common.text import format_bytes
from codetok.eval.result import Evaluation
from codetok.eval.suite import BASELINES, DatasetConfig, Suite
from codetok.jobs.evaluate import evaluate

DATA_DIRECTORY = Path(__file__).parent / "data"
HELD_OUT_DATASET = "Held-out packages"


def format_table(evaluation: Evaluation, labels: dict[str, str], reference_name: str) -> str:
    rows = {(row.tokenizer, row.dataset): row for row in evaluation.compression}
    bits_per_byte = {
        row.tokenizer: row.bits_per_byte
        for row in evaluation.prediction
        if row.dataset == HELD_OUT_DATASET
    }
    headers = [f"{dataset.name} ({format_bytes(dataset.bytes)})" for dataset in evaluation.datasets]
    lines = [
        ["Tokenizer", "Vocabulary", *headers, "Held-out tokens against `starcoder`", "Bits/byte"],
        ["---", *["---:"] * (len(headers) + 3)],
    ]
    for info in evaluation.tokenizers:
        bytes_per_token = [
            rows[info.name, dataset.name].bytes_per_token for dataset in evaluation.datasets
        ]
        change = (
            rows[info.name, HELD_OUT_DATASET].tokens / rows[reference_name, HELD_OUT_DATASET].tokens
            - 1
        )
        cells = [
            *(f"{value:.2f}" for value in bytes_per_token),
            f"{change:+.1%}",
            f"{bits_per_byte[info.name]:.3f}",
        ]
        lines.append([labels.get(info.name, info.label), f"{info.vocab_size:,}", *cells])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--corpus", type=Path, default=DATA_DIRECTORY / "sample.jsonl")
    parser.add_argument("--heldout", default=str(DATA_DIRECTORY / "heldout.jsonl"))
    for name in ("humaneval", "mbpp", "chat"):
        parser.add_argument(f"--{name}", metavar="FILE", help="dataset file; skipped if omitted")
    parser.add_argument("--vocab-size", type=int, default=32_768)
    parser.add_argument(
        "--superwords", type=int, default=0, help="also train tokenizers with this many superwords"
    )
    options = parser.parse_args()

    dataset_paths = {
        HELD_OUT_DATASET: options.heldout,
        "HumanEval": options.humaneval,
        "MBPP": options.mbpp,
        "Chat": options.chat,
    }
    datasets = tuple(
        DatasetConfig(name=name, path=path) for name, path in dataset_paths.items() if path
    )
    variants: dict[str, dict[str, object]] = {"`qwen2` (default)": {"splitter": "qwen2"}}
    variants |= {f"`{name}`": {"splitter": name} for name in PRETOKENIZERS if name != "qwen2"}
    for mode in ("full", "conservative") if options.superwords else ():
        label = f"`qwen2`, {options.superwords:,} superwords, {mode}"
        variants[label] = {"superwords": options.superwords, "superword_mode": mode}

    with tempfile.TemporaryDirectory() as temp_directory:
        directories = {
            label: str(Path(temp_directory, str(index))) for index, label in enumerate(variants)
        }
        for label, settings in variants.items():
            settings = settings | {"vocab_size": options.vocab_size}
            measure_training(
                options.corpus,
                Path(directories[label]),
                *(f"training.{key}={value}" for key, value in settings.items()),
            )
        first_directory, *other_directories = directories.values()
        evaluation = evaluate(
            first_directory, Suite(datasets=datasets, baselines=(*other_directories, *BASELINES))
        )
    for skipped in evaluation.not_measured:
        print(f"Not measured: {skipped.what}: {skipped.reason}", file=sys.stderr)
    labels = {directory: f"codetok, {label}" for label, directory in directories.items()}
    print(format_table(evaluation, labels, directories["`starcoder`"]))


if __name__ == "__main__":
    main()
