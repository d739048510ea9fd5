"""Measure how training and packing scale with the core count, compared with the fastest peers.

    python -m benchmarks.cores --cores 2 4 8 16

Each job is a new process whose CPU affinity is limited to that many cores. Needs Linux, the peers'
environment (see docs/benchmarks.md) and `python -m benchmarks.corpus`.
"""

import argparse
import os
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks import pack
from benchmarks.corpus import DATA_DIRECTORY, create_tenfold_corpus
from benchmarks.process import (
    ResourceUsage,
    describe_machine,
    measure_peer_process,
    measure_training,
)
from benchmarks.trainers import MERGE_COUNT

Job = Callable[[], ResourceUsage]


def build_jobs(corpus: Path, temp_directory: Path, peers: list[str]) -> dict[str, Job]:
    def train_from_scratch(data: Path, *settings: str) -> ResourceUsage:
        directory = temp_directory / "trained"
        shutil.rmtree(directory, ignore_errors=True)  # so that no counts are reused
        return measure_training(data, directory, "training.splitter=gpt2", *settings)[0]

    def train_peer(name: str) -> ResourceUsage:
        text_path = corpus.with_suffix(".txt")
        return measure_peer_process(
            "-m", "benchmarks.peers", name, text_path, MERGE_COUNT, temp_directory / "tokens.json"
        )

    tokenizer = temp_directory / "tokenizer"
    measure_training(corpus, tokenizer)
    return {
        "Train": partial(train_from_scratch, corpus),
        **{f"{name} trains": partial(train_peer, name) for name in peers},
        "Train, with cleaning": partial(train_from_scratch, corpus, "dataset.clean=true"),
        "Train on ten times the corpus": partial(
            train_from_scratch, create_tenfold_corpus(corpus, temp_directory)
        ),
        "Pack": partial(pack.measure_packing, "codetok", corpus, tokenizer),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--corpus", type=Path, default=DATA_DIRECTORY / "corpus.jsonl")
    parser.add_argument("--cores", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--peers", nargs="*", default=["gigabpe", "gigatoken"])
    options = parser.parse_args()
    available_cores = sorted(os.sched_getaffinity(0))
    if max(options.cores) > len(available_cores):
        parser.error(
            f"--cores must be at most {len(available_cores)}, the number of available cores."
        )
    print(f"{options.corpus.name}, {describe_machine()}\n")
    print("| Cores |", " | ".join(map(str, options.cores)), "| Peak memory at the last count |")
    print("|---|" + "--:|" * (len(options.cores) + 1))
    with tempfile.TemporaryDirectory() as temp_directory:
        for name, job in build_jobs(
            options.corpus.resolve(), Path(temp_directory), options.peers
        ).items():
            os.sched_setaffinity(0, available_cores)
            job()  # Compile the kernels and fill the page cache.
            usages = defaultdict(list)
            for core_count in options.cores * options.runs:
                # The job's process inherits the affinity.
                os.sched_setaffinity(0, available_cores[:core_count])
                usages[core_count].append(job())
            times = [median(usage.seconds for usage in runs) for runs in usages.values()]
            peak_megabytes = median(usage.megabytes for usage in usages[options.cores[-1]])
            cells = " | ".join(f"{seconds:.1f} s" for seconds in times)
            print(f"| {name} | {cells} | {peak_megabytes:,.0f} MB |", flush=True)


if __name__ == "__main__":
    main()
