"""Train the same small model with `qwen2`, `editor` and superwords, and test it on unseen packages.

    python -m benchmarks.models work --size small --bytes 400e6 --seeds 3 --at-once 3

Each model is trained by examples/pretrain.py on the same number of bytes, so it needs a GPU at this
size. Finished runs are saved in the work directory, so repeating the command resumes from them.
"""

import argparse
import json
import math
import re
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from random import Random
from statistics import fmean, stdev
from typing import Any, NamedTuple

import torch
from transformers import AutoModelForCausalLM

import codetok
from benchmarks.corpus import DATA_DIRECTORY
from benchmarks.process import measure_process, measure_training
from examples import pretrain

TOKENIZERS = {
    "qwen2": "training.splitter=qwen2",
    "editor": "training.splitter=editor",
    "superwords": "training.superwords=6500",
}
CURSOR_POSITIONS = ("at a line's end", "at a line's start", "after the indent")
PREFIX_CHARACTERS = 1500
SUFFIX_CHARACTERS = 400
MAX_NEW_TOKENS = 48
PROMPT_BATCH_SIZE = 500
INDENTED_LINE = re.compile(r"(?<=\S)\n( +)\S[^\r\n]{0,79}(?=\n)")


class CompletionTask(NamedTuple):
    """The text from a cursor to the end of a line (`middle`), with its context."""

    prefix: str
    middle: str
    suffix: str


def sample_completion_tasks(corpus: Path, count: int) -> dict[str, list[CompletionTask]]:
    """Sample `count` lines, the same for each cursor position, choosing files uniformly."""
    with corpus.open(encoding="utf-8") as rows:
        texts = [json.loads(row)["text"] for row in rows]
    rng = Random(0)
    tasks: dict[str, list[CompletionTask]] = {cursor: [] for cursor in CURSOR_POSITIONS}
    for text in rng.choices([text for text in texts if INDENTED_LINE.search(text)], k=count):
        line = rng.choice(list(INDENTED_LINE.finditer(text)))
        start = text.rfind("\n", 0, max(0, line.start() - PREFIX_CHARACTERS)) + 1
        suffix = text[line.end() : line.end() + SUFFIX_CHARACTERS]
        for cursor, offset in zip(CURSOR_POSITIONS, (line.start(), *line.span(1)), strict=True):
            tasks[cursor].append(
                CompletionTask(text[start:offset], text[offset : line.end()], suffix)
            )
    return tasks


def generate_continuations(model: Any, prompts: list[list[int]]) -> list[list[int]]:
    max_length = max(map(len, prompts))
    pad_id = model.config.pad_token_id
    padded = [[pad_id] * (max_length - len(prompt)) + prompt for prompt in prompts]
    ids = torch.tensor(padded, device=model.device)
    output_ids = model.generate(ids, attention_mask=ids != pad_id, max_new_tokens=MAX_NEW_TOKENS)
    return output_ids[:, max_length:].tolist()


def compute_exact_match_rate(
    model: Any, tokenizer: Path, tasks: list[CompletionTask], *, with_suffix: bool
) -> float:
    """Return the fraction of tasks where greedy decoding yields `middle` and a newline or EOS."""
    encoder = codetok.Encoder(tokenizer)
    fim = codetok.FimEncoder(tokenizer)

    def build_prompt(task: CompletionTask) -> list[int]:
        if with_suffix:
            return fim.encode_parts(task.prefix, "", task.suffix, layout="psm")[:-1]
        return list(map(int, encoder.encode(task.prefix)))

    match_count = 0
    for start in range(0, len(tasks), PROMPT_BATCH_SIZE):
        batch = tasks[start : start + PROMPT_BATCH_SIZE]
        for task, ids in zip(
            batch, generate_continuations(model, list(map(build_prompt, batch))), strict=True
        ):
            text = encoder.decode(ids).replace("<|endoftext|>", "\n")
            match_count += text.startswith(task.middle + "\n")
    return match_count / len(tasks)


def evaluate_held_out(model: Any, shard_directory: Path, batch_size: int) -> dict[str, float]:
    nats = 0.0
    text_bytes = token_count = 0
    with torch.no_grad():
        for batch, batch_bytes in pretrain.iter_batches(
            codetok.PackedDataset(shard_directory), batch_size
        ):
            nats += pretrain.compute_summed_loss(model, batch).item()
            token_count += int((batch["labels"] != pretrain.IGNORE_INDEX).sum())
            text_bytes += batch_bytes
    return {
        "bytes per token": text_bytes / token_count,
        "bits per byte": nats / math.log(2) / text_bytes,
    }


def prepare_data(options: argparse.Namespace, name: str) -> None:
    """Train a tokenizer, and pack the corpus and the unseen packages with it."""
    directory = options.work / name
    tokenizer = directory / "tokenizer"
    measure_training(
        options.corpus, tokenizer, TOKENIZERS[name], "dataset.clean=true", "dataset.holdout=0.01"
    )
    pack_arguments = ["-m", "codetok", "pack", tokenizer, "--seq-len", options.seq_len]
    measure_process(*pack_arguments, "--data", options.corpus, "--out", directory / "shards")
    held_out_flags = ["--fim-rate=0", "--set=dataset.holdout=0"]
    measure_process(
        *pack_arguments, "--data", options.unseen, *held_out_flags, "--out", directory / "unseen"
    )


def run_experiment(options: argparse.Namespace, name: str, seed: int) -> dict[str, float]:
    directory = options.work / name
    tokenizer = directory / "tokenizer"
    model_directory = directory / f"{options.size}-{options.bytes:.0f}-{options.batch_size}-{seed}"
    result_file = model_directory / f"result-{options.lines}.json"
    if result_file.exists():
        return json.loads(result_file.read_text())
    if not model_directory.exists():
        budget_flags = ["--size", options.size, "--bytes", options.bytes]
        training_flags = ["--batch-size", options.batch_size, "--seed", seed]
        measure_process(
            pretrain.__file__,
            directory / "shards",
            tokenizer,
            "--out",
            model_directory,
            *budget_flags,
            *training_flags,
        )
    model = AutoModelForCausalLM.from_pretrained(model_directory).to(pretrain.DEVICE)
    result = evaluate_held_out(model, directory / "unseen", options.batch_size)
    for cursor, tasks in sample_completion_tasks(options.unseen, options.lines).items():
        for layout, with_suffix in (("plain", False), ("FIM", True)):
            match_rate = compute_exact_match_rate(model, tokenizer, tasks, with_suffix=with_suffix)
            result[f"% of lines, {layout}, {cursor}"] = 100 * match_rate
    result_file.write_text(json.dumps(result))
    print(name, seed, json.dumps(result), flush=True)
    return result


def format_cell(values: list[float], digits: int) -> str:
    deviation = stdev(values) if len(values) > 1 else math.nan
    return f"{fmean(values):.{digits}f} ± {deviation:.{digits}f}"


def print_report(results: dict[str, list[dict[str, float]]]) -> None:
    print("\n| Mean ± standard deviation of the seeds |", " | ".join(results), "|")
    print("|---|" + "--:|" * len(results))
    for metric in results["qwen2"][0]:
        digits = 1 if metric.startswith("%") else 3
        cells = [
            format_cell([result[metric] for result in runs], digits) for runs in results.values()
        ]
        print(f"| {metric} |", " | ".join(cells), "|")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("work", type=Path, help="directory for tokenizers, shards and models")
    parser.add_argument("--corpus", type=Path, default=DATA_DIRECTORY / "corpus.jsonl")
    parser.add_argument("--unseen", type=Path, default=DATA_DIRECTORY / "heldout.jsonl")
    parser.add_argument("--size", choices=pretrain.SIZES, default="small")
    parser.add_argument("--bytes", type=float, default=400e6)
    parser.add_argument("--seq-len", type=int, default=1024)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument(
        "--lines", type=int, default=2000, help="number of lines to complete per cursor position"
    )
    parser.add_argument(
        "--at-once", type=int, default=1, help="number of concurrent runs on the GPU"
    )
    options = parser.parse_args()
    with ProcessPoolExecutor(options.at_once, get_context("spawn")) as pool:
        list(pool.map(partial(prepare_data, options), TOKENIZERS))
        runs = {name: [] for name in TOKENIZERS}
        for seed in range(options.seeds):
            for name in TOKENIZERS:
                runs[name].append(pool.submit(run_experiment, options, name, seed))
        print_report(
            {name: [future.result() for future in futures] for name, futures in runs.items()}
        )


if __name__ == "__main__":
    main()
