"""Measure the end-to-end overhead of `--run-eval` on a training run, with the baselines cached.

    python -m benchmarks.evaluation

Needs `python -m benchmarks.corpus`. Exits 1 on a missed target.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from statistics import median

from benchmarks.corpus import DATA_DIRECTORY
from benchmarks.process import ResourceUsage, check_target, describe_machine, measure_process

MAX_TIME_RATIO = 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--corpus", type=Path, default=DATA_DIRECTORY / "corpus.jsonl")
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temp_directory:

        def run_training(*flags: str) -> ResourceUsage:
            # A new directory, so that no counts are reused.
            output_directory = tempfile.mkdtemp(dir=temp_directory)
            return measure_process(
                "-m",
                "codetok",
                "train",
                "--data",
                options.corpus,
                "--out",
                output_directory,
                *flags,
            )

        run_training("--run-eval")  # downloads the baselines, and compiles the kernels
        result = json.loads(next(Path(temp_directory).glob("*/eval.json")).read_text())
        runs = [
            (run_training("--offline"), run_training("--offline", "--run-eval"))
            for _ in range(options.runs)
        ]
    without_eval, with_eval = (
        ResourceUsage(*map(median, zip(*usages, strict=True))) for usages in zip(*runs, strict=True)
    )
    total_bytes = sum(dataset["bytes"] for dataset in result["datasets"])
    tokenizer_count = len(result["tokenizers"])
    print(f"{describe_machine()}; {tokenizer_count} tokenizers on {total_bytes / 1e6:.1f} MB")
    for name, usage in (("training", without_eval), ("with --run-eval", with_eval)):
        print(f"{name}: {usage.seconds:.1f} s, {usage.megabytes:.0f} MB")
    ratio = with_eval.seconds / without_eval.seconds
    sys.exit(
        not check_target(
            f"at most {MAX_TIME_RATIO}× training alone", f"{ratio:.2f}×", ratio <= MAX_TIME_RATIO
        )
    )


if __name__ == "__main__":
    main()
