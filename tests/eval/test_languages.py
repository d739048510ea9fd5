"""Check per-language metrics for files, dataset rows and the hold-out."""

import csv
import gzip
import json
import re
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from codetok import Hub, evaluate, load_tokenizer
from codetok.corpus.holdout import Reservoir
from codetok.eval.suite import DatasetConfig, Suite
from tests.support.corpora import write_jsonl
from tests.support.runs import run_training, train_to_directory
from tests.support.tiny import build_tiny_tokenizer, save_run_directory

# Model-written.
SOURCES = {
    "Python": ("py", "def scale_{0}(value):\n    return value * {0}\n"),
    "C": ("c", "static int scale_{0}(int value) {{\n\treturn value * {0};\n}}\n"),
    "JavaScript": ("js", "export const scale{0} = (value) => {{\n  return value * {0};\n}};\n"),
}
ROWS = [
    {"language": name.lower(), "path": f"src/{n}.{suffix}", "text": text.format(n)}
    for n in range(40)
    for name, (suffix, text) in SOURCES.items()
]
LANGUAGE_BY_TEXT = dict(zip((row["text"] for row in ROWS), list(SOURCES) * 40, strict=True))


def run_evaluation(directory, **dataset):
    suite = Suite(datasets=[DatasetConfig(**dataset)], baselines=[])
    return evaluate(directory, suite, hub=Hub(offline=True))


def read_held_out_rows(directory):
    return [json.loads(line) for line in (directory / "heldout.jsonl").read_text().splitlines()]


def assert_language_metrics_match(result, directory, texts):
    tokenizer = load_tokenizer(directory)
    assert sorted(row.language for row in result.languages) == sorted(SOURCES)
    for row in result.languages:
        language_texts = [text for text in texts if LANGUAGE_BY_TEXT[text] == row.language]
        assert row.tokens == sum(map(len, tokenizer.encode_batch(language_texts)))
        assert row.bytes_per_token == len("".join(language_texts)) / row.tokens
    for field in ("documents", "bytes", "tokens"):
        total = getattr(result.compression[0], field)
        assert sum(getattr(row, field) for row in result.languages) == total


@pytest.fixture
def repository(tmp_path):
    (tmp_path / "repo/src").mkdir(parents=True)
    for row in ROWS:
        (tmp_path / "repo" / row["path"]).write_text(row["text"])
    return tmp_path / "repo"


@pytest.mark.parametrize("engine", ["fast", "reference"])
def test_language_rows_sum_to_totals_for_directory_and_holdout(repository, tmp_path, engine):
    directory = train_to_directory(
        repository, tmp_path / "out", {"holdout": 0.3}, vocab_size=300, engine=engine
    )
    assert_language_metrics_match(
        run_evaluation(directory, path=str(repository)), directory, LANGUAGE_BY_TEXT
    )
    texts = [row["text"] for row in read_held_out_rows(directory)]
    assert_language_metrics_match(run_evaluation(directory, heldout=True), directory, texts)


def write_rows(path, rows):
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=50)
    elif path.suffix == ".csv":
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([rows[0].keys(), *(row.values() for row in rows)])
    else:
        content = ("\ufeff" + "\n\n".join(map(json.dumps, rows))).encode()
        path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)


@pytest.mark.slow
@pytest.mark.parametrize("column", ["language", "path"])
@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz", "a.parquet", "a.csv"])
def test_language_is_read_from_column(tmp_path, name, column):
    write_rows(path := tmp_path / name, [{column: r[column], "text": r["text"]} for r in ROWS])
    directory = train_to_directory(path, tmp_path / "out", {"holdout": 0.3}, vocab_size=300)
    rows = read_held_out_rows(directory)
    assert rows and all(row["language"] == LANGUAGE_BY_TEXT[row["text"]] for row in rows)
    assert_language_metrics_match(
        run_evaluation(directory, path=str(path)), directory, LANGUAGE_BY_TEXT
    )


def test_unknown_language_is_other_and_single_language_has_no_rows(tmp_path):
    mixed = write_jsonl(tmp_path / "a.jsonl", [ROWS[0], {"text": "x" * 99, "language": 7}])
    rows = run_evaluation(build_tiny_tokenizer(), path=str(mixed)).languages
    assert [(row.language, row.documents) for row in rows] == [("Python", 1), ("other", 1)]
    assert not run_evaluation(
        build_tiny_tokenizer(), path=str(write_jsonl(tmp_path / "b.jsonl", ROWS[::3]))
    ).languages


def test_reservoir_assigns_duplicates_same_language_in_any_order():
    for order in (["C", "C++", ""], ["", "C++", "C"]):
        reservoir = Reservoir(100)
        for language in order:
            reservoir.add_text(b"int x;", language)
        assert reservoir.get_languages_by_text() == {b"int x;": "C"}


def test_holdout_without_languages_loads(tmp_path):
    source = {"name": "repo", "by_extension": {".py": {}, ".c": {}}}
    directory = save_run_directory(
        tmp_path / "t",
        build_tiny_tokenizer(),
        held_out={"repo": list(LANGUAGE_BY_TEXT)},
        sources=[source],
    )
    result = run_evaluation(directory, heldout=True)
    assert (result.compression[0].documents, result.languages) == (120, [])


def test_eval_outputs_language_rows_and_small_holdout_warning(cli, repository):
    run_training(repository, Path("artefacts"), {"holdout": 0.2}, vocab_size=300)
    out = cli("eval", "--offline", "--baseline", "none").out
    content = json.loads(Path("artefacts/eval.json").read_text())
    [warning] = [f for f in content["verdict"]["findings"] if f["code"] == "small_holdout"]
    assert "--data OTHER_CODE" in warning["message"] and len(content["languages"]) == 3
    for row in content["languages"]:
        [line] = [line for line in out.splitlines() if f"  {row['language']} (" in line]
        assert f"{row['bytes_per_token']:.2f}" in line
    assert re.search(rf"\b{content['datasets'][0]['documents']}\b", warning["message"])


def test_undersampled_holdout_language_gets_warning(tmp_path):
    directory = save_run_directory(tmp_path / "t", build_tiny_tokenizer())
    rows = [{"text": f"x = {n}", "language": "Python"} for n in range(120)]
    write_jsonl(directory / "heldout.jsonl", [*rows, {"text": "y := 1\n" * 50, "language": "Go"}])
    conclusion = run_evaluation(directory, heldout=True).verdict
    [warning] = [
        diagnostic for diagnostic in conclusion.findings if diagnostic.code == "small_holdout"
    ]
    assert {"1", "Go"} <= set(re.findall(r"\w+", warning.message)) and not conclusion.doubts


def test_sufficient_holdout_gets_no_warning(repository, tmp_path):
    directory = train_to_directory(repository, tmp_path / "out", {"holdout": 0.95}, vocab_size=300)
    assert "small_holdout" not in [
        f.code for f in run_evaluation(directory, heldout=True).verdict.findings
    ]
