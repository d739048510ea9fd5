"""Concurrent reading of non-seekable files, and row locations computed in a single pass."""

import gzip
import json
import random
import threading
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from codetok import Source
from codetok.corpus.blocks import RowGroup, StreamedFile
from codetok.corpus.read import find_corpus
from codetok.corpus.stats import ReadStats
from codetok.corpus.storage.datafile import DataFile
from codetok.engine.streams import read_rows
from tests.support.corpora import make_tree, read_texts, write_jsonl
from tests.support.mock_hub import MockHub
from tests.support.runs import read_results, run_training

pytestmark = pytest.mark.usefixtures("small_tasks")


def encode_jsonl(texts):
    return "".join(json.dumps({"text": text}) + "\n" for text in texts).encode()


@pytest.fixture
def shards(short_documents, tmp_path):
    """Create three gzip files, each with several batches and some malformed rows."""
    texts = [None if n % 97 == 0 else text for n, text in enumerate(short_documents)]
    files = {f"{n}.jsonl.gz": gzip.compress(encode_jsonl(texts[n::3]), 0) for n in range(3)}
    return make_tree(tmp_path / "shards", files)


@pytest.mark.parametrize("source_options", [{}, {"max_samples": 100}], ids=str)
@pytest.mark.parametrize("block_type", [StreamedFile, RowGroup])
def test_streams_are_read_concurrently(
    block_type, source_options, shards, short_documents, tmp_path, monkeypatch
):
    if block_type is RowGroup:
        table, shards = pa.table({"text": short_documents[:900]}), tmp_path / "a.parquet"
        pq.write_table(table, shards, row_group_size=300)
    original, barrier = block_type.read, threading.Barrier(3, timeout=60)

    def read_with_barrier(block, fields):
        chunks = original(block, fields)
        first_chunk = next(chunks)
        if fields.text and not barrier.broken and first_chunk.values and not wait_counts[block]:
            wait_counts[block] += 1
            barrier.wait()
        yield first_chunk
        yield from chunks

    wait_counts = Counter()
    monkeypatch.setattr(block_type, "__hash__", object.__hash__)
    monkeypatch.setattr(block_type, "read", read_with_barrier)
    run_training(shards, tmp_path / "out", source_options, workers=3, vocab_size=300)
    assert len(wait_counts) == 3 and not barrier.broken


def test_batches_of_multiple_files_are_interleaved(shards, tmp_path, monkeypatch):
    from codetok.counts import tasks

    block_indices, original = [], tasks._count_into_table

    def record_block_index(table, rules, documents):
        block_indices.append(documents.start.block)
        original(table, rules, documents)

    monkeypatch.setattr(tasks, "_count_into_table", record_block_index)
    run_training(shards, tmp_path / "out", workers=3, vocab_size=300)
    assert set(block_indices[: len(block_indices) // 2]) == {0, 1, 2}


def test_worker_count_and_interrupts_do_not_change_results(shards, tmp_path):
    baseline = run_training(shards, tmp_path / "baseline", workers=1, vocab_size=300)
    rng, interrupt_count = random.Random(0), 0

    def interrupt_counting(update):
        if update.stage == "Counting":
            raise KeyboardInterrupt

    while not (tmp_path / "resumed/tokenizer.json").exists():
        try:
            run = run_training(
                shards, tmp_path / "resumed", None, interrupt_counting, workers=rng.randint(1, 3)
            )
        except KeyboardInterrupt:
            interrupt_count += 1
    assert interrupt_count > 3 and read_results(run.folder)[1:] == read_results(baseline.folder)[1:]
    assert run.manifest.sources[0].skipped_places == baseline.manifest.sources[0].skipped_places
    assert run.manifest.rows_read == baseline.manifest.rows_read


def test_remote_stream_uses_multiple_connections(shards, tmp_path, monkeypatch):
    monkeypatch.setattr("codetok.corpus.storage.datafile.STREAM_BUFFER_BYTES", 50_000)
    monkeypatch.setattr("codetok.corpus.storage.datafile.HEAD_BYTES", 10_000)
    barrier = threading.Barrier(3, timeout=60)

    def wait_for_concurrent_ranges(request):
        start = request.headers.get("Range", "").removeprefix("bytes=").partition("-")[0]
        if (
            request.on_store
            and start in ("300000", "350000", "400000")
            and start not in range_starts
        ):
            range_starts.add(start)
            barrier.wait()

    range_starts = set()
    with MockHub() as server:
        server.add_dataset("me/code", {"a.jsonl.gz": (shards / "0.jsonl.gz").read_bytes()})
        url = f"{server.url}/datasets/me/code/resolve/main/a.jsonl.gz"
        corpus = find_corpus(Source(path=url))
        server.inject_failure = wait_for_concurrent_ranges
        texts = [text for rows in read_rows(corpus) for text in rows.usable.values]
    assert [text.decode() for text in texts] == read_texts(shards / "0.jsonl.gz")
    assert len(range_starts) == 3 and not barrier.broken


LINES = st.lists(st.sampled_from(['{"text": "a"}', '{"text": "b c d e f g"}', "", " ", "{"]))


@given(LINES, st.integers(1, 60), st.booleans(), st.sampled_from(["\n", "\r\n"]), st.integers(1, 5))
def test_row_locations_have_correct_line_numbers(
    tmp_path, monkeypatch, lines, block_bytes, use_kernel, newline, max_rows
):
    monkeypatch.setattr("codetok.corpus.sampling.LOCAL_BLOCK_BYTES", block_bytes)
    monkeypatch.setattr("codetok.engine.plan.MAX_ROWS_PER_BATCH", max_rows)
    lines = ['{"text": "first"}', *lines]
    (path := tmp_path / "a.jsonl").write_bytes(newline.join(lines).encode())
    corpus = find_corpus(Source(path=str(path)), use_kernel=use_kernel)
    actual = [str(location) for rows in read_rows(corpus) for location in rows.locations]
    assert actual == [f"{path}, line {n}" for n, line in enumerate(lines, 1) if line.strip()]


def test_reporting_skipped_rows_does_not_reread_file(short_documents, tmp_path, monkeypatch):
    path = write_jsonl(tmp_path / "a.jsonl", [*short_documents, *[None] * 5])
    sizes, original = [], DataFile.read

    def record_read_size(file, start, end):
        sizes.append(min(end, file.size) - start)
        return original(file, start, end)

    monkeypatch.setattr(DataFile, "read", record_read_size)
    read_texts(path, stats := ReadStats())
    [locations] = stats.locations.values()
    assert locations[0] == f"{path}, line {len(short_documents) + 1}"
    assert max(sizes) < path.stat().st_size / 4
