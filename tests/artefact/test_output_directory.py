import errno
import json
import os
import re
from pathlib import Path

import pytest

from codetok import CodetokError, Hub, InputError, evaluate, save_evaluation
from codetok.artefact.directory import OutputDirectory
from codetok.artefact.manifest import read_manifest
from codetok.common.files import compute_sha256
from tests.support.runs import run_training


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir() if path.is_file()}


def matches_manifest(directory):
    return all(
        compute_sha256(directory / name) == digest
        for name, digest in read_manifest(directory).files.items()
    )


def test_previous_tokenizer_is_backed_up_with_its_report(corpus_file, tmp_path, caplog):
    run_training(corpus_file, tmp_path)
    save_evaluation(evaluate(tmp_path, baselines=[], hub=Hub(offline=True)), tmp_path)
    first = read_files(tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    run_training(corpus_file, tmp_path, vocab_size=900)
    (backup,) = (tmp_path / "previous").iterdir()
    assert read_files(backup) == first
    assert str(backup) in caplog.text
    assert not (tmp_path / "report.html").exists()
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_identical_tokenizer_is_not_backed_up(corpus_file, tmp_path):
    run_training(corpus_file, tmp_path)
    run_training(corpus_file, tmp_path)
    assert not (tmp_path / "previous").exists()


def test_full_disk_during_save_preserves_the_previous_tokenizer(corpus_file, tmp_path, monkeypatch):
    run_training(corpus_file, tmp_path)
    before = read_files(tmp_path)

    def raise_disk_full(*paths):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("os.fsync", raise_disk_full)
    with pytest.raises(CodetokError, match="No space left"):
        run_training(corpus_file, tmp_path, vocab_size=900)
    assert read_files(tmp_path) == before


def test_next_run_completes_an_interrupted_commit(corpus_file, tmp_path, monkeypatch):
    run_training(corpus_file, tmp_path)
    replace = Path.replace

    def interrupt_manifest_rename(source, target):
        if target == tmp_path / "manifest.json":
            raise KeyboardInterrupt
        return replace(source, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", interrupt_manifest_rename)
        run_training(corpus_file, tmp_path, vocab_size=900)
    assert not matches_manifest(tmp_path)
    with OutputDirectory(tmp_path) as output:
        assert (matches_manifest(tmp_path), output.manifest.vocab_size) == (True, 900)


def test_concurrent_run_on_a_locked_directory_is_rejected(corpus_file, tmp_path):
    errors = []

    def start_concurrent_run(update):
        with pytest.raises(CodetokError, match=re.escape(str(tmp_path))) as error_info:
            run_training(corpus_file, tmp_path, vocab_size=900)
        errors.append(error_info)

    run_training(corpus_file, tmp_path, progress=start_concurrent_run)
    assert {error_info.type for error_info in errors} == {CodetokError}
    assert "--out" in str(errors[0].value)
    assert (matches_manifest(tmp_path), read_manifest(tmp_path).vocab_size) == (True, 1500)


def test_unwritable_directory_is_rejected_before_reading(cli, corpus_file, tmp_path):
    (tmp_path / "file").touch()
    run = cli("train", "--data", corpus_file, "--set", "output.output_dir=file/out")
    assert run.status == 2
    assert run.err.startswith("error: ")
    assert "file/out" in run.err and os.strerror(errno.ENOTDIR) in run.err
    assert run.err.count("\n") == 1


def test_newer_manifest_version_is_rejected_and_unmodified(corpus_file, tmp_path):
    (tmp_path / "manifest.json").write_text(json.dumps({"format_version": 2, "made_by": "train"}))
    with pytest.raises(InputError, match=r"manifest\.json.*version\D*2\b"):
        run_training(corpus_file, tmp_path)
    assert list(read_files(tmp_path)) == ["manifest.json"]


def test_output_directory_inside_the_corpus_is_excluded(cli, tmp_path, short_documents):
    for index, text in enumerate(short_documents[:20]):
        (tmp_path / f"{index}.py").write_text(text)
    first, second = (json.loads(cli("train", "--data", ".", "--json").out) for _ in range(2))
    assert first["manifest"]["files"] == second["manifest"]["files"]
    assert (second["manifest"]["rows_read"], second["manifest"]["bytes_read"]) == (20, 0)
