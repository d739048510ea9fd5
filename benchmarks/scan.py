"""Compare the scanner's speed with a baseline script, and check its memory at ten times the rows.

    python -m benchmarks.scan [--rows 100000] [--tokenizer TOKENIZER] [--data FILE]

The baseline reads a DataFrame, formats each row as ChatML by hand and calls `AutoTokenizer.encode`
on it. Each measurement is a new process, timed after its imports and after loading the tokenizer.
The conversations are generated from the standard library's docstrings and code, or are the rows of
`--data`, repeated.
"""

import argparse
import ast
import json
import random
import resource
import subprocess
import sys
import sysconfig
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path

MIN_SPEEDUP = 6
MAX_BYTES_PER_ROW = 32  # a 4-byte length, plus the copies made to compute percentiles
ALLOCATOR_NOISE_BYTES = 30e6


def list_documented_functions():
    functions = []
    for file in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")):
        lines = file.read_text(encoding="utf-8").split("\n")
        for node in ast.walk(ast.parse("\n".join(lines))):
            if isinstance(node, ast.FunctionDef) and (docstring := ast.get_docstring(node)):
                functions.append(
                    (docstring, "\n".join(lines[node.body[0].end_lineno : node.end_lineno]))
                )
    return functions


def generate_conversations():
    functions, rng = list_documented_functions(), random.Random(0)
    while True:
        chosen = rng.sample(functions, rng.randint(1, 3))
        yield [
            turn
            for docstring, code in chosen
            for turn in (("user", docstring), ("assistant", code))
        ]


def read_conversations(path):
    from codetok.corpus.discovery.locate import create_source
    from codetok.engine.streams import read_records
    from codetok.messages.schemas.detection import SchemaReader

    examples = (SchemaReader().read(record.value) for record in read_records(create_source(path)))
    return cycle(
        [(message.role, message.content) for message in example.messages] for example in examples
    )


def write_conversations(path, conversations, row_count):
    with path.open("w") as file:
        for turns in islice(conversations, row_count):
            sharegpt = [{"from": role, "value": text} for role, text in turns]
            print(json.dumps({"conversations": sharegpt}), file=file)


def time_baseline(path, directory):
    import numpy as np
    import pandas as pd
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(directory)
    start, lengths = time.perf_counter(), []
    for _, row in pd.read_json(path, lines=True).iterrows():
        turns = (
            f"<|im_start|>{turn['from']}\n{turn['value']}<|im_end|>\n"
            for turn in row["conversations"]
        )
        lengths.append(len(tokenizer.encode("".join(turns), add_special_tokens=False)))
    np.percentile(lengths, (50, 95, 99))
    return time.perf_counter() - start, sum(lengths)


def time_scanner(path, directory):
    from codetok import load_tokenizer
    from codetok.chat.scanner.scan import scan

    tokenizer = load_tokenizer(Path(directory))
    start = time.perf_counter()
    token_count = scan(path, tokenizer, template="chatml", budget=sys.maxsize).tokens.total
    return time.perf_counter() - start, token_count


def run_in_subprocess(job, path, directory):
    """Return the seconds, token count and peak memory in bytes of `job` in a new process."""
    command = [sys.executable, "-m", "benchmarks.scan", "--job", job.__name__, path, directory]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def get_peak_bytes():
    # On Linux, getrusage's peak is inherited from the parent process.
    if (status_path := Path("/proc/self/status")).exists():
        return int(status_path.read_text().partition("VmHWM:")[2].split()[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument(
        "--tokenizer", help="tokenizer to scan with (default: the output directory)"
    )
    parser.add_argument("--data", help="chat file whose rows are repeated to reach --rows")
    parser.add_argument("--job", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.job:
        job = {"time_baseline": time_baseline, "time_scanner": time_scanner}[options.job[0]]
        print(json.dumps([*job(*options.job[1:]), get_peak_bytes()]))
        return 0

    from codetok import load_config, load_tokenizer

    directory = load_tokenizer(options.tokenizer or load_config().output.directory).directory
    conversations = read_conversations(options.data) if options.data else generate_conversations()
    row_count, small_row_count = options.rows, max(options.rows // 10, 1)
    with tempfile.TemporaryDirectory() as temp_directory:
        small_path, large_path = (
            Path(temp_directory, "small.jsonl"),
            Path(temp_directory, "large.jsonl"),
        )
        write_conversations(small_path, conversations, small_row_count)
        write_conversations(large_path, conversations, row_count)
        print(f"{row_count:,} conversations, {large_path.stat().st_size / 1e6:.1f} MB")
        baseline_seconds, baseline_tokens, baseline_peak = run_in_subprocess(
            time_baseline, large_path, directory
        )
        seconds, tokens, peak = run_in_subprocess(time_scanner, large_path, directory)
        small_peak = run_in_subprocess(time_scanner, small_path, directory)[2]
    print(
        f"baseline      {baseline_seconds:7.2f} s {baseline_peak / 1e6:6.0f} MB "
        f"{baseline_tokens:,} tokens"
    )
    print(f"codetok scan  {seconds:7.2f} s {peak / 1e6:6.0f} MB {tokens:,} tokens")
    print(f"speed-up {baseline_seconds / seconds:.2f} (the target is {MIN_SPEEDUP})")
    growth = peak - small_peak
    print(
        f"peak at {small_row_count:,} rows {small_peak / 1e6:.0f} MB; growth {growth / 1e6:.1f} MB"
    )
    is_memory_bounded = growth <= MAX_BYTES_PER_ROW * row_count + ALLOCATOR_NOISE_BYTES
    return int(
        tokens != baseline_tokens
        or baseline_seconds < MIN_SPEEDUP * seconds
        or not is_memory_bounded
    )


if __name__ == "__main__":
    sys.exit(main())
