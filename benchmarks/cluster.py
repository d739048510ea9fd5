"""Measure the driver's fraction of the CPU time of `pack` on a cluster with shared storage.

    python -m benchmarks.cluster

The scheduler and two workers are processes on this machine. Needs the `dev` extra and
`python -m benchmarks.corpus`. Exits 1 on a missed target.
"""

import argparse
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path

import psutil
from distributed import Client, LocalCluster

from benchmarks.corpus import DATA_DIRECTORY
from benchmarks.process import check_target, describe_machine, measure_process, measure_training

MAX_DRIVER_FRACTION = 0.15


def get_cpu_seconds(client: Client) -> tuple[float, float, float]:
    """Return the CPU seconds of the exited drivers, the in-process scheduler and the workers."""
    worker_seconds = sum(client.run(time.process_time).values())
    times = psutil.Process(os.getpid()).cpu_times()
    return times.children_user + times.children_system, times.user + times.system, worker_seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--corpus", type=Path, default=DATA_DIRECTORY / "corpus.jsonl")
    corpus = parser.parse_args().corpus.resolve()
    cluster_options = {"host": "127.0.0.1", "scheduler_port": 0, "dashboard_address": "127.0.0.1:0"}
    print(describe_machine())
    targets_met = []
    with (
        tempfile.TemporaryDirectory() as temp_directory,
        LocalCluster(n_workers=2, threads_per_worker=1, **cluster_options) as cluster,
        Client(cluster) as client,
    ):
        tokenizer, links_directory, output_directory = (
            Path(temp_directory, name) for name in ("tokenizer", "links", "out")
        )
        measure_training(corpus, tokenizer)
        links_directory.mkdir()
        for index in range(5):
            (links_directory / f"{index}.jsonl").symlink_to(corpus)
        pack_arguments = ["-m", "codetok", "pack", tokenizer, "--out", output_directory]
        pack_arguments.append(f"--set=training.scheduler={cluster.scheduler_address}")
        # The warm-up run loads the kernels.
        measure_process(*pack_arguments, "--data", corpus, "--set=dataset.max_bytes=30MB")
        for name, data in (("the corpus", corpus), ("five times the corpus", links_directory)):
            shutil.rmtree(output_directory)
            before = get_cpu_seconds(client)
            usage = measure_process(*pack_arguments, "--data", data)
            cpu_deltas = [
                end - start for start, end in zip(before, get_cpu_seconds(client), strict=True)
            ]
            driver_fraction = cpu_deltas[0] / sum(cpu_deltas)
            measurement = (
                "{:.1%}: driver {:.1f} s, scheduler {:.1f} s, workers {:.1f} s, in {:.1f} s"
            )
            measurement = measurement.format(driver_fraction, *cpu_deltas, usage.seconds)
            targets_met.append(
                check_target(
                    f"{name}, under {MAX_DRIVER_FRACTION:.0%}",
                    measurement,
                    driver_fraction < MAX_DRIVER_FRACTION,
                )
            )
    sys.exit(not all(targets_met))


if __name__ == "__main__":
    main()
