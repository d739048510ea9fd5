"""Compare `codetok pack`, with FIM enabled, with datatrove's tokenizer step and gigatoken.

    python -m benchmarks.pack

Each run is a new process, timed end to end. The two peers only encode and save. Needs the peers'
environment and `python -m benchmarks.corpus`. Exits 1 on a missed target.
"""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path
from statistics import median

from benchmarks.corpus import DATA_DIRECTORY, create_tenfold_corpus
from benchmarks.process import (
    ResourceUsage,
    check_target,
    describe_machine,
    measure_peer_process,
    measure_process,
    measure_training,
)


def encode_with_datatrove(corpus: Path, tokenizer: Path, output_directory: Path) -> None:
    """Run one task, since there is one file. `tokenizers` still uses every core."""
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline.readers import JsonlReader
    from datatrove.pipeline.tokens import DocumentTokenizer

    reader = JsonlReader(str(corpus.parent), glob_pattern=corpus.name, recursive=False)
    tokenizer_path = str(tokenizer / "tokenizer.json")
    step = DocumentTokenizer(
        str(output_directory),
        tokenizer_name_or_path=tokenizer_path,
        eos_token="<|endoftext|>",
        batch_size=1000,
    )
    LocalPipelineExecutor([reader, step], logging_dir=str(output_directory / "logs")).run()


def encode_with_gigatoken(corpus: Path, tokenizer: Path, output_directory: Path) -> None:
    import awkward
    import gigatoken
    import numpy as np

    encoder = gigatoken.Tokenizer(str(tokenizer / "tokenizer.json"))
    ids = encoder.encode_files(gigatoken.JsonlFileSource([str(corpus)]))
    output_directory.mkdir()
    np.save(output_directory / "ids.npy", awkward.to_numpy(awkward.flatten(ids)).astype(np.uint16))


PEERS = {"datatrove": encode_with_datatrove, "gigatoken": encode_with_gigatoken}


def measure_packing(name: str, corpus: Path, tokenizer: Path) -> ResourceUsage:
    shutil.rmtree(output_directory := tokenizer.with_name("out"), ignore_errors=True)
    if name.startswith("codetok"):
        flags = ["--fim-rate=0"] * ("no FIM" in name)
        return measure_process(
            "-m", "codetok", "pack", tokenizer, "--data", corpus, "--out", output_directory, *flags
        )
    return measure_peer_process(
        "-m", __spec__.name, "--job", name, corpus, tokenizer, output_directory
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--corpus", type=Path, default=DATA_DIRECTORY / "corpus.jsonl")
    parser.add_argument(
        "--runs", type=int, default=3, help="number of runs per tool; datatrove runs once"
    )
    parser.add_argument("--job", nargs=4, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.job:
        return PEERS[options.job[0]](*map(Path, options.job[1:]))
    corpus, names = options.corpus.resolve(), ("codetok", "codetok, no FIM", "gigatoken")
    with tempfile.TemporaryDirectory() as temp_directory:
        measure_training(corpus, tokenizer := Path(temp_directory, "tokenizer"))
        measure_packing("codetok", corpus, tokenizer)  # compiles the kernels
        runs = [
            {name: measure_packing(name, corpus, tokenizer) for name in names}
            for _ in range(options.runs)
        ]
        usages = {
            name: ResourceUsage(*map(median, zip(*(run[name] for run in runs), strict=True)))
            for name in names
        }
        usages["datatrove"] = measure_packing("datatrove", corpus, tokenizer)
        tenfold_corpus = create_tenfold_corpus(corpus, Path(temp_directory))
        usages["codetok, ten times the corpus"] = tenfold_usage = measure_packing(
            "codetok", tenfold_corpus, tokenizer
        )
    codetok_seconds = usages["codetok"].seconds
    print(f"{corpus.name}, {describe_machine()}\n")
    print("| Job | Time | Ratio | Peak memory |\n|---|--:|--:|--:|")
    for name, (seconds, megabytes) in usages.items():
        print(
            f"| {name} | {seconds:.1f} s | {seconds / codetok_seconds:.2f}× | {megabytes:,.0f} MB |"
        )
    datatrove_ratio = usages["datatrove"].seconds / codetok_seconds
    fim_ratio, no_fim_ratio = (
        usages[name].seconds / usages["gigatoken"].seconds for name in names[:2]
    )
    targets_met = [
        check_target("20× datatrove", f"{datatrove_ratio:.1f}×", datatrove_ratio >= 20),
        check_target(
            "without FIM, as long as gigatoken", f"{no_fim_ratio:.2f}×", no_fim_ratio <= 1
        ),
        check_target("with FIM, 1.3× as long", f"{fim_ratio:.2f}×", fim_ratio <= 1.3),
        check_target(
            "under 1 GB at ten times the size",
            f"{tenfold_usage.megabytes:.0f} MB",
            tenfold_usage.megabytes < 1000,
        ),
    ]
    sys.exit(not all(targets_met))


if __name__ == "__main__":
    main()
