"""After any failure, rerunning the command produces the same result as an uninterrupted run."""

import errno
import gzip
import os
import random
import signal
import subprocess
import sys
from collections import Counter
from functools import partial

import pytest
import yaml

from codetok import CodetokError, UnavailableError
from codetok.corpus.storage.datafile import DataFile
from codetok.counts.file import select_most_frequent
from codetok.counts.spill import Accumulator
from codetok.counts.words import WordCounts
from tests.support.corpora import write_jsonl
from tests.support.runs import (
    assert_same_results,
    build_config,
    read_results,
    run_training,
    train_to_directory,
)

pytestmark = pytest.mark.usefixtures("small_blocks")


def make_interrupting_callback(byte_count):
    def on_progress(update):
        if update.stage == "Counting" and update.done > byte_count:
            raise KeyboardInterrupt

    return on_progress


def run_until_interrupt(path, directory, dataset=None, **training):
    with pytest.raises(KeyboardInterrupt):
        run_training(path, directory, dataset, make_interrupting_callback(300_000), **training)


def assert_resumes(path, directory, dataset=None):
    resumed, baseline = (
        run_training(path, directory, dataset),
        run_training(path, directory / "baseline", dataset),
    )
    assert_same_results(resumed, baseline)
    assert resumed.manifest.rows_read == baseline.manifest.rows_read
    assert 0 < resumed.manifest.bytes_reused < baseline.manifest.bytes_read
    assert (
        resumed.manifest.bytes_reused + resumed.manifest.bytes_read == baseline.manifest.bytes_read
    )


@pytest.mark.slow
@pytest.mark.parametrize("dataset", [{}, {"max_samples": 500}, {"max_bytes": "900kB"}], ids=str)
@pytest.mark.parametrize("file_format", ["lines", "gzip"])
def test_counting_resumes_after_keyboard_interrupt(file_format, dataset, corpus_file, tmp_path):
    if file_format == "gzip":
        (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(corpus_file.read_bytes(), 1))
        corpus_file = tmp_path / "a.jsonl.gz"
    run_until_interrupt(corpus_file, tmp_path, dataset)
    assert_resumes(corpus_file, tmp_path, dataset)


def test_interrupt_during_result_merge_saves_no_inconsistent_state(
    corpus_file, tmp_path, monkeypatch
):
    from codetok.corpus.holdout import SplitStats

    original_merge = SplitStats.merge

    def merge_then_interrupt(split_stats, rows, **options):
        original_merge(split_stats, rows, **options)
        if split_stats.stats.rows > 200:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(SplitStats, "merge", merge_then_interrupt)
        run_training(corpus_file, tmp_path, checkpoint_seconds=0)
    assert_resumes(corpus_file, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGINT, signal.SIGTERM])
def test_counting_resumes_after_process_signal(signal_number, corpus_file, tmp_path, monkeypatch):
    monkeypatch.undo()  # The subprocess uses the default block size, so this process must too.
    dataset = {"max_samples": 900}  # Sampling uses small blocks.
    config = build_config(corpus_file, tmp_path, dataset, checkpoint_seconds=0)
    (tmp_path / "c.yaml").write_text(yaml.safe_dump(config))
    command = [sys.executable, "-m", "codetok", "train", "--config", tmp_path / "c.yaml"]
    # A background job ignores SIGINT, and the subprocess would inherit that.
    restore_sigint = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, preexec_fn=restore_sigint
    ) as process:
        while process.poll() is None and not any(tmp_path.glob(".codetok/counts/*/state.*")):
            os.sched_yield()
        process.send_signal(signal_number)
        assert "Traceback" not in process.stderr.read()
    assert process.returncode != 0
    assert_resumes(corpus_file, tmp_path, dataset)


def test_interrupt_during_merging_keeps_all_counts(corpus_file, tmp_path):
    def interrupt_merging(update):
        if update.stage == "Merging":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_training(corpus_file, tmp_path, None, interrupt_merging)
    assert run_training(corpus_file, tmp_path).manifest.bytes_read == 0


def test_counting_resumes_after_network_outage(corpus_file, tmp_path, monkeypatch):
    original_read = DataFile.read

    def fail_halfway(file, start, end):
        if start > file.size // 2:
            raise UnavailableError("The network is down.")
        return original_read(file, start, end)

    with monkeypatch.context() as patch, pytest.raises(UnavailableError):
        patch.setattr(DataFile, "read", fail_halfway)
        run_training(corpus_file, tmp_path)
    assert_resumes(corpus_file, tmp_path)


# One value fails while writing a spill file, and the other while writing the state file.
@pytest.mark.parametrize("successful_writes", [6, 7])
def test_counting_resumes_after_full_disk(successful_writes, corpus_file, tmp_path, monkeypatch):
    writes = iter(range(successful_writes))

    def fsync(descriptor):
        if next(writes, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(CodetokError, match="No space left"):
        patch.setattr(os, "fsync", fsync)
        run_training(corpus_file, tmp_path, checkpoint_seconds=0)
    assert_resumes(corpus_file, tmp_path)


def test_changed_merge_settings_reuse_counts(corpus_file, tmp_path, monkeypatch):
    overrides = {"vocab_size": 900, "min_frequency": 40, "max_words": 3000}
    first, fresh = (
        run_training(corpus_file, tmp_path),
        run_training(corpus_file, tmp_path / "fresh", **overrides),
    )
    monkeypatch.setattr(DataFile, "read", None)
    second = run_training(corpus_file, tmp_path, **overrides).manifest
    assert (second.bytes_read, second.bytes_reused) == (0, first.manifest.bytes_read)
    assert read_results(tmp_path) == read_results(fresh.folder)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dataset", "training"),
    [
        ({"seed": 1}, {}),
        ({"max_samples": 401}, {}),
        ({"holdout": 0.2}, {}),
        ({"shuffle": False}, {}),
        ({}, {"splitter": "gpt2"}),
        ({}, {"normalizer": "nfc"}),
        ({}, {"reserved_tokens": 1}),
    ],
    ids=str,
)
def test_changed_count_setting_invalidates_checkpoint(dataset, training, corpus_file, tmp_path):
    run_training(corpus_file, tmp_path, {"max_samples": 400})
    second_run = run_training(corpus_file, tmp_path, {"max_samples": 400} | dataset, **training)
    assert second_run.manifest.bytes_reused == 0


def test_edit_with_same_size_and_mtime_invalidates_checkpoint(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", ["abab abab"])
    run_training(path, tmp_path / "out")
    original_stat = path.stat()
    write_jsonl(path, ["cdcd cdcd"])
    os.utime(path, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    assert b"cdcd" in read_results(train_to_directory(path, tmp_path / "out"))[2]["word"]


@pytest.mark.slow
@pytest.mark.parametrize("corruption", ["flip", "truncate", "delete"])
@pytest.mark.parametrize("file_pattern", ["state.*", "run-*", "words.*"])
def test_corrupt_checkpoint_is_discarded(file_pattern, corruption, corpus_file, tmp_path):
    (run_training if file_pattern == "words.*" else run_until_interrupt)(corpus_file, tmp_path)
    path = next(tmp_path.glob(f".codetok/counts/*/{file_pattern}"))
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content[:100] if corruption == "truncate" else content)
    if corruption == "delete":
        path.unlink()
    assert run_training(corpus_file, tmp_path).manifest.bytes_reused == 0
    assert read_results(tmp_path) == read_results(
        train_to_directory(corpus_file, tmp_path / "fresh")
    )


def test_spilling_does_not_change_results(corpus_file, tmp_path, monkeypatch):
    spills, original_spill = [], Accumulator.spill
    monkeypatch.setattr(
        Accumulator, "spill", lambda accumulator: spills.append(original_spill(accumulator))
    )
    in_memory_run = run_training(corpus_file, tmp_path / "in_memory", max_words=5000)
    assert not spills
    spilled_run = run_training(
        corpus_file, tmp_path / "spilled", max_words=5000, memory_limit="100kB"
    )
    assert len(spills) > 20
    assert_same_results(spilled_run, in_memory_run)
    counts = sorted(read_results(spilled_run.folder)[2]["count"], reverse=True)
    assert spilled_run.manifest.distinct_words == len(counts) > 5000
    assert spilled_run.manifest.words_left_out_share == pytest.approx(
        sum(counts[5000:]) / sum(counts)
    )
    assert not any(tmp_path.glob("spilled/.codetok/counts/*/run-*"))


@pytest.mark.parametrize(
    ("max_words", "max_bytes"), [(1, 10**6), (70, 10**6), (999, 10**6), (999, 300)]
)
def test_select_most_frequent_breaks_ties_by_bytes(max_words, max_bytes, monkeypatch):
    monkeypatch.setattr("codetok.counts.file.MAX_WORD_BYTES", max_bytes)
    generator = random.Random(0)
    words = Counter(
        {generator.randbytes(generator.randint(1, 20)): generator.randint(1, 4) for _ in range(600)}
    )
    items = list(words.items())
    batches = [
        WordCounts.from_mapping(dict(items[start : start + 25]))
        for start in range(0, len(items), 25)
    ]
    expected = sorted(items, key=lambda item: (-item[1], item[0]))[:max_words]
    while sum(len(word) for word, _ in expected) > max_bytes:
        expected.pop()
    assert dict(select_most_frequent(batches, max_words).words.items()) == dict(expected)


@pytest.mark.parametrize(("size", "is_reused"), [(2_990, True), (100, False)])
def test_legacy_sample_is_recounted_if_far_below_max_bytes(size, is_reused, tmp_path, monkeypatch):
    monkeypatch.undo()
    path, dataset = write_jsonl(tmp_path / "a.jsonl", ["a" * size, "b" * 5000]), {"max_bytes": 3000}
    with monkeypatch.context() as patch:
        patch.setattr("codetok.counts.checkpoint.get_plan_settings", lambda: None)
        run_training(path, tmp_path / "out", dataset)
    assert bool(run_training(path, tmp_path / "out", dataset).manifest.bytes_reused) == is_reused
