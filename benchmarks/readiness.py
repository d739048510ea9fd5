"""Measure encoder latency: from `import` to ids, for a first pass, and for one short text.

    python -m benchmarks.readiness

Each measurement runs in a new process, which reads its texts before the timer starts. Needs
`python -m benchmarks.corpus`, and the `peers` and `oracles` groups. Exits 1 on a missed target.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from benchmarks.encoder import DATA_DIRECTORY, read_texts

TEXT_BYTES = 125_000_000
SHORT_TEXT_COUNT = 50_000
WARM_UP_TEXTS = ["a " * 100_000]


def load_codetok(tokenizer_path):
    from codetok import Encoder

    encoder = Encoder(tokenizer_path)
    return encoder.encode_batch, encoder.encode


def load_gigatoken(tokenizer_path):
    from gigatoken import Tokenizer

    tokenizer = Tokenizer(tokenizer_path)
    return tokenizer.encode_batch, tokenizer.encode


def load_fastokens(tokenizer_path):
    from fastokens import Tokenizer

    tokenizer = Tokenizer.from_file(tokenizer_path)
    return tokenizer.encode_batch_flat, lambda text: tokenizer.encode(text).ids


def load_sentencepiece(tokenizer_path):
    from sentencepiece import SentencePieceProcessor

    model = SentencePieceProcessor(str(Path(tokenizer_path).with_suffix(".model")))
    return lambda texts: model.encode(texts, num_threads=os.cpu_count()), model.encode


# Each loader returns the functions that encode a batch and a single text.
LOADERS = {
    "codetok": load_codetok,
    "gigatoken": load_gigatoken,
    "fastokens": load_fastokens,
    "sentencepiece": load_sentencepiece,
}


def time_call(function, *arguments):
    start = time.perf_counter()
    result = function(*arguments)
    seconds = time.perf_counter() - start
    del result
    return seconds


def time_from_import(load, tokenizer_path, texts):
    return time_call(lambda: load(tokenizer_path)[0](texts))


def time_first_pass(load, tokenizer_path, texts):
    encode_batch, _ = load(tokenizer_path)
    encode_batch(WARM_UP_TEXTS)
    return time_call(encode_batch, texts)


def time_second_encoder(load, tokenizer_path, texts):
    """Time the first pass of a new encoder, in a process that has already encoded `texts`."""
    time_first_pass(load, tokenizer_path, texts)
    return time_first_pass(load, tokenizer_path, texts)


def time_short_text(load, tokenizer_path, texts):
    encode_batch, encode = load(tokenizer_path)
    encode_batch(WARM_UP_TEXTS)
    snippets = [
        text[offset : offset + 200] for text in texts for offset in range(0, len(text) - 200, 2000)
    ]
    snippets = snippets[:SHORT_TEXT_COUNT]
    return time_call(lambda: sum(len(encode(snippet)) for snippet in snippets)) / len(snippets)


JOBS = {
    "from_import": time_from_import,
    "first_pass": time_first_pass,
    "second_encoder": time_second_encoder,
    "short_text": time_short_text,
}


def iter_leading_texts():
    total_bytes = 0
    for text in read_texts(DATA_DIRECTORY / "sample.jsonl"):
        total_bytes += len(text.encode())
        if total_bytes > TEXT_BYTES:
            return
        yield text


def save_mistral(directory):
    """Export Mistral 7B's tokenizer.json and tokenizer.model, and return the former's path."""
    from benchmarks.patterns import get_package_file
    from codetok import export

    export(get_package_file("mistral_common", "data/tokenizer.model.v1"), "hf", directory)
    return directory / "tokenizer.json"


def time_in_subprocess(job, tool, tokenizer_path):
    command = [sys.executable, "-m", "benchmarks.readiness", "--job", job, tool, tokenizer_path]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def time_tools(job, tools, tokenizer_path, run_count):
    """Return each tool's median seconds over interleaved runs, after one warm-up round."""
    rounds = [
        {tool: time_in_subprocess(job, tool, tokenizer_path) for tool in tools}
        for _ in range(1 + run_count)
    ][1:]
    return {tool: median(results[tool] for results in rounds) for tool in tools}


def check_speedup(label, seconds, min_speedup, unit="s", scale=1):
    from benchmarks.process import check_target

    ratio = (
        min(duration for tool, duration in seconds.items() if tool != "codetok")
        / seconds["codetok"]
    )
    times = ", ".join(f"{tool} {duration * scale:.2f} {unit}" for tool, duration in seconds.items())
    return check_target(
        f"{label}, {min_speedup}× as fast", f"{ratio:.2f}× ({times})", ratio >= min_speedup
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--job", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.job:
        job, tool, tokenizer_path = options.job
        return print(JOBS[job](LOADERS[tool], tokenizer_path, list(iter_leading_texts())))

    from benchmarks.patterns import save_real_vocabularies
    from benchmarks.process import describe_machine
    from codetok import load_tokenizer
    from codetok.common.cache import DiskCache

    print(describe_machine())
    run_count = options.runs
    tools = ("codetok", "gigatoken", "fastokens")
    targets_met = []
    with tempfile.TemporaryDirectory() as temp_directory:
        save_real_vocabularies(Path(temp_directory))
        olmo_path = load_tokenizer("allenai/OLMo-2-0425-1B-Instruct").directory / "tokenizer.json"
        for name, tokenizer_path in {
            "OLMo 2": olmo_path,
            "Tekken": Path(temp_directory, "Tekken/tokenizer.json"),
        }.items():
            seconds = time_tools("from_import", tools, tokenizer_path, run_count)
            targets_met.append(check_speedup(f"{name}, from import to ids", seconds, 1))
            shutil.rmtree(DiskCache("tokenizers").directory)
            cold_seconds = time_in_subprocess("from_import", "codetok", tokenizer_path)
            print(f"  with a cold cache: {cold_seconds:.2f} s")
        for job in ("first_pass", "second_encoder"):
            seconds = time_tools(job, tools[:2], olmo_path, run_count)
            targets_met.append(check_speedup(f"OLMo 2, {job.replace('_', ' ')}", seconds, 1.2))
        seconds = time_tools("short_text", tools[:2], olmo_path, run_count)
        targets_met.append(check_speedup("OLMo 2, one text of 200 bytes", seconds, 1, "µs", 1e6))
        mistral_path = save_mistral(Path(temp_directory, "Mistral"))
        for peer, min_speedup, peer_run_count in (
            ("gigatoken", 1, run_count),
            ("sentencepiece", 10, 1),
        ):
            seconds = time_tools("first_pass", ("codetok", peer), mistral_path, peer_run_count)
            targets_met.append(check_speedup("Mistral 7B, first pass", seconds, min_speedup))
    sys.exit(not all(targets_met))


if __name__ == "__main__":
    main()
