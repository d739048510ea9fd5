"""Compare `codetok.Encoder` with gigatoken, tiktoken and `tokenizers` on unseen text.

    python -m benchmarks.encoder

Each run is a new process that loads the texts and the tokenizer, and then times one pass. With
CODETOK_TOKENIZERS1_PYTHON set, it also times codetok's default tokenizer in `tokenizers` 1.0. Needs
`python -m benchmarks.corpus` and gigatoken. Exits 1 on a missed target.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

DATA_DIRECTORY = Path(__file__).with_name("data")
QWEN_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
SLOW_ENCODER_STRIDE = 5  # `tokenizers` 0.23 gets every fifth text.


def load_codetok(directory):
    from codetok import Encoder

    # A throwaway encoder loads the kernels. The timed one builds its tables on one repeated word.
    Encoder(directory).encode("a " * 3_000_000)
    (encoder := Encoder(directory)).encode("a " * 100_000)
    return lambda texts: len(encoder.encode_batch(texts)[0])


def load_gigatoken(directory):
    import awkward
    import gigatoken

    tokenizer = gigatoken.Tokenizer(str(directory / "tokenizer.json"))
    tokenizer.encode_batch(["a " * 100_000])
    return lambda texts: int(awkward.sum(awkward.num(tokenizer.encode_batch(texts))))


def load_tiktoken(directory):
    import tiktoken

    from codetok import load_tokenizer
    from codetok.verification.fidelity import build_tiktoken_ranks

    ranks = build_tiktoken_ranks(load_tokenizer(directory))
    encoding = tiktoken.Encoding(
        "", pat_str=ranks.pattern, mergeable_ranks=ranks.ranks, special_tokens={}
    )
    return lambda texts: sum(
        map(len, encoding.encode_ordinary_batch(texts, num_threads=os.cpu_count()))
    )


def load_tokenizers(directory):
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(directory / "tokenizer.json"))
    return lambda texts: sum(map(len, tokenizer.encode_batch_fast(texts, add_special_tokens=False)))


def load_tokenizers1(directory):
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(directory / "tokenizer.json")).compile()
    return lambda texts: sum(map(len, tokenizer.encode_batch(texts)))


# Each loader returns a function that encodes a list of texts and returns the token count.
LOADERS = {
    "codetok": load_codetok,
    "gigatoken": load_gigatoken,
    "tiktoken": load_tiktoken,
    "tokenizers": load_tokenizers,
    "tokenizers1": load_tokenizers1,
}


def read_texts(corpus):
    with corpus.open("rb") as lines:
        return [json.loads(line)["text"] for line in lines]


def measure_throughput(name, directory, corpus):
    texts = read_texts(corpus)[:: SLOW_ENCODER_STRIDE if name == "tokenizers" else 1]
    text_bytes, encode = sum(len(text.encode()) for text in texts), LOADERS[name](directory)
    start = time.perf_counter()
    token_count = encode(texts)
    return text_bytes / 1e6 / (time.perf_counter() - start), token_count


def measure_streaming_peak(pass_count, directory, corpus):
    """Return (peak MB, 0). Each pass rotates the alphabet, so that its words are new."""
    encode, texts = load_codetok(directory), [text.encode() for text in read_texts(corpus)]
    letters = bytes(range(ord("a"), ord("z") + 1))
    for shift in range(1, int(pass_count) + 1):
        table = bytes.maketrans(letters, letters[shift:] + letters[:shift])
        for start in range(0, len(texts), 1000):
            encode([text.translate(table) for text in texts[start : start + 1000]])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024, 0


def run_in_subprocess(job, directory, corpus, python=sys.executable):
    command = [python, "-m", "benchmarks.encoder", "--corpus", corpus, "--job", job, directory]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def copy_with_qwen_pattern(directory, output_directory):
    """Copy the tokenizer, replacing its pattern with the one in Qwen's tokenizer.json."""
    definition = json.loads((directory / "tokenizer.json").read_text())
    definition["pre_tokenizer"]["pretokenizers"][0]["pattern"]["Regex"] = QWEN_PATTERN
    output_directory.mkdir()
    (output_directory / "tokenizer.json").write_text(json.dumps(definition))
    return output_directory


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--corpus", type=Path, default=DATA_DIRECTORY / "sample.jsonl")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--job", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    corpus = options.corpus
    if options.job:
        job = measure_streaming_peak if options.job[0].isdigit() else measure_throughput
        return print(json.dumps(job(options.job[0], Path(options.job[1]), corpus)))

    from benchmarks.process import check_target, describe_machine, measure_training

    with tempfile.TemporaryDirectory() as temp_directory:
        measure_training(corpus, default_directory := Path(temp_directory, "plain"))
        measure_training(
            corpus,
            superword_directory := Path(temp_directory, "superwords"),
            "training.superwords=6500",
        )
        jobs = {
            name: (name, default_directory, corpus)
            for name in ("gigatoken", "tiktoken", "tokenizers")
        }
        jobs["codetok"] = ("codetok", default_directory, corpus)
        jobs["codetok, superwords"] = ("codetok", superword_directory, corpus)
        jobs["tokenizers, superwords"] = ("tokenizers", superword_directory, corpus)
        if python := os.environ.get("CODETOK_TOKENIZERS1_PYTHON"):
            qwen_directory = copy_with_qwen_pattern(default_directory, Path(temp_directory, "qwen"))
            jobs["tokenizers 1.0"] = ("tokenizers1", default_directory, corpus, python)
            jobs["tokenizers 1.0, Qwen's pattern"] = ("tokenizers1", qwen_directory, corpus, python)
        runs = [
            {name: run_in_subprocess(*job) for name, job in jobs.items()}
            for _ in range(options.runs)
        ]
        one_pass_peak, ten_pass_peak = (
            run_in_subprocess(pass_count, default_directory, corpus)[0]
            for pass_count in ("1", "10")
        )
    throughput = {name: median(run[name][0] for run in runs) for name in jobs}
    print(f"{corpus.name}, {describe_machine()}\n\n| Encoder | MB/s | Tokens |\n|---|--:|--:|")
    for name in sorted(throughput, key=throughput.get, reverse=True):
        print(f"| {name} | {throughput[name]:.1f} | {runs[0][name][1]:,} |")
    targets = [
        ("codetok", "gigatoken", 1.2),
        ("codetok", "tiktoken", 10),
        ("codetok, superwords", "tokenizers, superwords", 10),
        *[("tokenizers 1.0", "tokenizers 1.0, Qwen's pattern", 0.9)] * bool(python),
    ]
    targets_met = [
        check_target(
            f"{name} at {min_speedup}× {peer}",
            f"{throughput[name] / throughput[peer]:.2f}×",
            throughput[name] >= min_speedup * throughput[peer],
        )
        for name, peer, min_speedup in targets
    ]
    peaks = f"{one_pass_peak:.0f} MB, and {ten_pass_peak:.0f} MB"
    targets_met.append(
        check_target(
            "constant memory at ten times the text", peaks, ten_pass_peak < 1.1 * one_pass_peak
        )
    )
    sys.exit(not all(targets_met))


if __name__ == "__main__":
    main()
