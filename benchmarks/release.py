"""Check that this checkout writes the same bytes as another, in no more time or memory.

    git worktree add ../released COMMIT && python -m benchmarks.release ../released

Runs alternate between the checkouts, and each is a new process, timed end to end. Needs
`python -m benchmarks.corpus`. Exits 1 on a missed target.
"""

import argparse
import gzip
import shutil
import sys
import tempfile
from contextlib import chdir
from itertools import islice
from pathlib import Path
from statistics import median

from benchmarks.corpus import DATA_DIRECTORY
from benchmarks.process import ResourceUsage, check_target, describe_machine, measure_process

REPOSITORY_ROOT = Path(__file__).parents[1]
SHARD_COUNT = 12
MAX_USAGE_RATIO = 1.05  # allows for measurement noise
COMPARED_FILES = ("tokenizer.json", "counts.parquet", "heldout.jsonl")


def write_gzip_shards(corpus: Path, directory: Path) -> Path:
    directory.mkdir()
    for index in range(SHARD_COUNT):
        with (
            corpus.open("rb") as lines,
            gzip.open(directory / f"{index}.jsonl.gz", "wb", 3) as shard,
        ):
            shard.writelines(islice(lines, index, None, SHARD_COUNT))
    return directory


def run_in_checkout(checkout: Path, output_directory: Path, *arguments: object) -> ResourceUsage:
    shutil.rmtree(output_directory, ignore_errors=True)
    with chdir(checkout):
        return measure_process("-m", "codetok", *arguments, "--offline", "--out", output_directory)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("other", type=Path)
    parser.add_argument("--corpus", type=Path, default=DATA_DIRECTORY / "corpus.jsonl")
    parser.add_argument("--runs", type=int, default=5)
    options = parser.parse_args()
    corpus = options.corpus.resolve()
    checkouts = {"current": REPOSITORY_ROOT, "other": options.other.resolve()}
    print(describe_machine())
    targets_met = []
    with tempfile.TemporaryDirectory() as temp_directory:
        shards = write_gzip_shards(corpus, Path(temp_directory, "shards"))
        tokenizer = Path(temp_directory, "train-current")
        jobs = {
            "train": ["train", "--data", corpus],
            "train on gzip shards": ["train", "--data", shards],
            "pack": ["pack", tokenizer, "--data", corpus],
            "pack gzip shards": ["pack", tokenizer, "--data", shards],
        }
        for job, arguments in jobs.items():
            output_directories = {name: Path(temp_directory, f"{job}-{name}") for name in checkouts}
            rounds = [
                [
                    run_in_checkout(checkouts[name], output_directories[name], *arguments)
                    for name in checkouts
                ]
                for _ in range(1 + options.runs)
            ][1:]  # The first round compiles the kernels.
            current_usage, other_usage = (
                ResourceUsage(*map(median, zip(*usages, strict=True)))
                for usages in zip(*rounds, strict=True)
            )
            for metric, current_value, other_value in zip(
                ResourceUsage._fields, current_usage, other_usage, strict=True
            ):
                measurement = (
                    f"{current_value:,.2f} against {other_value:,.2f}, "
                    f"{current_value / other_value:.2f}×"
                )
                targets_met.append(
                    check_target(
                        f"{job}, no more {metric}",
                        measurement,
                        current_value <= MAX_USAGE_RATIO * other_value,
                    )
                )
            for name in COMPARED_FILES if arguments[0] == "train" else ():
                is_same = (
                    len(
                        {
                            (output_directory / name).read_bytes()
                            for output_directory in output_directories.values()
                        }
                    )
                    == 1
                )
                targets_met.append(check_target(f"{job}, the same bytes", name, is_same))
    sys.exit(not all(targets_met))


if __name__ == "__main__":
    main()
