"""Files in format version 1 must still load. Never regenerate `version_1/`.

Every directory except `smallest` was generated from `corpus.zip`: some of codetok's source.
"""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import msgspec
import pytest

from codetok import (
    Evaluation,
    Hub,
    Source,
    evaluate,
    export,
    extend_tokenizer,
    load_tokenizer,
    prune_tokenizer,
    push,
    save_evaluation,
)
from codetok.artefact.manifest import read_manifest
from codetok.config import Config, Training
from codetok.corpus.read import find_corpus
from codetok.corpus.sampling import iter_shuffled_indices
from codetok.counts.checkpoint import compute_checkpoint_key
from codetok.counts.rules import WordRules
from codetok.counts.table import WordTable
from codetok.counts.words import WordCounts
from tests.support.runs import build_config, read_results, run_training, train_to_directory

TEXT = "def add(a, b):\r\n    return a + b  # größe\n"


IDS = [344, 329, 77, 77, 17, 74, 21, 388, 18, 35, 211, 208, 268, 368, 329, 230, 20, 388, 230, 230]
IDS += [12, 230, 80, 91, 137, 124, 137, 263, 78, 208]
CORPUS, SAMPLE = "zip://code.jsonl::corpus.zip", {"holdout": 0.1, "max_samples": 80}


@pytest.fixture
def stored_root(tmp_path, monkeypatch):
    """Copy `version_1/`, and make the copy the working directory."""
    monkeypatch.setattr("tokenizers.__version__", "0.23.3")  # It is part of a checkpoint's key.
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("version_1"), tmp_path / "old"))
    return Path()


@pytest.fixture
def smallest_directory(stored_root):
    return stored_root / "smallest"


def read_json(path):
    return json.loads(path.read_text())


def test_tokenizer_and_manifest_load(smallest_directory):
    tokenizer, manifest = load_tokenizer(smallest_directory), read_manifest(smallest_directory)
    assert tokenizer.decode(tokenizer.encode(TEXT)) == TEXT
    assert (manifest.vocab_size, manifest.rows_read) == (tokenizer.vocab_size, 3)


def test_stored_counts_reproduce_the_merges(smallest_directory, tmp_path):
    actual = run_training(smallest_directory, tmp_path / "new", {"kind": "counts"}, vocab_size=280)
    assert load_tokenizer(actual.folder).merges == load_tokenizer(smallest_directory).merges


def test_word_table_and_shuffle_order_match_stored_checkpoints():
    """If this fails, old checkpoints would resume incorrectly: increment their format version."""
    table = WordTable()
    table.add(WordCounts.from_mapping({b"def": 1, b"a_word_that_is_not_its_own_key": 1}))
    assert sorted(table.drain()[1].tolist()) == [26, 90]
    assert list(iter_shuffled_indices(8, 42)) == [5, 1, 3, 4, 6, 7, 0, 2]


def test_same_config_reproduces_the_merges_and_hold_out(stored_root):
    actual = train_to_directory(CORPUS, stored_root / "again", SAMPLE, vocab_size=400)
    assert load_tokenizer(actual).merges == load_tokenizer(stored_root / "trained").merges
    assert load_tokenizer(actual).encode(TEXT) == IDS
    held_out = [
        [json.loads(line)["text"] for line in read_results(run)[1].splitlines()]
        for run in (actual, stored_root / "trained")
    ]
    assert held_out[0] == held_out[1] != []


def test_unfinished_checkpoint_resumes(stored_root):
    resumed = run_training(
        CORPUS, stored_root / "unfinished", SAMPLE | {"clean": False}, vocab_size=400
    )
    assert 0 < resumed.manifest.bytes_reused < resumed.manifest.sources[0].bytes_trained
    assert resumed.manifest.rows_read == 80
    assert read_results(resumed.folder)[2] == read_results(stored_root / "trained")[2]
    assert load_tokenizer(resumed.folder).merges == load_tokenizer(stored_root / "trained").merges


def test_checkpoint_key_of_a_local_file_is_unchanged(stored_root):
    Path("a.jsonl").write_text('{"text": "a"}\n')
    corpus = find_corpus(Source(path="a.jsonl"))
    corpus.listing.files = [replace(corpus.listing.files[0], version="1-2")]
    assert (
        compute_checkpoint_key(corpus, WordRules.from_training(Training()), 0)
        == "a5357056c5c53eabf0ff88c2360f7173"
    )


def test_stored_hold_out_and_counts_reproduce_the_metrics(stored_root):
    expected = read_json(stored_root / "trained/eval.json")
    actual = msgspec.to_builtins(evaluate("trained", baselines=[], hub=Hub(offline=True)))
    assert actual["datasets"][0]["origin"] == "held-out"
    assert actual["compression"][0] == expected["compression"][0]
    assert actual["vocabulary"][0]["rare"] == expected["vocabulary"][0]["rare"]


def is_superset(actual, expected):
    """Return whether `actual` contains all of `expected`. It may have additional fields."""
    if isinstance(expected, dict):
        return all(
            key in actual and is_superset(actual[key], value) for key, value in expected.items()
        )
    if isinstance(expected, list):
        return len(actual) == len(expected) and all(map(is_superset, actual, expected, strict=True))
    return actual == expected


def test_eval_json_round_trips_and_renders_in_the_report_and_model_card(stored_root):
    expected = read_json(stored_root / "trained/eval.json")
    json_path, html_path = save_evaluation(
        msgspec.convert(expected, Evaluation), stored_root / "report"
    )
    assert is_superset(read_json(json_path), expected)
    metric = f"{expected['compression'][0]['bytes_per_token']:.2f}"
    assert metric in html_path.read_text()
    assert f"| {metric} |" in push(stored_root / "trained", "me/t", dry_run=True).card


def test_tiktoken_export_loads_with_its_sidecar_metadata(stored_root):
    exported, original = (
        load_tokenizer("trained/exports/tokenizer.tiktoken"),
        load_tokenizer("trained"),
    )
    assert exported.encode(TEXT) == IDS
    for attribute in ("vocab", "merges", "special_tokens", "named_tokens", "chat_template"):
        assert getattr(exported, attribute) == getattr(original, attribute)
    actual, _ = export("trained", "tiktoken", "again.tiktoken")
    assert actual.read_bytes() == Path("trained/exports/tokenizer.tiktoken").read_bytes()


@pytest.mark.parametrize(
    ("name", "derive", "size", "mapping_file"),
    [
        ("extended", extend_tokenizer, 20, "new_tokens.json"),
        ("pruned", prune_tokenizer, 300, "id_map.json"),
    ],
)
def test_derived_tokenizer_loads_and_is_reproducible(name, derive, size, mapping_file, stored_root):
    stored_directory = stored_root / name
    assert read_manifest(stored_directory).vocab_size == load_tokenizer(stored_directory).vocab_size
    new_directory = derive("trained", size, Config(**build_config(CORPUS, "new", SAMPLE))).folder
    assert is_superset(
        read_json(new_directory / mapping_file), read_json(stored_directory / mapping_file)
    )
    assert (new_directory / "tokenizer.json").read_bytes() == (
        stored_directory / "tokenizer.json"
    ).read_bytes()
