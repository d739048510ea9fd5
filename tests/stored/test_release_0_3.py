"""Files written by codetok 0.3.0 must still load. Never regenerate `release_0_3/`.

It was generated from `corpus.zip`: some of codetok's source, with duplicates and generated files.
"""

import hashlib
import json
import shutil
from pathlib import Path

import msgspec
import pyarrow.parquet as pq
import pytest

from codetok import Evaluation, Hub, PackedDataset, evaluate, load_tokenizer, verify
from codetok.artefact.manifest import read_manifest
from tests.support.runs import read_results, run_training
from tests.support.shards import read_chunks, read_sequences, run_pack

TREE = "zip://tree::corpus.zip"
RECORDS = "zip://code.jsonl::corpus.zip"
# Digests of the word counts and of left_out.jsonl from the release's uninterrupted run.
CHECKPOINTS = [
    (TREE, "auto", "48b3313d0fe3f6b4", "dc627ea764c97696"),
    (RECORDS, True, "47ced98ba4778c0e", "ab0395f1259855cc"),
    (RECORDS, False, "e124d10e8788eecf", None),
]


@pytest.fixture(autouse=True)
def copy_fixtures(tmp_path, monkeypatch):
    monkeypatch.setattr("tokenizers.__version__", "0.23.3")  # It is part of a checkpoint's key.
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("release_0_3"), tmp_path / "old"))


def hash_bytes(content):
    return hashlib.sha256(content).hexdigest()[:16]


def test_output_directory_loads_and_reproduces_its_metrics():
    manifest = read_manifest(Path("trained"))
    assert manifest.config["dataset"]["streaming"] is True
    assert manifest.sources[0].cleaning.left_out["duplicate"].documents == 6
    expected = msgspec.json.decode(Path("trained/eval.json").read_bytes(), type=Evaluation)
    actual = evaluate("trained", baselines=[], hub=Hub(offline=True))
    assert actual.compression[0].tokens == expected.compression[0].tokens


def test_pack_keeps_the_stored_hold_out():
    run_pack("trained", Path("out"), TREE, seq_len=2048)
    lines = Path("trained/heldout.jsonl").read_text().splitlines()
    validation = read_chunks(Path("out"), load_tokenizer("trained"), "validation")
    assert {text.decode() for text, _ in validation} == {json.loads(row)["text"] for row in lines}


@pytest.mark.parametrize(("path", "clean", "counts_digest", "drop_log_digest"), CHECKPOINTS)
def test_unfinished_checkpoint_resumes(path, clean, counts_digest, drop_log_digest, monkeypatch):
    # The release ran with these sizes, so that it stopped inside the source.
    monkeypatch.setattr("codetok.corpus.readers.json.CHUNK_BYTES", 4000)
    monkeypatch.setattr("codetok.corpus.sampling.LOCAL_BLOCK_BYTES", 600_000)
    if path == RECORDS:
        monkeypatch.setattr("codetok.corpus.sampling.REMOTE_BLOCK_BYTES", 8000)
    run = run_training(path, Path("unfinished"), {"holdout": 0.1, "clean": clean}, vocab_size=400)
    assert run.manifest.bytes_reused > 0 < run.manifest.bytes_read
    assert hash_bytes(repr(read_results(run.folder)[2]).encode()) == counts_digest
    if clean:
        assert hash_bytes((run.folder / "left_out.jsonl").read_bytes()) == drop_log_digest
    [record] = run_pack(run.folder, Path("out"), path).sources
    assert record.validation.documents == run.manifest.sources[0].rows_held_out


@pytest.mark.parametrize("format", ["npy", "megatron", "nanotron", "olmo", "parquet"])
@pytest.mark.parametrize("split", ["train", "validation"])
def test_shards_load_in_every_format(format, split):
    directory = Path(f"shards-{format}")
    assert verify(directory, against="trained").passed
    if format == "parquet":
        tables = map(pq.read_table, sorted(directory.glob(f"{split}-*.parquet")))
        sequences = [row for table in tables for row in table["input_ids"].to_pylist()]
    else:
        sequences = [row["input_ids"].tolist() for row in PackedDataset(directory, split=split)]
    totals = json.loads((directory / "index.json").read_text())["sources"][0][split]
    token_sizes = PackedDataset("shards-npy").token_bytes
    assert sum(token_sizes[ids].sum() for ids in sequences) == totals["bytes"] > 0
    assert format == "nanotron" or sequences == read_sequences(Path("shards-npy"), split).tolist()
