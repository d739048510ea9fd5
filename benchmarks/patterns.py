"""Time training, encoding and long character runs for patterns without a dedicated kernel.

    python -m benchmarks.patterns

Needs `python -m benchmarks.corpus` and the `oracles` group. Exits 1 on a missed target.
"""

import argparse
import base64
import shutil
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path
from statistics import median

from benchmarks.corpus import DATA_DIRECTORY
from benchmarks.encoder import run_in_subprocess
from benchmarks.process import check_target, describe_machine, measure_training

CUSTOM_PATTERN = r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d{1,2}|\n[ \t]*| +(?= )|[^\w\s]{1,4}"
SETTINGS = {
    **{name: f"training.splitter={name}" for name in ("qwen2", "o200k", "deepseek", "editor")},
    "custom regex": f"training.regex={CUSTOM_PATTERN}",
}
ENCODERS = ("codetok", "gigatoken")
REPEATED_CHARACTERS = {"spaces": " ", "digits": "7", "letters": "A"}


def get_package_file(package: str, name: str) -> Path:
    return Path(find_spec(package).origin).parent / name


def save_real_vocabularies(temp_directory: Path) -> None:
    from tokenizers import Regex, pre_tokenizers

    from codetok import load_tokenizer
    from codetok.common.pretokenizers import O200K
    from codetok.tokenizer.files.ranks import TiktokenEncoding, convert_tiktoken_encoding

    lines = get_package_file("llama_models", "llama4/tokenizer.model").read_bytes().splitlines()
    ranks = {base64.b64decode(token): int(rank) for token, rank in map(bytes.split, lines)}
    for name, tokenizer in {
        "Tekken": load_tokenizer(get_package_file("mistral_common", "data/tekken_240718.json")),
        "Llama 4": convert_tiktoken_encoding("", TiktokenEncoding(ranks, O200K.pattern, {}, {})),
    }.items():
        backend = tokenizer.create_backend()
        # gigatoken supports these patterns only with the Isolated behaviour.
        backend.pre_tokenizer[0] = pre_tokenizers.Split(
            Regex(tokenizer.tiktoken_pattern), "isolated"
        )
        (temp_directory / name).mkdir()
        backend.save(str(temp_directory / name / "tokenizer.json"))


def time_repeated_character(directory: Path, character: str, length: int) -> float:
    from codetok import Encoder

    encoder = Encoder(directory)
    encoder.encode("a " * 3_000_000)
    start = time.perf_counter()
    encoder.encode(character * length)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=3)
    run_count = parser.parse_args().runs
    print(describe_machine())
    targets_met = []
    with tempfile.TemporaryDirectory() as temp_name:
        temp_directory = Path(temp_name)

        def time_training(name: str) -> float:
            shutil.rmtree(temp_directory / name, ignore_errors=True)
            return measure_training(
                DATA_DIRECTORY / "corpus.jsonl", temp_directory / name, SETTINGS[name]
            )[0].seconds

        rounds = [{name: time_training(name) for name in SETTINGS} for _ in range(1 + run_count)]
        # The first round is a warm-up.
        seconds = {name: median(results[name] for results in rounds[1:]) for name in SETTINGS}
        for name in list(SETTINGS)[1:]:
            ratio = seconds[name] / seconds["qwen2"]
            measurement = f"{seconds[name]:.1f} s, {ratio:.2f}×"
            targets_met.append(
                check_target(f"training, {name}, at most 1.5× qwen2", measurement, ratio <= 1.5)
            )

        save_real_vocabularies(temp_directory)
        for name in ("Tekken", "Llama 4", "deepseek"):
            encoding_rounds = [
                [
                    run_in_subprocess(
                        encoder, temp_directory / name, DATA_DIRECTORY / "sample.jsonl"
                    )
                    for encoder in ENCODERS
                ]
                for _ in range(run_count)
            ]
            codetok_throughput, gigatoken_throughput = (
                median(results[index][0] for results in encoding_rounds) for index in (0, 1)
            )
            # gigatoken parses special-token literals such as <s>, so the counts may differ.
            (_, codetok_tokens), (_, gigatoken_tokens) = encoding_rounds[0]
            print(f"{name}: {codetok_tokens:,} tokens, and {gigatoken_tokens:,} from gigatoken")
            measurement = f"{codetok_throughput:.0f} against {gigatoken_throughput:.0f} MB/s"
            targets_met.append(
                check_target(
                    f"encoding, {name}, as fast as gigatoken",
                    measurement,
                    codetok_throughput >= gigatoken_throughput,
                )
            )

        measure_training(
            DATA_DIRECTORY / "sample.jsonl",
            temp_directory / "superwords",
            "training.superwords=6500",
        )
        for name in ("o200k", "deepseek", "editor", "superwords"):
            for kind, character in REPEATED_CHARACTERS.items():
                short_seconds, long_seconds = (
                    time_repeated_character(temp_directory / name, character, 10**exponent)
                    for exponent in (6, 7)
                )
                measurement = (
                    f"{long_seconds:.2f} s, {long_seconds / short_seconds:.0f}× one million"
                )
                targets_met.append(
                    check_target(
                        f"{name}, ten million {kind}",
                        measurement,
                        long_seconds < 20 * short_seconds,
                    )
                )
    sys.exit(not all(targets_met))


if __name__ == "__main__":
    main()
