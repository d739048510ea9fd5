"""A record above the size limit is rejected, in every format and at every offset."""

import gzip
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from codetok import InputError
from codetok.corpus.rows import SizeLimit
from codetok.corpus.storage.datafile import DataFile
from tests.support.corpora import read_texts, write_jsonl

LIMIT = 1_000_000


@pytest.fixture(autouse=True)
def small_limit(monkeypatch, small_blocks):
    monkeypatch.setattr("codetok.corpus.readers.json.MAX_ROW_BYTES", LIMIT)
    monkeypatch.setattr("codetok.engine.selection._DEFAULT_SIZE_LIMIT", SizeLimit(LIMIT, ""))


def write_records(path, texts):
    if path.suffix == ".parquet":
        pq.write_table(pa.table({"text": texts}), path)
    elif path.suffix == ".json":
        path.write_text(json.dumps([{"text": text} for text in texts]))
    else:
        content = write_jsonl(path, texts).read_bytes()
        path.write_bytes(gzip.compress(content, 1) if path.suffix == ".gz" else content)
    return path


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz", "a.json", "a.parquet"])
@pytest.mark.parametrize("preceding_count", [0, 3000])
def test_record_size_limit_is_exact(name, preceding_count, tmp_path):
    preceding = ["short text"] * preceding_count
    texts = [*preceding, "x" * (LIMIT - 20), "last"]
    assert read_texts(write_records(tmp_path / name, texts)) == texts
    for size in (LIMIT + 20, int(2.4 * LIMIT)):
        with pytest.raises(InputError, match=r"1\.0 MB"):
            read_texts(write_records(tmp_path / name, [*preceding, "x" * size, "last"]))


def test_oversized_line_is_rejected_without_being_read_in_full(tmp_path, monkeypatch):
    path = write_records(tmp_path / "a.jsonl", ["x" * 20 * LIMIT])
    read_range, range_ends = DataFile.read, []
    monkeypatch.setattr(
        DataFile, "read", lambda *args: range_ends.append(args[2]) or read_range(*args)
    )
    with pytest.raises(InputError, match=r"1\.0 MB"):
        read_texts(path)
    assert max(range_ends) < 5 * LIMIT
