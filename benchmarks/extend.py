"""Extend and prune GPT-2 and Mistral 7B on Python code, and evaluate them on held-out packages.

    python -m benchmarks.extend [--max-bytes 20MB]

Needs `python -m benchmarks.corpus`, and mistral-common. Exits 1 if a result fails a check.
"""

import argparse
import sys
import tempfile
from itertools import batched
from pathlib import Path

from benchmarks.patterns import get_package_file
from codetok.config import Config, Source
from codetok.engine.streams import read_documents
from codetok.jobs.extend import extend_tokenizer
from codetok.jobs.prune import prune_tokenizer
from codetok.tokenizer.audit import find_unreachable_tokens
from codetok.tokenizer.load import load_tokenizer
from codetok.tokenizer.loaded import LoadedTokenizer
from codetok.verification.verify import verify

DATA_DIRECTORY = Path(__file__).parent / "data"


def count_tokens_and_failures(tokenizer: LoadedTokenizer, texts: list[str]) -> tuple[int, int]:
    """Return the total token count, and the number of texts that fail to round-trip."""
    token_count = failure_count = 0
    for batch in batched(texts, 100, strict=False):
        for text, ids in zip(batch, tokenizer.encode_batch(batch), strict=True):
            token_count += len(ids)
            failure_count += tokenizer.decode(ids) != text
    return token_count, failure_count


def report_tokenizers(tokenizers: dict[str, LoadedTokenizer], texts: list[str]) -> bool:
    """Print a table row for each tokenizer, and return whether all of them are valid.

    A valid tokenizer passes `verify`, and has no more round-trip failures or unreachable tokens
    than the first one, from which the others are derived.
    """
    text_bytes = sum(len(text.encode()) for text in texts)
    baseline, is_valid = None, True
    for name, tokenizer in tokenizers.items():
        token_count, failure_count = count_tokens_and_failures(tokenizer, texts)
        unreachable_count = len(find_unreachable_tokens(tokenizer))
        baseline = baseline or (token_count, failure_count, unreachable_count)
        verification = verify(tokenizer, long_runs=False)
        runtimes = ", ".join(
            runtime_check.runtime
            for runtime_check in verification.runtimes
            if runtime_check.status == "passed"
        )
        is_valid &= (
            verification.passed
            and failure_count <= baseline[1]
            and unreachable_count <= baseline[2]
        )
        print(
            f"| {name} | {tokenizer.vocab_size:,} | {text_bytes / token_count:.2f} "
            f"| {token_count / baseline[0] - 1:+.1%} | {unreachable_count} | {failure_count} "
            f"| {f'passed in {runtimes}' if verification.passed else 'failed'} |"
        )
    return is_valid


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--corpus", default=str(DATA_DIRECTORY / "sample.jsonl"))
    parser.add_argument("--heldout", default=str(DATA_DIRECTORY / "heldout.jsonl"))
    parser.add_argument(
        "--max-bytes", help="maximum size to sample from the corpus and from the held-out text"
    )
    options = parser.parse_args()
    held_out = Source(path=options.heldout, max_bytes=options.max_bytes)
    texts = [document.text for document in read_documents(held_out)]
    gpt2 = load_tokenizer("openai-community/gpt2")
    mistral = load_tokenizer(get_package_file("mistral_common", "data/tokenizer.model.v1"))

    print(
        "| Tokenizer | Vocabulary | Bytes/token | Tokens | Unreachable "
        "| Round-trip failures | `verify` |"
    )
    print("| --- | ---: | ---: | ---: | ---: | ---: | --- |")
    with tempfile.TemporaryDirectory() as temp_directory:
        dataset = {"path": options.corpus, "max_bytes": options.max_bytes, "holdout": 0}
        config = Config.model_validate({"dataset": dataset})

        def derive_tokenizer(job, base: LoadedTokenizer, token_count: int) -> LoadedTokenizer:
            return load_tokenizer(
                job(base, token_count, config, out=tempfile.mkdtemp(dir=temp_directory)).folder
            )

        extended = derive_tokenizer(extend_tokenizer, gpt2, 4000)
        gpt2_variants = {
            "GPT-2": gpt2,
            "extended by 4,000": extended,
            "then pruned to its old size": derive_tokenizer(
                prune_tokenizer, extended, gpt2.vocab_size
            ),
        }
        mistral_variants = {
            "Mistral 7B": mistral,
            "extended by 3,000": derive_tokenizer(extend_tokenizer, mistral, 3000),
            "or pruned to 12,000": derive_tokenizer(prune_tokenizer, mistral, 12_000),
        }
        checks_passed = [
            report_tokenizers(gpt2_variants, texts),
            report_tokenizers(mistral_variants, texts),
        ]
    sys.exit(not all(checks_passed))


if __name__ == "__main__":
    main()
