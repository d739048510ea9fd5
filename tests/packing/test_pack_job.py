"""`pack` output is deterministic across workers and interrupts, and preserves user files."""

import errno
import gzip
import json
import os
import random
import re
import shutil
import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from codetok import CodetokError, InputError
from codetok.packing.tasks import Packer
from tests.support.cluster import ChunkSizePlugin, kill_busiest_worker, start_local_cluster
from tests.support.corpora import make_tree, write_jsonl
from tests.support.environment import ROOT
from tests.support.shards import read_chunks, read_shard_files, run_pack

SHARD_OPTIONS = {"shard_bytes": 200_000}


@pytest.fixture(scope="module")
def sources(short_documents, corpus_file, tmp_path_factory):
    """Create one source per read path, from about 2 MB of code."""
    directory, texts = tmp_path_factory.mktemp("sources"), short_documents[:300]
    (directory / "a.jsonl.gz").write_bytes(gzip.compress(corpus_file.read_bytes(), 1))
    (directory / "b.jsonl.gz").write_bytes(gzip.compress(corpus_file.read_bytes(), 2))
    pq.write_table(pa.table({"text": texts}), directory / "a.parquet", row_group_size=40)
    make_tree(directory / "tree", {f"{n % 7}/{n}.py": text for n, text in enumerate(texts)})
    chats = [{"prompt": text[:300], "completion": text[300:600]} for text in texts]
    return [
        {"path": str(corpus_file), "max_samples": 333},
        {"path": str(directory / "*.jsonl.gz")},
        {"path": str(directory / "a.parquet")},
        {"path": str(directory / "tree")},
        {"path": str(write_jsonl(directory / "chat.jsonl", chats)), "kind": "chat"},
    ]


@pytest.mark.slow
def test_output_is_identical_across_workers_interrupts_and_cluster(
    base_tokenizer, sources, tmp_path, small_tasks, monkeypatch
):
    def pack_and_read(name, progress=lambda update: None, **training):
        run_pack(
            base_tokenizer,
            tmp_path / name,
            *sources,
            training=training,
            progress=progress,
            **SHARD_OPTIONS,
        )
        return read_shard_files(tmp_path / name)

    expected = pack_and_read("one", workers=1)
    assert len(expected) > 10 and pack_and_read("five", workers=5) == expected
    assert not list((tmp_path / "one").rglob("*.rows"))

    with monkeypatch.context() as patch:
        executed_tasks, original, interrupt_count = [], Packer.run, 0
        patch.setattr(
            Packer,
            "run",
            lambda self, options, documents: (
                executed_tasks.append((options.seed, documents.start))
                or original(self, options, documents)
            ),
        )

        def interrupt_packing(update):
            if update.stage.startswith("Packing"):
                raise KeyboardInterrupt

        while not (tmp_path / "resumed/index.json").exists():
            try:
                pack_and_read("resumed", interrupt_packing, workers=1)
            except KeyboardInterrupt:
                interrupt_count += 1
    assert 10 < interrupt_count <= len(executed_tasks) == len(set(executed_tasks)) > 20
    assert read_shard_files(tmp_path / "resumed") == expected

    with start_local_cluster() as cluster:
        cluster.register_plugin(ChunkSizePlugin())
        updates = Counter()

        def kill_worker_in_each_stage(update):
            updates[update.stage] += 1
            if updates[update.stage] == 3 and re.search(r"\.gz|Shuffling", update.stage):
                kill_busiest_worker(cluster)
                updates["kills"] += 1

        assert (
            pack_and_read("cluster", kill_worker_in_each_stage, scheduler=cluster.address)
            == expected
        )
        assert updates["kills"] == 2


# The process kills itself immediately before its Nth file rename.
SELF_KILLING_SCRIPT = """
import itertools, os, pathlib, signal, sys
from codetok.cli import main
from codetok.corpus import sampling
from codetok.engine import plan

plan.TASK_BYTES, sampling.LOCAL_BLOCK_BYTES = 150_000, 60_000
renames, replace = itertools.count(), pathlib.Path.replace

def replace_or_kill(*paths):
    if next(renames) == int(sys.argv[1]):
        os.kill(os.getpid(), signal.SIGKILL)
    return replace(*paths)

pathlib.Path.replace = replace_or_kill
main(sys.argv[2:])
"""


@pytest.mark.slow
def test_output_is_identical_after_random_kills(base_tokenizer, corpus_file, tmp_path):
    def run_pack_process(name, rename_limit):
        flags = [
            base_tokenizer.directory,
            "--data",
            corpus_file,
            "--out",
            tmp_path / name,
            "--shard-bytes=200kB",
        ]
        command = [sys.executable, "-c", SELF_KILLING_SCRIPT, str(rename_limit), "pack", *flags]
        return subprocess.run(command, cwd=ROOT, capture_output=True).returncode

    assert run_pack_process("baseline", -1) == 0
    rng, kill_count = random.Random(0), 0
    while (status := run_pack_process("killed", rng.randrange(3, 9))) == -signal.SIGKILL:
        kill_count += 1
    assert (status, read_shard_files(tmp_path / "killed")) == (
        0,
        read_shard_files(tmp_path / "baseline"),
    )
    assert kill_count > 3


@pytest.mark.slow
def test_resume_after_full_disk_reuses_completed_shards(
    base_tokenizer, corpus_file, tmp_path, monkeypatch
):
    run_pack(base_tokenizer, tmp_path / "baseline", corpus_file, **SHARD_OPTIONS)
    output_directory, original = tmp_path / "full", os.fsync

    def fsync(descriptor):
        if any(output_directory.rglob("train-00002.npy")):
            raise OSError(errno.ENOSPC, "No space left on device")
        original(descriptor)

    with monkeypatch.context() as patch, pytest.raises(CodetokError, match="No space left"):
        patch.setattr(os, "fsync", fsync)
        run_pack(
            base_tokenizer, output_directory, corpus_file, training={"workers": 1}, **SHARD_OPTIONS
        )
    [first], [second] = (output_directory.rglob(f"train-0000{n}.npy") for n in range(2))
    stat_before = first.stat()
    second.write_bytes(b"damaged")
    monkeypatch.setattr(Packer, "run", None)
    run_pack(base_tokenizer, output_directory, corpus_file, **SHARD_OPTIONS)
    assert read_shard_files(output_directory) == read_shard_files(tmp_path / "baseline")
    stat_after = (output_directory / first.name).stat()
    assert (stat_after.st_ino, stat_after.st_mtime_ns) == (
        stat_before.st_ino,
        stat_before.st_mtime_ns,
    )


@pytest.mark.slow
def test_insufficient_disk_space_is_detected_after_first_part(
    base_tokenizer, corpus_file, tmp_path, small_tasks, monkeypatch
):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1_000_000))
    with pytest.raises(CodetokError, match=r"\b1\.0 MB") as error:
        run_pack(base_tokenizer, tmp_path, corpus_file, training={"workers": 2})
    assert 1 <= len(list(tmp_path.rglob("*.rows"))) <= 3
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=10**9))
    shard_bytes = (
        sum(shard.rows for shard in run_pack(base_tokenizer, tmp_path, corpus_file).shards)
        * 128
        * 2
    )
    reported_megabytes = max(map(float, re.findall(r"([\d.]+) MB", str(error.value))))
    assert reported_megabytes * 1e6 == pytest.approx(2 * shard_bytes, rel=0.2)


@pytest.mark.slow
def test_changed_settings_replace_shards_and_same_settings_reuse_them(
    base_tokenizer, corpus_file, tmp_path, monkeypatch
):
    run_pack(base_tokenizer, tmp_path / "a", corpus_file, format="megatron", **SHARD_OPTIONS)
    (tmp_path / "a/notes.txt").write_text("mine")
    first, fresh = (run_pack(base_tokenizer, tmp_path / name, corpus_file) for name in "ab")
    assert read_shard_files(tmp_path / "a") == read_shard_files(tmp_path / "b") | {
        "notes.txt": b"mine"
    }
    monkeypatch.setattr(Packer, "run", None)
    assert run_pack(base_tokenizer, tmp_path / "a", corpus_file) == first == fresh


@pytest.mark.parametrize("name", ["train-00000.npy", "index.json", "code.py"])
def test_directory_with_user_files_is_rejected(name, base_tokenizer, corpus_file, tmp_path):
    make_tree(tmp_path, {name: "mine"})
    with pytest.raises(InputError, match=f"{re.escape(name)}.*--out"):
        run_pack(base_tokenizer, tmp_path, corpus_file)
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_shards_inside_source_tree_are_not_read_as_input(cli, base_tokenizer):
    make_tree(Path(), {"a.py": "a = 1\n"})
    for seed in "12":
        run = cli(
            "pack",
            base_tokenizer.directory,
            "--data=.",
            "--out=shards",
            "--seed",
            seed,
            "--set=dataset.holdout=0",
        )
        assert [text for text, _ in read_chunks(Path("shards"), base_tokenizer)] == [b"a = 1\n"], (
            run.err
        )


def test_pack_command_reports_padding_split_documents_and_sample_limit(
    cli, base_tokenizer, corpus_file
):
    flags = "--data", corpus_file, "--out=o", "--seq-len=256", "--set=dataset.max_samples=100"
    run = cli("pack", base_tokenizer.directory, *flags)
    index = json.loads(Path("o/index.json").read_text())
    totals = index["sources"][0]["train"]
    assert (
        f" {totals['documents_cut']} documents" in run.out
        and totals["documents_cut"] < totals["documents"]
    )
    assert f" {totals['padding'] / (totals['rows'] * 256):.1%}" in run.out
    assert re.search(r"dataset\.max_samples.*\b100\b", run.err)
    assert json.loads(cli("pack", base_tokenizer.directory, *flags, "--json").out) == index


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--seq-len=8", r"--seq-len.*\b32\b"),
        ("--fim-rate=nan", "--fim-rate.*nan"),
        ("--spm-layout=psm", "--spm-layout.*spm-joined"),
        ("--format=csv", "--format.*megatron"),
        ("--shard-bytes=big", "--shard-bytes.*big"),
        ("--shard-bytes=1kB", "--shard-bytes.*8,?192"),
        ("--seed=-1", "--seed.*-1"),
        ("--repository", "--repository.*repo_name"),
        ("--set=training.vocab_size=9", "pack.*training.vocab_size|training.vocab_size.*pack"),
        ("--set=dataset.kind=counts", "word counts"),
        ("--set=dataset.text_field=body", "body.*dataset.text_field"),
    ],
)
def test_invalid_settings_are_rejected_before_writing(
    flag, message, cli, base_tokenizer, corpus_file
):
    run = cli("pack", base_tokenizer.directory, "--data", corpus_file, "--out=o", flag)
    assert (run.status, Path("o").exists()) == (2, False)
    assert re.search(message, run.err)
