"""Pack small corpora, and read the shards independently of `codetok.packing`."""

import json
from itertools import groupby, pairwise

import numpy as np

from codetok import Config, pack

EOS, PRE, MID, SUF = "<|endoftext|>", "<|fim_prefix|>", "<|fim_middle|>", "<|fim_suffix|>"


def build_pack_config(*sources, **training):
    source_configs = [
        source if isinstance(source, dict) else {"path": str(source)} for source in sources
    ]
    return Config(
        dataset=source_configs if len(source_configs) > 1 else source_configs[0], training=training
    )


def run_pack(tokenizer, output_directory, *sources, training=None, **options):
    return pack(
        tokenizer,
        output_directory,
        build_pack_config(*sources, **training or {}),
        **{"seq_len": 128} | options,
    )


def read_sequences(directory, split="train"):
    index = json.loads((directory / "index.json").read_text())
    empty = np.empty((0, index["settings"]["seq_len"]), index["dtype"])
    return np.concatenate([empty, *map(np.load, sorted(directory.glob(f"{split}-*.npy")))])


def read_shard_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir() if path.is_file()}


def parse_examples(row, tokenizer):
    """Split `row` into examples: lists of special tokens (str) and the text between (bytes)."""
    names = {id_: name for name, id_ in tokenizer.special_tokens.items()}
    ids, examples = row.tolist(), [[]]
    while ids[-1] == tokenizer.vocab["<|pad|>"]:
        ids.pop()
    for is_marker, run in groupby(ids, names.__contains__):
        if not is_marker:
            examples[-1].append(b"".join(tokenizer.token_bytes[id_] for id_ in run))
            continue
        for id_ in run:
            examples[-1].append(names[id_])
            if names[id_] == EOS:
                examples.append([])
    return [example for example in examples if example]


def undo_fim(example):
    """Return the example's original text and its layout. Fail on misordered FIM tokens."""
    markers = [item for item in example if isinstance(item, str)]
    text_after = {a: b for a, b in pairwise(example) if isinstance(b, bytes)}
    if markers in ([], [EOS]):
        return example[0], "plain" if markers else "continued"
    layout = {(PRE, SUF, MID, EOS): "psm", (SUF, PRE, MID, EOS): "spm"}[tuple(markers)]
    assert example[0] == markers[0]
    parts = [text_after.get(marker, b"") for marker in (PRE, MID, SUF)]
    for part in parts:
        part.decode()  # Every FIM boundary must be a character boundary.
    return b"".join(parts), layout


def read_chunks(directory, tokenizer, split="train"):
    rows = read_sequences(directory, split)
    return [undo_fim(example) for row in rows for example in parse_examples(row, tokenizer)]
