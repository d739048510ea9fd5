"""Run one peer BPE trainer with the GPT-2 pre-tokenizer, on behalf of `benchmarks.trainers`.

    python -m benchmarks.peers NAME CORPUS MERGES OUT.json

Writes the merged tokens in rank order, as pairs of byte-level token strings or as hex.
"""

import json
import sys
from collections.abc import Iterator
from pathlib import Path

PATTERN = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
SEPARATOR = "<|endoftext|>"


def iter_documents(path: str) -> Iterator[str]:
    import msgspec

    decode = msgspec.json.Decoder(msgspec.defstruct("Row", [("text", str)])).decode
    with Path(path).open("rb", buffering=1 << 20) as file:
        for line in file:
            yield decode(line).text


def list_merged_tokens(ranks: dict[bytes, int]) -> list[bytes]:
    tokens = sorted(ranks, key=ranks.get)
    return [token for token in tokens if len(token) > 1 and token != SEPARATOR.encode()]


def train_tokenizers(path: str, merge_count: int, pattern: str | None = None) -> list:
    from tokenizers import Regex, Tokenizer, models, pre_tokenizers, trainers

    tokenizer = Tokenizer(models.BPE())
    steps = [pre_tokenizers.Split(Regex(pattern), "isolated")] if pattern else []
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not pattern)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*steps, byte_level])
    trainer = trainers.BpeTrainer(
        vocab_size=256 + merge_count,
        min_frequency=2,
        initial_alphabet=byte_level.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(iter_documents(path), trainer)
    return json.loads(tokenizer.to_str())["model"]["merges"]


def train_bpeasy(path: str, merge_count: int) -> list:
    from bpeasy import train_bpe

    return list_merged_tokens(
        train_bpe(iter_documents(path), PATTERN, 10**6, 256 + merge_count, 1000)
    )


def train_rustbpe(path: str, merge_count: int) -> list:
    from rustbpe import Tokenizer

    tokenizer = Tokenizer()
    tokenizer.train_from_iterator(iter_documents(path), 256 + merge_count, pattern=PATTERN)
    return list_merged_tokens(
        {bytes(token): rank for token, rank in tokenizer.get_mergeable_ranks()}
    )


def train_ffbpe(path: str, merge_count: int) -> list:
    from ffbpe import BpeTrainer, PreTokenizer, train_bpe

    if path.endswith(".jsonl"):
        return list_merged_tokens(
            train_bpe(iter_documents(path), vocab_size=256 + merge_count).vocab
        )
    trainer = BpeTrainer([SEPARATOR], unit="byte")
    trainer.add_words(PreTokenizer([SEPARATOR]).get_words_from_file(path))
    trainer.train(257 + merge_count)
    return list_merged_tokens(trainer.vocab)


def train_gigatoken(path: str, merge_count: int) -> list:
    from gigatoken import JsonlFileSource, TextFileSource, train_bpe

    is_jsonl = path.endswith(".jsonl")
    source = JsonlFileSource([path]) if is_jsonl else TextFileSource([path], separator=SEPARATOR)
    return [left + right for left, right in train_bpe(source, 256 + merge_count, [])[1]]


def train_gigabpe(path: str, merge_count: int) -> list:
    from gigabpe import train_bpe

    return train_bpe(
        [path], 257 + merge_count, special_tokens=[SEPARATOR], pretokenizer="bytelevel"
    )[1]


TRAINERS = {
    "tokenizers": train_tokenizers,
    "bpeasy": train_bpeasy,
    "rustbpe": train_rustbpe,
    "ffbpe": train_ffbpe,
    "gigatoken": train_gigatoken,
    "gigabpe": train_gigabpe,
}

if __name__ == "__main__":
    name, corpus, merge_count, output_path, *pattern = sys.argv[1:]
    tokens = TRAINERS[name](corpus, int(merge_count), *pattern)
    Path(output_path).write_text(json.dumps(tokens, default=bytes.hex))
