"""Measure start-up time, and how training scales with corpus size, distinct words and word length.

    python -m benchmarks.scaling

Exits 1 on a missed target.
"""

import argparse
import json
import random
import tempfile
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from statistics import median

from benchmarks.corpus import DATA_DIRECTORY, create_tenfold_corpus
from benchmarks.process import (
    ResourceUsage,
    check_target,
    describe_machine,
    measure_process,
    measure_training,
)

BYTE_TO_LETTER = bytes(ord("a") + byte % 26 for byte in range(256))


def run_training(
    temp_directory: Path, data: Path, *settings: str, **environment: str
) -> tuple[ResourceUsage, dict]:
    return measure_training(
        data, Path(tempfile.mkdtemp(dir=temp_directory)), *settings, **environment
    )


def print_row(name: str, usage: ResourceUsage, manifest: dict) -> None:
    megabytes, word_count = manifest["bytes_read"] / 1e6, manifest["distinct_words"]
    print(
        f"| {name} | {megabytes:,.0f} MB | {word_count:,} "
        f"| {usage.seconds:.1f} s | {usage.megabytes:.0f} MB |"
    )


def write_jsonl(path: Path, texts: Iterable[str]) -> Path:
    with path.open("w") as file:
        file.writelines(json.dumps({"text": text}) + "\n" for text in texts)
    return path


def iter_random_texts(word_count: int) -> Iterable[str]:
    rng = random.Random(0)
    for _ in range(word_count // 1000):
        letters = bytearray(rng.randbytes(12_000).translate(BYTE_TO_LETTER))
        letters[::12] = b" " * 1000
        yield letters.decode()


def measure_corpus_sizes(temp_directory: Path, corpus: Path) -> list[tuple[str, str, bool]]:
    with corpus.open("rb") as lines, (temp_directory / "tenth.jsonl").open("wb") as tenth_file:
        tenth_file.writelines(islice(lines, 0, None, 10))
    usages = []
    for name, data in (
        ("every tenth file", temp_directory / "tenth.jsonl"),
        ("the corpus", corpus),
        ("ten copies of it", create_tenfold_corpus(corpus, temp_directory)),
    ):
        usage, manifest = run_training(temp_directory, data)
        print_row(name, usage, manifest)
        usages.append(usage)
    tenth, full, tenfold = usages
    time_ratio = max(full.seconds / tenth.seconds, tenfold.seconds / full.seconds)
    memory_ratio = tenfold.megabytes / full.megabytes
    return [
        (
            "ten times the bytes in at most ten times the time",
            f"{time_ratio:.1f}×",
            time_ratio <= 10,
        ),
        (
            "memory depends on distinct words, not bytes",
            f"{memory_ratio:.2f}×",
            memory_ratio < 1.25,
        ),
    ]


def measure_distinct_words(temp_directory: Path) -> list[tuple[str, str, bool]]:
    peaks = []
    for word_count in (4_000_000, 40_000_000):
        data = write_jsonl(temp_directory / "random.jsonl", iter_random_texts(word_count))
        usage, manifest = run_training(
            temp_directory, data, "training.memory_limit=100MB", "training.max_words=500000"
        )
        print_row("random words", usage, manifest)
        peaks.append(usage.megabytes)
    return [
        (
            "ten times the words, bounded memory",
            f"{peaks[1] / peaks[0]:.2f}×",
            peaks[1] < 1.5 * peaks[0],
        )
    ]


def measure_long_word(temp_directory: Path) -> list[tuple[str, str, bool]]:
    times = []
    for length in (800_000, 8_000_000):
        word = random.Random(0).randbytes(length).translate(b"ACGT" * 64).decode()
        times.append(
            run_training(temp_directory, write_jsonl(temp_directory / "dna.jsonl", [word]))[1][
                "timings"
            ]["merge"]
        )
    measurement = f"{times[0]:.2f} s for 0.8 MB, {times[1]:.2f} s for 8 MB"
    return [("one long word merges in linear time", measurement, times[1] < 15 * times[0])]


def measure_startup(temp_directory: Path) -> list[tuple[str, str, bool]]:
    data, cache_directory = (
        write_jsonl(temp_directory / "tiny.jsonl", ["abab abab"]),
        str(temp_directory / "kernels"),
    )
    cold, warm = (
        run_training(temp_directory, data, NUMBA_CACHE_DIR=cache_directory)[0].seconds
        for _ in range(2)
    )
    help_seconds = median(measure_process("-m", "codetok", "--help").seconds for _ in range(9))
    return [
        ("compilation under 30 s", f"{cold - warm:.1f} s", cold - warm < 30),
        ("--help under 0.5 s", f"{help_seconds:.2f} s", help_seconds < 0.5),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--corpus", type=Path, default=DATA_DIRECTORY / "corpus.jsonl")
    corpus = parser.parse_args().corpus
    print(f"{describe_machine()}\n\n| Corpus | Text | Distinct words | Time | Peak memory |")
    print("|---|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as temp_name:
        temp_directory = Path(temp_name)
        # The warm-up run compiles the kernels.
        run_training(temp_directory, corpus, "training.memory_limit=10MB", "dataset.max_bytes=50MB")
        results = (
            measure_corpus_sizes(temp_directory, corpus)
            + measure_distinct_words(temp_directory)
            + measure_long_word(temp_directory)
        )
        results += measure_startup(temp_directory)
    print()
    targets_met = [check_target(*result) for result in results]
    raise SystemExit(0 if all(targets_met) else 1)


if __name__ == "__main__":
    main()
