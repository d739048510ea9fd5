"""Tokenizers small enough to compute expected results by hand."""

import json

from codetok.common.pretokenizers import QWEN2
from codetok.config import SPECIAL_TOKENS
from codetok.tokenizer.build import build_tokenizer
from codetok.tokenizer.loaded import LoadedTokenizer


def build_tiny_tokenizer(
    *merges, pretokenizer=QWEN2, special=SPECIAL_TOKENS, normalizer=None, name="tiny"
):
    """Build a tokenizer from `merges`, each a `left|right` string."""
    pairs = [tuple(merge.encode().split(b"|")) for merge in merges]
    return LoadedTokenizer(name, build_tokenizer(pairs, pretokenizer, special, normalizer).to_str())


def save_run_directory(directory, tokenizer, *, held_out=None, counts=None, **manifest):
    """Write a training output directory. `held_out` maps each source to its texts."""
    directory.mkdir(parents=True)
    (directory / "tokenizer.json").write_text(tokenizer.definition)
    content = {"format_version": 1, "made_by": "train"} | manifest
    (directory / "manifest.json").write_text(json.dumps(content))
    if held_out:
        rows = [{"source": name, "text": t} for name, texts in held_out.items() for t in texts]
        (directory / "heldout.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    if counts:
        import pyarrow
        import pyarrow.parquet

        columns = {"word": [word.encode() for word in counts], "count": list(counts.values())}
        pyarrow.parquet.write_table(pyarrow.table(columns), directory / "counts.parquet")
    return directory
