"""Check that the merges equal BpeTrainer's on 140 MB of code, for each fast-path pre-tokenizer.

python -m benchmarks.equality
"""

import argparse
import json
import tempfile
from pathlib import Path

from benchmarks import peers
from benchmarks.corpus import DATA_DIRECTORY
from benchmarks.process import check_target, measure_training
from benchmarks.trainers import MERGE_COUNT
from codetok.tokenizer.pretokenization import FAST_PATH_PRETOKENIZERS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--corpus", type=Path, default=DATA_DIRECTORY / "sample.jsonl")
    corpus, targets_met = parser.parse_args().corpus, []
    for pretokenizer in FAST_PATH_PRETOKENIZERS:
        name = pretokenizer.name
        with tempfile.TemporaryDirectory() as directory:
            measure_training(corpus, Path(directory), f"training.splitter={name}")
            actual = json.loads(Path(directory, "tokenizer.json").read_text())["model"]["merges"]
        expected = peers.train_tokenizers(str(corpus), MERGE_COUNT, pretokenizer.pattern)
        equal_count = sum(a == b for a, b in zip(actual, expected, strict=False))
        targets_met.append(
            check_target(
                name,
                f"{equal_count:,} of {len(expected):,} merges are the same",
                actual == expected,
            )
        )
    raise SystemExit(0 if all(targets_met) else 1)


if __name__ == "__main__":
    main()
