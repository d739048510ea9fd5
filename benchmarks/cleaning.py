"""Measure the overhead of cleaning, and compare deduplication with datatrove's MinHash.

    python -m benchmarks.cleaning

Each run is a new process, timed end to end. Needs `python -m benchmarks.corpus`. Exits 1 on a
missed target.
"""

import argparse
import json
import os
import random
import shutil
import sys
import tempfile
from itertools import islice
from pathlib import Path
from statistics import median

from benchmarks.corpus import DATA_DIRECTORY
from benchmarks.process import (
    ResourceUsage,
    check_target,
    describe_machine,
    measure_peer_process,
    measure_process,
    measure_training,
)

CORE_COUNT = os.cpu_count() or 1
DOCUMENT_COUNT = 300_000


def deduplicate_with_codetok(data: Path, work_directory: Path) -> None:
    import codetok

    config = codetok.Config(dataset={"path": str(data), "clean": ["duplicates"]})
    (work_directory / "kept").write_text(
        str(sum(1 for _ in codetok.documents(config, split="all")))
    )


def deduplicate_with_datatrove(data: Path, work_directory: Path) -> None:
    """Run MinHash's three stages, splitting words on whitespace, which is the fastest option."""
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline.dedup import minhash
    from datatrove.pipeline.readers import JsonlReader
    from datatrove.utils.hashes import xxhash as hashes
    from datatrove.utils.word_tokenizers import WordTokenizer
    from xxhash import xxh64_intdigest

    # datatrove hashes `str`, but recent releases of xxhash accept only bytes.
    hashes.xxhash64 = lambda text: xxh64_intdigest(text.encode())

    class WhitespaceTokenizer(WordTokenizer):
        word_tokenize = sent_tokenize = span_tokenize = staticmethod(str.split)

    signatures, buckets, duplicates = (
        str(work_directory / name) for name in ("signatures", "buckets", "copies")
    )
    signature_step = minhash.MinhashDedupSignature(signatures, language=WhitespaceTokenizer())
    stages = [
        ([JsonlReader(str(data)), signature_step], CORE_COUNT),
        ([minhash.MinhashDedupBuckets(signatures, buckets)], minhash.MinhashConfig().num_buckets),
        ([minhash.MinhashDedupCluster(buckets, duplicates)], 1),
    ]
    for index, (pipeline, task_count) in enumerate(stages):
        log_directory = str(work_directory / f"logs{index}")
        LocalPipelineExecutor(
            pipeline, task_count, CORE_COUNT, log_directory, start_method="fork"
        ).run()
    dropped_count = sum(path.stat().st_size // 4 for path in Path(duplicates).glob("*.remove"))
    document_count = sum(sum(1 for _ in path.open("rb")) for path in data.iterdir())
    (work_directory / "kept").write_text(str(document_count - dropped_count))


DEDUPLICATORS = {"codetok": deduplicate_with_codetok, "datatrove": deduplicate_with_datatrove}


def measure_deduplication(name: str, data: Path, temp_directory: Path) -> ResourceUsage:
    work_directory = Path(tempfile.mkdtemp(dir=temp_directory))
    run_process = measure_process if name == "codetok" else measure_peer_process
    usage = run_process("-m", "benchmarks.cleaning", "--finder", name, data, work_directory)
    kept_count = int((work_directory / "kept").read_text())
    print(f"{name} kept {kept_count:,} documents in {usage.seconds:.1f} s")
    return usage


def measure_cleaning(
    data: Path, temp_directory: Path, run_count: int, clean: str = "true"
) -> tuple[ResourceUsage, ResourceUsage]:
    """Return the median usage without and with cleaning, after one warm-up round."""

    def train_once(clean: str) -> ResourceUsage:
        shutil.rmtree(temp_directory / "out", ignore_errors=True)
        return measure_training(data, temp_directory / "out", f"dataset.clean={clean}")[0]

    rounds = [[train_once("false"), train_once(clean)] for _ in range(1 + run_count)][1:]
    baseline, cleaned = (
        ResourceUsage(*map(median, zip(*usages, strict=True)))
        for usages in zip(*rounds, strict=True)
    )
    print(
        f"{data.name}: {baseline.seconds:.1f} s and {baseline.megabytes:,.0f} MB without cleaning;",
        end=" ",
    )
    print(f"{cleaned.seconds:.1f} s and {cleaned.megabytes:,.0f} MB with clean={clean}")
    return baseline, cleaned


def write_distinct_documents(path: Path, document_count: int) -> Path:
    """Write short documents, each of eight random lines from sample.jsonl."""
    with (DATA_DIRECTORY / "sample.jsonl").open("rb") as file:
        lines = [line for row in islice(file, 500) for line in json.loads(row)["text"].split("\n")]
    lines = sorted(set(lines))
    rng = random.Random(0)
    with path.open("w") as file:
        for _ in range(document_count):
            file.write(json.dumps({"text": "\n".join(rng.choices(lines, k=8))}) + "\n")
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--finder", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.finder:
        name, data, work_directory = options.finder
        return DEDUPLICATORS[name](Path(data), Path(work_directory))
    print(describe_machine())
    with tempfile.TemporaryDirectory() as temp_name:
        temp_directory = Path(temp_name)
        baseline, cleaned = measure_cleaning(
            DATA_DIRECTORY / "corpus.jsonl", temp_directory, options.runs
        )
        ratio = cleaned.seconds / baseline.seconds
        targets_met = [check_target("cleaning takes at most 1.3×", f"{ratio:.2f}×", ratio <= 1.3)]
        baseline, redacted = measure_cleaning(
            DATA_DIRECTORY / "corpus.jsonl", temp_directory, options.runs, "auto"
        )
        ratio = redacted.seconds / baseline.seconds
        targets_met.append(
            check_target("redaction takes at most 1.15×", f"{ratio:.2f}×", ratio <= 1.15)
        )

        small = measure_cleaning(
            write_distinct_documents(temp_directory / "some.jsonl", DOCUMENT_COUNT),
            temp_directory,
            1,
        )
        large = measure_cleaning(
            write_distinct_documents(temp_directory / "tenfold.jsonl", 10 * DOCUMENT_COUNT),
            temp_directory,
            1,
        )
        ratio = large[1].seconds / small[1].seconds
        targets_met.append(
            check_target("ten times the documents, at most 10×", f"{ratio:.1f}×", ratio <= 10)
        )
        bytes_per_document = (large[1].megabytes - large[0].megabytes) * 1e6 / (10 * DOCUMENT_COUNT)
        targets_met.append(
            check_target(
                "at most 360 bytes per document",
                f"{bytes_per_document:.0f}",
                bytes_per_document <= 360,
            )
        )

        (temp_directory / "shards").mkdir()  # datatrove parallelises by file.
        for core in range(CORE_COUNT):
            path = temp_directory / f"shards/{core}.jsonl"
            with (DATA_DIRECTORY / "corpus.jsonl").open("rb") as lines, path.open("wb") as shard:
                shard.writelines(islice(lines, core, None, CORE_COUNT))
        codetok_usage, datatrove_usage = (
            measure_deduplication(name, temp_directory / "shards", temp_directory)
            for name in DEDUPLICATORS
        )
        ratio = datatrove_usage.seconds / codetok_usage.seconds
        targets_met.append(check_target("20× as fast as datatrove", f"{ratio:.0f}×", ratio >= 20))
    sys.exit(not all(targets_met))


if __name__ == "__main__":
    main()
