"""Shard integrity: safe replacement, corruption detection and stale-read prevention."""

import os
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from codetok import InputError, PackedDataset, prepare, verify
from codetok.packing.chunking import SequenceBuilder
from codetok.packing.tasks import Packer
from tests.support.corpora import make_tree, write_jsonl
from tests.support.shards import read_shard_files, run_pack

SHARD_OPTIONS = {"shard_bytes": 50_000}


@pytest.fixture
def source(short_documents, tmp_path):
    return write_jsonl(tmp_path / "c.jsonl", short_documents[:200])


@pytest.fixture
def output_directory(base_tokenizer, source, tmp_path):
    run_pack(base_tokenizer, tmp_path / "out", source, **SHARD_OPTIONS)
    return tmp_path / "out"


def make_interrupting_callback(stage):
    def on_progress(update):
        if update.stage == stage:
            raise KeyboardInterrupt

    return on_progress


def test_job_key_is_independent_of_path_syntax(base_tokenizer, source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(base_tokenizer.directory, "tok")
    with pytest.raises(KeyboardInterrupt):
        run_pack("tok", "out", "c.jsonl", progress=make_interrupting_callback("Shuffling"))
    monkeypatch.setattr(Packer, "run", None)
    first = run_pack("tok/", "out", "./c.jsonl")
    assert run_pack(tmp_path / "tok", "./out/", source) == first


def test_old_shards_and_parts_remain_until_new_job_completes(
    base_tokenizer, source, output_directory, caplog
):
    original_files = read_shard_files(output_directory)
    for seed, stage in ((1, "Packing"), (2, "Shuffling")):
        with pytest.raises(KeyboardInterrupt):
            run_pack(
                base_tokenizer,
                output_directory,
                source,
                seed=seed,
                progress=make_interrupting_callback(stage),
                **SHARD_OPTIONS,
            )
        assert read_shard_files(output_directory) == original_files
    assert len(list(output_directory.glob(".codetok/pack/job-*"))) == 2
    [warning] = [record for record in caplog.records if record.levelname == "WARNING"]
    assert str(output_directory) in warning.getMessage()
    run_pack(base_tokenizer, output_directory, source, seed=1, **SHARD_OPTIONS)
    assert read_shard_files(output_directory) != original_files and not list(
        output_directory.glob(".codetok/pack/*")
    )


def test_user_file_with_shard_name_is_rejected(base_tokenizer, source, output_directory):
    for path in output_directory.glob("*.npy"):
        path.unlink()
    np.save(output_directory / "train-00000.npy", np.arange(5))
    original_files = read_shard_files(output_directory)
    for seed in (None, 1):
        with pytest.raises(InputError, match=r"train-00000\.npy"):
            run_pack(base_tokenizer, output_directory, source, seed=seed, **SHARD_OPTIONS)
    assert read_shard_files(output_directory) == original_files


def zero_byte_range(path):
    original_stat = path.stat()
    with path.open("r+b") as file:
        file.seek(1000)
        file.write(bytes(600))
    os.utime(path, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))


@pytest.mark.parametrize("corrupt_file", [zero_byte_range, lambda path: os.truncate(path, 999)])
def test_corrupt_shard_is_detected_backed_up_and_rebuilt(
    corrupt_file, base_tokenizer, source, output_directory, cli
):
    original_files, dataset = read_shard_files(output_directory), PackedDataset(output_directory)
    assert len(list(dataset)) and cli("verify", output_directory).status == 0
    corrupt_file(output_directory / "train-00000.npy")
    corrupt_content = (output_directory / "train-00000.npy").read_bytes()
    for read_dataset in (lambda: dataset[0], lambda: PackedDataset(output_directory)):
        with pytest.raises(InputError, match=r"train-00000\.npy"):
            read_dataset()
    run = cli("verify", output_directory)
    assert run.status == 1 and re.search(r"\[damaged-file\].*train-00000\.npy", run.out)
    run_pack(base_tokenizer, output_directory, source, **SHARD_OPTIONS)
    assert read_shard_files(output_directory) == original_files
    assert [path.read_bytes() for path in output_directory.glob(".damaged/*/*")] == [
        corrupt_content
    ]


def test_open_dataset_rejects_repacked_shards(source, output_directory, trained):
    dataset = PackedDataset(output_directory)
    dataset[0]
    run_pack(trained("llama3"), output_directory, source, **SHARD_OPTIONS)
    for index in (0, -1):
        with pytest.raises(InputError, match=r"train-\d{5}\.npy"):
            dataset[index]
    assert verify(output_directory, against=trained("llama3")).passed
    assert [
        diagnostic.code for diagnostic in verify(output_directory, against=trained()).faults
    ] == ["ids-differ"]


def test_copied_or_touched_directory_remains_valid(
    base_tokenizer, source, output_directory, tmp_path, monkeypatch
):
    copied_directory = shutil.copytree(
        output_directory, tmp_path / "copy", ignore=shutil.ignore_patterns(".codetok")
    )
    dataset = PackedDataset(copied_directory)
    (copied_directory / "train-00000.npy").touch()
    assert np.array_equal(dataset[0]["input_ids"], PackedDataset(output_directory)[0]["input_ids"])
    # Cached checksums must not be recomputed.
    monkeypatch.setattr("codetok.artefact.ownership.compute_sha256", None)
    assert len(PackedDataset(copied_directory)) == len(dataset)


def test_prepare_does_not_overwrite_shard(base_tokenizer, source, tmp_path):
    run_pack(base_tokenizer, tmp_path / "out", source, format="parquet")
    with pytest.raises(InputError, match=r"train-00000\.parquet"):
        prepare([{"prompt": "a", "completion": "b"}], tmp_path / "out/train-00000.parquet")


def test_index_with_path_outside_directory_is_rejected(output_directory):
    index = Path(output_directory / "index.json")
    index.write_text(index.read_text().replace('"train-00000.npy"', '"../c.jsonl"'))
    with pytest.raises(InputError, match=r"index\.json.*\.\./c\.jsonl"):
        PackedDataset(output_directory)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["compressible", "tiny"])
def test_task_size_is_bounded_by_text_bytes_and_document_count(
    kind, base_tokenizer, tmp_path, small_tasks, monkeypatch
):
    monkeypatch.setattr("codetok.engine.plan.MAX_ROWS_PER_BATCH", 500)
    monkeypatch.setattr("codetok.corpus.readers.arrow.MAX_DECODED_BYTES", 400_000)
    if kind == "tiny":
        path = write_jsonl(tmp_path / "a.jsonl", [f"{n:07}" for n in range(6000)])
    else:
        table, path = pa.table({"text": ["x = 1\n" * 2000] * 150}), tmp_path / "a.parquet"
        pq.write_table(table, path, row_group_size=75)
        assert path.stat().st_size < 10_000
    text_batches, original = [], SequenceBuilder.pack_texts
    monkeypatch.setattr(
        SequenceBuilder,
        "pack_texts",
        lambda *arguments: text_batches.append(arguments[1]) or original(*arguments),
    )
    [record] = run_pack(base_tokenizer, tmp_path / "out", {"path": str(path), "holdout": 0}).sources
    assert (
        record.train.documents == sum(map(len, text_batches)) == (6000 if kind == "tiny" else 150)
    )
    assert (
        max(map(len, text_batches)) <= 1500
        and max(len(b"".join(batch)) for batch in text_batches) < 300_000
    )


def test_corrupt_part_is_rebuilt_on_resume(base_tokenizer, source, tmp_path, small_tasks):
    with pytest.raises(KeyboardInterrupt):
        run_pack(
            base_tokenizer,
            tmp_path / "out",
            source,
            progress=make_interrupting_callback("Shuffling"),
            **SHARD_OPTIONS,
        )
    # Staged shards would be reused, and the corrupt part never read.
    shutil.rmtree(next(tmp_path.glob("out/.codetok/pack/*/shards")))
    zero_byte_range(max(tmp_path.rglob("*.rows"), key=lambda path: path.stat().st_size))
    for name in ("out", "fresh"):
        run_pack(base_tokenizer, tmp_path / name, source, **SHARD_OPTIONS)
    assert read_shard_files(tmp_path / "out") == read_shard_files(tmp_path / "fresh")


@pytest.mark.parametrize("change", ["git init", "rename"])
def test_pack_after_directory_change_equals_fresh_run(
    change, base_tokenizer, short_documents, tmp_path
):
    files = {f"lib/{index}.py": text for index, text in enumerate(short_documents[:20])}
    tree = make_tree(tmp_path / "tree", files | {"lib/a.lock": "a"})
    options = {"repository": change == "git init"}
    run_pack(base_tokenizer, tmp_path / "out", tree, **options)
    original_files = read_shard_files(tmp_path / "out")
    (tree / "lib/.git").mkdir() if change == "git init" else (tree / "lib").rename(tree / "src")
    for name in ("out", "fresh"):
        run_pack(base_tokenizer, tmp_path / name, tree, **options)
    assert (
        original_files != read_shard_files(tmp_path / "out") == read_shard_files(tmp_path / "fresh")
    )


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet"])
def test_large_first_record_causes_no_false_disk_space_error(
    suffix, base_tokenizer, short_documents, tmp_path, small_tasks, monkeypatch
):
    texts = ["".join(short_documents[:500]), *(text[:200] for text in short_documents * 5)]
    path = tmp_path / f"a{suffix}"
    if suffix == ".jsonl":
        write_jsonl(path, texts)
    else:
        pq.write_table(pa.table({"text": texts}), path, row_group_size=50)
    free_bytes = 3 * sum(map(len, texts))
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=free_bytes))
    [record] = run_pack(base_tokenizer, tmp_path / "out", {"path": str(path), "holdout": 0}).sources
    assert record.train.documents == len(texts)
