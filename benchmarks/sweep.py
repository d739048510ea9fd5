"""Compare the output files and the time of a five-size sweep with those of separate runs.

python -m benchmarks.sweep [--max-bytes 20MB]
"""

import argparse
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

from codetok.config import Config
from codetok.hub import Hub
from codetok.jobs.sweep import DEFAULT_SIZES, sweep_tokenizers
from codetok.jobs.train import train_tokenizer

DATA_DIRECTORY = Path(__file__).parent / "data"


def time_call[T](job: Callable[[], T]) -> tuple[T, float]:
    start = time.perf_counter()
    return job(), time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--corpus", type=Path, default=DATA_DIRECTORY / "corpus.jsonl")
    parser.add_argument("--max-bytes", help="maximum size to sample from the corpus")
    parser.add_argument("--sizes", type=int, nargs="+", default=DEFAULT_SIZES)
    parser.add_argument(
        "--repeats", type=int, default=3, help="number of sweeps; the median time is reported"
    )
    options = parser.parse_args()
    sizes, hub = sorted(options.sizes), Hub(offline=True)

    with tempfile.TemporaryDirectory() as temp_directory:

        def build_config(size: int, max_bytes: str | None = options.max_bytes) -> Config:
            """Return a config with a new output directory, so that no counts are reused."""
            return Config.model_validate(
                {
                    "dataset": {"path": str(options.corpus), "max_bytes": max_bytes},
                    "training": {"vocab_size": size},
                    "output": {"output_dir": tempfile.mkdtemp(dir=temp_directory)},
                }
            )

        # The warm-up loads the libraries and the kernels, so that no timed run includes that.
        sweep_tokenizers(build_config(1_000, "20MB"), [1_000], hub=hub)
        runs = [time_call(partial(train_tokenizer, build_config(size), hub=hub)) for size in sizes]
        sweeps = [
            time_call(partial(sweep_tokenizers, build_config(sizes[-1]), sizes, hub=hub))
            for _ in range(options.repeats)
        ]
        sweep_directories = {
            point.vocab_size: point.folder for point in sweeps[0][0].series[0].points
        }
        matches = [
            (run.folder / "tokenizer.json").read_bytes()
            == (sweep_directories[run.manifest.vocab_size] / "tokenizer.json").read_bytes()
            for run, _ in runs
        ]

    middle_index = len(sizes) // 2
    rows = {
        f"One run, {size:,} tokens": seconds for size, (_, seconds) in zip(sizes, runs, strict=True)
    }
    rows[f"All {len(sizes)} separate runs"] = sum(seconds for _, seconds in runs)
    rows["Sweep: counting, merging and saving"] = median(
        seconds - sweep.timings["measure"] for sweep, seconds in sweeps
    )
    rows["Sweep, with measuring"] = median(seconds for _, seconds in sweeps)
    print(f"| Job | Seconds | Against one run of {sizes[middle_index]:,} |\n| --- | ---: | ---: |")
    for name, seconds in rows.items():
        print(f"| {name} | {seconds:.2f} | {seconds / runs[middle_index][1]:.2f}x |")
    print(
        f"\n{sum(matches)} of {len(matches)} sizes have the same tokenizer.json as a separate run."
    )
    sys.exit(not all(matches))


if __name__ == "__main__":
    main()
