"""Files written by codetok 0.2.0 must still load. Never regenerate `release_0_2/`.

It was generated from `corpus.zip`, which contains some of codetok's source in several formats.
"""

import hashlib
import json
import shutil
from pathlib import Path

import msgspec
import numpy as np
import pyarrow.parquet as pq
import pytest

from codetok import Evaluation, Hub, PackedDataset, evaluate, load_tokenizer
from codetok.artefact.manifest import read_manifest
from tests.support.runs import read_results, run_training
from tests.support.shards import read_chunks, read_sequences

# Digests of the word counts from the release's uninterrupted run.
CHECKPOINTS = [
    ("gzip", {}, "67436fac83fb16c7"),
    ("gzip", {"max_samples": 70}, "376e20df09a3b639"),
    ("array.json", {}, "67436fac83fb16c7"),
    ("code.parquet", {}, "67436fac83fb16c7"),
    ("tree", {}, "4a25c174dd07a593"),
]


def build_zip_url(name):
    return f"zip://{name}::corpus.zip"


@pytest.fixture(autouse=True)
def copy_fixtures(tmp_path, monkeypatch):
    monkeypatch.setattr("tokenizers.__version__", "0.23.3")  # It is part of a checkpoint's key.
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("release_0_2"), tmp_path / "old"))


def test_output_directory_loads_and_reproduces_its_metrics():
    assert read_manifest(Path("trained")).vocab_size == load_tokenizer("trained").vocab_size == 400
    expected = msgspec.json.decode(Path("trained/eval.json").read_bytes(), type=Evaluation)
    actual = evaluate("trained", baselines=[], hub=Hub(offline=True))
    assert actual.compression[0].tokens == expected.compression[0].tokens
    assert actual.vocabulary[0].rare == expected.vocabulary[0].rare


def test_same_config_reproduces_the_stored_files():
    actual = run_training(
        build_zip_url("code.jsonl"), Path("again"), {"holdout": 0.1}, vocab_size=400
    )
    assert read_results(actual.folder) == read_results(Path("trained"))


@pytest.mark.parametrize(("name", "settings", "digest"), CHECKPOINTS, ids=str)
def test_unfinished_checkpoint_resumes(name, settings, digest, monkeypatch):
    # The release ran with these sizes, so that it stopped inside a file.
    monkeypatch.setattr("codetok.corpus.readers.json.CHUNK_BYTES", 4000)
    monkeypatch.setattr("codetok.corpus.sampling.LOCAL_BLOCK_BYTES", 600_000)
    settings = {"holdout": 0.1, "clean": False} | settings
    run = run_training(build_zip_url(name), Path("unfinished"), settings, vocab_size=400)
    assert run.manifest.bytes_reused > 0 < run.manifest.bytes_read
    assert hashlib.sha256(repr(read_results(run.folder)[2]).encode()).hexdigest()[:16] == digest


@pytest.mark.parametrize("split", ["train", "validation"])
def test_shards_contain_the_same_sequences_in_every_format(split):
    rows = read_sequences(Path("shards-npy"), split).tolist()
    for format in ("npy", "megatron"):
        dataset = PackedDataset(f"shards-{format}", "trained", split=split)
        assert [item["input_ids"].tolist() for item in dataset] == rows != []
    tables = map(pq.read_table, sorted(Path("shards-parquet").glob(f"{split}-*")))
    assert [row for table in tables for row in table["input_ids"].to_pylist()] == rows
    totals = json.loads(Path("shards-npy/index.json").read_text())["sources"][0][split]
    chunks = read_chunks(Path("shards-npy"), load_tokenizer("trained"), split)
    assert sum(len(text) for text, _ in chunks) == totals["bytes"]
    assert dataset.token_bytes[np.array(rows)].sum() == totals["bytes"]


def test_shards_without_example_boundaries_infer_them_from_eos():
    for item in PackedDataset("shards-npy"):
        ids = item["input_ids"]
        is_first = np.append(True, ids[:-1] == 0)
        assert item["labels"].tolist() == np.where(is_first | (ids == 7), -100, ids).tolist()
        assert (item["position_ids"][is_first] == 0).all()
