"""Training corpora of real code, and the reference BPE trainer."""

import json
import sysconfig
from functools import cache
from pathlib import Path

from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from codetok.config import SPECIAL_TOKENS, Source
from codetok.engine.streams import read_documents
from codetok.tokenizer.bytelevel import to_token_bytes


@cache
def read_stdlib_documents(count=60):
    """Return the first `count` standard library modules, about 30 kB each."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))[:count]
    return tuple(file.read_bytes().decode() for file in files)


def write_jsonl(path, rows):
    """Write `rows` as JSON Lines, wrapping each string as {"text": ...}."""
    lines = [json.dumps({"text": row} if isinstance(row, str) else row) + "\n" for row in rows]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(lines))
    return path


def train_reference_bpe(documents, pretokenizer, vocab_size, min_frequency=2, **options):
    """Train with `tokenizers`' BpeTrainer, independently of codetok's training code."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pretokenizer.to_hf_pretokenizer()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        min_frequency=min_frequency,
        special_tokens=list(SPECIAL_TOKENS),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
        **options,
    )
    tokenizer.train_from_iterator(documents, trainer)
    return tokenizer


def get_merges(tokenizer):
    merges = json.loads(tokenizer.to_str())["model"]["merges"]
    return [(to_token_bytes(left), to_token_bytes(right)) for left, right in merges]


def make_tree(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return root


def read_texts(path, stats=None, hub=None, **source_options):
    """Return the texts of a source's documents. `path` may be a list."""
    paths = list(map(str, path)) if isinstance(path, list) else str(path)
    return [
        document.text
        for document in read_documents(Source(path=paths, **source_options), hub, stats=stats)
    ]
