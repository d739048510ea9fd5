"""Compare training throughput on a slow network with the default connection count and with one.

    python -m benchmarks.network [--megabytes 100] [--data benchmarks/data/sample.jsonl]

The source is a mock Hub server on loopback with swallow-code-v2's layout, 100 ms of latency per
request and a rate limit per connection. `python -m benchmarks.corpus` builds the data. Each run is
a new process, timed end to end, including start-up, file listing and merging.
"""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path

from codetok.config import Source
from tests.support.mock_hub import SWALLOW, MockHub, build_swallow_files

MIN_SPEEDUP = 4
LATENCY_SECONDS = 0.1


def read_first_documents(path, max_bytes):
    with path.open("rb") as file:
        return [json.loads(line)["text"] for line in file.readlines(max_bytes)]


def time_training(hub, directory, name, *settings):
    """Return the duration of the run in seconds, and the content of its tokenizer.json."""
    settings = ("dataset.fallback=none", f"output.output_dir={name}", *settings)
    start = time.perf_counter()
    result = hub.codetok(directory, "train", *(f"--set={setting}" for setting in settings))
    seconds = time.perf_counter() - start
    if result.status:
        sys.exit(result.err)
    return seconds, (directory / name / "tokenizer.json").read_bytes()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, default=Path(__file__).parent / "data/sample.jsonl")
    parser.add_argument("--megabytes", type=float, default=100)
    parser.add_argument(
        "--rate", type=float, default=1.5, help="rate limit per connection, in MB/s"
    )
    options = parser.parse_args()
    files = build_swallow_files(
        read_first_documents(options.data, int(options.megabytes * 1e6)), shards=4
    )
    megabytes = sum(map(len, files.values())) / 1e6
    runs = []
    with MockHub() as hub, tempfile.TemporaryDirectory() as temp_directory:
        hub.add_dataset(SWALLOW, files)
        # The warm-up run compiles the kernels.
        time_training(hub, Path(temp_directory), "warm-up", "dataset.max_samples=10")
        hub.latency, hub.bytes_per_second = LATENCY_SECONDS, options.rate * 1e6
        print(
            f"{megabytes:.0f} MB, {hub.latency:g} s per request, "
            f"{options.rate:g} MB/s per connection"
        )
        for connection_count in (1, Source.model_fields["connections"].default):
            settings = ("dataset.max_samples=null", f"dataset.connections={connection_count}")
            runs.append(
                run := time_training(
                    hub, Path(temp_directory), f"with-{connection_count}", *settings
                )
            )
            print(
                f"connections: {connection_count:2}  {run[0]:6.1f} s  "
                f"{megabytes / run[0]:5.1f} MB/s"
            )
    ratio, is_same_tokenizer = runs[0][0] / runs[1][0], runs[0][1] == runs[1][1]
    print(
        f"{ratio:.1f}× the throughput (target {MIN_SPEEDUP}); same tokenizer: {is_same_tokenizer}"
    )
    sys.exit(ratio < MIN_SPEEDUP or not is_same_tokenizer)


if __name__ == "__main__":
    main()
