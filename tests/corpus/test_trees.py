"""File selection in source trees: ignore files, globs, notebooks and compressed text."""

import gzip
import json
import lzma
import math
import os
import subprocess
from pathlib import Path
from random import Random

import pytest

from codetok import InputError, Source
from codetok.corpus.read import find_corpus
from codetok.corpus.stats import ReadStats
from tests.support.corpora import make_tree, read_texts, write_jsonl
from tests.support.environment import require_program
from tests.support.runs import read_results, run_training


def create_named_tree(root, *names, **files):
    """Create a tree in which each file of `names` contains its own name."""
    return make_tree(root, {name: name for name in names} | files)


def read_sorted_texts(path, stats=None, **keys):
    keys["exclude"] = [".gitignore", *keys.get("exclude", ())]
    return sorted(read_texts(path, stats, **keys))


DIRECTORIES = ["", "a/", "b/", "a/a/", "a/b/", "b/build/", "build/", "build/a/", "a/b/build/", "A/"]
NAMES = ["x.py", "y.o", "keep.o", "a b", "#c", "é.txt"]
LINES = [
    *("build", "build/", "/build", "/a/", "a", "b/", "*.o", "keep.o", "/x.py", "x.p?", "[xy].*"),
    *("a/b", "a/*", "a/**", "a/*/", "**/build", "**/b/x.py", "a/**/y.o", "*/x.py", "*", "*/"),
    *("a b", "\\#c", "# x.py", "", "y.o  ", "é*", "build/**", "/*", "**/", "a/**/", "x.py/", "x\\"),
]


@pytest.mark.slow
def test_ignore_rules_match_git(tmp_path):
    git = [require_program("git"), "-C", str(tmp_path), "-c", f"core.excludesFile={os.devnull}"]
    subprocess.run([*git, "init", "-q", "--template="], check=True)
    create_named_tree(
        tmp_path, *(directory + name for directory in DIRECTORIES for name in NAMES), **{"z": "z"}
    )
    random, outcomes = Random(0), set()
    for _ in range(200):
        rules = {}
        for name in (".gitignore", "a/.gitignore", "a/b/.gitignore", ".git/info/exclude"):
            lines = [random.choice(["", "", "!"]) + line for line in random.sample(LINES, 4)]
            lines = [*lines[: random.randrange(5)], "!/z", ""]
            rules[name] = random.choice(["\n", "\r\n"]).join(lines)
        make_tree(tmp_path, rules)
        command = [*git, "ls-files", "-z", "--others", "--exclude-standard"]
        listed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        expected = sorted(name for name in listed.split("\0")[:-1] if "gitignore" not in name)
        assert read_sorted_texts(tmp_path) == expected, rules
        outcomes.add(tuple(expected))
    assert len(outcomes) > 100


@pytest.fixture
def repo(tmp_path):
    names = ("src/a.py", "src/gen.py", "src/run.log", "build/b.py", "build/c.txt", ".env")
    ignored = {
        ".gitignore": "\ufeffbuild/\r\n*.log\r\ngen.py\r\ndata/\r\n*.jsonl\r\n",
        ".git/HEAD": "x",
    }
    return create_named_tree(
        tmp_path / "repo", *names, "node_modules/m/d.py", ".venv/e.py", **ignored
    )


def test_skip_stats_count_each_reason_separately(repo):
    assert read_sorted_texts(repo, stats := ReadStats()) == ["src/a.py"]
    assert stats.skipped == {
        "ignored by .gitignore": 3,
        "node_modules": 1,
        "virtual environment": 1,
        "version-control folder": 1,
        "secrets file": 1,
        "left out by include or exclude": 1,
    }
    assert len(read_sorted_texts(repo, gitignore=False)) == 5


@pytest.mark.parametrize(
    ("include", "expected"),
    [
        (["*.py"], ["src/a.py"]),
        (["src/**", "**"], ["src/a.py"]),
        (["build/"], ["build/b.py", "build/c.txt"]),
        (["*.py", "build/*.txt"], ["build/c.txt", "src/a.py"]),
        (["node_modules/**/*.py"], ["node_modules/m/d.py"]),
        (["gen.py", "*.log", ".env"], [".env", "src/gen.py", "src/run.log"]),
    ],
    ids=str,
)
def test_explicit_include_overrides_default_skip(repo, include, expected):
    assert read_sorted_texts(repo, include=include) == expected


def test_subdirectory_inherits_repository_ignore_rules(repo):
    assert read_sorted_texts(repo / "src") == read_sorted_texts(repo / "**/*.py") == ["src/a.py"]
    assert read_sorted_texts(repo / "build") == ["build/b.py", "build/c.txt"]
    assert read_sorted_texts(repo / "src/gen.py") == ["src/gen.py"]


@pytest.mark.parametrize("path", ["data", "shards", "shards/*", "*.jsonl"])
def test_gitignored_dataset_is_read(repo, path):
    for directory in ("data", "shards", "."):
        write_jsonl(repo / directory / "a.jsonl", ["row"])
    (repo / "shards/README.md").write_text("About the data.")
    assert read_texts(repo / path) == ["row"]


def build_notebook(*cells):
    image = {
        "output_type": "display_data",
        "data": {"image/png": "iVBORw0KGgo" * 50, "y": math.nan},
    }
    return json.dumps({"cells": [{"source": cell, "outputs": [image]} for cell in cells]})


def test_notebook_reader_extracts_cell_sources(tmp_path):
    v3_notebook = {"worksheets": [{"cells": [{"input": ["print 1"]}, {"source": "Why"}]}]}
    files = {
        "a.ipynb": build_notebook(["import os\n", "os.sep"], [], "# Größe"),
        "b.IPYNB": "\ufeff" + json.dumps(v3_notebook, indent=1).replace("\n", "\r\n"),
        "c.ipynb": build_notebook("x")[:-9],
        "d.ipynb": build_notebook(),
    }
    texts = read_texts(make_tree(tmp_path, files), stats := ReadStats())
    assert texts == ["import os\nos.sep\n\n# Größe", "print 1\n\nWhy"]
    assert stats.skipped == {"broken notebook": 1, "empty": 1}
    assert read_texts(tmp_path, notebooks="raw") == list(files.values())


def test_count_cache_distinguishes_notebook_modes(tmp_path):
    make_tree(tmp_path, {"in/a.ipynb": build_notebook("plain")})
    for mode, has_image in (("raw", True), ("cells", False)):
        run = run_training(tmp_path / "in", tmp_path / "out", {"notebooks": mode, "holdout": 0})
        assert any(b"iVBORw" in word for word in read_results(run.folder)[2]["word"]) == has_image


def test_compressed_text_file_is_one_document(tmp_path):
    files = {
        "a.txt.gz": gzip.compress(b"one\r\n"),
        "b.py.xz": lzma.compress(b"two"),
        "c.tar.gz": gzip.compress(bytes(512)),
        "d.txt.gz": gzip.compress(b"cut")[:-4],
    }
    assert read_texts(make_tree(tmp_path, files), stats := ReadStats()) == ["one\r\n", "two"]
    assert stats.skipped == {"binary file": 1, "damaged gzip file": 1}
    assert read_texts(tmp_path / "a.txt.gz") == ["one\r\n"]


@pytest.mark.slow
def test_commands_accept_non_utf8_file_names(cli, short_documents):
    name = os.fsdecode(b"caf\xe9")
    files = {f"{name}/{n}.{name}": text for n, text in enumerate(short_documents[:30])}
    make_tree(Path(name), files | {f"{name}.bin": b"\0", ".gitignore": os.fsencode(f"{name}.o")})
    make_tree(Path(name), {f"{name}.o": "ignored"})
    output_directory, common_flags = (
        f"out-{name}",
        ("--data", name, "--offline", "--set=dataset.holdout=0.2"),
    )
    size_flags = ("--set=training.vocab_size=400", "--set=training.memory_limit=1kB")
    run = cli(
        "train", *common_flags, "--out", output_directory, *size_flags, "--json", "--run-eval"
    )
    assert run.status == 0, run.err
    [source] = json.loads(run.out)["manifest"]["sources"]
    assert source["skipped_places"]["binary file"] == [r"caf\xe9/caf\xe9.bin"]
    assert (source["rows_read"], source["skipped"]["ignored by .gitignore"]) == (30, 1)
    for command in (
        ("eval", output_directory, "--data", name, "--baseline=none", "--offline", "--json"),
        ("sweep", *common_flags, "--sizes=300", "--out", output_directory, "--json"),
        ("prune", output_directory, "--to=300", *common_flags, "--out", f"pruned-{name}", "--json"),
        (
            "viz",
            "--tokenizer",
            output_directory,
            "--file",
            f"{name}/{name}/0.{name}",
            "--html-out",
            f"{name}.html",
        ),
    ):
        assert cli(*command).status == 0, command


def test_path_accepts_a_list(repo, tmp_path, cli):
    other = create_named_tree(tmp_path / "other", "f.py")
    assert read_texts([other, repo / "src", other / "*.py"], stats := ReadStats()) == [
        "f.py",
        "src/a.py",
    ]
    assert stats.skipped["named twice"] == 1
    shards = [write_jsonl(tmp_path / f"{name}.jsonl", [name]) for name in "ba"]
    assert read_texts(shards) == ["b", "a"]
    run = cli("train", "--data", shards[0], "--data", shards[1], "--json")
    assert json.loads(run.out)["manifest"]["config"]["dataset"]["path"] == list(map(str, shards))
    with pytest.raises(InputError, match=r"(?=.*/f\.py)(?=.*/b\.jsonl).*dataset\.format"):
        read_texts([other, shards[0]])
    with pytest.raises(InputError, match=r"(?=.*/absent\b).*\b(exist|not found)"):
        read_texts([other, tmp_path / "absent"])


def test_files_are_listed_by_directory_in_sorted_order(tmp_path):
    """A resume position counts files in this order."""
    order = ["B", "z", "a/y", "a/b/x", "a.d/w", "b/v"]
    listed = find_corpus(
        Source(path=str(create_named_tree(tmp_path, *sorted(order))))
    ).listing.files
    assert [file.name.removeprefix(f"{tmp_path}/") for file in listed] == order


@pytest.mark.parametrize(
    ("glob", "expected"),
    [
        ("src/*.py", ["lib/src/c.py", "src/a.py"]),
        ("/src/**/*.py", ["src/a.py", "src/deep/b.py"]),
        ("src", ["lib/src/c.py", "src/a.py", "src/deep/b.py"]),
        (".\\src\\deep\\", ["src/deep/b.py"]),
        ("#*", ["#x"]),
    ],
)
def test_include_and_exclude_globs_match_at_any_depth(glob, expected, tmp_path):
    names = ["#x", "lib/src/c.py", "src/a.py", "src/deep/b.py"]
    assert read_sorted_texts(create_named_tree(tmp_path, *names), include=glob) == expected
    assert read_sorted_texts(tmp_path, exclude=[glob]) == [
        name for name in names if name not in expected
    ]
