"""Compare training time on 12 gzip or zstd shards with training time on plain JSON lines.

    python -m benchmarks.compressed

Needs `python -m benchmarks.corpus`. Exits 1 on a missed target.
"""

import argparse
import sys
import tempfile
from contextlib import ExitStack
from itertools import cycle
from pathlib import Path
from statistics import median

import pyarrow as pa

from benchmarks.corpus import DATA_DIRECTORY
from benchmarks.process import check_target, describe_machine, measure_training

SHARD_COUNT = 12
MAX_TIME_RATIO = 1.3
SUFFIXES = {"gzip": "gz", "zstd": "zst"}


def write_shards(corpus: Path, directory: Path, codec: str) -> Path:
    directory.mkdir()
    paths = [directory / f"{index:02}.jsonl.{SUFFIXES[codec]}" for index in range(SHARD_COUNT)]
    with ExitStack() as stack, corpus.open("rb") as lines:
        shards = [
            stack.enter_context(pa.CompressedOutputStream(str(path), codec)) for path in paths
        ]
        for line, shard in zip(lines, cycle(shards)):
            shard.write(line)
    return directory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--corpus", type=Path, default=DATA_DIRECTORY / "corpus.jsonl")
    parser.add_argument("--runs", type=int, default=5)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temp_directory:

        def time_training(data: Path) -> float:
            return measure_training(data, Path(tempfile.mkdtemp(dir=temp_directory)))[0].seconds

        inputs = {
            codec: write_shards(options.corpus, Path(temp_directory, codec), codec)
            for codec in SUFFIXES
        }
        inputs["plain"] = options.corpus
        time_training(options.corpus)  # compiles the kernels
        runs = [
            {name: time_training(data) for name, data in inputs.items()}
            for _ in range(options.runs)
        ]
    seconds = {name: median(run[name] for run in runs) for name in inputs}
    print(f"{describe_machine()}; plain JSON lines take {seconds['plain']:.1f} s")
    ratios = {codec: seconds[codec] / seconds["plain"] for codec in SUFFIXES}
    targets_met = [
        check_target(
            f"{codec}, at most {MAX_TIME_RATIO}× as long", f"{ratio:.2f}×", ratio <= MAX_TIME_RATIO
        )
        for codec, ratio in ratios.items()
    ]
    sys.exit(not all(targets_met))


if __name__ == "__main__":
    main()
