"""codetok replaces only files that it wrote, and never an input of the command."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from codetok import InputError, load_tokenizer, visualise
from codetok.artefact.directory import OutputDirectory
from codetok.artefact.manifest import Manifest, read_manifest
from codetok.common.files import replace_atomically
from tests.support.corpora import make_tree, write_jsonl
from tests.support.environment import ROOT
from tests.support.runs import run_training, train_to_directory

SMALL_RUN_FLAGS = ("--offline", "--set=training.vocab_size=400")


def read_snapshot(directory):
    """Return the content of every file, excluding codetok's work directory."""
    files = (path for path in Path(directory).rglob("*") if ".codetok" not in path.parts)
    return {path: path.read_bytes() for path in files if path.is_file()}


@pytest.fixture
def code_file(cli, short_documents):
    return write_jsonl(Path("code.jsonl"), short_documents[:150])


@pytest.fixture
def output_directory(cli, code_file):
    """Train into `o`, which then contains a tokenizer, its hold-out and a tiktoken export."""
    overrides = ("--set=dataset.holdout=0.1", "--set=output.exports=tiktoken")
    assert cli("train", "--data", code_file, "--out", "o", *SMALL_RUN_FLAGS, *overrides).status == 0
    return Path("o")


@pytest.fixture
def run_rejected(cli, monkeypatch):
    """Run a command that must exit with status 2 before it counts words or modifies a file."""

    def run_command(*arguments):
        before = read_snapshot(".")
        with monkeypatch.context() as patch:
            patch.setattr("codetok.counts.counting.count_source", None)
            patch.setattr("codetok.cli.commands.eval.evaluate", None)
            patch.setattr("codetok.jobs.train.evaluate", None)
            result = cli(*arguments)
        assert (result.status, read_snapshot(".")) == (2, before), result.err
        return result.err

    return run_command


@pytest.mark.parametrize(
    "name",
    [
        "heldout.jsonl",
        "manifest.json",
        "exports/a.csv",
        "tokenizer.json",
        "vocab.json",
        "eval.json",
    ],
)
def test_train_rejects_a_user_file_in_the_output_directory(name, run_rejected, code_file):
    make_tree(Path("d"), {name: '{"text": "mine"}\n'})
    message = run_rejected("train", "--data", code_file, "--out", "d", *SMALL_RUN_FLAGS)
    assert f"d/{name}" in message and "codetok" in message and "--out" in message
    assert not Path("d/.codetok").exists()


def test_train_rejects_a_user_file_in_the_exports_directory(
    run_rejected, output_directory, code_file
):
    (output_directory / "exports/model.gguf").write_text("weights")
    assert "model.gguf" in run_rejected(
        "train", "--data", code_file, "--out", output_directory, *SMALL_RUN_FLAGS
    )


@pytest.mark.parametrize("data", ["d/*.jsonl", "d", ".", "**/*.jsonl"])
@pytest.mark.parametrize("command", ["train", "sweep"])
def test_output_directory_that_contains_the_corpus_is_rejected(command, data, run_rejected):
    write_jsonl(Path("d/a.jsonl"), ["a b"])
    message = run_rejected(command, "--data", data, "--out", "d")
    assert "a.jsonl" in message and "--out" in message and "dataset.exclude" in message


def test_source_files_in_an_output_directory_are_not_excluded(cli, run_rejected, output_directory):
    Path("code.jsonl").unlink()
    make_tree(Path(), {"a.py": "a = 1\n", "o/b.py": "b = 2\n", "o/eval/c.py": "c = 3\n"})
    message = run_rejected("train", "--data", ".", "--out", output_directory)
    assert "b.py" in message and "dataset.exclude" in message
    run = cli("train", "--data", ".", "--out", "other", "--json", "--set=dataset.holdout=0")
    assert json.loads(run.out)["manifest"]["rows_read"] == 3


@pytest.mark.parametrize("data", ["o/heldout.jsonl", "link.jsonl"])
def test_train_never_overwrites_its_input(data, run_rejected, output_directory):
    Path("link.jsonl").symlink_to("o/heldout.jsonl")
    message = run_rejected("train", "--data", data, "--out", output_directory)
    assert "o/heldout.jsonl" in message and "input" in message


@pytest.mark.slow
@pytest.mark.parametrize(
    "target",
    [
        "o/tokenizer.json",
        "o/manifest.json",
        "o/exports/tokenizer.tiktoken",
        "code.jsonl",
        "my.html",
    ],
)
def test_viz_overwrites_only_its_own_html_pages(target, cli, run_rejected, output_directory):
    Path("my.html").write_text("<!doctype html>mine")
    view = ("viz", "--tokenizer", output_directory, "--text", "a", "--html-out")
    assert target in run_rejected(*view, target)
    with pytest.raises(InputError, match=re.escape(target)):
        visualise("a", output_directory).save(target)
    assert [cli(*view, "page.html").status for _ in range(2)] == [0, 0]


def test_extending_an_export_preserves_the_trained_tokenizer(cli, output_directory, code_file):
    before, base = read_snapshot(output_directory), output_directory / "exports/tokenizer.tiktoken"
    run = cli(
        "extend", base, "--add=5", "--data", code_file, "--set=output.output_dir=o", "--offline"
    )
    assert run.status == 0, run.err
    assert before.items() <= read_snapshot(output_directory).items()
    assert load_tokenizer(output_directory / "extended").vocab_size == 405


@pytest.mark.parametrize(
    ("command", "size"), [(("extend", "--add=5"), 405), (("prune", "--to=300"), 300)]
)
def test_extend_and_prune_write_to_out_and_preserve_the_base(
    command, size, cli, run_rejected, output_directory, code_file
):
    command = (*command, "--data", code_file, "--offline")
    for base in (output_directory, output_directory / "exports/tokenizer.tiktoken"):
        message = run_rejected(*command, base, "--out", output_directory)
        assert f"{output_directory}/" in message and "input" in message
    assert cli(*command, "--set=output.output_dir=o", "--out", "new").status == 0
    assert (load_tokenizer("new").vocab_size, load_tokenizer(output_directory).vocab_size) == (
        size,
        400,
    )


def test_retraining_from_saved_counts_preserves_counts_and_hold_out(cli, output_directory):
    expected = {
        name: (output_directory / name).read_bytes() for name in ("heldout.jsonl", "counts.parquet")
    }
    overrides = ("--set=dataset.kind=counts", "--set=training.vocab_size=300")
    assert (
        cli("train", "--data", output_directory, "--out", output_directory, *overrides).status == 0
    )
    assert read_manifest(output_directory).vocab_size == 300
    assert expected["heldout.jsonl"] and expected == {
        name: (output_directory / name).read_bytes() for name in expected
    }


def test_mixture_never_overwrites_its_input_counts(run_rejected, output_directory):
    sources = [{"path": "o", "kind": "counts"}, {"path": "code.jsonl"}]
    Path("c.yaml").write_text(json.dumps({"dataset": sources}))
    message = run_rejected("train", "--config", "c.yaml", "--out", output_directory)
    assert "o/counts.parquet" in message and "input" in message


def test_train_backs_up_an_edited_hold_out(code_file, tmp_path):
    directory = train_to_directory(code_file, tmp_path / "o", vocab_size=300)
    (directory / "heldout.jsonl").write_text("edited")
    run_training(code_file, directory, vocab_size=300)
    assert [path.read_text() for path in directory.glob("previous/*/heldout.jsonl")] == ["edited"]


def test_ad_hoc_evaluation_preserves_the_suite_report(cli, output_directory):
    command = ("eval", output_directory, "--offline", "--baseline=none")
    assert cli(*command).status == 0
    suite_snapshot = read_snapshot(output_directory)
    Path("one.py").write_text("x = 1\n")
    assert "o/eval/one" in cli(*command, "--data", "one.py").err
    assert suite_snapshot.items() <= read_snapshot(output_directory).items()
    assert cli(*command, "--data", "one.py", "--out", output_directory).status == 0
    [backup] = output_directory.glob("previous/*/eval.json")
    assert backup.read_bytes() == suite_snapshot[output_directory / "eval.json"]


def test_eval_never_overwrites_a_user_report(run_rejected, output_directory):
    make_tree(Path("r"), {"report.html": "mine"})
    assert "r/report.html" in run_rejected("eval", output_directory, "--offline", "--out", "r")


def test_sweep_checks_every_output_directory_before_counting(run_rejected, code_file):
    make_tree(Path("s"), {"sweep/qwen2-300/tokenizer.json": "{}"})
    assert "qwen2-300" in run_rejected(
        "sweep", "--data", code_file, "--sizes=300,400", "--out", "s"
    )


@pytest.mark.parametrize("format", ["tiktoken", "gguf"])
def test_export_overwrites_only_its_own_output(format, cli, run_rejected, output_directory):
    command, path = ("export", "--format", format, "--out", f"a.{format}"), Path(f"a.{format}")
    path.write_text("mine")
    message = run_rejected(*command, output_directory)
    assert path.name in message and "codetok" in message
    path.unlink()
    assert [cli(*command, output_directory).status for _ in range(2)] == [0, 0]
    message = run_rejected(*command, path)
    assert path.name in message and "input" in message


def test_prepare_overwrites_only_its_own_output(cli, run_rejected):
    write_jsonl(Path("chat.jsonl"), [{"prompt": "a", "completion": "b"}])
    command = ("prepare", "chat.jsonl", "--out", "rows.jsonl")
    assert [cli(*command).status for _ in range(2)] == [0, 0]
    write_jsonl(Path("rows.jsonl"), ["mine"])
    message = run_rejected(*command)
    assert "rows.jsonl" in message and "codetok" in message


def test_version_1_outputs_are_recognised_and_backed_up(tmp_path):
    for name in ("trained", "extended", "pruned"):
        directory = shutil.copytree(ROOT / "tests/stored/version_1" / name, tmp_path / name)
        before = {path.relative_to(directory) for path in read_snapshot(directory)}
        with OutputDirectory(directory) as output:
            output.save({"tokenizer.json": "{}"}, Manifest())
        [backup] = directory.glob("previous/*")
        assert {path.relative_to(backup) for path in read_snapshot(backup)} == before


def test_named_templates_are_saved_and_owned_like_the_other_files(tmp_path):
    def save_templates(*names):
        files = {f"additional_chat_templates/{name}.jinja": name for name in names}
        with OutputDirectory(tmp_path) as output:
            output.save(files | {"tokenizer.json": "{}"}, Manifest())
        return sorted(path.stem for path in tmp_path.glob("additional_chat_templates/*"))

    assert (
        save_templates("rag", "tools"),
        save_templates("rag", "tools"),
        save_templates("tools"),
    ) == (
        *[["rag", "tools"]] * 2,
        ["tools"],
    )
    assert len(list(tmp_path.glob("previous/*/additional_chat_templates/*"))) == 2
    (tmp_path / "additional_chat_templates/mine.jinja").write_text("mine")
    with pytest.raises(InputError, match=r"mine\.jinja"):
        save_templates()


def test_sweep_and_train_hard_link_one_counts_file(cli, code_file):
    common_flags = ("--data", code_file, "--out", "o", "--set=dataset.holdout=0.2")
    assert cli("sweep", "--sizes=300,350", *common_flags).status == 0
    for size in (300, 310, 320):
        assert cli("train", f"--set=training.vocab_size={size}", *common_flags).status == 0
    count_files = list(Path("o").rglob("*.parquet"))
    assert (len(count_files), len({path.stat().st_ino for path in count_files})) == (6, 1)


def test_counts_are_copied_if_hard_links_are_unsupported(code_file, tmp_path, monkeypatch):
    def raise_permission_error(*paths):
        raise PermissionError

    monkeypatch.setattr(Path, "hardlink_to", raise_permission_error)
    run_training(code_file, tmp_path / "o")
    first, second = tmp_path.glob("o/**/*.parquet")
    assert first.read_bytes() == second.read_bytes() and not first.samefile(second)


def test_train_removes_stale_temp_files(output_directory, code_file):
    prefixes = ("", "exports/", ".codetok/", ".codetok/counts/old/", ".codetok/staging/")
    make_tree(
        output_directory,
        {f"{prefix}.0123456789ab.part": "half" for prefix in prefixes} | {".my.part": "x"},
    )
    run_training(code_file, output_directory, vocab_size=300)
    assert [path.name for path in output_directory.rglob("*.part")] == [".my.part"]


def test_out_flag_conflicts_with_an_output_dir_override(cli):
    run = cli("train", "--out=a", "--set=output.output_dir=b")
    assert run.status == 2 and "--out" in run.err and "output.output_dir" in run.err


def run_in_shell(arguments):
    command = f"PYTHONPATH={ROOT} {sys.executable} -m codetok {arguments}"
    return subprocess.run(["bash", "-c", command], capture_output=True, text=True)


@pytest.mark.slow
@pytest.mark.parametrize("streams", ["2>&-", "2>&1 | true", ">&- 2>&- <&-"])
def test_train_saves_with_closed_standard_streams(streams, code_file):
    run_in_shell(f"train --data {code_file} {' '.join(SMALL_RUN_FLAGS)} {streams}")
    assert load_tokenizer("artefacts").vocab_size == 400


def test_viz_reports_closed_stdin_as_an_input_error(cli):
    run = run_in_shell("viz <&-")
    assert (run.returncode, run.stderr.count("\n")) == (2, 1)
    assert re.search("standard input|stdin", run.stderr) and "empty" in run.stderr


def test_export_removes_stale_temp_files_but_not_active_ones(cli, output_directory):
    make_tree(Path(), {".0123456789ab.part": "half of a model"})
    with replace_atomically(Path("other.bin")) as active_temp_file:
        assert cli("export", output_directory, "--format=gguf", "--out=a.gguf").status == 0
        assert list(Path().glob(".*.part")) == [active_temp_file]


def test_prepare_reads_its_own_output_only_if_passed_explicitly(cli):
    write_jsonl(Path("d/a.jsonl"), [{"prompt": f"Q{n}", "completion": "A"} for n in range(20)])
    for name in ("sft.jsonl", "sft.parquet", "sft.jsonl"):
        run = cli("prepare", "d", "--out", f"d/{name}", "--json")
        result = json.loads(run.out)
        assert (result["rows"], result["kind"]) == (20, "chat")
    assert re.search(r"(?m)^warning: .*sft\.jsonl, sft\.parquet", run.err)
    run = cli("prepare", "d/a.jsonl", "d/sft.parquet", "--out=both.jsonl", "--json")
    assert json.loads(run.out)["rows"] == 40
    Path("d/a.jsonl").unlink()
    run = cli("prepare", "d", "--out=none.jsonl")
    # The skip reason, followed by the hint on reading codetok's own output.
    assert run.status == 2 and re.search("codetok output.*codetok", run.err)
