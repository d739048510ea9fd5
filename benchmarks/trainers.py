"""Compare codetok with six other BPE trainers, in interleaved end-to-end runs on one corpus.

    python -m benchmarks.trainers

Needs the peers' environment and `python -m benchmarks.corpus`. Exits 1 on a missed target.
"""

import argparse
import json
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import median

from benchmarks.corpus import DATA_DIRECTORY
from benchmarks.process import (
    ResourceUsage,
    check_target,
    describe_machine,
    measure_peer_process,
    measure_training,
)
from codetok.tokenizer.bytelevel import to_token_bytes

VOCAB_SIZE = 32_768
MERGE_COUNT = VOCAB_SIZE - 256 - 10
# The input formats that each peer reads natively. The fastest one is reported.
PEERS = {
    "tokenizers": ["jsonl"],
    "bpeasy": ["jsonl"],
    "rustbpe": ["jsonl"],
    "ffbpe": ["jsonl", "txt"],
    "gigatoken": ["jsonl", "txt"],
    "gigabpe": ["txt"],
}
SLOW_PEER_SECONDS = 60


def decode_merges(merges: list) -> list[bytes]:
    return [
        bytes.fromhex(merge) if isinstance(merge, str) else to_token_bytes("".join(merge))
        for merge in merges
    ]


class TrainerComparison:
    def __init__(self, corpus: Path, temp_directory: Path) -> None:
        self.corpus, self.temp_directory = corpus, temp_directory
        self.usages: dict[tuple[str, str], list[ResourceUsage]] = defaultdict(list)
        self.tokens: dict[tuple[str, str], list[bytes]] = {}
        self.stages: dict[str, list[float]] = defaultdict(list)

    def run_codetok(self, pretokenizer: str, name: str) -> None:
        # A new directory, so that no counts are reused.
        directory = Path(tempfile.mkdtemp(dir=self.temp_directory))
        usage, manifest = measure_training(
            self.corpus, directory, f"training.splitter={pretokenizer}", "dataset.clean=false"
        )
        self.usages[name, "jsonl"].append(usage)
        merges = json.loads((directory / "tokenizer.json").read_text())["model"]["merges"]
        self.tokens[name, "jsonl"] = decode_merges(merges)
        if pretokenizer == "gpt2":
            overhead_seconds = usage.seconds - sum(manifest["timings"].values())
            for stage, seconds in (
                manifest["timings"] | {"start-up, saving and exit": overhead_seconds}
            ).items():
                self.stages[stage].append(seconds)

    def run_peer(self, name: str, input_format: str) -> None:
        output_path, corpus = (
            self.temp_directory / "tokens.json",
            self.corpus.with_suffix(f".{input_format}"),
        )
        self.usages[name, input_format].append(
            measure_peer_process("-m", "benchmarks.peers", name, corpus, MERGE_COUNT, output_path)
        )
        self.tokens[name, input_format] = decode_merges(json.loads(output_path.read_text()))

    def get_fastest_formats(self) -> dict[str, tuple[str, ResourceUsage]]:
        medians = {
            key: ResourceUsage(*map(median, zip(*usages, strict=True)))
            for key, usages in self.usages.items()
        }
        slowest_first = sorted(medians.items(), key=lambda item: -item[1].seconds)
        return {name: (input_format, usage) for (name, input_format), usage in slowest_first}

    def describe_agreement(self, key: tuple[str, str]) -> str:
        if ("tokenizers", "jsonl") not in self.tokens or key[0] == "codetok, qwen2":
            return "-"
        pairs = zip(self.tokens[key], self.tokens["tokenizers", "jsonl"], strict=False)
        equal_count = next(
            (rank for rank, (a, b) in enumerate(pairs) if a != b), len(self.tokens[key])
        )
        return "all" if equal_count == MERGE_COUNT else f"first {equal_count:,}"


def report_comparison(comparison: TrainerComparison) -> bool:
    fastest = comparison.get_fastest_formats()
    gpt2_usage, qwen2_usage = fastest["codetok"][1], fastest["codetok, qwen2"][1]
    print(
        "| Trainer | Input | Runs | Time | Ratio | Peak memory | Merges equal to `BpeTrainer`'s |"
    )
    print("|---|---|--:|--:|--:|--:|---|")
    for name, (input_format, usage) in sorted(fastest.items(), key=lambda item: item[1][1].seconds):
        print(
            f"| {name} | {input_format} | {len(comparison.usages[name, input_format])} "
            f"| {usage.seconds:.1f} s | {usage.seconds / gpt2_usage.seconds:.1f}× "
            f"| {usage.megabytes:,.0f} MB "
            f"| {comparison.describe_agreement((name, input_format))} |"
        )
    print(
        "\nStages:",
        ", ".join(f"{stage} {median(times):.2f} s" for stage, times in comparison.stages.items()),
    )
    ratios = {
        name: fastest[name][1].seconds / gpt2_usage.seconds for name in PEERS if name in fastest
    }
    peak_megabytes, slowdown = (
        max(gpt2_usage.megabytes, qwen2_usage.megabytes),
        qwen2_usage.seconds / gpt2_usage.seconds,
    )
    targets_met = [
        check_target("peak memory under 700 MB", f"{peak_megabytes:.0f} MB", peak_megabytes < 700),
        check_target("qwen2 within 25% of gpt2", f"{slowdown - 1:+.0%}", slowdown <= 1.25),
    ]
    if ratios:
        min_speedup = min(ratios.values())
        targets_met.append(
            check_target("3× the fastest peer", f"{min_speedup:.1f}×", min_speedup >= 3)
        )
    if "tokenizers" in ratios:
        agreement = comparison.describe_agreement(("codetok", "jsonl"))
        targets_met.append(
            check_target(
                "25× tokenizers", f"{ratios['tokenizers']:.0f}×", ratios["tokenizers"] >= 25
            )
        )
        targets_met.append(check_target("the same merges", agreement, agreement == "all"))
    return all(targets_met)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--corpus", type=Path, default=DATA_DIRECTORY / "corpus.jsonl")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument(
        "--slow-runs", type=int, default=3, help="maximum runs of a peer that takes over 60 s"
    )
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temp_directory:
        # The warm-up run compiles the kernels and fills the page cache.
        measure_training(arguments.corpus, Path(temp_directory, "warm"))
        comparison = TrainerComparison(arguments.corpus, Path(temp_directory))
        for run_index in range(arguments.runs):
            comparison.run_codetok("gpt2", "codetok")
            comparison.run_codetok("qwen2", "codetok, qwen2")
            for name in arguments.peers:
                for input_format in PEERS[name]:
                    is_slow = (
                        run_index
                        and comparison.usages[name, input_format][0].seconds > SLOW_PEER_SECONDS
                    )
                    if not is_slow or run_index < arguments.slow_runs:
                        comparison.run_peer(name, input_format)
    print(f"{arguments.corpus.name}, {VOCAB_SIZE:,} tokens, {describe_machine()}\n")
    raise SystemExit(0 if report_comparison(comparison) else 1)


if __name__ == "__main__":
    main()
