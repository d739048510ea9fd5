"""Measure the fraction of counting's CPU time that holds the GIL, which limits parallel speedup.

    python -m benchmarks.gil

py-spy samples by wall-clock time, so with more threads than cores it would also count the time that
the GIL's holder waits for a core. The run therefore has one worker in addition to the reader.

Needs `py-spy` and `python -m benchmarks.corpus`. Exits 1 on a missed target.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.corpus import DATA_DIRECTORY
from benchmarks.process import check_target, describe_machine

MAX_GIL_FRACTIONS = {"corpus.jsonl": 0.04, "corpus.parquet": 0.05, "tree": 0.15}
SAMPLES_PER_SECOND = 400


def write_inputs(corpus: Path, directory: Path) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    (directory / "corpus.jsonl").symlink_to(corpus.resolve())
    with corpus.open("rb") as lines:
        rows = list(map(json.loads, lines))
    pq.write_table(pa.Table.from_pylist(rows), directory / "corpus.parquet", row_group_size=1000)
    for index, row in enumerate(rows):
        path = directory / "tree" / row["package"] / str(index // 1000) / f"{index}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(row["text"].encode())


def run_profiled_count(data: str, profile_path: str) -> None:
    """List, read and count `data` under py-spy, after a warm-up that loads modules and kernels."""
    from codetok import Config, Hub, load_config
    from codetok.common.progress import ignore_progress
    from codetok.corpus.holdout import SplitStats
    from codetok.corpus.read import find_corpus
    from codetok.counts.checkpoint import Checkpoint, CountJob, compute_checkpoint_key
    from codetok.counts.rules import WordRules
    from codetok.counts.tasks import count_source

    def run_counting(config: Config) -> None:
        source, rules = config.sources[0], WordRules.from_training(config.training)
        corpus = find_corpus(source, Hub(offline=True), use_kernel=True)
        directory = Path(profile_path).parent / compute_checkpoint_key(corpus, rules, 0)
        checkpoint = Checkpoint(directory, source, SplitStats.from_source(source), config.training)
        count_source(CountJob(corpus, rules, config.training, checkpoint), "", ignore_progress)

    warm_up_settings = ["dataset.max_bytes=50MB", "dataset.shuffle=false"]
    run_counting(load_config(overrides=["training.workers=1", *warm_up_settings], data=data))
    full_config = load_config(overrides=["training.workers=1"], data=data)
    flags = ["--gil", "--nonblocking", "--format=raw", f"--rate={SAMPLES_PER_SECOND}"]
    command = ["py-spy", "record", *flags, "-o", profile_path, "--pid", str(os.getpid())]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as profiler:
        profiler.stdout.readline()
        time.sleep(0.5)  # py-spy prints its first line shortly before it starts sampling.
        start = time.process_time()
        run_counting(full_config)
        print(time.process_time() - start)
        profiler.send_signal(signal.SIGINT)
        profiler.stdout.read()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--corpus", type=Path, default=DATA_DIRECTORY / "corpus.jsonl")
    parser.add_argument("--profiles", type=Path, help="directory in which to save py-spy's stacks")
    parser.add_argument("--count", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.count:
        return run_profiled_count(*options.count)
    print(describe_machine())
    targets_met = []
    with tempfile.TemporaryDirectory() as temp_directory:
        write_inputs(options.corpus, Path(temp_directory))
        for name, max_fraction in MAX_GIL_FRACTIONS.items():
            profile_path = Path(options.profiles or temp_directory, f"{name}.stacks")
            command = [
                sys.executable,
                "-m",
                __spec__.name,
                "--count",
                Path(temp_directory, name),
                profile_path,
            ]
            seconds = float(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
            sample_count = sum(
                int(line.split()[-1]) for line in profile_path.read_text().splitlines()
            )
            gil_fraction = sample_count / SAMPLES_PER_SECOND / seconds
            measurement = f"{gil_fraction:.1%} of {seconds:.1f} CPU seconds"
            targets_met.append(
                check_target(
                    f"{name}, under {max_fraction:.0%}", measurement, gil_fraction < max_fraction
                )
            )
    sys.exit(not all(targets_met))


if __name__ == "__main__":
    main()
