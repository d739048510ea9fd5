"""Exercise the filter and packing kernels at buffer edges, for the NUMBA_BOUNDSCHECK run."""

import random

import pytest

from codetok import documents, load_tokenizer
from tests.support.corpora import write_jsonl
from tests.support.credentials import CredentialGenerator
from tests.support.shards import build_pack_config, read_chunks, run_pack

FRAGMENTS = [
    "password",
    "://",
    "-BEGIN ",
    "token=",
    "gh" + "p_",
    "A1b2" * 9,
    "\n",
    "\r\n",
    " ",
    "é",
]


def test_filter_kernels_accept_a_keyword_at_every_offset(tmp_path):
    rng, generate_credential = random.Random(0), CredentialGenerator(0)
    texts = [
        f"{generate_credential(size)} password = '{generate_credential(20)}7'"
        for size in range(200)
    ]
    fuzz_texts = ["".join(rng.choices(FRAGMENTS, k=rng.randint(1, 60))) for _ in range(3000)]
    source = {
        "path": str(write_jsonl(tmp_path / "a.jsonl", texts + fuzz_texts + texts)),
        "clean": True,
    }
    kept_texts = [document.text for document in documents(build_pack_config(source), split="all")]
    assert kept_texts[:200] == [text[:-22] + "<REDACTED>'" for text in texts]
    assert len(set(kept_texts)) == len(kept_texts)


@pytest.mark.parametrize("seq_len", [32, 129])
def test_packing_kernels_keep_every_byte(seq_len, trained, short_documents, tmp_path, monkeypatch):
    monkeypatch.setattr("codetok.kernels.jit._MAX_INTERPRETED_ITEMS", -1)
    texts = [text[: 1 + 7 * index] for index, text in enumerate(short_documents[:100])]
    source = {"path": str(write_jsonl(tmp_path / "a.jsonl", texts)), "holdout": 0}
    run_pack(trained(), tmp_path / "out", source, seq_len=seq_len)
    chunks = read_chunks(tmp_path / "out", load_tokenizer(trained()))
    assert sorted(b"".join(text for text, _ in chunks)) == sorted("".join(texts).encode())
