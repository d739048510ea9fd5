"""Measure peak memory on highly compressed inputs and on single huge documents.

    python -m benchmarks.memory [--only WORD]

Each run is a new process. It must stay under 2 GB, and either succeed or reject its input within
10 seconds.
"""

import argparse
import os
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

from benchmarks.process import check_target, describe_machine

BAD_INPUT_EXIT_STATUS = 2
MAX_MEGABYTES = 2000
MAX_REJECTION_SECONDS = 10
REGEX_FLAG = r"--set=training.regex=\w+|\s+|[^\w\s]+"
NFKC_FLAG = "--set=training.normalizer=nfkc"
CASES = {
    "Parquet, 3,000 copies of 500 kB": ("train", "copies.parquet"),
    "Parquet, those copies and then 20,000 other rows": ("train", "mixed.parquet"),
    "Arrow, 3,000 copies of 500 kB": ("train", "copies.arrow"),
    "200 MB document": ("train", "200.txt"),
    "200 MB document, normaliser": ("train", "200.txt", NFKC_FLAG),
    "200 MB row of JSON lines, normaliser": ("train", "200.jsonl", NFKC_FLAG),
    "200 MB document, eval": ("eval", "200.txt"),
    "100 MB document, eval": ("eval", "100.txt"),
    "20 MB document, custom regex": ("train", "20.txt", REGEX_FLAG),
    "4 MB document, custom regex": ("train", "4.txt", REGEX_FLAG),
    "4 MB document, a regex that splits at every character": (
        "train",
        "4.txt",
        "--set=training.regex=.",
    ),
    "20 MB document, reference engine": ("train", "20.txt", "--set=training.engine=reference"),
}


def write_inputs(directory):
    """Write the inputs. Call this in a subprocess: a child inherits its parent's peak RSS."""
    import json

    import pyarrow as pa
    import pyarrow.parquet as pq

    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    # Every line has a non-ASCII character, so that a normaliser must process every line.
    code = "".join(path.read_text("utf-8") for path in modules).replace("\n", " é\n").encode()
    for megabytes in (1, 4, 20, 100, 200):
        text = (code * (megabytes * 10**6 // len(code) + 1))[: megabytes * 10**6]
        (directory / f"{megabytes}.txt").write_text(text := text.decode(errors="ignore"), "utf-8")
    (directory / "200.jsonl").write_text(json.dumps({"text": text}, ensure_ascii=False), "utf-8")
    duplicates = pa.DictionaryArray.from_arrays(pa.array([0] * 3000, pa.int32()), [text[:500_000]])
    table = pa.table({"text": duplicates})
    with pa.ipc.new_file(str(directory / "copies.arrow"), table.schema) as writer:
        writer.write_table(table)
    # Without its Arrow schema, the column reads back as plain strings.
    pq.write_table(table, directory / "copies.parquet", store_schema=False)
    distinct_rows = pa.array(
        [text[offset : offset + 100] for offset in range(20_000)]
    ).dictionary_encode()
    mixed = pa.table({"text": pa.chunked_array([duplicates, distinct_rows])})
    pq.write_table(mixed, directory / "mixed.parquet", store_schema=False)


def run_command(directory, command, data, *flags):
    """Return the exit status, seconds, peak megabytes, last output line and output directory."""
    output_directory = Path(tempfile.mkdtemp(dir=directory))
    if command == "train":
        flags = ("--set=dataset.holdout=0", "--set=training.vocab_size=2000", *flags)
    else:
        flags = (run_command(directory, "train", "1.txt")[-1], "--baseline=none", *flags)
    arguments = [
        command,
        "--offline",
        "--data",
        directory / data,
        "--out",
        output_directory,
        *flags,
    ]
    with tempfile.TemporaryFile("w+") as log:
        start = time.perf_counter()
        process = subprocess.Popen(
            [sys.executable, "-m", "codetok", *arguments], stdout=log, stderr=log
        )
        _, status, usage = os.wait4(process.pid, 0)
        seconds, process.returncode = time.perf_counter() - start, os.waitstatus_to_exitcode(status)
        log.seek(0)
        message = log.read().strip().rpartition("\n")[2]
    megabytes = usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)
    return process.returncode, seconds, megabytes, message, output_directory


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--only", default="", help="run only the cases whose names contain this text"
    )
    parser.add_argument("--write", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.write:
        return write_inputs(options.write)
    print(describe_machine())
    targets_met = []
    with tempfile.TemporaryDirectory() as temp_directory:
        subprocess.run([sys.executable, "-m", __spec__.name, "--write", temp_directory], check=True)
        run_command(Path(temp_directory), "train", "1.txt")  # compiles the kernels
        for name in (name for name in CASES if options.only in name):
            status, seconds, megabytes, message, _ = run_command(Path(temp_directory), *CASES[name])
            is_rejected = status == BAD_INPUT_EXIT_STATUS
            outcome = "rejected" if is_rejected else "failed" if status else "finished"
            if status:
                # An invalid flag has the same exit status as a size limit, so show the cause.
                outcome += f" ({message})"
            is_met = seconds < MAX_REJECTION_SECONDS if is_rejected else not status
            measurement = f"{outcome} in {seconds:.1f} s, {megabytes:,.0f} MB"
            targets_met.append(
                check_target(name, measurement, is_met and megabytes < MAX_MEGABYTES)
            )
    sys.exit(not all(targets_met))


if __name__ == "__main__":
    main()
