"""Every reader returns the documents that another library wrote, and samples span the source."""

import csv
import gc
import gzip
import json
import weakref
import zipfile
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from codetok import Hub, InputError, Source, UnavailableError
from codetok.corpus.discovery.tree import stat_local_file
from codetok.corpus.holdout import SplitStats
from codetok.corpus.read import find_corpus
from codetok.corpus.readers import json as json_rows
from codetok.corpus.rows import FieldSelection
from codetok.corpus.stats import ReadStats
from codetok.engine.streams import read_rows
from tests.support.corpora import make_tree, read_texts, write_jsonl

EDGE_CASE_TEXTS = [
    "if a:\r\n    b()\r\n\r\n",
    'q = "Ω,;\t|"\\',
    "\ufeffx\u2028y\x85\r",
    " ",
    "]}, {😀",
]
FORMATS = ["jsonl", "jsonl.gz", "jsonl.zst", "json", "parquet", "arrow", "csv", "tree"]


def write_corpus(directory, file_format, texts):
    path, rows = (
        directory / f"data.{file_format}",
        [{"id": n, "text": t} for n, t in enumerate(texts)],
    )
    lines = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode()
    if file_format == "parquet":
        pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=100)
    elif file_format == "arrow":
        with pa.ipc.new_stream(str(path), (table := pa.Table.from_pylist(rows)).schema) as writer:
            writer.write_table(table)
    elif file_format == "csv":
        with path.open("w", newline="", encoding="utf-8-sig") as file:
            csv.writer(file, delimiter=";").writerows([("id", "text"), *enumerate(texts)])
    elif file_format == "tree":
        path.mkdir()
        for number, text in enumerate(texts):
            (path / f"{number:05}.py").write_bytes(text.encode())
    else:
        array, zstd = json.dumps(rows, indent=1).encode(), pa.compress(lines, "zstd", asbytes=True)
        content_by_format = {"jsonl": lines, "jsonl.gz": gzip.compress(lines), "jsonl.zst": zstd}
        path.write_bytes(content_by_format.get(file_format, array))
    return path


@pytest.mark.parametrize("file_format", FORMATS)
def test_reader_preserves_every_byte(tmp_path, file_format):
    assert read_texts(write_corpus(tmp_path, file_format, EDGE_CASE_TEXTS)) == EDGE_CASE_TEXTS


@pytest.mark.slow
@pytest.mark.parametrize("file_format", FORMATS)
def test_sample_is_seeded_exact_and_spans_sorted_source(tmp_path, file_format):
    texts = [f"{language} {n:04}" for language in ("go", "py", "rs") for n in range(900)]
    path = write_corpus(tmp_path, file_format, texts)
    sample = read_texts(path, max_samples=900)
    assert len(sample) == len(set(sample) & set(texts)) == 900
    languages = Counter(text[:2] for text in sample)
    assert len(languages) == 3 and min(languages.values()) > 150
    assert sample == read_texts(path, max_samples=900) != read_texts(path, max_samples=900, seed=1)
    assert len(read_texts(path, max_bytes=7 * 50 + 3)) == 50
    assert read_texts(path, max_samples=5, shuffle=False) == texts[:5]
    assert sorted(read_texts(path, max_samples=10**6)) == texts


@given(st.lists(st.text(min_size=1), min_size=1), st.integers(1, 60), st.booleans(), st.booleans())
def test_read_line_range_assigns_each_line_to_one_range(
    tmp_path, texts, size, use_crlf, has_blank_lines
):
    line_ending = ("\r\n" if use_crlf else "\n") * (1 + has_blank_lines)
    (path := tmp_path / "a.jsonl").write_bytes(
        line_ending.join(json.dumps({"text": text}) for text in texts).encode()
    )
    file, actual = stat_local_file(str(path)), []
    for start in range(0, file.size, size):
        stop = min(start + size, file.size)
        actual += json_rows.read_line_range(file, start, stop, FieldSelection(("text",))).values
    assert [bytes(text).decode() for text in actual] == texts


@given(st.lists(st.text(min_size=1), min_size=1), st.integers(1, 40))
def test_json_array_reader_handles_buffer_boundaries(tmp_path, monkeypatch, texts, size):
    monkeypatch.setattr(json_rows, "CHUNK_BYTES", size)
    rows = [{"n": -1.5e-7, "ok": False, "text": text} for text in texts]
    (tmp_path / "a.json").write_text(json.dumps(rows))
    assert read_texts(tmp_path / "a.json") == texts


@pytest.mark.parametrize("line_ending", ["\r", "\r\n", "\n\n"])
def test_jsonl_reader_ignores_line_endings_and_bom(tmp_path, line_ending):
    lines = "".join(json.dumps({"text": text}) + line_ending for text in EDGE_CASE_TEXTS)
    (tmp_path / "a.jsonl").write_bytes(lines.encode("utf-8-sig"))
    assert read_texts(tmp_path / "a.jsonl") == EDGE_CASE_TEXTS


def test_malformed_rows_are_skipped_with_line_numbers(tmp_path):
    path, stats = write_jsonl(tmp_path / "a.jsonl", [*"abcd", None, "x\ud83d"]), ReadStats()
    path.write_text(path.read_text() + '{"text": null}\n{"text": "cut')
    assert read_texts(path, stats) == list("abcd")
    locations = sorted(
        location for reason_locations in stats.locations.values() for location in reason_locations
    )
    assert locations == [f"{path}, line {line}" for line in (5, 6, 7, 8)]


def test_malformed_fraction_above_limit_is_rejected(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", ["a"] * 80 + [None] * 20)
    with pytest.raises(InputError, match=r"a\.jsonl.*\b20\b.*\b100\b") as error:
        read_texts(path)
    assert "max_bad_share" in str(error.value) and "line 81" in str(error.value)
    assert len(read_texts(path, max_bad_share=0.2)) == 80


def test_reader_ignores_types_of_unused_fields(tmp_path):
    for name, licence in (("a", None), ("b", {"id": "mit"}), ("licenses", float("nan"))):
        write_jsonl(tmp_path / f"{name}.jsonl", [{"license": licence, "text": name}])
    pq.write_table(pa.table({"license": [1], "text": ["p"]}), tmp_path / "p.parquet")
    assert read_texts(tmp_path) == ["a", "b", "licenses", "p"]
    assert read_texts(tmp_path / "[ab].jsonl") == ["a", "b"]


@pytest.mark.parametrize("file_format", ["jsonl.gz", "jsonl.zst", "json", "parquet", "arrow"])
def test_truncated_file_error_names_the_file(tmp_path, file_format):
    path = write_corpus(tmp_path, file_format, [str(n**7) for n in range(500)])
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(InputError, match=f"data.{file_format}"):
        read_texts(path)


def test_tree_reader_skips_non_source_files(tmp_path):
    files = {"a.py": "a", "package.json": "{}", "tests/t.py": "t", ".git/HEAD": "h", ".env": "K=1"}
    files |= {"env/pyvenv.cfg": "", "env/b.py": "b", "x.png": b"\0", "old.py": b"\xe9"}
    root, stats = make_tree(tmp_path / "[repo]", files), ReadStats()
    assert read_texts(root, stats) == ["a", "{}", "t"]
    assert stats.files_by_extension == {".py": 2, ".json": 1}
    assert sum(stats.skipped.values()) == 5
    assert read_texts(root, include="*.py", exclude="tests/**") == ["a"]


@pytest.mark.parametrize("marker", [".git", ".git/HEAD"])
def test_repository_with_large_fixtures_is_read_as_tree(tmp_path, caplog, marker):
    rows = '{"code": "row"}\n' * 99
    make_tree(tmp_path, {marker: "x", "a.py": "a", "fixture.jsonl": rows})
    assert read_texts(tmp_path) == ["a", rows]
    assert "fixture.jsonl" in caplog.text
    assert read_texts(tmp_path, text_field="code") == ["row"] * 99


@pytest.mark.parametrize("extra", ["README.md", "load.py", ".git/HEAD"])
def test_shard_directory_is_read_as_records(tmp_path, extra):
    make_tree(tmp_path, {extra: "x", "a.jsonl": '{"text": "row"}\n' * 9})
    assert read_texts(tmp_path) == ["row"] * 9


def test_offline_mode_reads_only_local_archives(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.write(write_corpus(tmp_path, "jsonl", EDGE_CASE_TEXTS), "in/a.jsonl")
    assert (
        read_texts(f"zip://in/*.jsonl::{tmp_path}/a.zip", hub=Hub(offline=True)) == EDGE_CASE_TEXTS
    )
    with pytest.raises(UnavailableError, match="offline"):
        read_texts("zip://*.jsonl::remote://bucket/a.zip", hub=Hub(offline=True))


def split_corpus(path, **keys):
    corpus = find_corpus(Source(path=str(path), holdout=0.25, **keys))
    split_stats = SplitStats.from_source(corpus.source)
    return {
        bytes(text) for rows in read_rows(corpus) for text in split_stats.split_rows(rows)[0].values
    }, split_stats


@pytest.mark.slow
@given(st.permutations([f"document {n}" + "." * (n % 17) for n in range(200)]))
def test_holdout_is_capped_disjoint_from_training_and_order_independent(tmp_path, texts):
    trained, split_stats = split_corpus(
        write_jsonl(tmp_path / "a.jsonl", texts * 2), holdout_max_bytes=300
    )
    sorted_trained, uncapped_stats = split_corpus(write_jsonl(tmp_path / "b.jsonl", sorted(texts)))
    capped_texts, all_held_out = (
        split_stats.held_out.get_texts(),
        uncapped_stats.held_out.get_texts(),
    )
    assert trained == sorted_trained == {text.encode() for text in texts} - set(all_held_out)
    assert 30 < len(all_held_out) < 70
    assert capped_texts == all_held_out[: len(capped_texts)]
    assert sum(map(len, capped_texts)) <= 300 < sum(map(len, all_held_out[: len(capped_texts) + 1]))


def test_holdout_by_keeps_groups_together_and_counts_rows_without_group(tmp_path):
    rows = [{"repo": f"r{n % 40}", "text": f"{n % 40} {n}"} for n in range(400)]
    rows += [{"repo": "", "text": "x"}, {"text": "y"}]
    trained, split_stats = split_corpus(write_jsonl(tmp_path / "a.jsonl", rows), holdout_by="repo")
    held_out = Counter(text.split()[0] for text in split_stats.held_out.get_texts())
    assert set(held_out.values()) == {10}
    assert held_out.keys().isdisjoint(text.split()[0] for text in trained)
    assert split_stats.stats.skipped == {"no repo": 2}


EDGE_CASE_ROWS = st.lists(
    st.sampled_from(["a", "é" * 70, "", None, "b c"]) | st.text(), max_size=12
)


def read_and_split(path, use_kernel, **keys):
    corpus = find_corpus(Source(path=str(path), holdout=0.3, **keys), use_kernel=use_kernel)
    split_stats, chunks = SplitStats.from_source(corpus.source), list(read_rows(corpus))
    rows = [
        (value, str(location))
        for rows in chunks
        for value, location in zip(rows.values, rows.locations, strict=True)
    ]
    return (
        rows,
        [text for rows in chunks for text in split_stats.split_rows(rows)[0].values],
        split_stats,
    )


@pytest.mark.slow
@given(EDGE_CASE_ROWS, st.sampled_from(["jsonl", "jsonl.gz", "parquet"]), st.data())
def test_kernel_reader_matches_python_reader(tmp_path, texts, file_format, data):
    path, texts = tmp_path / f"a.{file_format}", ["first", *texts]
    if file_format == "parquet":
        values = [text and text.encode() for text in texts] + data.draw(
            st.sampled_from([[], [b"\xff"]])
        )
        pq.write_table(pa.table({"text": pa.array(values, pa.binary())}), path, row_group_size=5)
    else:
        edge_case_lines = [
            b"",
            b"{",
            b'{"Text": "case"}',
            b'{"a": NaN, "text": "nan"}',
            b'{"text": "\xff"}',
        ]
        lines = [json.dumps({"text": text}).encode() for text in texts]
        lines[1:] = data.draw(st.permutations(lines[1:] + edge_case_lines))
        path.write_bytes(
            (gzip.compress if file_format.endswith("gz") else bytes)(b"\n".join(lines))
        )
    keys = data.draw(
        st.sampled_from([{}, {"max_samples": 4}, {"max_bytes": 100, "shuffle": False}])
    )
    assert read_and_split(path, True, **keys) == read_and_split(path, False, **keys)


def test_split_rows_creates_no_reference_cycle(corpus_file):
    corpus = find_corpus(Source(path=str(corpus_file)), use_kernel=True)
    rows = next(next(corpus.iter_blocks()).read(corpus.fields))
    text = weakref.ref(rows.values.data)
    gc.disable()
    try:
        SplitStats.from_source(corpus.source).split_rows(rows)
        del rows
        assert text() is None
    finally:
        gc.enable()
