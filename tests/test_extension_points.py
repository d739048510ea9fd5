"""A filter and a shard format are each one class and one registry entry."""

import json
from pathlib import Path

import numpy as np
import pytest

from codetok import InputError, PackedDataset, Source, load_tokenizer, verify
from codetok.filters import DocumentFilter
from codetok.filters.registry import FILTERS
from codetok.packing.formats import ShardFormat
from codetok.packing.formats.registry import FORMATS
from tests.support.corpora import make_tree
from tests.support.shards import run_pack


class DraftFilter(DocumentFilter):
    name = "drafts"
    drop_reasons = ("draft name", "draft text")

    def check_path(self, path, size):
        return "draft name" if path.endswith(".draft") else ""

    def check_document(self, text, language):
        return "draft text" if language == "Python" and b"DRAFT" in text else ""


class BigEndianFormat(ShardFormat):
    name = "big-endian"
    suffixes = (".be",)

    def encode_files(self, rows, tokenizer):
        return {".be": [rows.ids.astype(">u4").tobytes()]}

    def read_ids(self, path, dtype):
        return np.memmap(path, ">u4", "r"), None

    def compute_loss_mask(self, rows):
        return np.ones(rows.ids.shape, bool)

    def format_trainer_settings(self, directory, tokenizer, seq_len):
        return ["For the example trainer:", f"length={seq_len}"]


@pytest.fixture
def tree(monkeypatch, tmp_path):
    monkeypatch.setitem(FILTERS, DraftFilter.name, DraftFilter)
    monkeypatch.setitem(FORMATS, BigEndianFormat.name, BigEndianFormat())
    files = {"a.py": "kept = 1\n", "b.py": "# DRAFT\n", "c.draft": "notes\n", "d.md": "DRAFT\n"}
    return make_tree(tmp_path / "tree", files)


def test_pack_uses_a_custom_filter_and_shard_format(tree, trained, cli):
    run = cli(
        *("pack", trained(), "--data", "tree", "--out", "out", "--offline", "--seq-len", 64),
        *("--format", "big-endian", "--fim-rate", 0),
        *("--set", "dataset.clean=[drafts]", "--set", "dataset.holdout=0"),
    )
    assert run.status == 0 and "length=64" in run.out
    ids = np.fromfile("out/train-00000.be", ">u4").tolist()
    *texts, _ = load_tokenizer(trained()).decode(ids).split("<|endoftext|>")
    assert sorted(texts) == ["DRAFT\n", "kept = 1\n"]
    dropped = map(json.loads, Path("out/left_out.jsonl").read_text().splitlines())
    expected = {"tree/b.py": "draft text", "tree/c.draft": "draft name"}
    assert {entry["path"]: entry["reason"] for entry in dropped} == expected
    [sequence] = PackedDataset("out")
    assert sequence["input_ids"].tolist() == sequence["labels"].tolist() == ids
    assert verify("out").passed


def test_filter_version_invalidates_finished_shards(tree, trained, tmp_path, monkeypatch):
    first_key = run_pack(trained(), tmp_path / "out", tree).key
    assert run_pack(trained(), tmp_path / "out", tree).key == first_key
    monkeypatch.setattr(DraftFilter, "version", 2)
    assert run_pack(trained(), tmp_path / "out", tree).key != first_key


def test_unregistered_names_are_rejected(trained, corpus, tmp_path):
    with pytest.raises(ValueError, match="duplicates"):
        Source(path="a", clean=["drafts"])
    with pytest.raises(InputError, match="big-endian"):
        run_pack(trained(), tmp_path / "out", corpus, format="big-endian")
