"""Format detection, corrupt input and size limits: an input is read correctly or rejected."""

import csv
import gzip
import io
import lzma
import os
import tarfile
import unicodedata
from random import Random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from codetok import CodetokError, Hub, InputError, Source, evaluate
from codetok.common.pretokenizers import QWEN2
from codetok.corpus.read import find_corpus
from codetok.corpus.stats import ReadStats
from codetok.corpus.storage.compression import open_decompressor
from codetok.counts.rules import WordRules
from codetok.engine.budget import TOO_LARGE
from codetok.engine.streams import read_rows
from tests.support.corpora import make_tree, read_texts, write_jsonl
from tests.support.runs import read_results, run_training, train_to_directory


def write_file(directory, name, content):
    return make_tree(directory, {name: content}) / name


@pytest.mark.parametrize(
    ("content", "fields"),
    [
        ("id,type,content\n1,text,foo bar\n", "id, type, content"),
        ("name;type;content\na;text;foo\nb;text;bar\n", "name, type, content"),
        ("My export,,\n\nid,type,content\n1,text,foo bar\n", "id, type, content"),
        ("id,content\n1,a;text;b\n2,c;d;e\n", "id, content"),
        (",type,content\n0,text,foo\n", "type, content"),
        ("content\ntext\nfoo\n", "content"),
    ],
)
def test_csv_header_detection_never_selects_a_data_row(content, fields, tmp_path):
    path = write_file(tmp_path, "a.csv", content)
    assert find_corpus(Source(path=str(path))).read_field_names() == fields.split(", ")
    with pytest.raises(InputError, match=r"dataset\.text_field") as error:
        read_texts(path)
    assert fields in str(error.value) and "'text'" in str(error.value)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("text\nfirst,\nsecond\n", ["first,", "second"]),
        ('id\ttext\n1\t"Hello," he said\n2\t"x"\n', ['"Hello," he said', '"x"']),
        ('text\n"open\nnext\n', ['"open', "next"]),
        ("text\n" + "a\n" * 200_000 + '"late" quote\nb\n', ["a"] * 200_000 + ['"late" quote', "b"]),
    ],
    ids=range(4),
)
def test_tsv_reader_splits_at_tabs_and_accepts_literal_quotes(content, expected, tmp_path):
    assert read_texts(write_file(tmp_path, "a.tsv", content)) == expected


@given(st.lists(st.text('a ,"\t\n', min_size=1).filter(str.strip), min_size=1))
def test_tsv_reader_parses_spreadsheet_quoting(tmp_path, texts):
    csv.writer(buffer := io.StringIO(), "excel-tab").writerows([("id", "text"), *enumerate(texts)])
    assert (
        read_texts(write_file(tmp_path, "a.tsv.gz", gzip.compress(buffer.getvalue().encode())))
        == texts
    )


def test_tsv_reader_rejects_truncated_quoted_cell(tmp_path):
    with pytest.raises(InputError, match=r"a\.tsv, line 5\b.*CSV"):
        read_texts(write_file(tmp_path, "a.tsv", 'text\n"a\nb"\nc\n"d\ne'))


@pytest.mark.parametrize("file_format", ["tree", "jsonl", "parquet"])
@pytest.mark.parametrize("keys", [{"shuffle": False}, {"seed": 1}, {"seed": 2}, {}], ids=str)
def test_max_bytes_skips_and_counts_oversized_document(file_format, keys, tmp_path):
    texts = [f"{n:010}\n" * 1000 for n in range(100)]
    texts.insert(10, "x" * 900_000)
    path = tmp_path / f"a.{file_format}"
    if file_format == "tree":
        make_tree(path, {f"{n:03}.py": text for n, text in enumerate(texts)})
    elif file_format == "jsonl":
        write_jsonl(path, texts)
    else:
        pq.write_table(pa.table({"text": texts}), path)
    sample = read_texts(path, stats := ReadStats(), max_bytes="800kB", **keys)
    assert sum(map(len, sample)) == 72 * 11_000
    if "shuffle" in keys:
        assert (stats.skipped, stats.skipped_bytes) == ({TOO_LARGE: 1}, 900_000)


def test_max_bytes_stops_after_100_oversized_documents(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", ["x" * 100] * 1000)
    assert len(read_texts(path, stats := ReadStats(), max_bytes=250)) == 2
    assert stats.skipped == {TOO_LARGE: 100}


@pytest.mark.slow
def test_count_cache_distinguishes_tar_archives_with_identical_member_metadata(tmp_path):
    for word in (b"abab", b"cdcd"):
        with tarfile.open(path := tmp_path / f"{word.decode()}.tar", "w") as archive:
            (member := tarfile.TarInfo("a.py")).size, member.mtime = len(word), 1000
            archive.addfile(member, io.BytesIO(word))
        run = run_training(f"tar://a.py::{path}", tmp_path / "out", {"holdout": 0})
        assert read_results(run.folder)[2]["word"] == [word]
    assert run_training(
        f"tar://a.py::{path}", tmp_path / "out", {"holdout": 0}
    ).manifest.bytes_reused


def create_interrupt_callback(size):
    def report_progress(update):
        if update.stage == "Counting" and update.done > size:
            raise KeyboardInterrupt

    return report_progress


@pytest.mark.slow
@pytest.mark.parametrize(
    "constant_name", ["sampling.LOCAL_BLOCK_BYTES", "readers.json.CHUNK_BYTES"]
)
def test_checkpoint_with_different_block_plan_is_not_resumed(
    constant_name, small_blocks, corpus_file, tmp_path, monkeypatch, caplog
):
    path = (
        corpus_file
        if "BLOCK" in constant_name
        else write_file(tmp_path, "a.jsonl.gz", gzip.compress(corpus_file.read_bytes(), 1))
    )
    with pytest.raises(KeyboardInterrupt):
        run_training(path, tmp_path / "out", {"clean": False}, create_interrupt_callback(300_000))
    monkeypatch.setattr(f"codetok.corpus.{constant_name}", 90_000)
    manifest = run_training(path, tmp_path / "out", {"clean": False}, vocab_size=300).manifest
    assert manifest.rows_read == corpus_file.read_text().count("\n")
    assert manifest.bytes_reused == 0
    [warning] = [r for r in caplog.records if r.name == "codetok.counts.checkpoint"]
    assert warning.levelname == "WARNING" and path.name in warning.getMessage()


@pytest.mark.parametrize("url", ["{}", "tar://a.jsonl::{}.tar"])
def test_reader_rejects_file_replaced_with_same_size_and_mtime(url, tmp_path, small_blocks):
    def write_source(text):
        path = write_jsonl(tmp_path / "a.jsonl", [text * 500] * 700)
        os.utime(path, (1000, 1000))
        with tarfile.open(f"{path}.tar", "w") as archive:
            archive.add(path, path.name)
        return path

    chunks = read_rows(find_corpus(Source(path=url.format(write_source("old ")), connections=1)))
    next(chunks)
    write_source("new ")
    with pytest.raises(CodetokError, match=r"a\.jsonl.*\b(changed|modified)\b"):
        for rows in chunks:
            assert not any(b"new" in text for text in rows.values)


@pytest.mark.parametrize("name", ["b.jsonl.gz", "b.jsonl.zst", "b.parquet"])
def test_empty_shard_is_counted_or_rejected(name, tmp_path):
    write_jsonl(tmp_path / "a.jsonl", ["a"])
    (tmp_path / "c.jsonl").touch()
    assert (read_texts(tmp_path, stats := ReadStats()), stats.skipped) == (["a"], {"empty file": 1})
    (tmp_path / name).touch()
    with pytest.raises(InputError, match=rf"{name}.*\b0 bytes"):
        read_texts(tmp_path)


def test_parquet_reader_rejects_page_with_bad_checksum(tmp_path):
    options = {"compression": None, "write_page_checksum": True, "write_statistics": False}
    pq.write_table(pa.table({"text": ["some text"]}), path := tmp_path / "a.parquet", **options)
    path.write_bytes(path.read_bytes().replace(b"some", b"same"))
    with pytest.raises(InputError, match=r"a\.parquet .*checksum"):
        read_texts(path)


def test_evaluate_reports_flipped_bit_in_counts_file(corpus_file, tmp_path):
    path = train_to_directory(corpus_file, tmp_path, vocab_size=300) / "counts.parquet"
    content = path.read_bytes()

    def is_reported():
        skipped_metrics = evaluate(tmp_path, baselines=[], hub=Hub(offline=True)).not_measured
        return any(path.name in metric.reason for metric in skipped_metrics)

    assert not is_reported()
    for offset in (len(content) // 2, content.rindex(b"parquet-cpp")):
        path.write_bytes(content[:offset] + bytes([content[offset] ^ 1]) + content[offset + 1 :])
        assert is_reported()


LINES = b'{"text": "a"}\n{"text": "b"}\n'


@pytest.mark.parametrize(
    ("suffix", "content"),
    [
        ("xz", lzma.compress(LINES)),
        ("gz", gzip.compress(LINES) + bytes(3000)),
        ("GZ", gzip.compress(LINES[:9]) + bytes(7) + gzip.compress(LINES[9:])),
        ("lz4", pa.compress(LINES, "lz4", asbytes=True)),
    ],
    ids=range(4),
)
def test_compressed_jsonl_is_read_completely_or_rejected(suffix, content, tmp_path):
    assert read_texts(write_file(tmp_path, f"a.jsonl.{suffix}", content)) == ["a", "b"]
    with pytest.raises(InputError, match=rf"a\.jsonl\.{suffix}.*dataset\.format"):
        read_texts(write_file(tmp_path, f"a.jsonl.{suffix}", content[:20]))


@given(
    st.lists(st.tuples(st.binary(), st.integers(0, 9)), min_size=1),
    st.integers(0, 12),
)
def test_gzip_decompressor_matches_standard_library(members, truncated_bytes):
    content = b"".join(
        gzip.compress(text * 99) + bytes(padding_bytes) for text, padding_bytes in members
    )
    content = content[: len(content) - truncated_bytes]
    stream = open_decompressor(io.BytesIO(content), "gzip")
    try:
        expected = gzip.decompress(content)
    except EOFError:
        with pytest.raises(EOFError):
            stream.read()
    else:
        assert stream.read() == expected


def write_repeated_rows(directory, file_format):
    """Write a small file that decodes to 6 MB of repeated rows, followed by distinct rows."""
    texts = ["ab " * 10_000] * 200 + [f"row {number}" for number in range(5000)]
    path, table = directory / f"a.{file_format}", pa.table({"text": texts})
    if file_format == "parquet":
        pq.write_table(table, path, dictionary_pagesize_limit=40_000)
    else:
        table = pa.table({"text": table["text"].dictionary_encode()})
        with pa.ipc.new_file(str(path), table.schema) as writer:
            writer.write_table(table)
    return path, texts


@pytest.mark.parametrize("file_format", ["parquet", "arrow"])
@pytest.mark.parametrize("limit", [200_000, 3_000_000])
def test_dictionary_encoded_rows_respect_max_decoded_bytes(
    file_format, limit, tmp_path, monkeypatch
):
    monkeypatch.setattr("codetok.corpus.readers.arrow.MAX_DECODED_BYTES", limit)
    path, texts = write_repeated_rows(tmp_path, file_format)
    chunks = [rows.values for rows in read_rows(find_corpus(Source(path=str(path))))]
    assert [text.decode() for chunk in chunks for text in chunk] == texts
    assert max(sum(map(len, chunk)) for chunk in chunks) <= limit


@pytest.mark.slow
def test_resume_position_is_independent_of_max_decoded_bytes(tmp_path, monkeypatch):
    path, _ = write_repeated_rows(tmp_path, "parquet")
    monkeypatch.setattr("codetok.engine.plan.TASK_BYTES", 100_000)
    expected = read_results(train_to_directory(path, tmp_path / "whole"))
    for size in (1_000_000, 5_000_000):
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr("codetok.corpus.readers.arrow.MAX_DECODED_BYTES", 200_000)
            run_training(
                path,
                tmp_path / str(size),
                None,
                create_interrupt_callback(size),
                checkpoint_seconds=0,
            )
        resumed = run_training(path, tmp_path / str(size)).manifest
        assert (resumed.rows_read, read_results(tmp_path / str(size))) == (5200, expected)
        assert resumed.bytes_reused > size


@pytest.mark.parametrize("form", ["nfc", "nfd", "nfkc", "nfkd"])
def test_chunked_normalization_matches_unicodedata(form, monkeypatch):
    monkeypatch.setattr("codetok.counts.rules._NORMALIZATION_CHUNK_BYTES", 3)
    random = Random(0)
    for _ in range(300):
        text = "".join(random.choices("ae=< \né²ﬁ한\u0301\u0323\u0338\u1112\u1161\u11ab", k=20))
        expected = unicodedata.normalize(form.upper(), text).encode()
        assert WordRules(QWEN2, (), form).split_and_normalize(text.encode()) == [expected]


@pytest.mark.parametrize("training", [{"regex": r"\b\w+"}, {"engine": "reference"}], ids=str)
def test_regex_size_limit_error_names_document_location(training, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", ["small", "word " * 900_000])
    with pytest.raises(InputError, match=r"a\.jsonl, line 2\b.*\b4\.0 MB"):
        run_training(path, tmp_path / "out", **training)
    assert (
        run_training(path, tmp_path / "out", {"max_bytes": "1MB"}, **training).manifest.rows_read
        == 1
    )


def test_normalizer_rejects_long_text_without_ascii_boundary(tmp_path):
    with pytest.raises(InputError, match=r"\bASCII\b"):
        run_training(
            write_file(tmp_path, "a.txt", "é" * 2_000_001), tmp_path / "out", normalizer="nfc"
        )


def test_evaluate_rejects_oversized_document(trained, tmp_path):
    path = write_file(tmp_path, "a.txt", b"word " * 20_100_000)
    with pytest.raises(InputError, match=r"a\.txt.*\b100\.0 MB"):
        evaluate(trained(), data=[path], baselines=[], hub=Hub(offline=True))


@pytest.mark.parametrize("title", ["", "Export\n", "Export, March\n\n", "My rows;;\n"])
@pytest.mark.parametrize("delimiter", [",", ", ", ";", "; ", "\t", "|"])
def test_csv_reader_detects_delimiter_and_skips_title(title, delimiter, tmp_path):
    rows = [("id", "text", "n"), ("1", "plain", "2"), ("2", '"a, b; c|d\n  e"', "3")]
    content = title + "".join(delimiter.join(row) + "\n" for row in rows)
    assert read_texts(write_file(tmp_path, "a.csv", content)) == ["plain", "a, b; c|d\n  e"]
