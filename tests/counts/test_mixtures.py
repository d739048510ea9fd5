import json
import re

import pyarrow.parquet as pq
import pytest

from codetok.counts.mixture import compute_scale_factors
from tests.support.corpora import read_stdlib_documents, write_jsonl


@pytest.fixture
def train(cli, tmp_path):
    def run_train_command(*sources, directory="out", **training):
        config = {
            "dataset": [{"holdout": 0} | source for source in sources],
            "training": {"vocab_size": 300} | training,
            "output": {"output_dir": directory},
        }
        (tmp_path / "config.yaml").write_text(json.dumps(config))
        result, output_directory = cli("train", "--offline"), tmp_path / directory
        if result.status == 0:
            result.manifest = json.loads((output_directory / "manifest.json").read_text())
            result.model = json.loads((output_directory / "tokenizer.json").read_text())["model"]
            rows = pq.read_table(output_directory / "counts.parquet").to_pylist()
            result.counts = {row["word"].decode(): row["count"] for row in rows}
        return result

    write_jsonl(tmp_path / "a.jsonl", ["aaaa"] * 25)  # 100 bytes
    write_jsonl(tmp_path / "b.jsonl", ["bbb"] * 3 + ["c"])  # 10 bytes
    return run_train_command


def make_weighted_sources(first_weight, second_weight):
    return {"path": "a.jsonl", "weight": first_weight}, {"path": "b.jsonl", "weight": second_weight}


def test_scale_factors_are_weight_per_byte_with_minimum_one():
    assert compute_scale_factors([0.7, 0.2, 0.1], [700, 50, 10]) == pytest.approx([1, 4, 10])
    assert compute_scale_factors([None, None], [700, 50]) == [1, 1]


def test_mixture_scales_counts_and_reuses_them_for_new_weights(train):
    first = train(*make_weighted_sources(3, 1))  # (1 / 10) / (3 / 100) = 3.33
    assert first.counts == {"aaaa": 25, "bbb": 10, "c": 3}
    weights_and_fractions = [
        (source["weight"], source["share"]) for source in first.manifest["sources"]
    ]
    assert weights_and_fractions == [(0.75, 100 / 133), (0.25, 33 / 133)]
    second = train(*make_weighted_sources(20, 1))
    assert second.counts == {"aaaa": 50, "bbb": 3, "c": 1}
    assert (second.manifest["bytes_read"], second.manifest["bytes_reused"]) == (0, 110)


def test_chat_source_counts_only_message_text(train, tmp_path):
    turns = [{"from": "human", "value": "ping"}, {"from": "gpt", "value": "pong"}]
    write_jsonl(tmp_path / "chat.jsonl", [{"conversations": turns}] * 2)
    result = train({"path": "a.jsonl"}, {"path": "chat.jsonl", "kind": "chat"})
    assert result.counts == {"aaaa": 25, "ping": 2, "\n": 2, "pong": 2}


def test_saved_counts_reproduce_tokenizer_and_require_same_pretokenizer(train, tmp_path):
    write_jsonl(tmp_path / "code.jsonl", read_stdlib_documents()[:3])
    first, counts_source = train({"path": "code.jsonl"}), {"path": "out", "kind": "counts"}
    retrained = train(counts_source, directory="again")
    assert (retrained.model, retrained.counts) == (first.model, first.counts)
    rejected = train({"path": "a.jsonl"}, counts_source, directory="other", splitter="gpt2")
    assert rejected.status == 2
    for value in ("counts.parquet", first.manifest["splitter"], "gpt2"):
        assert value in rejected.err


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("t.json", '{"    ": 800000000, "ab": 5}'),
        ("t.jsonl", '{"word": "    ", "count": 800000000}\n{"word": "ab", "count": 5}'),
        ("t.csv", "\ufeffWord;Count\r\n    ;800000000\r\nab;5\r\n"),
    ],
)
def test_pair_counts_above_32_bits_do_not_overflow(train, tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    result = train({"path": name, "kind": "counts"})
    assert result.counts == {"    ": 800_000_000, "ab": 5}
    assert result.model["merges"] == [["Ġ", "Ġ"], ["ĠĠ", "ĠĠ"], ["a", "b"]]


@pytest.mark.parametrize(("word", "count"), [("a", -1), ("a", "1,234"), ("a", 2**63), (12, 3)])
def test_invalid_count_table_row_is_rejected(train, tmp_path, word, count):
    write_jsonl(tmp_path / "t.jsonl", [{"word": "b", "count": 1}, {"word": word, "count": count}])
    result = train({"path": "t.jsonl", "kind": "counts"})
    assert result.status == 2 and "t.jsonl, line 2" in result.err


def test_spreadsheet_total_row_is_rejected(train, tmp_path):
    (tmp_path / "t.csv").write_text("word,count\nab,5\ntotal,5\nTotal,10\n")
    result = train({"path": "t.csv", "kind": "counts"})
    assert result.status == 2 and "t.csv, line 4" in result.err


@pytest.mark.parametrize(
    ("weight", "expected"),
    [
        (0, r"dataset\.1\.weight"),
        (-1, r"dataset\.1\.weight.*\b0\b"),
        (None, r"dataset: .*weight"),
        (1e30, r"(?=.*weight).*(64-bit|int64)"),
    ],
)
def test_invalid_weights_are_rejected(train, weight, expected):
    result = train(*make_weighted_sources(1, weight))
    assert result.status == 2 and re.search(expected, result.err, re.DOTALL)
